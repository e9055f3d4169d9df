//! Getting a base's bytes into the targets, where the GPU then adds the deltas.

use std::collections::BTreeMap;
use std::sync::Arc;

use weightpack_cuda::{DeviceSlice, Event, Stream};

use super::deltas::{Delta, deltas};
use super::gpu_overlap::{Overlap, Pair};
use super::route::{BaseLocation, Request};
use crate::archive::MAX_CHUNK_LEN;
use crate::checkpoint::base::{BaseBytes, BaseRef};
use crate::error::InFile;
use crate::{Checkpoint, GpuLoader, Options, Result, Stats, Tensor};

/// How many chunks that are wanted in part are decoded at a time.
const MAX_PARTIAL_CHUNKS: usize = 16;

/// A delta chunk that is wanted in part, and the target of its bytes from `offset` on.
struct Part<'a> {
    base_ref: BaseRef<'a>,
    offset: usize,
    target: DeviceSlice<'a>,
}

pub(super) struct Prepared<'a> {
    pub(super) stats: Stats,
    /// The bases that are left to be sent with their deltas.
    pub(super) overlap: Option<Overlap<'a>>,
}

/// Makes the requests ready for batches, in which a delta is added to what its target holds.
///
/// Where a request covers a whole delta chunk, its target needs the base's bytes, unless [`confirm_in_targets`] has found
/// them there. Those that cannot wait for their batch are loaded and checked here. A chunk that a request covers only in
/// part cannot be decoded in place, so that part is served here, through spare memory, and the request is shortened.
pub(super) fn prepare<'a>(
    loader: &'a GpuLoader,
    requests: &mut [Request<'a, DeviceSlice<'a>>],
    base: BaseLocation,
    after: Option<&Event>,
    options: &'a Options,
) -> Result<Prepared<'a>> {
    let (mut first, mut overlapped, mut partial) = (Vec::new(), Vec::new(), Vec::new());
    for Request { store, start, target } in requests {
        let mut left = 0..target.len();
        for delta in deltas(store, *start, target.len()) {
            if !delta.is_whole() {
                if delta.skipped > 0 {
                    left.start = delta.place.end;
                } else {
                    left.end = delta.place.start;
                }
                let target = target.slice(delta.place);
                partial.push(Part { base_ref: delta.base_ref, offset: delta.skipped, target });
            } else if base == BaseLocation::InOptions {
                let base = delta.base_ref.locate(options.base.as_deref())?;
                let pair = Pair { base_ref: delta.base_ref, base, target: target.slice(delta.place) };
                if pair.can_overlap() && on_this_gpu(loader, &pair).is_none() {
                    overlapped.push(pair);
                } else {
                    first.push(pair);
                }
            }
        }
        *start += left.start as u64;
        *target = target.slice(left);
    }
    for delta in &partial {
        delta.base_ref.locate(options.base.as_deref())?;
    }
    let overlap = (!overlapped.is_empty()).then(|| Overlap::new(loader, overlapped, options)).transpose()?;
    let mut stats = Stats::default();
    if partial.is_empty() && first.is_empty() {
        return Ok(Prepared { stats, overlap });
    }

    let stream = loader.gpu().new_stream()?;
    if let Some(event) = after {
        stream.wait(event)?;
    }
    stats.bytes_in = load_base(loader, &first, &stream, after, options)?.bytes_in;
    confirm(loader, &Vec::from_iter(first.iter().map(|pair| (pair.base_ref, pair.target))), &stream)?;
    stats.add_bytes(&load_partial(loader, &partial, &stream, options)?);
    Ok(Prepared { stats, overlap })
}

/// Sparse updates leave the host so little to do that starting more threads than this takes longer than they save.
pub(super) fn options_for_applying(tensors: &[&Tensor], options: &Options) -> Options {
    const UPDATE_THREADS: usize = 8;
    const UPDATE_SHARE: u64 = 64;
    let is_update = |tensor: &&Tensor| {
        !tensor.store.is_remote() && tensor.store.file_len <= tensor.store.len() / UPDATE_SHARE
    };
    if options.threads != 0 || !tensors.iter().all(is_update) {
        return options.clone();
    }
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    options.clone().threads(cores.min(UPDATE_THREADS))
}

/// Fails unless the target of each whole delta chunk holds its base, once `after` has passed.
pub(super) fn confirm_in_targets(
    loader: &GpuLoader,
    requests: &[Request<'_, DeviceSlice<'_>>],
    after: &Event,
) -> Result<()> {
    let mut whole = Vec::new();
    for &Request { store, start, target } in requests {
        let deltas = deltas(store, start, target.len()).filter(Delta::is_whole);
        whole.extend(deltas.map(|delta| (delta.base_ref, target.slice(delta.place))));
    }
    let stream = loader.gpu().new_stream()?;
    stream.wait(after)?;
    confirm(loader, &whole, &stream)
}

/// Fails unless each target holds its chunk's base, after the stream's work.
fn confirm(loader: &GpuLoader, whole: &[(BaseRef<'_>, DeviceSlice<'_>)], stream: &Stream) -> Result<()> {
    let targets: Vec<_> = whole.iter().map(|&(_, target)| target).collect();
    let digests = loader.sums()?.digests(&targets, stream)?;
    whole.iter().zip(digests).try_for_each(|((base_ref, _), digest)| base_ref.confirm(digest))
}

/// A pair's base, if it lies raw on the loader's GPU.
fn on_this_gpu<'a>(loader: &GpuLoader, pair: &Pair<'a>) -> Option<DeviceSlice<'a>> {
    let BaseBytes { store, start, .. } = pair.base;
    store
        .in_memory(start..start + pair.target.len() as u64)
        .filter(|_| store.index.is_none())?
        .on(loader.gpu())
}

/// Fills the targets of whole chunks from the options' base. A base on this GPU is copied on `stream`. The caller checks
/// them by their digests.
fn load_base(
    loader: &GpuLoader,
    pairs: &[Pair<'_>],
    stream: &Stream,
    after: Option<&Event>,
    options: &Options,
) -> Result<Stats> {
    // Bases that are differences may each have been given another base.
    let mut by_base = BTreeMap::<_, (Option<&Checkpoint>, Vec<_>)>::new();
    for pair in pairs {
        let BaseBytes { store, start, base } = pair.base;
        if let Some(bytes) = on_this_gpu(loader, pair) {
            stream.copy(bytes, pair.target).in_file(&store.name)?;
            continue;
        }
        let (_, requests) = by_base.entry(base.map(std::ptr::from_ref)).or_insert((base, Vec::new()));
        requests.push(Request { store, start, target: pair.target });
    }
    let mut stats = Stats::default();
    for (base, requests) in by_base.into_values() {
        options.progress.expect(requests.iter().map(|request| request.target.len() as u64).sum());
        let options = options.with_base(base.cloned().map(Arc::new));
        stats.add_bytes(&loader.load_content(requests, BaseLocation::InOptions, after, &options)?);
    }
    Ok(stats)
}

/// Decodes whole chunks into spare memory, and copies the wanted part of each.
fn load_partial(
    loader: &GpuLoader,
    partial: &[Part<'_>],
    stream: &Stream,
    options: &Options,
) -> Result<Stats> {
    let mut stats = Stats::default();
    let spare = loader.gpu().allocate(partial.len().min(MAX_PARTIAL_CHUNKS) * MAX_CHUNK_LEN as usize)?;
    for deltas in partial.chunks(MAX_PARTIAL_CHUNKS) {
        let slot = |index: usize| spare.slice(index * MAX_CHUNK_LEN as usize..);
        let mut requests = Vec::new();
        for (index, Part { base_ref, target, .. }) in deltas.iter().enumerate() {
            let start = base_ref.link.range.start;
            requests.push(Request {
                store: base_ref.store,
                start,
                target: slot(index).slice(..base_ref.len()),
            });
            options.progress.expect((base_ref.len() - target.len()) as u64);
        }
        stats.bytes_in += loader.load_content(requests, BaseLocation::InOptions, None, options)?.bytes_in;
        for (index, &Part { base_ref, offset, target }) in deltas.iter().enumerate() {
            stream
                .copy(slot(index).slice(offset..offset + target.len()), target)
                .in_file(&base_ref.store.name)?;
            stream.synchronize().in_file(&base_ref.store.name)?;
            stats.bytes_out += target.len() as u64;
        }
    }
    Ok(stats)
}
