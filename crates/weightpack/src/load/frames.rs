//! Loading from files of Zstandard or LZ4 frames. Each is decoded once, to its end, since its checksum is there.

use std::cmp::Reverse;
use std::ops::Range;

use weightpack_cuda::{DeviceSlice, Event};

use super::plan::{Request, Target};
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
    /// Takes the requests for frames out of the list, and counts them in the statistics.
    fn take(requests: &mut Vec<Request<'a, T>>, stats: &mut Stats) -> Vec<Self> {
        let mut taken: Vec<_> = requests.extract_if(.., |request| request.store.frames.is_some()).collect();
        taken.sort_by_key(|request| {
            (&request.store.name, std::ptr::from_ref(request.store), Reverse(request.start))
        });
        let mut passes = Vec::<Self>::new();
        for request in taken.into_iter().filter(|request| request.target.len() > 0) {
            let store = request.store;
            if !passes.last().is_some_and(|pass| std::ptr::eq(pass.store, store)) {
                let frames = store.frames.expect("only those were taken");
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
        (offset, len): (u64, usize),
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

/// Serves the requests for frames, with a thread for each file, and leaves the others.
pub(super) fn load_on_cpu(requests: &mut Vec<Request<'_, &mut [u8]>>, options: &Options) -> Result<Stats> {
    let mut stats = Stats::default();
    let passes = Pass::take(requests, &mut stats);
    options.progress.expect(stats.bytes_out);
    workers::run(options.pace(false, 1, passes.len() as u64).threads, passes.into_iter(), |passes| {
        for mut pass in passes {
            let (store, frames) = (pass.store, pass.frames);
            frames.decode(
                store,
                |_| options.progress.advance(0),
                |offset, content| {
                    pass.serve((offset, content.len()), options, |range, target| {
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

/// Serves the requests for frames, and leaves the others. Nothing is written until `after` has passed.
pub(super) fn load_on_gpu(
    loader: &GpuLoader,
    requests: &mut Vec<Request<'_, DeviceSlice<'_>>>,
    after: Option<&Event>,
    options: &Options,
) -> Result<Stats> {
    let mut stats = Stats::default();
    let passes = Pass::take(requests, &mut stats);
    let Some(file) = passes.first().map(|pass| &pass.store.name) else { return Ok(stats) };
    let mut decoder = loader.for_frames(options).in_file(file)?;
    after.map_or(Ok(()), |event| decoder.stream().wait(event)).in_file(file)?;
    for mut pass in passes {
        decoder.decode(
            pass.frames,
            pass.store,
            |_| options.progress.advance(0),
            |offset, content, stream| {
                let copy = |range, target| Ok(stream.copy(content.slice(range), target)?);
                pass.serve((offset, content.len()), options, copy)
            },
        )?;
    }
    Ok(stats)
}
