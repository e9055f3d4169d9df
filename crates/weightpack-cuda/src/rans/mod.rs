//! The tensor codec on the GPU.
//!
//! The host parses chunks and lists in a [`Batch`] where their bytes belong. One launch then decodes the whole
//! batch, usually through a [`Slot`]. An [`Encoder`] goes the other way.
#![allow(unsafe_code)]

mod batch;
mod bounce;
mod confirming;
mod encoder;
mod plan;
mod slot;

pub use batch::Batch;
pub use bounce::Bounce;
pub use confirming::{Confirmed, ConfirmingEncoder, ConfirmingSlot};
pub use encoder::{EncodeSlot, Encoder, Payload, SourceChecksum};
pub(crate) use plan::{Launch, Plan, Task};
pub use slot::Slot;

use crate::module::{Grid, Kernel, Module, assembled};
use crate::{Gpu, Result, Stream};

/// Warps in a block, as in the kernel's source.
const WARPS: u32 = 4;
/// The warps of the kernel for few tasks that a multiprocessor holds at once.
const FEW_WARPS: u32 = 16;

/// The decode kernel, loaded on one GPU.
#[derive(Clone, Debug)]
pub struct Decoder {
    kernel: Kernel,
    /// For a launch whose tasks all run at once. It gets through each sooner, with more instructions.
    for_few: Kernel,
    check: Kernel,
    fetch: Kernel,
}

impl Decoder {
    /// Loads the kernel.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let module = Module::load_assembled(gpu, assembled!("rans_decode"))?;
        Ok(Self {
            kernel: module.kernel(c"rans_decode")?,
            for_few: module.kernel(c"rans_decode_few")?,
            check: module.kernel(c"rans_check")?,
            fetch: module.kernel(c"fetch_from_host")?,
        })
    }

    /// The GPU that it runs on.
    pub fn gpu(&self) -> &Gpu {
        self.kernel.gpu()
    }

    /// Makes a slot that takes `len` bytes on the device, and at most as many of pinned memory. Of those,
    /// [`Slot::RESERVED`] are not for input.
    ///
    /// # Panics
    ///
    /// If that leaves none.
    pub fn slot(&self, len: usize) -> Result<Slot> {
        Slot::new(self, len)
    }

    /// Decodes a batch whose input is in ordinary memory, waits, and returns the numbers of the chunks that proved
    /// damaged. Unlike a slot's, the device's copy ends where the input does, so a sanitizer sees any read past it.
    ///
    /// # Panics
    ///
    /// If the batch refers to more input than there is, or has checks.
    pub fn decode_once(&self, input: &[u8], batch: &Batch<'_>) -> Result<Vec<usize>> {
        let gpu = self.gpu();
        gpu.expect_same(batch.gpu)?;
        assert!(batch.checks.is_empty(), "only a slot takes checksums");
        let input = gpu.upload(&input[..batch.plan.input_len])?;
        let plan = gpu.upload(&batch.plan.bytes().concat())?;
        let failed = gpu.upload(&vec![0; batch.plan.chunks])?;
        let launch = batch.launch(input.address(), plan.address(), failed.address());
        // SAFETY: all three live until the flags have been read, which waits for the kernel.
        unsafe { self.launch(&gpu.default_stream(), &launch) }?;
        Ok(failures(&failed.to_vec()?))
    }

    /// # Safety
    ///
    /// The addresses must hold a batch's input, its plan and a byte for each chunk, until the kernel ends.
    pub(crate) unsafe fn launch(&self, stream: &Stream, launch: &Launch) -> Result<()> {
        let Launch { input, tables, tasks, count, failed, origin } = *launch;
        let arguments = [input, tables, tasks, count.into(), failed, origin];
        let grid = Grid { blocks: count.div_ceil(WARPS), threads: 32 * WARPS, shared: 0 };
        let is_few = count <= self.gpu().info().multiprocessors * FEW_WARPS;
        let kernel = if is_few { &self.for_few } else { &self.kernel };
        // SAFETY: the caller's duty, and a batch's tasks stay within its input and its targets.
        unsafe { kernel.launch(stream, grid, arguments) }
    }
}

fn failures(flags: &[u8]) -> Vec<usize> {
    (0..flags.len()).filter(|&chunk| flags[chunk] != 0).collect()
}
