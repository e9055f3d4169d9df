//! Parsed payloads, and the device memory that they change.

use bytemuck::{Pod, Zeroable};
use weightpack_rans::sparse::{CLASSES, Changes};

use super::Values;
use crate::{DeviceSlice, Gpu, Result};

/// One warp's work.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub(super) struct Task {
    base: u64,
    /// What the changes should give, where they are only confirmed.
    pub(super) expected: u64,
    values: Values,
    /// The payload's offset in the input.
    payload: u32,
    /// Where each class's two streams start in the payload.
    starts: [[u32; 2]; CLASSES],
    end: u32,
}

impl Task {
    /// The kernel reads aligned words, so the payload must start at one.
    pub(super) fn new(changes: &Changes<'_>, offset: usize, base: DeviceSlice<'_>) -> Self {
        assert!(offset.is_multiple_of(4), "a payload must be aligned");
        let streams = changes.streams();
        Self {
            base: base.address(),
            expected: 0,
            values: Values::new(changes.layout(), base.len()),
            payload: u32::try_from(offset).expect("the input is under 4 GiB"),
            starts: streams
                .each_ref()
                .map(|streams| [streams.main.start as u32, streams.second.start as u32]),
            end: streams[CLASSES - 1].second.end as u32,
        }
    }
}

/// Payloads in one input buffer, and the chunks that hold their bases. Those may have any alignment.
#[derive(Debug)]
pub struct Batch<'a> {
    pub(super) gpu: &'a Gpu,
    pub(super) tasks: Vec<Task>,
    pub(super) input_len: usize,
}

impl<'a> Batch<'a> {
    /// What a chunk's plan takes, beside its payload.
    pub const PLAN_LEN: usize = size_of::<Task>();

    /// An empty batch.
    pub fn new(gpu: &'a Gpu) -> Self {
        Self { gpu, tasks: Vec::new(), input_len: 0 }
    }

    /// Whether it would change nothing.
    pub fn is_empty(&self) -> bool {
        self.tasks.is_empty()
    }

    /// Adds the changes whose payload is at `offset` in the input, for the whole chunk in `target`.
    ///
    /// # Panics
    ///
    /// If the offset is no multiple of 4, or the target has over 1 MiB or no whole number of values.
    pub fn add(&mut self, changes: &Changes<'_>, offset: usize, target: DeviceSlice<'a>) -> Result<()> {
        self.gpu.expect_same(target.gpu)?;
        if !changes.is_unchanged() {
            let task = Task::new(changes, offset, target);
            self.input_len = self.input_len.max((offset + task.end as usize).next_multiple_of(4));
            self.tasks.push(task);
        }
        Ok(())
    }
}
