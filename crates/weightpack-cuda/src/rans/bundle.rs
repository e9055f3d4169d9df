//! Whole tensors that stay compressed, and decode to any address.

use std::ops::Range;

use super::image::{Image, Member, Run};
use super::plan::Task;
use super::{Decoder, Launch};
use crate::filter::Filters;
use crate::{DeviceBuffer, DeviceSlice, Home, PinnedBuffer, Result, Stream};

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
    starts: [usize; 5],
    /// If any chunk is lossy, the kernel that finishes it and the blocks that each of its tasks needs.
    filters: Option<(Filters, u32)>,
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
        let (starts @ [.., len], flags) = (image.starts(), image.plan.chunks);
        let filters = (!image.filters.is_empty()).then(|| decoder.filters()).transpose()?;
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
        let filters = filters.map(|filters| (filters, image.filters.blocks));
        Ok(Self {
            decoder: decoder.clone(),
            on_device,
            on_host,
            address,
            starts,
            filters,
            members: image.members,
        })
    }

    /// What [`Bundle::stored_len`] would be for these tensors. It panics as [`Bundle::new`] does.
    pub fn measure(tensors: &[&[Run]]) -> usize {
        Image::new(tensors).starts()[4]
    }

    /// The bytes that it takes in its home.
    pub fn stored_len(&self) -> usize {
        self.starts[4]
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
        // SAFETY: `self` owns the image, and dropping it waits for the kernels.
        unsafe { self.decode_from(self.address, tensor..tensor + 1, to, stream) }
    }

    /// Decodes neighbouring tensors, the first of them to the start of `to`.
    ///
    /// # Safety
    ///
    /// The image, or a copy of it, must be at that address until the kernels end.
    pub(super) unsafe fn decode_from(
        &self,
        image: u64,
        tensors: Range<usize>,
        to: DeviceSlice<'_>,
        stream: &Stream,
    ) -> Result<()> {
        let members = &self.members[tensors];
        let (Some(first), Some(last)) = (members.first(), members.last()) else { return Ok(()) };
        let filter_tasks = first.filter_tasks.start..last.filter_tasks.end;
        assert!(last.place.end - first.place.start <= to.len(), "the target is too short");
        assert!(filter_tasks.is_empty() || to.address().is_multiple_of(4), "the target is not aligned");
        self.decoder.gpu().expect_same(to.gpu)?;
        let origin = to.address().wrapping_sub(first.place.start as u64);
        let launch = Launch { origin, ..self.launch(image, first.tasks.start..last.tasks.end) };
        // SAFETY: the caller's duty, and these tasks write only their tensors' places.
        unsafe { self.decoder.launch(stream, &launch) }?;
        let Some((filters, blocks)) = &self.filters else { return Ok(()) };
        let plan = [self.starts[2], self.starts[3]].map(|start| image + start as u64);
        // SAFETY: the same.
        unsafe { filters.undo_in_place(stream, plan, filter_tasks, *blocks, origin) }
    }

    pub(super) fn launch_of(&self, tensor: usize) -> Launch {
        self.launch(self.address, self.members[tensor].tasks.clone())
    }

    fn launch(&self, image: u64, tasks: Range<usize>) -> Launch {
        Launch {
            input: image,
            tables: image + self.starts[0] as u64,
            tasks: image + (self.starts[1] + tasks.start * size_of::<Task>()) as u64,
            count: tasks.len() as u32,
            failed: self.on_device.address()
                + if self.on_host.is_some() { 0 } else { self.stored_len() as u64 },
            origin: 0,
        }
    }

    /// Queues a copy of the image into `staging` if the host has it. Returns where it then is on the device.
    pub(super) fn stage(&self, staging: &DeviceBuffer, stream: &Stream) -> Result<u64> {
        let Some((_, start)) = self.on_host else { return Ok(self.address) };
        let (from, to) = (std::ptr::with_exposed_provenance(start), staging.slice(..self.stored_len()));
        // SAFETY: both ranges are valid, the image never changes, and dropping either waits for the copy.
        stream.gpu.with(|driver| unsafe {
            driver.cuMemcpyHtoDAsync_v2(to.address(), from, to.len(), stream.handle)
        })?;
        Ok(to.address())
    }
}
