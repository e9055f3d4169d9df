//! The sparse codec on the GPU. One warp takes a chunk, and each of its lanes one class.
//!
//! The host parses payloads into a [`Batch`], which a [`Decoder`] applies to their bases in place. An [`Encoder`] goes
//! the other way, and gives the same bytes as the CPU's.
#![allow(unsafe_code)]

mod batch;
mod encoder;
mod lists;

pub use batch::Batch;
use bytemuck::{Pod, Zeroable};
pub use encoder::{Confirmation, Encoded, Encoder, Versions, Workspace};
use weightpack_rans::sparse::Layout;

use crate::module::{Grid, Kernel, Module, assembled};
use crate::{Gpu, Result, rans};

/// Warps in a block, as in the kernels' source.
const WARPS: u32 = 4;
/// The format's longest chunk. The kernels count its bits in 32.
const MAX_CHUNK_LEN: usize = 1 << 20;

/// What the kernels know of a chunk's values.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct Values {
    len: u32,
    width: u8,
    class_shift: u8,
    class_bits: u8,
    unused: u8,
}

impl Values {
    fn new(layout: Layout, len: usize) -> Self {
        assert!(len <= MAX_CHUNK_LEN && len.is_multiple_of(layout.width()), "the values must fit a chunk");
        Self {
            len: len as u32,
            width: layout.width() as u8,
            class_shift: layout.class_shift() as u8,
            class_bits: layout.class_mask().count_ones() as u8,
            unused: 0,
        }
    }
}

fn grid(chunks: usize) -> Grid {
    Grid { blocks: (chunks as u32).div_ceil(WARPS), threads: 32 * WARPS, shared: 0 }
}

/// The decode kernels, loaded on one GPU.
#[derive(Clone, Debug)]
pub struct Decoder {
    apply: Kernel,
    confirm: Kernel,
}

impl Decoder {
    /// Loads the kernels.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let module = Module::load_assembled(gpu, assembled!("sparse_decode"))?;
        Ok(Self { apply: module.kernel(c"sparse_apply")?, confirm: module.kernel(c"sparse_confirm")? })
    }

    /// Puts a batch's plan in a slot's input, after the first `used` bytes, which hold its payloads. It then travels with
    /// `companion`. Once that has been submitted, [`Staged::apply`] queues the changes.
    ///
    /// # Panics
    ///
    /// If the slot lacks [`Batch::PLAN_LEN`] bytes for each chunk.
    pub fn stage<'a>(
        &'a self,
        batch: &'a Batch<'a>,
        slot: &mut rans::Slot,
        companion: &mut rans::Batch<'_>,
        used: usize,
    ) -> Result<Staged<'a>> {
        self.apply.gpu().expect_same(batch.gpu)?;
        assert!(batch.input_len <= used, "a payload lies past the input");
        let plan: &[u8] = bytemuck::cast_slice(&batch.tasks);
        let at = used.next_multiple_of(8);
        slot.input(at..at + plan.len())?.copy_from_slice(plan);
        companion.claim_input(0, at + plan.len());
        Ok(Staged { kernel: &self.apply, batch, input: slot.input_address(), plan: at..at + plan.len() })
    }
}

/// A batch whose plan is in a slot.
#[derive(Debug)]
pub struct Staged<'a> {
    kernel: &'a Kernel,
    batch: &'a Batch<'a>,
    input: u64,
    plan: std::ops::Range<usize>,
}

impl Staged<'_> {
    /// How much of the slot's input is in use.
    pub fn used(&self) -> usize {
        self.plan.end
    }

    /// Queues the changes on the slot's stream.
    ///
    /// # Panics
    ///
    /// If it is another slot, or the plan has not been sent.
    pub fn apply(self, slot: &rans::Slot) -> Result<()> {
        assert!(slot.input_address() == self.input && slot.sent() >= self.plan.end, "the plan was not sent");
        let count = self.batch.tasks.len();
        let arguments = [self.input, self.input + self.plan.start as u64, count as u64];
        // SAFETY: the slot waits for its stream before it changes its input, the batch borrows the targets, and no
        // byte of a payload can move an access out of its streams or its chunk.
        unsafe { self.kernel.launch(slot.stream(), grid(count), arguments) }
    }
}
