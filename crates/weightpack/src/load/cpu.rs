//! Loading into host memory. Nothing here touches the CUDA driver.

use std::ops::Range;
use std::sync::Mutex;
use std::time::Instant;

use weightpack_rans::filter::digest;

use super::plan::{Batch, Item, Plan, Request, payload};
use crate::archive::{ChunkCodec, Entry};
use crate::checkpoint::base::{self, Base};
use crate::error::InFile;
use crate::formats::store::Store;
use crate::workers::{self, lock};
use crate::{HostBuffer, Options, Result, Stats, Tensor};

/// The largest chunk fits, and a batch is still in the core's cache when it is decoded.
const STAGING: usize = 1 << 20;

/// Loads tensors into new host buffers, in the order given.
pub fn load<'a>(
    tensors: impl IntoIterator<Item = &'a Tensor>,
    options: &Options,
) -> Result<(Vec<HostBuffer>, Stats)> {
    let started = Instant::now();
    let tensors: Vec<_> = tensors.into_iter().collect();
    let allocate = |tensor: &&Tensor| {
        HostBuffer::new(tensor.byte_len())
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
    run(Request::for_tensors(pairs)?, Base::InOptions, options)
}

/// As [`load_into`], where each slice already holds the tensor's [base](Tensor::base), if it has one. A wrong base is
/// refused before anything is written.
pub fn apply<'a>(
    pairs: impl IntoIterator<Item = (&'a Tensor, &'a mut [u8])>,
    options: &Options,
) -> Result<Stats> {
    run(Request::for_tensors(pairs)?, Base::InTargets, options)
}

pub(super) fn run(mut requests: Vec<Request<'_, &mut [u8]>>, base: Base, options: &Options) -> Result<Stats> {
    let (started, stores) = (Instant::now(), Request::stores(&requests));
    for Request { store, start, target } in &requests {
        for need in base::needs(store, *start..start + target.len() as u64) {
            let held = need
                .link
                .range
                .start
                .checked_sub(*start)
                .and_then(|at| target[at as usize..].get(..need.len()));
            match held.filter(|_| base == Base::InTargets) {
                Some(bytes) => need.confirm(digest(options.isa, bytes))?,
                None => _ = need.locate(options)?,
            }
        }
    }
    let total = Mutex::new(super::hct::load_on_cpu(&mut requests, options)?);
    lock(&total).add_bytes(&super::frames::load_on_cpu(&mut requests, options)?);
    lock(&total).add_bytes(&super::views::load_on_cpu(&mut requests, options)?);
    let plan = Plan::new(requests, options, STAGING, 0);
    options.progress.expect(plan.output);
    workers::run(plan.pace.threads, plan, |batches| {
        let mut worker = Worker { base, ..Worker::new(options) };
        for mut batch in batches {
            worker.fill(&mut batch, Store::blame)?;
            lock(&total).add_bytes(&batch.stats());
            options.progress.advance(batch.output)?;
        }
        Ok(())
    })?;
    stores.into_iter().try_for_each(Store::check_unchanged)?;
    Ok(Stats { elapsed: started.elapsed(), ..*lock(&total) })
}

/// Reads bytes that a store stands for, on this thread. It names no tensor, so headers can be read with it.
pub(crate) fn read(store: &Store<'_>, range: Range<u64>) -> Result<Vec<u8>> {
    let mut bytes = vec![0; (range.end - range.start) as usize];
    let options = Options::new().threads(1);
    let mut worker = Worker::new(&options);
    for mut batch in
        Plan::new(vec![Request { store, start: range.start, target: &mut bytes[..] }], &options, STAGING, 0)
    {
        worker.fill(&mut batch, |store, error, _| error.in_file(&store.name))?;
    }
    Ok(bytes)
}

/// Decodes all of a store, and hands over its chunks in any order.
pub(crate) fn for_each_chunk(
    store: &Store<'_>,
    options: &Options,
    take: impl Fn(&Entry, &[u8]) -> Result<()> + Sync,
) -> Result<()> {
    let plan =
        Plan::new(vec![Request { store, start: 0, target: store.len() as usize }], options, STAGING, 0);
    workers::run(plan.pace.threads, plan, |batches| {
        let mut worker = Worker::new(options);
        for batch in batches {
            worker.stage(&batch)?;
            for item in &batch.items {
                take(
                    &item.entry,
                    worker.decode(store, item).map_err(|error| store.blame(error, item.position()))?,
                )?;
            }
            options.progress.advance(batch.output)?;
        }
        Ok(())
    })
}

struct Worker<'o> {
    options: &'o Options,
    base: Base,
    staging: Vec<u8>,
    chunk: Vec<u8>,
}

/// The first `len` bytes of a buffer, which grows if it must.
pub(crate) fn room(buffer: &mut Vec<u8>, len: usize) -> &mut [u8] {
    buffer.resize(len.max(buffer.len()), 0);
    &mut buffer[..len]
}

/// `base` says whether `out` holds the chunk's base.
fn decode(
    store: &Store<'_>,
    entry: &Entry,
    payload: &[u8],
    (out, base): (&mut [u8], Base),
    options: &Options,
) -> Result<()> {
    let base = match base::needs(store, entry.start..entry.end()).next() {
        Some(_) if base == Base::InTargets => out.to_vec(),
        Some(need) => need.read(options)?,
        None => Vec::new(),
    };
    entry.codec.decode_over(options.isa, payload, &base, out)
}

impl<'o> Worker<'o> {
    fn new(options: &'o Options) -> Self {
        Self { options, base: Base::InOptions, staging: Vec::new(), chunk: Vec::new() }
    }

    fn stage<T>(&mut self, batch: &Batch<'_, T>) -> Result<()> {
        batch.read_more(room(&mut self.staging, batch.staged), 0..batch.staged).map(drop)
    }

    fn decode<T>(&mut self, store: &Store<'_>, item: &Item<T>) -> Result<&[u8]> {
        let payload = payload(store, item, &self.staging)?;
        if item.entry.codec == ChunkCodec::Stored {
            return Ok(payload);
        }
        let chunk = room(&mut self.chunk, item.entry.len as usize);
        decode(store, &item.entry, payload, (chunk, Base::InOptions), self.options)?;
        Ok(chunk)
    }

    fn fill<'a>(
        &mut self,
        batch: &mut Batch<'a, &mut [u8]>,
        blame: impl Fn(&Store<'a>, crate::Error, u64) -> crate::Error,
    ) -> Result<()> {
        let store = batch.store;
        if store.index.is_none()
            && !store.is_distant()
            && batch.items.iter().map(|item| item.pieces.len()).sum::<usize>() <= 2
        {
            // One or two pieces of a plain file need no staging.
            let mut pieces = batch
                .items
                .iter_mut()
                .flat_map(|item| item.pieces.iter_mut().map(|piece| (item.entry.start, piece)));
            return pieces.try_for_each(|(start, (at, target))| store.read_at(start + *at as u64, target));
        }
        self.stage(batch)?;
        for item in &mut batch.items {
            self.fill_item(store, item).map_err(|error| blame(store, error, item.position()))?;
        }
        Ok(())
    }

    fn fill_item(&mut self, store: &Store<'_>, item: &mut Item<&mut [u8]>) -> Result<()> {
        let len = item.entry.len as usize;
        let is_direct = item.pieces.len() == 1 || self.base == Base::InTargets;
        let is_filled = |target: &[u8]| is_direct && target.len() == len;
        if item.pieces.iter().any(|(_, target)| is_filled(target)) {
            let payload = payload(store, item, &self.staging)?;
            for (_, target) in item.pieces.iter_mut().filter(|(_, target)| is_filled(target)) {
                decode(store, &item.entry, payload, (target, self.base), self.options)?;
            }
        }
        if item.pieces.iter().all(|(_, target)| is_filled(target)) {
            return Ok(());
        }
        let chunk = self.decode(store, item)?;
        for (at, target) in &mut item.pieces {
            target.copy_from_slice(&chunk[*at..][..target.len()]);
        }
        Ok(())
    }
}
