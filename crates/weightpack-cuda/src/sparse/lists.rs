//! Device memory in which the counting kernel lists the changes that it finds, for the writing kernel. A chunk whose
//! lists overflow, or that has no room for any, is read again instead.

use bytemuck::{Pod, Zeroable};
use weightpack_rans::sparse::CLASSES;

use crate::{DeviceBuffer, Error, Gpu, Result};

const PAGE_LEN: usize = 64;
/// The lists take this share of their chunk, which holds the changes of about 1.4% of 2-byte values.
const SHARE: usize = 32;
/// The driver allocates in these steps.
const GROWTH: usize = 2 << 20;

/// The pages of one chunk's lists.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub(super) struct Lists {
    address: u64,
    pages: u64,
}

#[derive(Debug, Default)]
pub(super) struct ListMemory(Option<DeviceBuffer>);

impl ListMemory {
    /// Room for the lists of chunks of these lengths, until the next call. They get none if the GPU is full.
    pub(super) fn divide(&mut self, gpu: &Gpu, lens: impl Iterator<Item = usize>) -> Result<Vec<Lists>> {
        let pages = Vec::from_iter(lens.map(|len| 1 + CLASSES + len / SHARE / PAGE_LEN));
        let needed = PAGE_LEN * pages.iter().sum::<usize>();
        let buffer = match self.0.take().filter(|buffer| buffer.len() >= needed) {
            Some(buffer) => buffer,
            None => match gpu.allocate(needed.next_multiple_of(GROWTH)) {
                Err(Error::OutOfMemory { .. }) => return Ok(vec![Lists::default(); pages.len()]),
                allocated => allocated?,
            },
        };
        let mut address = self.0.insert(buffer).address();
        let mut lists = Vec::with_capacity(pages.len());
        for pages in pages {
            lists.push(Lists { address, pages: pages as u64 });
            address += (pages * PAGE_LEN) as u64;
        }
        Ok(lists)
    }
}
