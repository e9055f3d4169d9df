//! Page-locked host memory, which the GPU copies from at the full speed of the bus.
#![allow(unsafe_code)]

use std::ffi::c_uint;
use std::sync::Arc;

use memmap2::MmapMut;

use crate::driver::{Driver, OUT_OF_MEMORY, output};
use crate::{DeviceBuffer, DeviceSlice, Error, Gpu, Result, Stream};

const DEVICE_MAP: c_uint = 2;
const HUGE_PAGE: usize = 2 << 20;

/// Page-locked host memory with a stream of its own. The bytes can be borrowed only once that stream is
/// idle, so they never change under a copy.
#[derive(Debug)]
pub struct PinnedBuffer {
    stream: Arc<Stream>,
    start: *mut u8,
    len: usize,
    /// The mapping that holds the bytes, unless the driver allocated them.
    map: Option<MmapMut>,
    /// The address that kernels use for the bytes, once it has been asked for.
    on_device: Option<u64>,
    busy: bool,
}

// SAFETY: the buffer owns the bytes that `start` points to, as a `Vec` would.
unsafe impl Send for PinnedBuffer {}
// SAFETY: nothing reaches the bytes through a shared reference to the buffer.
unsafe impl Sync for PinnedBuffer {}

impl Gpu {
    /// Allocates zeroed, page-locked memory. That is slow, so keep the buffer and reuse it.
    pub fn allocate_pinned(&self, len: usize) -> Result<PinnedBuffer> {
        PinnedBuffer::on(Arc::new(self.new_stream()?), len)
    }
}

/// Maps enough memory for `len` bytes that start at a huge page.
fn map_for_pinning(len: usize) -> std::io::Result<MmapMut> {
    let map = MmapMut::map_anon(len.saturating_add(2 * HUGE_PAGE))?;
    #[cfg(target_os = "linux")]
    {
        // Huge pages halve the cost of pinning. The system may decline.
        if len >= HUGE_PAGE / 2 {
            let _ = map.advise(memmap2::Advice::HugePage);
        }
        // A forked child would share the pages until our next write, which before Linux 5.12 can move us to a copy
        // while the GPU keeps reading the original. Later versions copy every pinned page during the fork instead.
        map.advise(memmap2::Advice::DontFork)?;
    }
    Ok(map)
}

impl PinnedBuffer {
    /// As [`Gpu::allocate_pinned`], with a stream that is there already.
    pub(crate) fn on(stream: Arc<Stream>, len: usize) -> Result<Self> {
        let gpu = stream.gpu.clone();
        let out_of_memory = Error::OutOfPinnedMemory { needed: len as u64 };
        let Ok(mut map) = map_for_pinning(len) else { return Err(out_of_memory) };
        let offset = map.as_ptr().align_offset(HUGE_PAGE);
        let memory = &mut map[offset..offset + len.max(1)];
        // Threads fault pages in side by side, whereas the driver would do it under its lock.
        memory.iter_mut().step_by(4096).for_each(|byte| *byte = std::hint::black_box(0));
        let start = memory.as_mut_ptr();
        // SAFETY: the range is mapped, and `drop` unregisters it before it is unmapped.
        let registered =
            gpu.with(|driver| unsafe { driver.cuMemHostRegister_v2(start.cast(), len.max(1), DEVICE_MAP) });
        if registered.is_ok() {
            return Ok(Self { stream, start, len, map: Some(map), on_device: None, busy: false });
        }

        // Some systems cannot register memory. All have the driver's own allocator, which is slower.
        drop(map);
        // SAFETY: the pointer is to a local.
        let allocate =
            |driver: &Driver| output(|at| unsafe { driver.cuMemHostAlloc(at, len.max(1), DEVICE_MAP) });
        let start: *mut u8 = match gpu.with(allocate) {
            Err(Error::Call { code: OUT_OF_MEMORY, .. }) => return Err(out_of_memory),
            allocated => allocated?.cast(),
        };
        // SAFETY: the allocation has this many bytes.
        unsafe { start.write_bytes(0, len) };
        Ok(Self { stream, start, len, map: None, on_device: None, busy: false })
    }

    /// The stream of the buffer's copies.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    pub(crate) fn shared_stream(&self) -> &Arc<Stream> {
        &self.stream
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// The bytes, for a caller that knows by other means when the GPU has finished with them.
    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.start
    }

    /// Waits for the stream, and borrows the bytes.
    pub fn bytes(&mut self) -> Result<&mut [u8]> {
        // A forked child does not have the pages.
        Driver::get()?;
        if self.busy {
            self.stream.synchronize()?;
            self.busy = false;
        }
        // SAFETY: the bytes are the buffer's own and initialised, and the GPU has finished with them.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.start, self.len) })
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

    /// Waits for the stream, and gives the bytes to kernels for good. Those then read and write them across the bus.
    pub fn into_mapped(mut self) -> Result<DeviceBuffer> {
        self.bytes()?;
        let address = self.lend_to_kernels()?;
        let gpu = self.stream.gpu.clone();
        Ok(DeviceBuffer::owned_by(&gpu, address, self.len, self))
    }

    fn lend(&mut self, offset: usize, other: DeviceSlice<'_>) -> Result<*mut u8> {
        self.stream.gpu.expect_same(other.gpu)?;
        assert!(offset <= self.len && other.len() <= self.len - offset, "a copy is too long");
        self.busy = true;
        Ok(self.start.wrapping_add(offset))
    }

    /// The address at which kernels on the buffer's stream may use the bytes, until the next `bytes`.
    pub(crate) fn lend_to_kernels(&mut self) -> Result<u64> {
        self.busy = true;
        if let Some(address) = self.on_device {
            return Ok(address);
        }
        let address = self.stream.gpu.with(|driver| {
            // SAFETY: the memory was pinned with `DEVICE_MAP`.
            output(|at| unsafe { driver.cuMemHostGetDevicePointer_v2(at, self.start.cast(), 0) })
        })?;
        Ok(*self.on_device.insert(address))
    }
}

impl Drop for PinnedBuffer {
    fn drop(&mut self) {
        // SAFETY: the memory was pinned in this way, and the work that used it has ended, on every stream.
        let released = self.stream.gpu.when_idle(|driver| unsafe {
            match self.map {
                Some(_) => driver.cuMemHostUnregister(self.start.cast()),
                None => driver.cuMemFreeHost(self.start.cast()),
            }
        });
        if released == Err(Error::Forked) {
            // A forked child never had the mapping, and may have put something else at its address.
            std::mem::forget(self.map.take());
        }
    }
}
