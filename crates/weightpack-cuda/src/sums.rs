//! Sums over runs of device memory: a chunk's checksum, the digest of a stretch of a base, and a count of repeats.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use bytemuck::{Pod, Zeroable};
use twox_hash::XxHash3_64;

use crate::module::{Grid, Kernel, Module, assembled};
use crate::staging::Staging;
use crate::{DeviceSlice, Gpu, Result, Stream};

/// The threads that take one sum, as in the kernels' source.
const THREADS: u32 = 512;
/// XXH3 is another function for runs up to this length, which the host takes.
const MAX_SHORT_LEN: usize = 240;
/// The first table has room for this many, so that it seldom needs to grow.
const USUAL_RUNS: usize = 16 << 10;

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub(crate) struct Run {
    address: u64,
    len: u64,
    sum: u64,
}

impl Run {
    pub(crate) fn of(bytes: DeviceSlice<'_>) -> Self {
        assert!(bytes.len() < 1 << 31, "a run is too long");
        Self { address: bytes.address(), len: bytes.len() as u64, sum: 0 }
    }

    /// The share of a sample of the words that repeat an earlier one.
    pub(crate) fn repeated_share(self) -> f32 {
        self.sum as f32 / (self.len / 128).max(1) as f32
    }

    /// The checksum that was queued for these bytes, which nothing may be writing to.
    pub(crate) fn checksum(self, bytes: DeviceSlice<'_>) -> Result<u64> {
        if bytes.len() <= MAX_SHORT_LEN { Ok(XxHash3_64::oneshot(&bytes.to_vec()?)) } else { Ok(self.sum) }
    }
}

/// The kernels, loaded on one GPU.
#[derive(Debug)]
pub struct Sums {
    checksums: Kernel,
    digests: Kernel,
    repeats: Kernel,
    /// Kept from one table of digests to the next.
    staging: Mutex<Option<Staging>>,
}

impl Sums {
    /// Loads the kernels.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let module = Module::load_assembled(gpu, assembled!("sums"))?;
        Ok(Self {
            checksums: module.kernel(c"take_checksums")?,
            digests: module.kernel(c"take_digests")?,
            repeats: module.kernel(c"count_repeats")?,
            staging: Mutex::default(),
        })
    }

    /// Takes the [`digest`](weightpack_rans::filter::digest) of each run after the stream's work, and waits.
    ///
    /// # Panics
    ///
    /// If a run has 2 GiB or more.
    pub fn digests(&self, runs: &[DeviceSlice<'_>], stream: &Stream) -> Result<Vec<u64>> {
        let table = self.digest_table(runs)?;
        table.queue(0..runs.len(), stream)?;
        stream.synchronize()?;
        table.read()
    }

    /// Makes ready to take the digests of runs, each at a time of its own.
    ///
    /// # Panics
    ///
    /// If a run has 2 GiB or more.
    pub fn digest_table<'a>(&'a self, runs: &[DeviceSlice<'a>]) -> Result<DigestTable<'a>> {
        let gpu = self.digests.gpu();
        runs.iter().try_for_each(|run| gpu.expect_same(run.gpu))?;
        let len = runs.len().max(USUAL_RUNS).next_power_of_two() * size_of::<Run>();
        let kept = self.staging.lock().unwrap_or_else(PoisonError::into_inner).take();
        let mut staging = kept.filter(|kept| kept.len() >= len).map_or_else(|| Staging::new(gpu, len), Ok)?;
        let place = staging.write(0, &Vec::from_iter(runs.iter().copied().map(Run::of)))?;
        staging.send(place.clone())?;
        staging.stream().synchronize()?;
        Ok(DigestTable { sums: self, staging, place })
    }

    /// # Safety
    ///
    /// The table holds [`Run`]s. It and their bytes must stay until the kernel ends.
    pub(crate) unsafe fn queue_checksums(&self, stream: &Stream, table: DeviceSlice<'_>) -> Result<()> {
        // SAFETY: the caller's duty.
        unsafe { self.checksums.launch(stream, grid(table), [table.address()]) }
    }

    /// # Safety
    ///
    /// As for [`Sums::queue_checksums`], and each run is empty or aligned to 8 bytes.
    pub(crate) unsafe fn queue_repeats(&self, stream: &Stream, table: DeviceSlice<'_>) -> Result<()> {
        // SAFETY: the caller's duty.
        unsafe { self.repeats.launch(stream, grid(table), [table.address()]) }
    }
}

/// Runs of device memory, and a place for the digest of each.
#[derive(Debug)]
pub struct DigestTable<'a> {
    sums: &'a Sums,
    staging: Staging,
    place: Range<usize>,
}

impl DigestTable<'_> {
    /// Takes the digests of the runs with these numbers after the stream's work. Each may be queued once.
    ///
    /// # Panics
    ///
    /// If there are no such runs.
    pub fn queue(&self, numbers: Range<usize>, stream: &Stream) -> Result<()> {
        let lines = numbers.start * size_of::<Run>()..numbers.end * size_of::<Run>();
        let lines = self.staging.on_device(self.place.clone()).slice(lines);
        // SAFETY: the table borrows the runs, and the driver frees its memory only once all streams are idle.
        unsafe { self.sums.digests.launch(stream, grid(lines), [lines.address()]) }
    }

    /// The digests. Wait for the streams that took them first.
    pub fn read(mut self) -> Result<Vec<u64>> {
        self.staging.receive(self.place.clone())?;
        let digests = Vec::from_iter(self.staging.read::<Run>(self.place)?.iter().map(|run| run.sum));
        *self.sums.staging.lock().unwrap_or_else(PoisonError::into_inner) = Some(self.staging);
        Ok(digests)
    }
}

fn grid(table: DeviceSlice<'_>) -> Grid {
    Grid { blocks: (table.len() / size_of::<Run>()) as u32, threads: THREADS, shared: 0 }
}
