//! Page-locked host memory, which the GPU copies from at the full speed of the bus.
#![allow(unsafe_code)]

use std::ffi::c_uint;
use std::ops::Range;

use memmap2::MmapMut;

use crate::driver::{Driver, OUT_OF_MEMORY, output};
use crate::{DeviceSlice, Error, Gpu, Result, Stream};

const DEVICE_MAP: c_uint = 2;
const HUGE_PAGE: usize = 2 << 20;

/// Page-locked host memory with a stream of its own. The bytes can be borrowed only once that stream is
/// idle, so they never change under a copy.
#[derive(Debug)]
pub struct PinnedBuffer {
    stream: Stream,
    map: MmapMut,
    range: Range<usize>,
    /// The address that kernels use for the bytes, once it has been asked for.
    on_device: Option<u64>,
    busy: bool,
}

impl Gpu {
    /// Allocates zeroed, page-locked memory. That is slow, so keep the buffer and reuse it.
    pub fn allocate_pinned(&self, len: usize) -> Result<PinnedBuffer> {
        let stream = self.new_stream()?;
        let mut map = MmapMut::map_anon(len.saturating_add(2 * HUGE_PAGE)).map_err(|error| Error::Call {
            call: "mmap",
            code: OUT_OF_MEMORY,
            name: error.kind().to_string(),
            text: format!("{len} bytes of host memory are needed"),
        })?;
        // Huge pages halve the cost of pinning. The system may decline.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        let start = map.as_ptr().align_offset(HUGE_PAGE);
        let memory = &mut map[start..start + len.max(1)];
        // Threads fault pages in side by side, whereas the driver would do it under its lock.
        memory.iter_mut().step_by(4096).for_each(|byte| *byte = std::hint::black_box(0));
        // SAFETY: the range is mapped, and `drop` unregisters it before it is unmapped.
        self.with(|driver| unsafe {
            driver.cuMemHostRegister_v2(memory.as_mut_ptr().cast(), memory.len(), DEVICE_MAP)
        })?;
        Ok(PinnedBuffer { stream, map, range: start..start + len, on_device: None, busy: false })
    }
}

impl PinnedBuffer {
    /// The stream of the buffer's copies.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Waits for the stream, and borrows the bytes.
    pub fn bytes(&mut self) -> Result<&mut [u8]> {
        if self.busy {
            self.stream.synchronize()?;
            self.busy = false;
        }
        Ok(&mut self.map[self.range.clone()])
    }

    /// Queues a copy of the bytes from `offset` on into `to`.
    ///
    /// # Panics
    ///
    /// If the buffer has too few bytes.
    pub fn send(&mut self, offset: usize, to: DeviceSlice<'_>) -> Result<()> {
        let from = self.lend(offset, to)?;
        // SAFETY: both ranges are valid, and `busy` keeps the host away until the copy has finished.
        self.stream.gpu.with(|driver| unsafe {
            driver.cuMemcpyHtoDAsync_v2(to.address(), from.cast(), to.len(), self.stream.handle)
        })
    }

    /// Queues a copy of `from` into the bytes from `offset` on.
    ///
    /// # Panics
    ///
    /// If the buffer has too few bytes.
    pub fn receive(&mut self, offset: usize, from: DeviceSlice<'_>) -> Result<()> {
        let to = self.lend(offset, from)?;
        // SAFETY: both ranges are valid, and `busy` keeps the host away until the copy has finished.
        self.stream.gpu.with(|driver| unsafe {
            driver.cuMemcpyDtoHAsync_v2(to.cast(), from.address(), from.len(), self.stream.handle)
        })
    }

    fn lend(&mut self, offset: usize, other: DeviceSlice<'_>) -> Result<*mut u8> {
        self.stream.gpu.expect_same(other.gpu)?;
        assert!(offset <= self.range.len() && other.len() <= self.range.len() - offset, "a copy is too long");
        self.busy = true;
        Ok(self.map.as_mut_ptr().wrapping_add(self.range.start + offset))
    }

    /// The address at which kernels on the buffer's stream may use the bytes, until the next `bytes`.
    pub(crate) fn lend_to_kernels(&mut self) -> Result<u64> {
        self.busy = true;
        let memory = self.map.as_mut_ptr().wrapping_add(self.range.start).cast();
        // SAFETY: the memory was registered for mapping.
        let ask =
            |driver: &Driver| output(|at| unsafe { driver.cuMemHostGetDevicePointer_v2(at, memory, 0) });
        let address = self.on_device.map_or_else(|| self.stream.gpu.with(ask), Ok)?;
        Ok(*self.on_device.insert(address))
    }
}

impl Drop for PinnedBuffer {
    fn drop(&mut self) {
        let _ = self.stream.synchronize();
        let memory = self.map.as_mut_ptr().wrapping_add(self.range.start).cast();
        // SAFETY: this address was registered, and no work uses it any more.
        let _ = self.stream.gpu.with(|driver| unsafe { driver.cuMemHostUnregister(memory) });
    }
}
