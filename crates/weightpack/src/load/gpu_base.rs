//! Getting a base's bytes into the targets, where the GPU then adds the deltas.

use std::collections::BTreeMap;
use std::sync::Arc;

use weightpack_cuda::{DeviceSlice, Event, Stream};

use super::route::{BaseLocation, Request, Target};
use crate::archive::MAX_CHUNK_LEN;
use crate::checkpoint::base::{BaseBytes, BaseRef, base_refs};
use crate::error::InFile;
use crate::{Checkpoint, GpuLoader, InMemory, Options, Result, Stats};

/// How many chunks that are wanted in part are decoded at a time.
const MAX_PARTIAL_CHUNKS: usize = 16;

/// A delta chunk, and the target of its bytes from `offset` on.
struct Delta<'a> {
    base_ref: BaseRef<'a>,
    offset: usize,
    target: DeviceSlice<'a>,
}

/// Makes the requests ready for batches, in which a delta is added to what its target holds.
///
/// Where a request covers a whole delta chunk, its target gets the base's bytes, and they are checked, unless
/// [`confirm_in_targets`] has found them there. A chunk that it covers only in part cannot be decoded in place, so that part is served here, through
/// spare memory, and the request is shortened.
pub(super) fn prepare(
    loader: &GpuLoader,
    requests: &mut [Request<'_, DeviceSlice<'_>>],
    base: BaseLocation,
    after: Option<&Event>,
    options: &Options,
) -> Result<Stats> {
    let mut whole = Vec::new();
    let mut partial = Vec::new();
    for Request { store, start, target } in requests {
        let end = *start + target.len() as u64;
        for base_ref in base_refs(store, *start..end) {
            let chunk = &base_ref.link.range;
            let from = chunk.start.saturating_sub(*start) as usize;
            let to = (chunk.end.min(end) - *start) as usize;
            if chunk.start < *start {
                let (head, rest) = target.split(to);
                partial.push(Delta { base_ref, offset: (*start - chunk.start) as usize, target: head });
                *start += to as u64;
                *target = rest;
            } else if chunk.end > end {
                let (rest, tail) = target.split(from);
                partial.push(Delta { base_ref, offset: 0, target: tail });
                *target = rest;
            } else {
                whole.push(Delta { base_ref, offset: 0, target: target.slice(from..to) });
            }
        }
    }
    let mut stats = Stats::default();
    if partial.is_empty() && (whole.is_empty() || base == BaseLocation::InTargets) {
        return Ok(stats);
    }
    for delta in &partial {
        delta.base_ref.locate(options.base.as_deref())?;
    }

    let stream = loader.gpu().new_stream()?;
    if let Some(event) = after {
        stream.wait(event)?;
    }
    if base == BaseLocation::InOptions {
        stats.bytes_in = load_base(loader, &whole, &stream, after, options)?.bytes_in;
        confirm(loader, &whole, &stream)?;
    }
    stats.add_bytes(&load_partial(loader, &partial, &stream, options)?);
    Ok(stats)
}

/// Fails unless the target of each whole delta chunk holds its base, once `after` has passed.
pub(super) fn confirm_in_targets(
    loader: &GpuLoader,
    requests: &[Request<'_, DeviceSlice<'_>>],
    after: &Event,
) -> Result<()> {
    let mut whole = Vec::new();
    for &Request { store, start, target } in requests {
        let end = start + target.len() as u64;
        for base_ref in base_refs(store, start..end) {
            let chunk = &base_ref.link.range;
            if start <= chunk.start && chunk.end <= end {
                let target = target.slice((chunk.start - start) as usize..(chunk.end - start) as usize);
                whole.push(Delta { base_ref, offset: 0, target });
            }
        }
    }
    let stream = loader.gpu().new_stream()?;
    stream.wait(after)?;
    confirm(loader, &whole, &stream)
}

fn confirm(loader: &GpuLoader, whole: &[Delta<'_>], stream: &Stream) -> Result<()> {
    let targets: Vec<_> = whole.iter().map(|delta| delta.target).collect();
    let digests = loader.sums()?.digests(&targets, stream)?;
    whole.iter().zip(digests).try_for_each(|(delta, digest)| delta.base_ref.confirm(digest))
}

/// Fills the targets of whole chunks from the options' base. A base on this GPU is copied on `stream`. The caller checks
/// them by their digests.
fn load_base(
    loader: &GpuLoader,
    whole: &[Delta<'_>],
    stream: &Stream,
    after: Option<&Event>,
    options: &Options,
) -> Result<Stats> {
    // Bases that are differences may each have been given another base.
    let mut by_base = BTreeMap::<_, (Option<&Checkpoint>, Vec<_>)>::new();
    for delta in whole {
        let BaseBytes { store, start, base } = delta.base_ref.locate(options.base.as_deref())?;
        if let Some(InMemory::Gpu(bytes)) = store.in_memory(start..start + delta.target.len() as u64)
            && store.index.is_none()
            && bytes.gpu().info().ordinal == loader.gpu().info().ordinal
        {
            stream.copy(bytes, delta.target).in_file(&store.name)?;
            continue;
        }
        let (_, requests) = by_base.entry(base.map(std::ptr::from_ref)).or_insert((base, Vec::new()));
        requests.push(Request { store, start, target: delta.target });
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
    partial: &[Delta<'_>],
    stream: &Stream,
    options: &Options,
) -> Result<Stats> {
    let mut stats = Stats::default();
    let spare = loader.gpu().allocate(partial.len().min(MAX_PARTIAL_CHUNKS) * MAX_CHUNK_LEN as usize)?;
    for deltas in partial.chunks(MAX_PARTIAL_CHUNKS) {
        let slot = |index: usize| spare.slice(index * MAX_CHUNK_LEN as usize..);
        let mut requests = Vec::new();
        for (index, Delta { base_ref, target, .. }) in deltas.iter().enumerate() {
            let start = base_ref.link.range.start;
            requests.push(Request {
                store: base_ref.store,
                start,
                target: slot(index).slice(..base_ref.len()),
            });
            options.progress.expect((base_ref.len() - target.len()) as u64);
        }
        stats.bytes_in += loader.load_content(requests, BaseLocation::InOptions, None, options)?.bytes_in;
        for (index, &Delta { base_ref, offset, target }) in deltas.iter().enumerate() {
            stream
                .copy(slot(index).slice(offset..offset + target.len()), target)
                .in_file(&base_ref.store.name)?;
            stream.synchronize().in_file(&base_ref.store.name)?;
            stats.bytes_out += target.len() as u64;
        }
    }
    Ok(stats)
}
