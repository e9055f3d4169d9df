//! Sums over runs of device memory: a chunk's checksum, the digest of a stretch of a base, and a count of repeats.
#![allow(unsafe_code)]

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
const MAX_RUNS_AT_ONCE: usize = 16 << 10;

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
    /// Kept from one call of [`Sums::digests`] to the next.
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
        let gpu = self.digests.gpu();
        runs.iter().try_for_each(|run| gpu.expect_same(run.gpu))?;
        let kept = self.staging.lock().unwrap_or_else(PoisonError::into_inner).take();
        let mut staging = kept.map_or_else(|| Staging::new(gpu, MAX_RUNS_AT_ONCE * size_of::<Run>()), Ok)?;
        staging.stream().wait(&stream.record()?)?;
        let mut digests = Vec::with_capacity(runs.len());
        for runs in runs.chunks(MAX_RUNS_AT_ONCE) {
            let table = staging.write(0, &Vec::from_iter(runs.iter().copied().map(Run::of)))?;
            staging.send(table.clone())?;
            let on_device = staging.on_device(table.clone());
            // SAFETY: the runs are borrowed until the results have been read.
            unsafe { self.digests.launch(staging.stream(), grid(on_device), [on_device.address()]) }?;
            staging.receive(table.clone())?;
            digests.extend(staging.read::<Run>(table)?.iter().map(|run| run.sum));
        }
        *self.staging.lock().unwrap_or_else(PoisonError::into_inner) = Some(staging);
        Ok(digests)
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

fn grid(table: DeviceSlice<'_>) -> Grid {
    Grid { blocks: (table.len() / size_of::<Run>()) as u32, threads: THREADS, shared: 0 }
}
