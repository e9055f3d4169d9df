//! The tensor codec on the GPU.
//!
//! The host parses chunks and lists in a [`Batch`] where their bytes belong. One launch then decodes the whole
//! batch, usually through a [`Slot`]. An [`Encoder`] goes the other way.
#![allow(unsafe_code)]

mod batch;
mod confirming;
mod encoder;
mod plan;

pub use batch::Batch;
pub use confirming::{Confirmed, ConfirmingEncoder, ConfirmingSlot};
pub use encoder::{EncodeSlot, Encoder, Payload, SourceChecksum};
pub(crate) use plan::{Launch, Plan, Task};

use crate::module::{Grid, Kernel, Module, assembled};
use crate::{DeviceBuffer, Gpu, PinnedBuffer, Result, Stream};

/// Warps in a block, as in the kernel's source.
const WARPS: u32 = 4;
/// The warps of the kernel for few tasks that a multiprocessor holds at once.
const FEW_WARPS: u32 = 16;
/// The threads that take one checksum.
const HASHERS: u32 = 512;

/// The decode kernel, loaded on one GPU.
#[derive(Clone, Debug)]
pub struct Decoder {
    kernel: Kernel,
    /// For a launch whose tasks all run at once. It gets through each sooner, with more instructions.
    for_few: Kernel,
    check: Kernel,
}

impl Decoder {
    /// Loads the kernel.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let module = Module::load_assembled(gpu, assembled!("rans_decode"))?;
        Ok(Self {
            kernel: module.kernel(c"rans_decode")?,
            for_few: module.kernel(c"rans_decode_few")?,
            check: module.kernel(c"rans_check")?,
        })
    }

    /// The GPU that it runs on.
    pub fn gpu(&self) -> &Gpu {
        self.kernel.gpu()
    }

    /// Makes a slot that takes `len` bytes of pinned memory and as many on the device. Of those,
    /// [`Slot::RESERVED`] are not for input.
    ///
    /// # Panics
    ///
    /// If that leaves none.
    pub fn slot(&self, len: usize) -> Result<Slot> {
        assert!(len > Slot::RESERVED, "a slot needs room for input");
        let (host, device) = (self.gpu().allocate_pinned(len)?, self.gpu().allocate(len)?);
        Ok(Slot { decoder: self.clone(), host, device, long_plan: None, chunks: 0, sent: 0 })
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

/// Pinned memory, its twin on the device and a stream: one batch's way to the GPU.
#[derive(Debug)]
pub struct Slot {
    decoder: Decoder,
    /// The input, then its plan, and at the very end a flag for the checksums and one for each chunk, which the
    /// kernels set in place.
    host: PinnedBuffer,
    device: DeviceBuffer,
    /// A plan that did not fit after its input.
    long_plan: Option<DeviceBuffer>,
    /// The number of chunks in flight.
    chunks: usize,
    /// How much of the input has been sent since it was last written to.
    sent: usize,
}

impl Slot {
    /// The bytes that a slot keeps for itself.
    pub const RESERVED: usize = 64 << 10;
    /// The most coded chunks in one batch.
    pub const MAX_CHUNKS: usize = 1024;

    /// The stream that copies and decodes.
    pub fn stream(&self) -> &Stream {
        self.host.stream()
    }

    /// Waits for the batch in flight, and returns the numbers of its chunks that proved damaged.
    pub fn finish(&mut self) -> Result<Vec<usize>> {
        let chunks = std::mem::take(&mut self.chunks);
        let flags = &mut self.host.bytes()?[self.device.len() - Self::MAX_CHUNKS..][..chunks];
        let failures = failures(flags);
        flags.fill(0);
        self.long_plan = None;
        Ok(failures)
    }

    /// Waits for the last batch, and says whether it passed all its [checks](Batch::add_check).
    pub fn has_right_checksums(&mut self) -> Result<bool> {
        let flag = self.flags_start();
        Ok(self.host.bytes()?[flag] == 0)
    }

    fn flags_start(&self) -> usize {
        self.device.len() - Self::MAX_CHUNKS - 1
    }

    /// Where the next batch's input goes. Call [`Slot::finish`] first.
    pub fn input(&mut self) -> Result<&mut [u8]> {
        self.sent = 0;
        Ok(&mut self.host.bytes()?[..self.device.len() - Self::RESERVED])
    }

    pub(crate) fn sent(&self) -> usize {
        self.sent
    }

    /// Where the input lands on the device.
    pub(crate) fn input_address(&self) -> u64 {
        self.device.address()
    }

    /// Queues the copy and the decoding of a batch whose input is in place.
    ///
    /// # Panics
    ///
    /// If the last batch was not finished, or this one has more input or chunks than a slot holds.
    pub fn submit(&mut self, batch: &Batch<'_>) -> Result<()> {
        self.decoder.gpu().expect_same(batch.gpu)?;
        assert_eq!(self.chunks, 0, "the last batch was not finished");
        assert!(
            batch.plan.input_len <= self.input()?.len() && batch.plan.chunks <= Self::MAX_CHUNKS,
            "the batch is too large"
        );
        let flags_start = self.flags_start();
        self.host.bytes()?[flags_start] = 0;
        let mut end = batch.plan.input_len.next_multiple_of(32);
        let [tables, tasks] = batch.plan.bytes();
        let plan = [tables, tasks, bytemuck::cast_slice(&batch.checks)];
        let plan_address = if end + plan.iter().map(|bytes| bytes.len()).sum::<usize>() <= flags_start {
            let address = self.device.address() + end as u64;
            for bytes in plan {
                self.host.bytes()?[end..][..bytes.len()].copy_from_slice(bytes);
                end += bytes.len();
            }
            address
        } else {
            self.long_plan.insert(self.decoder.gpu().upload(&plan.concat())?).address()
        };
        self.host.send(0, self.device.slice(..end))?;
        let (input, flags) = (self.device.address(), self.host.lend_to_kernels()? + flags_start as u64);
        let checks = plan_address + (tables.len() + tasks.len()) as u64;
        let checking = Grid { blocks: batch.checks.len() as u32, threads: HASHERS, shared: 0 };
        self.chunks = batch.plan.chunks;
        self.sent = batch.plan.input_len;
        // SAFETY: the slot owns all three, and waits for its stream before it changes or frees them. The reserve
        // follows the input, so the word after each checked range can be read.
        unsafe {
            self.decoder.launch(self.stream(), &batch.launch(input, plan_address, flags + 1))?;
            self.decoder.check.launch(self.stream(), checking, [input, checks, flags])
        }
    }
}
