//! The filters around the tensor codec, on the GPU.
//!
//! A filtered chunk's inner chunks go into a [`rans::Batch`], and the rest of it into a [`Batch`]. A second launch
//! then undoes all the filters.
#![allow(unsafe_code)]

mod batch;

use std::ops::Range;

pub use batch::Batch;

use crate::module::{Grid, Kernel, Module, assembled};
use crate::{DeviceBuffer, Gpu, Result, Stream, rans};

/// Warps in a block, as in the kernel's source.
const WARPS: u32 = 4;

/// The filters' kernel, loaded on one GPU.
#[derive(Clone, Debug)]
pub struct Filters {
    undo: Kernel,
}

impl Filters {
    /// Loads the kernel.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let module = Module::load_assembled(gpu, assembled!("filter_undo"))?;
        Ok(Self { undo: module.kernel(c"filter_undo")? })
    }

    /// As [`rans::Slot::submit`], and then undoes the filters. Their plan travels in the slot's input, after the first
    /// `used` bytes. Where it does not fit, the call waits for the work.
    pub fn submit(
        &self,
        slot: &mut rans::Slot,
        inner: &mut rans::Batch<'_>,
        batch: &Batch,
        used: usize,
    ) -> Result<()> {
        let (plan, at) = (batch.plan().concat(), used.next_multiple_of(8));
        inner.claim_input(0, used);
        let mut own: Option<DeviceBuffer> = None;
        let address = if at + plan.len() <= slot.capacity() {
            slot.input(at..at + plan.len())?.copy_from_slice(&plan);
            inner.claim_input(at, plan.len());
            slot.input_address() + at as u64
        } else {
            own.insert(self.undo.gpu().upload(&plan)?).address()
        };
        slot.submit(inner)?;
        // SAFETY: the slot waits for its stream before it changes its input, and `inner` borrows the targets.
        unsafe { self.launch(slot.stream(), batch, slot.input_address(), address) }?;
        own.map_or(Ok(()), |_plan| slot.stream().synchronize())
    }

    /// # Safety
    ///
    /// The addresses must hold the batch's input and plan until the kernel ends, and its targets must stay too.
    unsafe fn launch(&self, stream: &Stream, batch: &Batch, input: u64, plan: u64) -> Result<()> {
        let grid = Grid { blocks: batch.tasks() * batch.blocks, threads: 32 * WARPS, shared: 0 };
        // SAFETY: the caller's duty, and a batch's tasks stay within its input, its scratch and its targets.
        unsafe {
            self.undo.launch(
                stream,
                grid,
                [input, plan, plan + batch.plan()[0].len() as u64, batch.blocks.into(), 0],
            )
        }
    }

    /// Runs some of the tasks from [`Batch::add_lossy`]. The plan is the addresses of all the tasks and of the lists.
    ///
    /// # Safety
    ///
    /// The plan must stay until the kernel ends, and so must those tasks' places, counted from `origin`.
    pub(crate) unsafe fn undo_in_place(
        &self,
        stream: &Stream,
        [all, lists]: [u64; 2],
        tasks: Range<usize>,
        blocks: u32,
        origin: u64,
    ) -> Result<()> {
        let grid = Grid { blocks: tasks.len() as u32 * blocks, threads: 32 * WARPS, shared: 0 };
        let first = all + (tasks.start * size_of::<batch::Task>()) as u64;
        // SAFETY: the caller's duty, and a lossy task reads no input.
        unsafe { self.undo.launch(stream, grid, [0, first, lists, blocks.into(), origin]) }
    }
}
