//! One batch's way to the GPU.

use std::ops::Range;

use super::bounce::{self, Bounce, Signal, VECTOR_LEN};
use super::{Batch, Decoder, failures};
use crate::module::Grid;
use crate::{DeviceBuffer, Event, PinnedBuffer, Result, Stream};

/// The threads that take one checksum.
const HASHERS: u32 = 512;
/// The pinned memory that a slot starts with. It holds the plans of a batch whose input comes in pieces.
const FIRST_HOST_LEN: usize = 256 << 10;
/// One for the checksums, and one for each chunk.
const FLAGS_LEN: usize = 1 + Slot::MAX_CHUNKS;

/// Device memory for a batch's input and plan, pinned memory for what of those comes through no [`Bounce`], and a stream.
#[derive(Debug)]
pub struct Slot {
    decoder: Decoder,
    /// The input from `bounced` on, then its plan, and at the very end the flags, which the kernels set in place.
    host: PinnedBuffer,
    device: DeviceBuffer,
    /// For another slot's work that this one follows.
    mark: Event,
    /// A plan that did not fit after its input.
    long_plan: Option<DeviceBuffer>,
    /// How much of this batch's input has come in pieces.
    bounced: usize,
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

    pub(super) fn new(decoder: &Decoder, len: usize) -> Result<Self> {
        assert!(len > Self::RESERVED, "a slot needs room for input");
        let gpu = decoder.gpu();
        let (host, device) = (gpu.allocate_pinned(len.min(FIRST_HOST_LEN))?, gpu.allocate(len)?);
        let mark = gpu.new_mark()?;
        Ok(Self {
            decoder: decoder.clone(),
            host,
            device,
            mark,
            long_plan: None,
            bounced: 0,
            chunks: 0,
            sent: 0,
        })
    }

    /// The stream that copies and decodes.
    pub fn stream(&self) -> &Stream {
        self.host.stream()
    }

    /// Holds back work queued from now on until the other slot has done what it has so far.
    pub fn follow(&self, other: &Self) -> Result<()> {
        other.stream().mark(&self.mark)?;
        self.stream().wait(&self.mark)
    }

    /// The most input that a batch may have.
    pub fn capacity(&self) -> usize {
        self.device.len() - Self::RESERVED
    }

    /// Waits for the batch in flight, and returns the numbers of its chunks that proved damaged.
    pub fn finish(&mut self) -> Result<Vec<usize>> {
        let chunks = std::mem::take(&mut self.chunks);
        self.bounced = 0;
        let flags = &mut self.flags()?[1..][..chunks];
        let failures = failures(flags);
        flags.fill(0);
        self.long_plan = None;
        Ok(failures)
    }

    /// Waits for the last batch, and says whether it passed all its [checks](Batch::add_check).
    pub fn has_right_checksums(&mut self) -> Result<bool> {
        Ok(self.flags()?[0] == 0)
    }

    /// Waits for the last batch, and reads its input back from the device.
    pub fn received(&mut self) -> Result<Vec<u8>> {
        self.stream().synchronize()?;
        self.device.slice(..self.sent).to_vec()
    }

    fn flags(&mut self) -> Result<&mut [u8]> {
        let start = self.host.len() - FLAGS_LEN;
        Ok(&mut self.host.bytes()?[start..])
    }

    /// Where this range of the next batch's input goes. Call [`Slot::finish`] first.
    ///
    /// # Panics
    ///
    /// If it ends past the capacity, or starts before the end of a piece that was sent.
    pub fn input(&mut self, range: Range<usize>) -> Result<&mut [u8]> {
        assert!(self.bounced <= range.start && range.end <= self.capacity(), "the input has no such range");
        self.sent = 0;
        self.host_for(range)
    }

    /// The pinned bytes that stand for a range of the device's.
    fn host_for(&mut self, range: Range<usize>) -> Result<&mut [u8]> {
        let range = range.start - self.bounced..range.end - self.bounced;
        let room = self.host.len() - FLAGS_LEN;
        if range.end > room {
            let mut larger = PinnedBuffer::on(self.host.shared_stream().clone(), self.device.len())?;
            larger.bytes()?[..room].copy_from_slice(&self.host.bytes()?[..room]);
            self.host = larger;
        }
        Ok(&mut self.host.bytes()?[range])
    }

    /// Queues the copy of a bounce buffer's piece to this range of the next batch's input. Pieces come before any
    /// [other input](Slot::input).
    ///
    /// # Panics
    ///
    /// If the range does not start at a multiple of 16, or is too long for the piece or the slot.
    pub fn send_piece(&mut self, bounce: &mut Bounce, range: Range<usize>) -> Result<()> {
        assert!(range.end <= self.capacity(), "the input has no such range");
        let end = range.end.next_multiple_of(VECTOR_LEN);
        self.bounced = self.bounced.max(end);
        self.sent = 0;
        bounce.send(&self.decoder.fetch, self.host.shared_stream(), self.device.slice(range.start..end))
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
            batch.plan.input_len <= self.capacity() && batch.plan.chunks <= Self::MAX_CHUNKS,
            "the batch is too large"
        );
        let [tables, tasks] = batch.plan.bytes();
        let plan = [tables, tasks, bytemuck::cast_slice(&batch.checks)].concat();
        let plan_start = batch.plan.input_len.max(self.bounced).next_multiple_of(32);
        let plan_end = (plan_start + plan.len()).next_multiple_of(VECTOR_LEN);
        let (plan_address, end) = if plan_end <= self.device.len() - FLAGS_LEN {
            self.host_for(plan_start..plan_end)?[..plan.len()].copy_from_slice(&plan);
            (self.device.address() + plan_start as u64, plan_end)
        } else {
            (self.long_plan.insert(self.decoder.gpu().upload(&plan)?).address(), plan_start)
        };
        self.host_for(self.bounced..end)?;
        self.flags()?[0] = 0;
        let host = self.send_up_to(end)?;
        let (input, flags) = (self.device.address(), host + (self.host.len() - FLAGS_LEN) as u64);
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

    /// Queues the copy of what the pinned memory stands for, and returns the address that kernels know that memory by.
    fn send_up_to(&mut self, end: usize) -> Result<u64> {
        let (from, to) = (self.host.lend_to_kernels()?, self.device.slice(self.bounced..end));
        if self.bounced == 0 {
            self.host.send(0, to)?;
        } else {
            // Between two kernels, a third keeps the stream on one engine.
            // SAFETY: the caller has made the pinned memory long enough, and the slot waits before it changes that.
            unsafe { bounce::fetch(&self.decoder.fetch, self.stream(), from, to, Signal::default()) }?;
        }
        Ok(from)
    }
}
