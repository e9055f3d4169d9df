//! Bounded little-endian reading, and checksums.

use std::hash::Hasher;
use std::ops::Range;

use twox_hash::XxHash3_64;

use crate::error::{Result, ensure};

/// Reads fields in order, and names the structure when it ends early.
pub(super) struct Reader<'a> {
    bytes: &'a [u8],
    position: usize,
    what: &'static str,
}

impl<'a> Reader<'a> {
    pub(super) fn new(bytes: &'a [u8], what: &'static str) -> Self {
        Self { bytes, position: 0, what }
    }

    pub(super) fn position(&self) -> usize {
        self.position
    }

    pub(super) fn rest(&self) -> &'a [u8] {
        &self.bytes[self.position..]
    }

    pub(super) fn range(&mut self, len: usize) -> Result<Range<usize>> {
        let (start, left) = (self.position, self.rest().len());
        ensure!(
            len <= left,
            Truncated,
            "the {} is cut short: it needs {len} bytes at offset {start} and has {left}",
            self.what
        );
        self.position += len;
        Ok(start..self.position)
    }

    pub(super) fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        Ok(&self.bytes[self.range(len)?])
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut array = [0; N];
        array.copy_from_slice(self.take(N)?);
        Ok(array)
    }

    pub(super) fn u8(&mut self) -> Result<u8> {
        self.array().map(u8::from_le_bytes)
    }

    pub(super) fn u16(&mut self) -> Result<usize> {
        self.array().map(|bytes| u16::from_le_bytes(bytes).into())
    }

    pub(super) fn u32(&mut self) -> Result<usize> {
        self.array().map(|bytes| u32::from_le_bytes(bytes) as usize)
    }

    pub(super) fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    /// A 64-bit size. One beyond `usize` saturates, and so fails whichever check follows.
    pub(super) fn size(&mut self) -> Result<usize> {
        self.u64().map(|size| usize::try_from(size).unwrap_or(usize::MAX))
    }
}

pub(super) fn checksum(bytes: &[u8]) -> u64 {
    XxHash3_64::oneshot(bytes)
}

pub(super) fn verify(bytes: &[u8], stored: u64) -> Result<()> {
    compare(checksum(bytes), stored)
}

/// As [`verify`], and shows `inspect` the bytes from `start` on while they are in the cache, in parts that do
/// not split a value.
pub(super) fn verify_and_inspect(
    bytes: &[u8],
    stored: u64,
    start: usize,
    mut inspect: impl FnMut(&[u8]),
) -> Result<()> {
    const PART: usize = 16 << 10;
    let (head, rest) = bytes.split_at(start.min(bytes.len()));
    let mut hasher = XxHash3_64::new();
    hasher.write(head);
    for part in rest.chunks(PART) {
        hasher.write(part);
        inspect(part);
    }
    compare(hasher.finish(), stored)
}

pub(super) fn compare(computed: u64, stored: u64) -> Result<()> {
    ensure!(
        computed == stored,
        Checksum,
        "checksum mismatch: stored {stored:016x}, computed {computed:016x}"
    );
    Ok(())
}
