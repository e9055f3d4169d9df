//! Device memory, owned and borrowed.
#![allow(unsafe_code)]

use std::any::Any;
use std::ffi::c_int;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use crate::driver::{OUT_OF_MEMORY, output};
use crate::{Error, Gpu, Result};

const DEVICE_ORDINAL: c_int = 9;
/// What the driver aligns its own allocations to.
const ALIGNMENT: usize = 256;
/// An allocation costs far more than a small tensor's transfer and wastes up to 2 MiB, so neighbours share
/// one of up to this size.
const SLAB: usize = 1 << 30;

#[derive(Debug)]
struct Allocation {
    gpu: Gpu,
    address: u64,
    /// What frees the memory when it is dropped, unless that came from `cuMemAlloc`.
    owner: Option<Box<dyn Any + Send + Sync>>,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.owner.is_some() {
            let _ = self.gpu.when_idle(|_| Ok(()));
        } else if self.address != 0 {
            // SAFETY: the address came from `cuMemAlloc`, and the work that used it has ended.
            let _ = self.gpu.when_idle(|driver| unsafe { driver.cuMemFree_v2(self.address) });
        }
    }
}

/// Device memory, aligned to 256 bytes, that is freed on drop, once the work queued through this crate has ended.
#[derive(Debug)]
pub struct DeviceBuffer {
    allocation: Arc<Allocation>,
    offset: usize,
    len: usize,
}

/// A range of device memory. Nothing on the host refers to its bytes, so copies of a slice may all write.
#[derive(Clone, Copy, Debug)]
pub struct DeviceSlice<'a> {
    pub(crate) gpu: &'a Gpu,
    address: u64,
    len: usize,
}

/// Where tensors that stay compressed keep their bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Home {
    /// In the GPU's memory.
    Gpu,
    /// In pinned host memory, from which they cross the bus for each decoding.
    Host,
}

impl Gpu {
    /// Allocates memory and leaves its contents undefined.
    pub fn allocate(&self, len: usize) -> Result<DeviceBuffer> {
        let address = match len {
            0 => Ok(0),
            // SAFETY: the pointer is to a local.
            _ => self.with(|driver| output(|address| unsafe { driver.cuMemAlloc_v2(address, len) })),
        };
        if let Err(Error::Call { code: OUT_OF_MEMORY, .. }) = address {
            return Err(Error::OutOfMemory { needed: len as u64, free: self.free_memory()? });
        }
        let allocation = Arc::new(Allocation { gpu: self.clone(), address: address?, owner: None });
        Ok(DeviceBuffer { allocation, offset: 0, len })
    }

    /// Allocates a buffer for each length. Neighbours share an allocation of up to 1 GiB, which is freed
    /// when the last of them is dropped.
    pub fn allocate_many(&self, lens: &[usize]) -> Result<Vec<DeviceBuffer>> {
        self.allocate_slabs(lens).or_else(|error| match error {
            Error::OutOfMemory { .. } => {
                let needed = lens.iter().fold(0u64, |sum, &len| sum.saturating_add(len as u64));
                Err(Error::OutOfMemory { needed, free: self.free_memory()? })
            }
            other => Err(other),
        })
    }

    fn allocate_slabs(&self, lens: &[usize]) -> Result<Vec<DeviceBuffer>> {
        let mut buffers = Vec::with_capacity(lens.len());
        while buffers.len() < lens.len() {
            let (mut places, mut end) = (Vec::new(), 0usize);
            for &len in &lens[buffers.len()..] {
                if end > 0 && end.saturating_add(len) > SLAB {
                    break;
                }
                let offset = end.next_multiple_of(ALIGNMENT);
                places.push((offset, len));
                end = offset + len;
            }
            let slab = self.allocate(end)?.allocation;
            let share = |(offset, len)| DeviceBuffer { allocation: slab.clone(), offset, len };
            buffers.extend(places.into_iter().map(share));
        }
        Ok(buffers)
    }

    /// Allocates a copy of these bytes.
    pub fn upload(&self, bytes: &[u8]) -> Result<DeviceBuffer> {
        let buffer = self.allocate(bytes.len())?;
        buffer.slice(..).write(bytes)?;
        Ok(buffer)
    }

    /// Takes memory that something else allocated, and checks that it is this GPU's. `owner` is dropped after the
    /// buffer, once the work queued through this crate has ended.
    ///
    /// # Safety
    ///
    /// The range must be aligned to 256 bytes and stay allocated while `owner` lives, and the host must hold no
    /// reference into it.
    pub unsafe fn adopt_memory(
        &self,
        address: u64,
        len: usize,
        owner: impl Any + Send + Sync,
    ) -> Result<DeviceBuffer> {
        // SAFETY: the caller's duty.
        unsafe { self.borrow_memory(address, len) }?;
        Ok(DeviceBuffer::owned_by(self, address, len, owner))
    }

    /// Borrows memory that something else allocated, and checks that it is this GPU's.
    ///
    /// # Safety
    ///
    /// The range must stay allocated while the slice, or any work queued on it, is in use, and the host
    /// must hold no reference into it.
    pub unsafe fn borrow_memory(&self, address: u64, len: usize) -> Result<DeviceSlice<'_>> {
        if len > 0 {
            let owner = self.with(|driver| {
                // SAFETY: the attribute is an `int`, and the driver accepts any address.
                output(|at: *mut c_int| unsafe {
                    driver.cuPointerGetAttribute(at.cast(), DEVICE_ORDINAL, address)
                })
            });
            match owner {
                Ok(ordinal) if ordinal as usize == self.info().ordinal => {}
                Err(Error::Forked) => return Err(Error::Forked),
                _ => return Err(Error::WrongDevice(self.info().ordinal)),
            }
        }
        Ok(DeviceSlice { gpu: self, address, len })
    }
}

impl DeviceBuffer {
    /// Memory that kernels can reach at `address` for as long as `owner` lives.
    pub(crate) fn owned_by(gpu: &Gpu, address: u64, len: usize, owner: impl Any + Send + Sync) -> Self {
        let allocation = Allocation { gpu: gpu.clone(), address, owner: Some(Box::new(owner)) };
        Self { allocation: Arc::new(allocation), offset: 0, len }
    }

    /// Borrows a range of the buffer; `..` is all of it.
    ///
    /// # Panics
    ///
    /// If the range is out of bounds.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> DeviceSlice<'_> {
        DeviceSlice { gpu: &self.allocation.gpu, address: self.address(), len: self.len }.slice(range)
    }

    /// The device pointer. That of an empty buffer is not to be used.
    pub fn address(&self) -> u64 {
        self.allocation.address + self.offset as u64
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Copies the buffer to the host.
    pub fn to_vec(&self) -> Result<Vec<u8>> {
        self.slice(..).to_vec()
    }
}

fn resolve(range: impl RangeBounds<usize>, len: usize) -> Range<usize> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => last.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    assert!(start <= end && end <= len, "{start}..{end} is outside {len} bytes of device memory");
    start..end
}

impl<'a> DeviceSlice<'a> {
    /// A range of the slice.
    ///
    /// # Panics
    ///
    /// If the range is out of bounds.
    pub fn slice(self, range: impl RangeBounds<usize>) -> Self {
        let range = resolve(range, self.len);
        Self { gpu: self.gpu, address: self.address + range.start as u64, len: range.len() }
    }

    /// The GPU that holds it.
    pub fn gpu(self) -> &'a Gpu {
        self.gpu
    }

    /// The device pointer.
    pub fn address(self) -> u64 {
        self.address
    }

    /// The length in bytes.
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether the length is zero.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// Copies the slice to the host, on the default stream.
    pub fn to_vec(self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.len];
        self.read(&mut bytes)?;
        Ok(bytes)
    }

    /// Copies the slice into `bytes`, on the default stream, and waits.
    ///
    /// # Panics
    ///
    /// If the lengths differ.
    pub fn read(self, bytes: &mut [u8]) -> Result<()> {
        assert_eq!(bytes.len(), self.len, "a copy needs equal lengths");
        // SAFETY: both ranges are valid, and stay borrowed until the copy has finished.
        self.gpu.with(|driver| unsafe {
            driver.cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), self.address, self.len, 0)?;
            driver.cuStreamSynchronize(0)
        })
    }

    /// Copies `bytes` into the slice, on the default stream, and waits.
    ///
    /// # Panics
    ///
    /// If the lengths differ.
    pub fn write(self, bytes: &[u8]) -> Result<()> {
        assert_eq!(bytes.len(), self.len, "a copy needs equal lengths");
        // SAFETY: both ranges are valid, and stay borrowed until the copy has finished.
        self.gpu.with(|driver| unsafe {
            driver.cuMemcpyHtoDAsync_v2(self.address, bytes.as_ptr().cast(), self.len, 0)?;
            driver.cuStreamSynchronize(0)
        })
    }
}
