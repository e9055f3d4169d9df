//! An open file of a mount, which is decoded a block at a time.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::archive::Entry;
use crate::checkpoint::base::base_refs;
use crate::checkpoint::lossy::MarkedHeader;
use crate::commands::folder::originals::OriginalFile;
use crate::formats::store::Store;
use crate::io::grow_to;
use crate::{Error, Options, Result};

const PAGE_LEN: u64 = 4096;
/// A block's buffer is one huge page, which the kernel pins faster than many small ones.
pub(super) const BUFFER_LEN: usize = 2 << 20;
/// A block is as many whole chunks as fit in this. A plain file's blocks have this length.
const BLOCK_LEN: u64 = BUFFER_LEN as u64 - PAGE_LEN;

pub(super) struct OpenFile {
    pub(super) inode: u64,
    /// What a lossy archive shows in place of its source's header.
    pub(super) header: Option<MarkedHeader>,
    store: Store<'static>,
    options: Options,
    /// Where each block ends in the store's content.
    block_ends: Vec<u64>,
    has_failed: AtomicBool,
}

impl OpenFile {
    pub(super) fn new(inode: u64, original: &OriginalFile) -> Result<Self> {
        let store = original.open()?;
        let mut block_ends = Vec::new();
        if let Some(index) = &store.index {
            for entry in &index.entries {
                let block_start = block_ends.last().copied().unwrap_or(0);
                if entry.start > block_start && entry.end() - block_start > BLOCK_LEN {
                    block_ends.push(entry.start);
                }
            }
        } else {
            block_ends.extend((BLOCK_LEN..store.len()).step_by(BLOCK_LEN as usize));
        }
        block_ends.push(store.len());
        Ok(Self {
            inode,
            header: MarkedHeader::of(&store)?,
            store,
            options: original.options.clone(),
            block_ends,
            has_failed: AtomicBool::new(false),
        })
    }

    /// The length of the store's content.
    pub(super) fn len(&self) -> u64 {
        self.store.len()
    }

    pub(super) fn block_count(&self) -> usize {
        self.block_ends.len()
    }

    pub(super) fn block_at(&self, position: u64) -> usize {
        self.block_ends.partition_point(|&end| end <= position)
    }

    pub(super) fn range_of(&self, block: usize) -> Range<u64> {
        let start = if block == 0 { 0 } else { self.block_ends[block - 1] };
        start..self.block_ends[block]
    }

    /// Where these bytes of a block lie in its buffer. They lie in their pages as they do in the file, since the kernel
    /// copies a page at a time, and is much faster between equal alignments.
    pub(super) fn place_in_buffer(&self, block: usize, bytes: Range<u64>) -> Range<usize> {
        let start = self.range_of(block).start;
        let origin = start - start % PAGE_LEN;
        (bytes.start - origin) as usize..(bytes.end - origin) as usize
    }

    /// Decodes a block into a buffer of [`BUFFER_LEN`]. `staging` is for the payloads.
    pub(super) fn decode(&self, block: usize, buffer: &mut [u8], staging: &mut Vec<u8>) -> Result<()> {
        let range = self.range_of(block);
        let bytes = &mut buffer[self.place_in_buffer(block, range.clone())];
        let Some(index) = &self.store.index else {
            self.store.read_at(range.start, bytes)?;
            return self.store.check_unchanged();
        };
        for entry in index.covering(&range) {
            let padded = grow_to(staging, entry.padded_len());
            self.store.read_at(entry.offset, padded)?;
            let chunk = &mut bytes[(entry.start - range.start) as usize..][..entry.len as usize];
            self.decode_chunk(entry, padded, chunk)
                .map_err(|error| self.store.name_tensor_at(error, entry.start))?;
        }
        Ok(())
    }

    fn decode_chunk(&self, entry: &Entry, padded: &[u8], chunk: &mut [u8]) -> Result<()> {
        let Options { base, isa, .. } = &self.options;
        let payload = entry.check(padded)?;
        let Some(base_ref) = base_refs(&self.store, entry.start..entry.end()).next() else {
            return entry.codec.decode(*isa, payload, chunk);
        };
        base_ref.read_into(base.as_deref(), *isa, chunk)?;
        entry.codec.decode_in_place(*isa, payload, chunk)
    }

    /// Logs why a read failed, the first time. The reader hears only `EIO`, and the kernel tries again page by page.
    pub(super) fn note_failure(&self, error: &Error) {
        if !self.has_failed.swap(true, Relaxed) {
            log::warn!("{error}");
        }
    }
}
