//! Making a bundle, and decoding its tensors.

use std::ops::Range;

use once_cell::sync::OnceCell;

use super::layout::{BundleLayout, Member, Sections};
use super::runs::{ChunkRun, Run};
use crate::driver::Driver;
use crate::filter::Filters;
use crate::rans::{Decoder, Launch, Task};
use crate::{DeviceBuffer, DeviceSlice, Gpu, Home, Result, Stream};

/// The kernels that bundles need, loaded on one GPU.
#[derive(Debug)]
pub struct Bundler {
    decoder: Decoder,
    /// Loaded for the first bundle that has a lossy chunk.
    filters: OnceCell<Filters>,
}

/// Tensors that one launch decodes side by side. It does not report damage, so check the payloads first.
#[derive(Debug)]
pub struct Bundle {
    decoder: Decoder,
    memory: DeviceBuffer,
    /// The host's address for `memory`, if that is pinned memory.
    host_address: Option<usize>,
    sections: Sections,
    /// If any chunk is lossy, the kernel that finishes it.
    filters: Option<Filters>,
    /// The blocks of threads that each of that kernel's tasks needs.
    filter_blocks: u32,
    members: Vec<Member>,
}

impl Bundler {
    /// Loads the decode kernel.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        Ok(Self { decoder: Decoder::new(gpu)?, filters: OnceCell::new() })
    }

    /// Copies tensors, each given as its runs, to their home. For [`Home::Gpu`], `allocate` supplies the memory.
    /// A run that is on a GPU must be on this one.
    ///
    /// # Panics
    ///
    /// If a payload is out of place or does not parse, or they pass [`Bundle::MAX_PAYLOADS`].
    pub fn bundle(
        &self,
        tensors: &[&[Run]],
        home: Home,
        allocate: impl FnOnce(usize) -> Result<DeviceBuffer>,
    ) -> Result<Bundle> {
        let gpu = self.decoder.gpu();
        let layout = BundleLayout::new(tensors);
        let sections = layout.sections();
        let filters = if layout.filters.is_empty() { None } else { Some(self.filters()?) };
        let on_device = layout.runs.iter().filter_map(|&(at, run)| match run {
            Run::Host(_) => None,
            Run::Device(run) => Some((at, run.bytes())),
        });
        let mut host_address = None;
        let memory = match home {
            Home::Gpu => {
                let memory = allocate(sections.end)?;
                gpu.expect_same(memory.slice(..sections.end).gpu)?;
                for (at, part) in layout.parts() {
                    memory.slice(at..at + part.len()).write(part)?;
                }
                let stream = gpu.default_stream();
                for (at, payloads) in on_device {
                    stream.copy(payloads, memory.slice(at..at + payloads.len()))?;
                }
                stream.synchronize()?;
                memory
            }
            Home::Host => {
                let mut pinned = gpu.allocate_pinned(sections.end)?;
                let bytes = pinned.bytes()?;
                for (at, part) in layout.parts() {
                    bytes[at..at + part.len()].copy_from_slice(part);
                }
                host_address = Some(bytes.as_ptr().expose_provenance());
                for (at, payloads) in on_device {
                    pinned.receive(at, payloads)?;
                }
                pinned.into_mapped()?
            }
        };
        Ok(Bundle {
            decoder: self.decoder.clone(),
            memory,
            host_address,
            sections,
            filters,
            filter_blocks: layout.filters.blocks,
            members: layout.members,
        })
    }

    fn filters(&self) -> Result<Filters> {
        self.filters.get_or_try_init(|| Filters::new(self.decoder.gpu())).cloned()
    }
}

impl Bundle {
    /// The most bytes of payloads, with their padding, in one bundle.
    pub const MAX_PAYLOADS: usize = u32::MAX as usize;

    /// What [`Bundle::stored_len`] would be for these tensors. It panics as [`Bundler::bundle`] does.
    pub fn measure(tensors: &[&[Run]]) -> usize {
        BundleLayout::new(tensors).sections().end
    }

    /// The bytes that it takes in its home.
    pub fn stored_len(&self) -> usize {
        self.sections.end
    }

    /// Where its compressed bytes are.
    pub fn home(&self) -> Home {
        if self.host_address.is_some() { Home::Host } else { Home::Gpu }
    }

    /// Each tensor's place when all are decoded together. Each starts at a multiple of 512.
    pub fn places(&self) -> impl Iterator<Item = Range<usize>> {
        self.members.iter().map(|member| member.place.clone())
    }

    /// The end of the last place.
    pub fn decoded_len(&self) -> usize {
        self.members.last().map_or(0, |member| member.place.end)
    }

    /// Copies a tensor's chunks to ordinary memory.
    ///
    /// # Panics
    ///
    /// If there is no such tensor.
    pub fn fetch(&self, tensor: usize) -> Result<Vec<ChunkRun>> {
        // A forked child does not have pinned pages.
        Driver::get()?;
        let mut runs = Vec::new();
        for run in &self.members[tensor].runs {
            let bytes = if let Some(address) = self.host_address {
                let start = std::ptr::with_exposed_provenance::<u8>(address + run.payloads.start);
                // SAFETY: the bundle owns these bytes, which are initialised and never change.
                unsafe { std::slice::from_raw_parts(start, run.payloads.len()) }.to_vec()
            } else {
                self.memory.slice(run.payloads.clone()).to_vec()?
            };
            runs.push(ChunkRun { bytes, chunks: run.chunks.clone() });
        }
        Ok(runs)
    }

    /// What a tensor's target must be aligned to: 4 bytes if it has lossy chunks.
    pub fn alignment(&self, tensor: usize) -> u64 {
        if self.members[tensor].filter_tasks.is_empty() { 1 } else { 4 }
    }

    /// Queues the decoding of one tensor. It is one launch, or two if the tensor is lossy, and nothing else, so a
    /// CUDA graph can capture it.
    ///
    /// # Panics
    ///
    /// If there is no such tensor, or the target has another length or too little [`Bundle::alignment`].
    pub fn decode(&self, tensor: usize, to: DeviceSlice<'_>, stream: &Stream) -> Result<()> {
        assert_eq!(to.len(), self.members[tensor].place.len(), "the target must have the tensor's length");
        // SAFETY: `self` owns the memory, and dropping it waits for the kernels.
        unsafe { self.decode_from(self.memory.address(), &self.members[tensor..=tensor], to, stream) }
    }

    /// Queues the decoding of all the tensors, each to its place in `to`.
    ///
    /// # Safety
    ///
    /// The address must come from [`Bundle::stage`], and its bytes must stay until the kernels end.
    pub(super) unsafe fn decode_all(&self, staged: u64, to: DeviceSlice<'_>, stream: &Stream) -> Result<()> {
        // SAFETY: the caller's duty.
        unsafe { self.decode_from(staged, &self.members, to, stream) }
    }

    /// Decodes neighbouring members, the first of them to the start of `to`.
    ///
    /// # Safety
    ///
    /// The bundle's bytes, or a copy of them, must be at `address` until the kernels end.
    unsafe fn decode_from(
        &self,
        address: u64,
        members: &[Member],
        to: DeviceSlice<'_>,
        stream: &Stream,
    ) -> Result<()> {
        let (Some(first), Some(last)) = (members.first(), members.last()) else { return Ok(()) };
        let filter_tasks = first.filter_tasks.start..last.filter_tasks.end;
        assert!(last.place.end - first.place.start <= to.len(), "the target is too short");
        assert!(filter_tasks.is_empty() || to.address().is_multiple_of(4), "the target is not aligned");
        self.decoder.gpu().expect_same(to.gpu)?;
        let origin = to.address().wrapping_sub(first.place.start as u64);
        let launch = Launch {
            input: address,
            tables: address + self.sections.tables as u64,
            tasks: address + (self.sections.tasks + first.tasks.start * size_of::<Task>()) as u64,
            count: (last.tasks.end - first.tasks.start) as u32,
            failed: self.memory.address() + self.sections.flags as u64,
            origin,
        };
        // SAFETY: the caller's duty, and these tasks write only their tensors' places.
        unsafe { self.decoder.launch(stream, &launch) }?;
        let Some(filters) = &self.filters else { return Ok(()) };
        let plan =
            [self.sections.filter_tasks, self.sections.filter_lists].map(|start| address + start as u64);
        // SAFETY: the same.
        unsafe { filters.undo_in_place(stream, plan, filter_tasks, self.filter_blocks, origin) }
    }

    /// Queues a copy of the bundle into `staging` if the host has it. Returns where it then is on the device.
    pub(super) fn stage(&self, staging: DeviceSlice<'_>, stream: &Stream) -> Result<u64> {
        stream.gpu.expect_same(self.decoder.gpu())?;
        let Some(host_address) = self.host_address else { return Ok(self.memory.address()) };
        let from = std::ptr::with_exposed_provenance(host_address);
        let to = staging.slice(..self.stored_len());
        // SAFETY: both ranges are valid, the bundle never changes, and dropping either waits for the copy.
        stream.gpu.with(|driver| unsafe {
            driver.cuMemcpyHtoDAsync_v2(to.address(), from, to.len(), stream.handle)
        })?;
        Ok(to.address())
    }
}
