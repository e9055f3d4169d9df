//! Aligned host memory for one tensor.

use std::fmt;
use std::ops::{Deref, DerefMut, Range};

use memmap2::MmapMut;

use crate::{Error, ErrorKind, Result};

const ALIGNMENT: usize = 64;
const MIN_MAPPED: usize = 128 << 10;
const HUGE_PAGE: usize = 2 << 20;

/// A tensor's bytes on the host, aligned to 64. It shares memory with nothing.
pub struct HostBuffer {
    memory: Memory,
    range: Range<usize>,
}

enum Memory {
    Heap(Vec<u8>),
    /// Faulting in small pages takes longer than decoding into them, so large tensors ask for huge ones.
    Mapped(MmapMut),
}

impl HostBuffer {
    /// Allocates zeroed memory.
    pub fn new(len: usize) -> Result<Self> {
        if len < HUGE_PAGE {
            let heap = vec![0; len + ALIGNMENT - 1];
            let start = heap.as_ptr().align_offset(ALIGNMENT);
            return Ok(Self { memory: Memory::Heap(heap), range: start..start + len });
        }
        let map = map(len, HUGE_PAGE)?;
        let start = map.as_ptr().align_offset(HUGE_PAGE);
        #[cfg(target_os = "linux")]
        let _ = map.advise_range(memmap2::Advice::HugePage, start, len / HUGE_PAGE * HUGE_PAGE);
        Ok(Self { memory: Memory::Mapped(map), range: start..start + len })
    }

    /// The same for a load's target, which leaves all but small ones to the system. The heap would zero reused memory
    /// on this one thread, and whether it has any to reuse is chance, on which the load's speed would then depend.
    pub(crate) fn for_load(len: usize) -> Result<Self> {
        if !(MIN_MAPPED..HUGE_PAGE).contains(&len) {
            return Self::new(len);
        }
        Ok(Self { memory: Memory::Mapped(map(len, 0)?), range: 0..len })
    }
}

fn map(len: usize, spare: usize) -> Result<MmapMut> {
    MmapMut::map_anon(len.saturating_add(spare)).map_err(|error| {
        Error::new(ErrorKind::OutOfMemory, format_args!("{len} bytes of memory are needed: {error}"))
    })
}

/// A buffer that is reused, and grows if it must. It is aligned, since a vector that straddles two cache lines costs two
/// loads or stores.
#[derive(Default)]
pub(crate) struct Scratch(Option<HostBuffer>);

impl Scratch {
    /// Its first `len` bytes, which hold nothing of use.
    pub(crate) fn take(&mut self, len: usize) -> Result<&mut [u8]> {
        let buffer = match self.0.take() {
            Some(buffer) if buffer.len() >= len => buffer,
            _ => HostBuffer::new(len.next_power_of_two())?,
        };
        Ok(&mut self.0.insert(buffer)[..len])
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        self.0.as_deref().unwrap_or_default()
    }
}

impl Deref for HostBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.memory {
            Memory::Heap(heap) => &heap[self.range.clone()],
            Memory::Mapped(map) => &map[self.range.clone()],
        }
    }
}

impl DerefMut for HostBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.memory {
            Memory::Heap(heap) => &mut heap[self.range.clone()],
            Memory::Mapped(map) => &mut map[self.range.clone()],
        }
    }
}

impl fmt::Debug for HostBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HostBuffer({} bytes)", self.len())
    }
}

/// The first `len` bytes of a buffer that is reused, and grows if it must.
pub(crate) fn grow_to(buffer: &mut Vec<u8>, len: usize) -> &mut [u8] {
    buffer.resize(len.max(buffer.len()), 0);
    &mut buffer[..len]
}
