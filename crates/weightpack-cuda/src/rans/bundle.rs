//! Whole tensors that stay compressed, and decode to any address.

use std::ops::Range;

use weightpack_rans::Chunk;
use weightpack_rans::layout::ALIGNMENT;

use super::multiply::BLOCK_LEN;
use super::plan::{Plan, Task};
use super::{Decoder, Launch};
use crate::{DeviceBuffer, DeviceSlice, PinnedBuffer, Result, Stream};

/// What PyTorch aligns tensors to. Libraries choose kernels by alignment, and so round differently with less.
const MEMBER_ALIGNMENT: usize = 512;

/// Consecutive chunks of a tensor, in host memory.
#[derive(Clone, Debug, Default)]
pub struct Run {
    /// The payloads.
    pub bytes: Vec<u8>,
    /// The chunks, in order.
    pub pieces: Vec<Piece>,
}

/// One chunk of a [`Run`].
#[derive(Clone, Debug)]
pub struct Piece {
    /// Where its payload is in the run. It starts at a multiple of 32.
    pub payload: Range<usize>,
    /// Its decoded length. A payload of that length is the bytes themselves, and a shorter one is coded.
    pub len: usize,
}

/// Where a [`Bundle`] keeps its compressed bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Home {
    /// In the GPU's memory.
    Gpu,
    /// In pinned host memory, from which they cross the bus for each decoding.
    Host,
}

#[derive(Debug)]
pub(super) struct Member {
    /// Its place in the decoded bundle.
    pub(super) place: Range<usize>,
    tasks: Range<usize>,
    /// Whether the multiplying kernel can take it.
    pub(super) is_float_blocks: bool,
}

/// The image of a bundle is its payloads, its tables and its tasks.
#[derive(Default)]
struct Image<'a> {
    runs: Vec<(usize, &'a [u8])>,
    tables_start: usize,
    plan: Plan,
    members: Vec<Member>,
}

impl<'a> Image<'a> {
    fn new(tensors: &[&'a [Run]]) -> Self {
        let (mut image, mut end) = (Self::default(), 0usize);
        for runs in tensors {
            let (start, first_task) = (end.next_multiple_of(MEMBER_ALIGNMENT), image.plan.tasks.len());
            end = runs.iter().fold(start, |at, run| image.add(run, at));
            let tasks = &image.plan.tasks[first_task..];
            let blocks = (start..end).step_by(BLOCK_LEN).map(|at| at..end.min(at + BLOCK_LEN));
            let is_float_blocks = tasks.len() == blocks.len()
                && tasks.iter().zip(blocks).all(|(task, block)| task.is_float_block(block));
            let tasks = first_task..image.plan.tasks.len();
            image.members.push(Member { place: start..end, tasks, is_float_blocks });
        }
        image
    }

    /// Adds a run that decodes from `at` on, and returns where it ends.
    fn add(&mut self, run: &'a Run, mut at: usize) -> usize {
        for Piece { payload, len } in &run.pieces {
            let (offset, payload) = (self.tables_start + payload.start, &run.bytes[payload.clone()]);
            if payload.len() == *len {
                self.plan.add_copy(offset, at as u64, *len);
            } else {
                let chunk = Chunk::parse(payload, *len).expect("a bundle's payloads must be valid");
                self.plan.add_chunk(&chunk, offset, [(0, at as u64, *len)].into_iter());
            }
            at += len;
        }
        self.runs.push((self.tables_start, &run.bytes));
        self.tables_start += run.bytes.len().next_multiple_of(ALIGNMENT);
        at
    }

    fn tasks_start(&self) -> usize {
        self.tables_start + self.plan.bytes()[0].len()
    }

    fn len(&self) -> usize {
        self.tasks_start() + self.plan.bytes()[1].len()
    }

    fn parts(&self) -> impl Iterator<Item = (usize, &[u8])> {
        let plan = [self.tables_start, self.tasks_start()].into_iter().zip(self.plan.bytes());
        self.runs.iter().copied().chain(plan).filter(|(_, bytes)| !bytes.is_empty())
    }
}

/// Tensors that one launch decodes side by side. It does not report damage, so check the payloads first.
#[derive(Debug)]
pub struct Bundle {
    pub(super) decoder: Decoder,
    /// The image unless the host has it, and then the kernel's flags. Freeing it waits for queued work, so it
    /// comes before `on_host`.
    on_device: DeviceBuffer,
    /// The image, and its address on the host.
    on_host: Option<(PinnedBuffer, usize)>,
    /// The image's address for kernels.
    address: u64,
    len: usize,
    tables_start: usize,
    tasks_start: usize,
    pub(super) members: Vec<Member>,
}

impl Bundle {
    /// The most bytes of payloads, with their padding, in one bundle.
    pub const MAX_PAYLOADS: usize = u32::MAX as usize;

    /// Copies tensors, each given as its runs, to their home.
    ///
    /// # Panics
    ///
    /// If a payload is out of place or does not parse, or they pass [`Bundle::MAX_PAYLOADS`].
    pub fn new(decoder: &Decoder, tensors: &[&[Run]], home: Home) -> Result<Self> {
        let (gpu, image) = (decoder.gpu(), Image::new(tensors));
        let (len, flags) = (image.len(), image.plan.chunks);
        let on_device = gpu.allocate(if home == Home::Gpu { len } else { 1 } + flags)?;
        let (address, on_host) = match home {
            Home::Gpu => {
                image.parts().try_for_each(|(at, part)| on_device.slice(at..at + part.len()).write(part))?;
                (on_device.address(), None)
            }
            Home::Host => {
                let mut pinned = gpu.allocate_pinned(len)?;
                let bytes = pinned.bytes()?;
                image.parts().for_each(|(at, part)| bytes[at..at + part.len()].copy_from_slice(part));
                let start = bytes.as_ptr().expose_provenance();
                (pinned.lend_to_kernels()?, Some((pinned, start)))
            }
        };
        let (decoder, tables_start, tasks_start) = (decoder.clone(), image.tables_start, image.tasks_start());
        Ok(Self {
            decoder,
            on_device,
            on_host,
            address,
            len,
            tables_start,
            tasks_start,
            members: image.members,
        })
    }

    /// What [`Bundle::stored_len`] would be for these tensors. It panics as [`Bundle::new`] does.
    pub fn measure(tensors: &[&[Run]]) -> usize {
        Image::new(tensors).len()
    }

    /// The bytes that it takes in its home.
    pub fn stored_len(&self) -> usize {
        self.len
    }

    /// Where its compressed bytes are.
    pub fn home(&self) -> Home {
        if self.on_host.is_some() { Home::Host } else { Home::Gpu }
    }

    /// Each tensor's place when all are decoded together. Each starts at a multiple of 512.
    pub fn places(&self) -> impl Iterator<Item = Range<usize>> {
        self.members.iter().map(|member| member.place.clone())
    }

    /// The end of the last place.
    pub fn decoded_len(&self) -> usize {
        self.members.last().map_or(0, |member| member.place.end)
    }

    /// Queues the decoding of one tensor. It is one launch and nothing else, so a CUDA graph can capture it.
    ///
    /// # Panics
    ///
    /// If there is no such tensor, or the target has another length.
    pub fn decode(&self, tensor: usize, to: DeviceSlice<'_>, stream: &Stream) -> Result<()> {
        let place = &self.members[tensor].place;
        assert_eq!(to.len(), place.len(), "the target must have the tensor's length");
        self.decoder.gpu().expect_same(to.gpu)?;
        let launch =
            Launch { origin: to.address().wrapping_sub(place.start as u64), ..self.launch_of(tensor) };
        // SAFETY: `self` owns the image, dropping it waits for the kernel, and these tasks write only `place`.
        unsafe { self.decoder.launch(stream, &launch) }
    }

    pub(super) fn launch_of(&self, tensor: usize) -> Launch {
        self.launch(self.address, self.members[tensor].tasks.clone())
    }

    fn launch(&self, image: u64, tasks: Range<usize>) -> Launch {
        Launch {
            input: image,
            tables: image + self.tables_start as u64,
            tasks: image + (self.tasks_start + tasks.start * size_of::<Task>()) as u64,
            count: tasks.len() as u32,
            failed: self.on_device.address() + if self.on_host.is_some() { 0 } else { self.len as u64 },
            origin: 0,
        }
    }

    /// Queues a copy of the image into `staging` if the host has it. Returns the launch that then decodes it all.
    pub(super) fn stage(&self, staging: &DeviceBuffer, stream: &Stream) -> Result<Launch> {
        let tasks = 0..self.members.last().map_or(0, |member| member.tasks.end);
        let Some((_, start)) = self.on_host else { return Ok(self.launch(self.address, tasks)) };
        let (from, to) = (std::ptr::with_exposed_provenance(start), staging.slice(..self.len));
        // SAFETY: both ranges are valid, the image never changes, and dropping either waits for the copy.
        stream.gpu.with(|driver| unsafe {
            driver.cuMemcpyHtoDAsync_v2(to.address(), from, to.len(), stream.handle)
        })?;
        Ok(self.launch(to.address(), tasks))
    }
}
