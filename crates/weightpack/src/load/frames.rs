//! Loading from files of Zstandard or LZ4 frames. Each is decoded once, to its end, since its checksum is there.

use std::cmp::Reverse;
use std::ops::Range;

use weightpack_cuda::{DeviceSlice, Event};

use super::route::{Request, Routed, Target};
use crate::error::InFile;
use crate::formats::frames::Frames;
use crate::formats::store::Store;
use crate::{GpuLoader, Options, Result, Stats, workers};

/// The requests for one file's content. They may overlap.
struct Pass<'a, T> {
    store: &'a Store<'a>,
    frames: Frames,
    /// Those that the content has not reached, last first.
    waiting: Vec<Request<'a, T>>,
    open: Vec<Request<'a, T>>,
}

impl<'a, T: Target> Pass<'a, T> {
    /// Groups the requests by file, and counts them in the statistics.
    fn for_each_file(mut requests: Vec<Routed<'a, Frames, T>>, stats: &mut Stats) -> Vec<Self> {
        requests.retain(|routed| routed.request.target.len() > 0);
        requests.sort_by_key(|Routed { request, .. }| {
            (&request.store.name, std::ptr::from_ref(request.store), Reverse(request.start))
        });
        let mut passes = Vec::<Self>::new();
        for Routed { via: &frames, request } in requests {
            let store = request.store;
            if !passes.last().is_some_and(|pass| std::ptr::eq(pass.store, store)) {
                passes.push(Self { store, frames, waiting: Vec::new(), open: Vec::new() });
                stats.bytes_in += store.file_len;
            }
            stats.bytes_out += request.target.len() as u64;
            passes.last_mut().expect("one was pushed").waiting.push(request);
        }
        passes
    }

    /// Shares out the next `len` bytes of content. `copy` gets a range of those, and a target of its length.
    fn serve(
        &mut self,
        offset: u64,
        len: usize,
        options: &Options,
        mut copy: impl FnMut(Range<usize>, T) -> Result<()>,
    ) -> Result<()> {
        let end = offset + len as u64;
        self.open.extend(std::iter::from_fn(|| self.waiting.pop_if(|request| request.start < end)));
        let mut served = 0;
        for Request { store, start, target } in std::mem::take(&mut self.open) {
            let at = (start - offset) as usize;
            let share = target.len().min(len - at);
            let (piece, target) = target.split(share);
            copy(at..at + share, piece)?;
            served += share;
            if target.len() > 0 {
                self.open.push(Request { store, start: end, target });
            }
        }
        options.progress.advance(served)
    }
}

/// Each file gets one thread.
pub(super) fn load_on_cpu(requests: Vec<Routed<'_, Frames, &mut [u8]>>, options: &Options) -> Result<Stats> {
    let mut stats = Stats::default();
    let passes = Pass::for_each_file(requests, &mut stats);
    workers::run(options.parallelism(false, 1, passes.len() as u64).threads, passes.into_iter(), |passes| {
        for mut pass in passes {
            pass.frames.decode(
                pass.store,
                |_| options.progress.advance(0),
                |offset, content| {
                    pass.serve(offset, content.len(), options, |range, target| {
                        target.copy_from_slice(&content[range]);
                        Ok(())
                    })
                },
            )?;
        }
        Ok(())
    })?;
    Ok(stats)
}

/// Nothing is written until `after` has passed.
pub(super) fn load_on_gpu(
    loader: &GpuLoader,
    requests: Vec<Routed<'_, Frames, DeviceSlice<'_>>>,
    after: Option<&Event>,
    options: &Options,
) -> Result<Stats> {
    let mut stats = Stats::default();
    let passes = Pass::for_each_file(requests, &mut stats);
    let Some(file) = passes.first().map(|pass| &pass.store.name) else { return Ok(stats) };
    let mut decoder = loader.for_frames(options).in_file(file)?;
    if let Some(event) = after {
        decoder.stream().wait(event).in_file(file)?;
    }
    for mut pass in passes {
        decoder.decode(
            pass.frames,
            pass.store,
            |_| options.progress.advance(0),
            |offset, content, stream| {
                let copy = |range, target| Ok(stream.copy(content.slice(range), target)?);
                pass.serve(offset, content.len(), options, copy)
            },
        )?;
    }
    Ok(stats)
}
