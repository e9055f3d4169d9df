//! Loading from files of Zstandard or LZ4 frames. A load decodes each to its end, since its checksum is there, unless
//! earlier loads have left a decoded copy.

use std::cmp::Reverse;
use std::ops::Range;

use weightpack_cuda::{DeviceSlice, Event};

use super::cpu;
use super::route::{BaseLocation, Request, Routed, Target};
use crate::error::InFile;
use crate::formats::frames::{CopyWriter, Frames};
use crate::formats::store::Store;
use crate::io::grow_to;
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

    /// A writer for the content, if this pass is the one to leave a decoded copy.
    fn start_copy(&self) -> Option<CopyWriter<'a>> {
        let wanted: u64 = self.waiting.iter().map(|request| request.target.len() as u64).sum();
        if wanted >= self.frames.content_len.unwrap_or(0) / 2 {
            return None;
        }
        self.store.decoded_copy.note_partial_load()
    }

    /// Decodes the file on this thread. `fill` gets each target with its bytes.
    fn run_on_cpu(mut self, options: &Options, fill: impl Fn(T, &[u8])) -> Result<()> {
        let mut copy = self.start_copy();
        self.frames.decode(
            self.store,
            |_| options.progress.advance(0),
            |offset, content| {
                if let Some(copy) = &mut copy {
                    copy.write(content);
                }
                self.serve(offset, content.len(), options, |range, target| {
                    fill(target, &content[range]);
                    Ok(())
                })
            },
        )?;
        if let Some(copy) = copy {
            copy.finish(&self.store.name);
        }
        Ok(())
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

/// Takes out the requests for files that have a decoded copy, and makes them requests for that.
fn take_copied<'a, T>(requests: &mut Vec<Routed<'a, Frames, T>>) -> Vec<Request<'a, T>> {
    let mut copied = Vec::new();
    for routed in std::mem::take(requests) {
        match routed.request.store.decoded_copy.get() {
            Some(store) => copied.push(Request { store, ..routed.request }),
            None => requests.push(routed),
        }
    }
    copied
}

/// Each file gets one thread.
pub(super) fn load_on_cpu(
    mut requests: Vec<Routed<'_, Frames, &mut [u8]>>,
    options: &Options,
) -> Result<Stats> {
    let mut stats = Stats::default();
    let copied = take_copied(&mut requests);
    if !copied.is_empty() {
        let on_done = |bytes| options.progress.advance(bytes);
        stats.bytes_out = cpu::load_content(copied, BaseLocation::InOptions, options, on_done)?.bytes_out;
    }
    let passes = Pass::for_each_file(requests, &mut stats);
    workers::run(options.parallelism(false, 1, passes.len() as u64).threads, passes.into_iter(), |passes| {
        for pass in passes {
            pass.run_on_cpu(options, <[u8]>::copy_from_slice)?;
        }
        Ok(())
    })?;
    Ok(stats)
}

/// Decodes the files as a load would, and fills nothing.
pub(super) fn check(mut requests: Vec<Routed<'_, Frames, usize>>, options: &Options) -> Result<()> {
    take_copied(&mut requests);
    let mut stats = Stats::default();
    let passes = Pass::for_each_file(requests, &mut stats);
    options.progress.expect(stats.bytes_out);
    passes.into_iter().try_for_each(|pass| pass.run_on_cpu(options, |_, _| ()))
}

/// Nothing is written until `after` has passed.
pub(super) fn load_on_gpu(
    loader: &GpuLoader,
    mut requests: Vec<Routed<'_, Frames, DeviceSlice<'_>>>,
    after: Option<&Event>,
    options: &Options,
) -> Result<Stats> {
    let mut stats = Stats::default();
    let copied = take_copied(&mut requests);
    if !copied.is_empty() {
        stats.bytes_out = loader.load_content(copied, BaseLocation::InOptions, after, options)?.bytes_out;
    }
    let passes = Pass::for_each_file(requests, &mut stats);
    let Some(file) = passes.first().map(|pass| &pass.store.name) else { return Ok(stats) };
    let mut decoder = loader.for_frames(options).in_file(file)?;
    if let Some(event) = after {
        decoder.stream().wait(event).in_file(file)?;
    }
    let mut host = Vec::new();
    for mut pass in passes {
        let mut copy = pass.start_copy();
        decoder.decode(
            pass.frames,
            pass.store,
            |_| options.progress.advance(0),
            |offset, content, stream| {
                if let Some(copy) = &mut copy {
                    let bytes = grow_to(&mut host, content.len());
                    content.read(bytes)?;
                    copy.write(bytes);
                }
                let fill = |range, target| Ok(stream.copy(content.slice(range), target)?);
                pass.serve(offset, content.len(), options, fill)
            },
        )?;
        if let Some(copy) = copy {
            copy.finish(&pass.store.name);
        }
    }
    Ok(stats)
}
