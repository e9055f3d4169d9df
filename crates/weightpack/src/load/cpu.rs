//! Loading into host memory. Nothing here touches the CUDA driver.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;
use std::time::Instant;

use weightpack_rans::filter::digest;

use super::check::check_update;
use super::deltas::deltas;
use super::plan::{Batch, Item, Plan, Span};
use super::route::{BaseLocation, Request, Routes};
use super::{frames, hct, views};
use crate::archive::ChunkCodec;
use crate::checkpoint::base::base_refs;
use crate::error::InFile;
use crate::formats::store::Store;
use crate::io::{Scratch, prepare_to_fill};
use crate::workers::{self, lock};
use crate::{HostBuffer, Options, Result, Stats, Tensor};

/// The largest chunk fits, and a batch is still in the core's cache when it is decoded.
pub(super) const STAGING: usize = 1 << 20;

/// Loads tensors into new host buffers, in the order given.
pub fn load<'a>(
    tensors: impl IntoIterator<Item = &'a Tensor>,
    options: &Options,
) -> Result<(Vec<HostBuffer>, Stats)> {
    let started = Instant::now();
    let tensors: Vec<_> = tensors.into_iter().collect();
    let allocate = |tensor: &&Tensor| {
        HostBuffer::for_load(tensor.byte_len())
            .map_err(|error| error.in_tensor(tensor.name()))
            .in_file(tensor.file())
    };
    let mut buffers: Vec<_> = tensors.iter().map(allocate).collect::<Result<_>>()?;
    let stats = load_into(tensors.into_iter().zip(buffers.iter_mut().map(|buffer| &mut **buffer)), options)?;
    Ok((buffers, Stats { elapsed: started.elapsed(), ..stats }))
}

/// Loads each tensor into a slice of its size. After an error, the slices hold nothing of use.
pub fn load_into<'a>(
    pairs: impl IntoIterator<Item = (&'a Tensor, &'a mut [u8])>,
    options: &Options,
) -> Result<Stats> {
    options.progress.scope(|| run(Routes::new(pairs)?, BaseLocation::InOptions, options))
}

/// As [`load_into`], where each slice already holds the tensor's [base](Tensor::base), if it has one. A wrong base or
/// a damaged file is refused before anything is written, so the differences are read twice.
pub fn apply<'a>(
    pairs: impl IntoIterator<Item = (&'a Tensor, &'a mut [u8])>,
    options: &Options,
) -> Result<Stats> {
    let pairs = Vec::from_iter(pairs);
    check_update(&Vec::from_iter(pairs.iter().map(|&(tensor, _)| tensor)), options)?;
    options.progress.scope(|| run(Routes::new(pairs)?, BaseLocation::InTargets, options))
}

fn run(routes: Routes<'_, &mut [u8]>, base: BaseLocation, options: &Options) -> Result<Stats> {
    options.refuse_gpu("a load into host memory")?;
    options.refuse_hct_reading()?;
    let started = Instant::now();
    let Routes { content, frames, views, hct, totals } = routes;
    check_base(&content, base, options)?;
    options.progress.expect(totals.bytes);
    let mut stats = Stats { tensors: totals.tensors, ..Stats::default() };
    stats.add_bytes(&hct::load_on_cpu(hct, options)?);
    stats.add_bytes(&frames::load_on_cpu(frames, options)?);
    stats.add_bytes(&views::load_on_cpu(views, options)?);
    stats.add_bytes(&load_content(content, base, options, |bytes| options.progress.advance(bytes))?);
    totals.check_unchanged()?;
    Ok(Stats { elapsed: started.elapsed(), ..stats })
}

/// Fails if the targets hold a wrong base, or if the options' base lacks a tensor that is needed of it.
fn check_base(requests: &[Request<'_, &mut [u8]>], base: BaseLocation, options: &Options) -> Result<()> {
    let mut held = Vec::new();
    for Request { store, start, target } in requests {
        for delta in deltas(store, *start, target.len()) {
            if base == BaseLocation::InTargets && delta.is_whole() {
                held.push((delta.base_ref, &target[delta.place]));
            } else {
                delta.base_ref.candidates(options.base.as_deref())?;
            }
        }
    }
    let len = held.iter().map(|(_, bytes)| bytes.len() as u64).sum();
    workers::run(options.parallelism(false, 4 * STAGING, len).threads, held.into_iter(), |mut held| {
        held.try_for_each(|(base_ref, bytes)| base_ref.confirm(digest(options.isa, bytes)))
    })
}

/// Serves requests for stores' content. `on_done` hears of the bytes of each batch.
pub(super) fn load_content(
    requests: Vec<Request<'_, &mut [u8]>>,
    base: BaseLocation,
    options: &Options,
    on_done: impl Fn(usize) -> Result<()> + Sync,
) -> Result<Stats> {
    let plan = Plan::new(requests, options, STAGING);
    let total = Mutex::new(Stats::default());
    workers::run(plan.parallelism.threads, plan, |batches| {
        let mut worker = Worker::new(base, options);
        for mut batch in batches {
            worker.fill(&mut batch)?;
            lock(&total).add_bytes(&batch.stats());
            on_done(batch.output)?;
        }
        Ok(())
    })?;
    Ok(*lock(&total))
}

/// A chunk that has passed its checksum, and decoded.
pub(crate) struct DecodedChunk<'a> {
    /// Where it starts in the archive's source.
    pub(crate) start: u64,
    pub(crate) codec: ChunkCodec,
    pub(crate) payload: &'a [u8],
    pub(crate) bytes: &'a [u8],
}

/// Decodes the chunks that hold a range of an archive's source, in batches, on several threads. Each batch gets a new
/// `T`, to which `add` adds its chunks in order. Those come back in order too.
pub(crate) fn fold_chunks<T: Default + Send>(
    store: &Store<'_>,
    range: Range<u64>,
    options: &Options,
    add: impl Fn(&mut T, DecodedChunk<'_>) -> Result<()> + Sync,
) -> Result<Vec<T>> {
    let request = Request { store, start: range.start, target: (range.end - range.start) as usize };
    let plan = Plan::new(vec![request], options, STAGING);
    let done = Mutex::new(BTreeMap::new());
    workers::run(plan.parallelism.threads, plan.enumerate(), |batches| {
        let mut worker = Worker::new(BaseLocation::InOptions, options);
        for (number, batch) in batches {
            worker.stage(&batch)?;
            let mut folded = T::default();
            for item in &batch.items {
                let chunk = worker
                    .decode(store, item)
                    .map_err(|error| store.name_tensor_at(error, item.position()))?;
                add(&mut folded, chunk)?;
            }
            lock(&done).insert(number, folded);
            options.progress.advance(batch.output)?;
        }
        Ok(())
    })?;
    Ok(std::mem::take(&mut *lock(&done)).into_values().collect())
}

struct Worker<'o> {
    options: &'o Options,
    base: BaseLocation,
    staging: Scratch,
    /// Where a chunk is decoded unless it goes straight to a target.
    chunk: Scratch,
}

/// With the base in the targets, `out` holds the chunk's base to begin with.
fn decode(
    store: &Store<'_>,
    span: Span<'_>,
    payload: &[u8],
    out: &mut [u8],
    base: BaseLocation,
    options: &Options,
) -> Result<()> {
    let Some(base_ref) = base_refs(store, span.range()).next() else {
        return span.codec().decode(options.isa, payload, out);
    };
    if base == BaseLocation::InOptions {
        base_ref.read_into(options.base.as_deref(), options.isa, out)?;
    }
    span.codec().decode_in_place(options.isa, payload, out)
}

impl<'o> Worker<'o> {
    fn new(base: BaseLocation, options: &'o Options) -> Self {
        Self { options, base, staging: Scratch::default(), chunk: Scratch::default() }
    }

    fn stage<T>(&mut self, batch: &Batch<'_, T>) -> Result<()> {
        batch.read_more(self.staging.take(batch.staged)?, 0..batch.staged)?;
        Ok(())
    }

    fn decode<T>(&mut self, store: &Store<'_>, item: &Item<'_, T>) -> Result<DecodedChunk<'_>> {
        let payload = item.payload(self.staging.bytes())?;
        let codec = item.span.codec();
        let bytes = if codec == ChunkCodec::Stored {
            payload
        } else {
            let chunk = self.chunk.take(item.span.len())?;
            decode(store, item.span, payload, chunk, BaseLocation::InOptions, self.options)?;
            chunk
        };
        Ok(DecodedChunk { start: item.span.range().start, codec, payload, bytes })
    }

    fn fill(&mut self, batch: &mut Batch<'_, &mut [u8]>) -> Result<()> {
        let store = batch.store;
        if store.index.is_none()
            && !store.is_remote()
            && batch.items.iter().map(|item| item.pieces.len()).sum::<usize>() <= 2
        {
            // One or two pieces of a plain file need no staging.
            for item in &mut batch.items {
                for (at, target) in &mut item.pieces {
                    prepare_to_fill(target);
                    store.read_at(item.span.range().start + *at as u64, target)?;
                }
            }
            return Ok(());
        }
        self.stage(batch)?;
        for item in &mut batch.items {
            self.fill_item(store, item).map_err(|error| store.name_tensor_at(error, item.position()))?;
        }
        Ok(())
    }

    /// Decodes straight into a target that wants the whole chunk, and otherwise through the worker's own buffer.
    fn fill_item(&mut self, store: &Store<'_>, item: &mut Item<'_, &mut [u8]>) -> Result<()> {
        item.pieces.iter_mut().for_each(|(_, target)| prepare_to_fill(target));
        let span = item.span;
        let may_be_direct = item.pieces.len() == 1 || self.base == BaseLocation::InTargets;
        let is_direct = |target: &[u8]| may_be_direct && target.len() == span.len();
        if item.pieces.iter().any(|(_, target)| is_direct(target)) {
            let payload = item.payload(self.staging.bytes())?;
            for (_, target) in item.pieces.iter_mut().filter(|(_, target)| is_direct(target)) {
                decode(store, span, payload, target, self.base, self.options)?;
            }
        }
        if item.pieces.iter().all(|(_, target)| is_direct(target)) {
            return Ok(());
        }
        let chunk = self.decode(store, item)?;
        for (at, target) in &mut item.pieces {
            target.copy_from_slice(&chunk.bytes[*at..][..target.len()]);
        }
        Ok(())
    }
}
