//! Chunks, and the device memory that they decode into.

use weightpack_rans::Chunk;

use super::plan::{Check, Launch, Plan};
use crate::{DeviceSlice, Gpu, Result};

/// Chunks in one input buffer, and the device memory that their bytes belong in. Targets may have any
/// alignment, and only their own bytes are written.
#[derive(Debug)]
pub struct Batch<'a> {
    pub(super) gpu: &'a Gpu,
    pub(super) plan: Plan,
    pub(super) checks: Vec<Check>,
}

impl<'a> Batch<'a> {
    /// An empty batch.
    pub fn new(gpu: &'a Gpu) -> Self {
        Self { gpu, plan: Plan::default(), checks: Vec::new() }
    }

    /// Empties the batch and keeps its memory.
    pub fn clear(&mut self) {
        self.plan.clear();
        self.checks.clear();
    }

    /// Adds a plain copy of the input's bytes from `offset` on.
    ///
    /// # Panics
    ///
    /// If the input passes 4 GiB.
    pub fn add_copy(&mut self, offset: usize, to: DeviceSlice<'a>) -> Result<()> {
        self.gpu.expect_same(to.gpu)?;
        self.plan.add_copy(offset, to.address(), to.len());
        Ok(())
    }

    /// Adds a chunk whose payload is at `offset` in the input. Each target is a position in the decoded
    /// chunk and the memory to fill from there on. Chunks are numbered from zero as they are added.
    ///
    /// # Panics
    ///
    /// If the offset is not a multiple of 32, a target passes the end of the chunk, or the input
    /// or the chunk passes 4 GiB.
    pub fn add_chunk(
        &mut self,
        chunk: &Chunk<'_>,
        offset: usize,
        targets: impl Iterator<Item = (usize, DeviceSlice<'a>)> + Clone,
    ) -> Result<()> {
        targets.clone().try_for_each(|(_, to)| self.gpu.expect_same(to.gpu))?;
        self.plan.add_chunk(chunk, offset, targets.map(|(start, to)| (start, to.address(), to.len())));
        Ok(())
    }

    /// Has a [`Slot`](super::Slot) take the XXH3-64 of a range of the input on the GPU.
    ///
    /// # Panics
    ///
    /// If the range has 240 bytes or fewer, for which the hash is another, or the input passes 4 GiB.
    pub fn add_check(&mut self, offset: usize, len: usize, checksum: u64) {
        assert!(len > 240, "the range is too short");
        self.claim_input(offset, len);
        self.checks.push(Check { offset: offset as u32, len: len as u32, checksum });
    }

    pub(crate) fn claim_input(&mut self, offset: usize, len: usize) {
        self.plan.claim_input(offset, len);
    }

    pub(super) fn launch(&self, input: u64, tables: u64, failed: u64) -> Launch {
        let tasks = tables + self.plan.bytes()[0].len() as u64;
        Launch { input, tables, tasks, count: self.plan.tasks.len() as u32, failed, origin: 0 }
    }
}
