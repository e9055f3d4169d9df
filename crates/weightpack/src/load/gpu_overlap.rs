//! Loading a difference and its base in one pass. Each thread sends the base of a batch's deltas just before the batch,
//! so the bus carries one file while cores and kernels work on the other.
//!
//! The GPU takes each base's digest between the two, and the host compares them all at the end.

use std::collections::HashMap;

use weightpack_cuda::DeviceSlice;
use weightpack_cuda::sums::DigestTable;

use super::gpu_worker::Worker;
use super::plan::{Batch, Plan};
use super::route::Request;
use crate::archive::ChunkCodec;
use crate::checkpoint::base::{BaseBytes, BaseRef, base_refs};
use crate::error::InFile;
use crate::{GpuLoader, Options, Result, Stats};

/// A whole delta chunk, where its base is, and the target of both.
pub(super) struct Pair<'a> {
    pub(super) base_ref: BaseRef<'a>,
    pub(super) base: BaseBytes<'a>,
    pub(super) target: DeviceSlice<'a>,
}

impl Pair<'_> {
    /// Whether its base can wait for its batch. A batch of sparse chunks has too much base for one thread, a server is
    /// best asked for long ranges, and a base that is a difference itself needs its own base first.
    pub(super) fn can_overlap(&self) -> bool {
        let BaseBytes { store, start, .. } = self.base;
        self.base_ref.entry().codec == ChunkCodec::Filtered
            && !self.base_ref.store.is_remote()
            && !store.is_remote()
            && base_refs(store, start..start + self.target.len() as u64).next().is_none()
    }
}

/// The bases that a load's batches still need.
pub(super) struct Overlap<'a> {
    pairs: Vec<Pair<'a>>,
    /// Each pair's number, by the address of its target.
    numbers: HashMap<u64, usize>,
    digests: DigestTable<'a>,
}

impl<'a> Overlap<'a> {
    pub(super) fn new(loader: &'a GpuLoader, pairs: Vec<Pair<'a>>, options: &Options) -> Result<Self> {
        let targets = Vec::from_iter(pairs.iter().map(|pair| pair.target));
        options.progress.expect(targets.iter().map(|target| target.len() as u64).sum());
        Ok(Self {
            pairs,
            numbers: targets.iter().map(|target| target.address()).zip(0..).collect(),
            digests: loader.sums()?.digest_table(&targets)?,
        })
    }

    /// Sends the base that a batch needs, and then the batch. It returns what was read of the base.
    pub(super) fn send(
        &self,
        worker: &mut Worker<'a>,
        batch: &Batch<'a, DeviceSlice<'a>>,
        options: &Options,
    ) -> Result<Stats> {
        let targets = batch.items.iter().flat_map(|item| &item.pieces).map(|(_, target)| target.address());
        let numbers = Vec::from_iter(targets.filter_map(|address| self.numbers.get(&address).copied()));
        let requests = numbers.iter().map(|&number| {
            let Pair { base: BaseBytes { store, start, .. }, target, .. } = self.pairs[number];
            Request { store, start, target }
        });
        let mut stats = Stats::default();
        for of_base in Plan::within_gpu_load(requests.collect()) {
            worker.send(&of_base).in_file(&of_base.store.name)?;
            stats.bytes_in += of_base.stats().bytes_in;
            options.progress.advance(of_base.output)?;
        }
        worker.send_after(batch, &|stream| {
            for neighbours in numbers.chunk_by(|&number, &next| number + 1 == next) {
                self.digests.queue(neighbours[0]..neighbours[0] + neighbours.len(), stream)?;
            }
            Ok(())
        })?;
        Ok(stats)
    }

    /// Fails unless each delta met the right base. All workers must have finished.
    pub(super) fn confirm(self) -> Result<()> {
        let digests = self.digests.read()?;
        self.pairs.iter().zip(digests).try_for_each(|(pair, digest)| pair.base_ref.confirm(digest))
    }
}
