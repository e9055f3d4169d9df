//! Memory that an array library owns.
//!
//! This is the one place where Python is trusted. Whoever passes a [`Region`] or a [`Span`] holds, until the call
//! returns, an array that owns all of it, and names a stream of that array's GPU. Work that is still queued then is
//! on that stream, and the array's allocator does not reuse memory ahead of it.
//!
//! Host memory is used as `&[u8]` and `&mut [u8]`, without the interpreter lock. Rust's rules ask two things of those
//! that Python does not enforce: that no other thread uses the array meanwhile, which is the caller's duty as with
//! any extension, and that a new array's bytes are initialised. Those come from another library's allocator, so the
//! compiler cannot know that they are not, and a load writes each byte of a new array before it reads it.
#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use weightpack::cuda::{self, DeviceBuffer, DeviceSlice, Gpu, Stream};
use weightpack::{InMemory, Result, Source};

use crate::errors::bad_argument;
use crate::gpus;

/// A CUDA device's number, and the stream on which its memory is being used.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, FromPyObject)]
pub(crate) struct Queue(pub(crate) usize, pub(crate) usize);

/// An address, a length in bytes and, unless the memory is the host's, a queue.
#[derive(PartialEq, Eq)]
pub(crate) struct Region {
    address: usize,
    len: usize,
    queue: Option<Queue>,
}

impl<'a, 'py> FromPyObject<'a, 'py> for Region {
    type Error = PyErr;

    fn extract(tuple: Borrowed<'a, 'py, PyAny>) -> PyResult<Self> {
        let (address, len, queue) = tuple.extract()?;
        Ok(Self { address, len, queue })
    }
}

/// An address on a GPU that the call already knows, and a length in bytes.
#[derive(Clone, Copy, FromPyObject)]
pub(crate) struct Span(pub(crate) u64, pub(crate) usize);

/// A GPU's number, or none for the host, and an address.
type Position = (Option<usize>, usize);

pub(crate) fn stream(gpu: &Gpu, handle: usize) -> Stream {
    // SAFETY: the caller's promise about the stream.
    unsafe { gpu.borrow_stream(handle) }
}

/// Keeps a new array for its memory.
pub(crate) fn adopt(
    gpu: &Gpu,
    span: Span,
    array: Py<PyAny>,
) -> std::result::Result<DeviceBuffer, cuda::Error> {
    // SAFETY: the array owns the memory, and Python only reads it, on the GPU.
    unsafe { gpu.adopt_memory(span.0, span.1, array) }
}

impl Queue {
    pub(crate) fn stream(self) -> Result<Stream> {
        Ok(stream(gpus::gpu(self.0)?, self.1))
    }
}

impl Span {
    pub(crate) fn on(self, gpu: &Gpu) -> Result<DeviceSlice<'_>> {
        // SAFETY: the caller's promise about the memory.
        Ok(unsafe { gpu.borrow_memory(self.0, self.1) }?)
    }
}

impl Region {
    pub(crate) fn queue(&self) -> Option<Queue> {
        self.queue
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Where it starts and ends.
    fn span(&self) -> (Position, Position) {
        let device = self.queue.map(|queue| queue.0);
        ((device, self.address), (device, self.address.saturating_add(self.len)))
    }

    fn pointer(&self) -> Result<*mut u8> {
        match *self {
            Self { len: 0, .. } => Ok(std::ptr::dangling_mut()),
            Self { address: 0, .. } => Err(bad_argument("the array has no memory")),
            Self { address, .. } => Ok(std::ptr::with_exposed_provenance_mut(address)),
        }
    }

    pub(crate) fn on_host(&self) -> Result<&[u8]> {
        // SAFETY: the caller's promise about the memory, and that no other thread writes it during the call.
        Ok(unsafe { std::slice::from_raw_parts(self.pointer()?, self.len) })
    }

    pub(crate) fn on_gpu(&self, Queue(ordinal, _): Queue) -> Result<DeviceSlice<'_>> {
        Span(self.address as u64, self.len).on(gpus::gpu(ordinal)?)
    }
}

/// A region that outlives the call, with what owns its memory. It is only read.
pub(crate) struct OwnedRegion {
    memory: InMemory<'static>,
    _owner: Arc<Py<PyAny>>,
}

impl OwnedRegion {
    pub(crate) fn new(region: Region, owner: Arc<Py<PyAny>>) -> Result<Self> {
        let memory = match region.queue {
            Some(Queue(ordinal, _)) => {
                InMemory::Gpu(Span(region.address as u64, region.len).on(gpus::gpu(ordinal)?)?)
            }
            // SAFETY: the owner keeps the memory for as long as `self`, and no borrow outlives that. The caller promises
            // that nothing writes it while it is read.
            None => InMemory::Host(unsafe { std::slice::from_raw_parts(region.pointer()?, region.len) }),
        };
        Ok(Self { memory, _owner: owner })
    }

    fn source(&self) -> &dyn Source {
        match &self.memory {
            InMemory::Host(bytes) => bytes,
            InMemory::Gpu(slice) => slice,
        }
    }
}

impl Source for OwnedRegion {
    fn size(&self) -> io::Result<u64> {
        self.source().size()
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.source().read_at(offset, buffer)
    }

    fn in_memory(&self, range: Range<u64>) -> Option<InMemory<'_>> {
        self.source().in_memory(range)
    }
}

/// Regions that do not overlap, and so can be written at once.
pub(crate) struct Targets {
    all: Vec<Target>,
    /// The positions of those that are not empty, in the order of their addresses.
    order: Vec<usize>,
}

pub(crate) struct Target(Region);

impl Targets {
    /// Fails with the positions of two regions that overlap.
    pub(crate) fn new(regions: Vec<Region>) -> std::result::Result<Self, (usize, usize)> {
        let mut order: Vec<_> = (0..regions.len()).filter(|&index| regions[index].len > 0).collect();
        order.sort_by_key(|&index| regions[index].span());
        match order.windows(2).find(|pair| regions[pair[1]].span().0 < regions[pair[0]].span().1) {
            Some(pair) => Err((pair[0], pair[1])),
            None => Ok(Self { all: regions.into_iter().map(Target).collect(), order }),
        }
    }

    pub(crate) fn overlap(&self, region: &Region) -> bool {
        let ((start, end), span) = (region.span(), |index: usize| self.all[index].0.span());
        let next = self.order.get(self.order.partition_point(|&index| span(index).1 <= start));
        start < end && next.is_some_and(|&index| span(index).0 < end)
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Target> {
        self.all.iter_mut()
    }
}

impl Target {
    pub(crate) fn region(&self) -> &Region {
        &self.0
    }

    pub(crate) fn on_host(&mut self) -> Result<&mut [u8]> {
        // SAFETY: the caller's promise about the memory, and that no other thread uses it during the call. No other
        // target overlaps it. It may be uninitialised, for which see the top of this file.
        let bytes = unsafe { std::slice::from_raw_parts_mut(self.0.pointer()?, self.0.len) };
        #[cfg(target_os = "linux")]
        prefer_huge_pages(bytes);
        Ok(bytes)
    }
}

/// Faulting in small pages takes longer than decoding into them, and PyTorch asks for no huge ones.
#[cfg(target_os = "linux")]
fn prefer_huge_pages(bytes: &mut [u8]) {
    const HUGE_PAGE: usize = 2 << 20;
    let start = bytes.as_ptr().align_offset(HUGE_PAGE);
    let len = bytes.len().saturating_sub(start) / HUGE_PAGE * HUGE_PAGE;
    if len > 0 {
        // SAFETY: the range is within the slice, and this advice leaves its contents as they are.
        unsafe { libc::madvise(bytes[start..].as_mut_ptr().cast(), len, libc::MADV_HUGEPAGE) };
    }
}

/// A copy as a `bytes` object. Copying gigabytes takes seconds, so other threads run meanwhile.
pub(crate) fn to_bytes<'py>(py: Python<'py>, data: &[u8]) -> PyResult<Bound<'py, PyBytes>> {
    to_bytes_on(py, data, 1)
}

/// The same on at most this many threads, or on as many as pay if that is zero.
pub(crate) fn to_bytes_on<'py>(
    py: Python<'py>,
    data: &[u8],
    threads: usize,
) -> PyResult<Bound<'py, PyBytes>> {
    // SAFETY: a null pointer asks for an unfilled object of that length, which no one else can see until
    // it has been filled and returned.
    unsafe {
        let object = ffi::PyBytes_FromStringAndSize(std::ptr::null(), data.len() as isize);
        let object = Bound::from_owned_ptr_or_err(py, object)?;
        let start = ffi::PyBytes_AsString(object.as_ptr()).cast::<MaybeUninit<u8>>();
        let room = std::slice::from_raw_parts_mut(start, data.len());
        advise_huge_pages(room);
        py.detach(|| copy(data, room, threads));
        Ok(object.cast_into_unchecked())
    }
}

/// One thread takes a sixth as long to copy an update as a GPU does to make it.
fn copy(from: &[u8], to: &mut [MaybeUninit<u8>], threads: usize) {
    const PIECE_LEN: usize = 2 << 20;
    const MAX_THREADS: usize = 4;
    assert_eq!(from.len(), to.len(), "the lengths must agree");
    let threads = if threads == 0 { MAX_THREADS } else { threads.min(MAX_THREADS) };
    let pieces = Mutex::new(from.chunks(PIECE_LEN).zip(to.chunks_mut(PIECE_LEN)));
    let next = || pieces.lock().unwrap_or_else(PoisonError::into_inner).next();
    let work = || {
        while let Some((from, to)) = next() {
            // SAFETY: the pieces have one length, and `to` is borrowed for writing.
            unsafe { std::ptr::copy_nonoverlapping(from.as_ptr(), to.as_mut_ptr().cast(), to.len()) };
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..threads.min(from.len() / PIECE_LEN) {
            // If the system has no more threads, those that started do the work.
            let _ = std::thread::Builder::new().spawn_scoped(scope, work);
        }
        work();
    });
}

/// Asks for huge pages within memory that is about to be filled, which spares most of its page faults.
fn advise_huge_pages(memory: &mut [MaybeUninit<u8>]) {
    const HUGE_PAGE: usize = 2 << 20;
    let skipped = memory.as_ptr().align_offset(HUGE_PAGE).min(memory.len());
    let len = (memory.len() - skipped) / HUGE_PAGE * HUGE_PAGE;
    if len > 0 {
        // SAFETY: the range is ours, and this advice changes none of its bytes. The system may decline.
        #[cfg(target_os = "linux")]
        unsafe {
            libc::madvise(memory[skipped..].as_mut_ptr().cast(), len, libc::MADV_HUGEPAGE);
        }
    }
}
