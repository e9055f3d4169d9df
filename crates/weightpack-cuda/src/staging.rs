//! Pinned memory and its twin on the device, for the tables that kernels read and the results that they leave.

use std::ops::Range;

use bytemuck::Pod;

use crate::{DeviceBuffer, DeviceSlice, Gpu, PinnedBuffer, Result, Stream};

/// Every table starts at a multiple of this.
const ALIGNMENT: usize = 32;

/// A range names the same bytes on both sides. Copies are queued on its stream, and the host waits for that before it
/// touches its own side.
#[derive(Debug)]
pub(crate) struct Staging {
    host: PinnedBuffer,
    device: DeviceBuffer,
}

/// The range of `count` items, from the first place at or after `after` where a table may start.
pub(crate) fn place<T>(after: usize, count: usize) -> Range<usize> {
    let start = after.next_multiple_of(ALIGNMENT);
    start..start + count * size_of::<T>()
}

impl Staging {
    pub(crate) fn new(gpu: &Gpu, len: usize) -> Result<Self> {
        Ok(Self { host: gpu.allocate_pinned(len)?, device: gpu.allocate(len)? })
    }

    pub(crate) fn len(&self) -> usize {
        self.device.len()
    }

    pub(crate) fn stream(&self) -> &Stream {
        self.host.stream()
    }

    pub(crate) fn on_device(&self, range: Range<usize>) -> DeviceSlice<'_> {
        self.device.slice(range)
    }

    /// Puts items on the host's side, at their [`place`].
    pub(crate) fn write<T: Pod>(&mut self, after: usize, items: &[T]) -> Result<Range<usize>> {
        let range = place::<T>(after, items.len());
        self.host.bytes()?[range.clone()].copy_from_slice(bytemuck::cast_slice(items));
        Ok(range)
    }

    pub(crate) fn read<T: Pod>(&mut self, range: Range<usize>) -> Result<&[T]> {
        Ok(bytemuck::cast_slice(&self.host.bytes()?[range]))
    }

    pub(crate) fn send(&mut self, range: Range<usize>) -> Result<()> {
        self.host.send(range.start, self.device.slice(range))
    }

    pub(crate) fn receive(&mut self, range: Range<usize>) -> Result<()> {
        self.host.receive(range.start, self.device.slice(range))
    }
}
