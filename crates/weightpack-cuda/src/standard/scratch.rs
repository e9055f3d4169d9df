//! The device memory that calls use for themselves.

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::{DeviceBuffer, DeviceSlice, Gpu, PinnedBuffer, Result};

/// What each part of an arena is aligned to.
pub(super) const ALIGNMENT: usize = 256;
/// Room for the padding of all the parts of one arena, and for its records of fixed size.
const RESERVE: usize = 32 * ALIGNMENT;

/// How one call's scratch is shared among its arenas.
#[derive(Clone, Copy, Debug)]
pub(super) struct Budget {
    /// The caller's cap. Without one, an item that cannot be split may make `staging` pass its share.
    pub limit: Option<usize>,
    pub records: usize,
    pub staging: usize,
    pub work: usize,
}

impl Budget {
    pub const DEFAULT: Self = Self { limit: None, records: 16 << 20, staging: 256 << 20, work: 1 << 30 };

    pub fn capped(limit: usize) -> Self {
        // Kernels count sequences and blocks in 32 bits.
        let part = limit.min(u32::MAX as usize) / 16;
        Self { limit: Some(limit), records: part, staging: limit / 16 * 7, work: 8 * part }
    }

    /// What is left of a share for parts of variable size.
    pub fn usable(share: usize) -> usize {
        share - RESERVE
    }
}

/// A buffer that grows, and is cut up anew for each use.
#[derive(Debug, Default)]
pub(super) struct Arena(Option<DeviceBuffer>);

impl Arena {
    fn len(&self) -> usize {
        self.0.as_ref().map_or(0, DeviceBuffer::len)
    }

    /// Parts of these lengths. The arena grows with some room to spare, as far as `share` allows.
    pub fn carve<const N: usize>(
        &mut self,
        gpu: &Gpu,
        lens: [usize; N],
        share: usize,
    ) -> Result<[DeviceSlice<'_>; N]> {
        let mut end = 0usize;
        let ranges = lens.map(|len| {
            let start = end.next_multiple_of(ALIGNMENT);
            end = start + len;
            start..end
        });
        // An outgrown buffer is freed before its successor is made.
        let buffer = match self.0.take().filter(|buffer| buffer.len() >= end) {
            Some(buffer) => buffer,
            None => gpu.allocate((end + end / 8).next_multiple_of(1 << 16).min(share).max(end))?,
        };
        let buffer = &*self.0.insert(buffer);
        Ok(ranges.map(|range| buffer.slice(range)))
    }
}

/// The memory of one call.
#[derive(Debug, Default)]
pub(super) struct Scratch {
    /// What the host and the kernels tell each other.
    pub records: Arena,
    /// Device copies of host inputs and outputs.
    pub staging: Arena,
    /// What kernels pass to each other.
    pub work: Arena,
    /// For reading long frames back to check them.
    pub pinned: Vec<PinnedBuffer>,
}

impl Scratch {
    fn trim(&mut self, budget: Budget) {
        let shares = [budget.records, budget.staging, budget.work];
        for (arena, share) in [&mut self.records, &mut self.staging, &mut self.work].into_iter().zip(shares) {
            arena.0.take_if(|buffer| buffer.len() > share);
        }
    }
}

/// The scratch that no call is using. There is as much as the most calls that have run at once.
#[derive(Debug, Default)]
pub(super) struct Pool(Mutex<Vec<Scratch>>);

impl Pool {
    fn idle(&self) -> MutexGuard<'_, Vec<Scratch>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn take(&self, budget: Budget) -> Scratch {
        let mut scratch = self.idle().pop().unwrap_or_default();
        scratch.trim(budget);
        scratch
    }

    pub fn put_back(&self, mut scratch: Scratch, budget: Budget) {
        scratch.trim(budget);
        self.idle().push(scratch);
    }

    pub fn len(&self) -> usize {
        self.idle()
            .iter()
            .map(|scratch| scratch.records.len() + scratch.staging.len() + scratch.work.len())
            .sum()
    }

    pub fn clear(&self) {
        self.idle().clear();
    }
}
