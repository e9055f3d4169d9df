//! Where the packer reads a source's bytes.
//!
//! Rounding reads a tensor twice: first to see that all its values are finite, and then to encode it. So that a remote
//! source is downloaded only once, it is then packed in segments, each from a temporary copy.

use std::ops::Range;

use super::copy::copy_range;
use super::cut::SMALL;
use crate::error::InFile;
use crate::formats::Region;
use crate::formats::store::Store;
use crate::{InMemory, Options, Result};

/// A segment ends with the first tensor that takes it to this length.
pub(super) const SEGMENT_LEN: u64 = 256 << 20;

/// A source, or a local copy of one segment of it.
pub(super) enum Input<'a> {
    Source(&'a Store<'a>),
    Copy { file: Box<Store<'static>>, start: u64 },
}

impl Input<'_> {
    /// Copies a segment to a file that has no name, so that the system removes it however the process ends.
    pub(super) fn download(source: &Store<'_>, segment: Range<u64>, options: &Options) -> Result<Self> {
        let folder = std::env::temp_dir();
        let file = tempfile::tempfile().in_file(&folder)?;
        let start = segment.start;
        copy_range(source, segment, &file, &folder, options)?;
        Ok(Self::Copy { file: Box::new(Store::plain(&folder, file)?), start })
    }

    pub(super) fn is_remote(&self) -> bool {
        matches!(self, Self::Source(store) if store.is_remote())
    }

    /// Where these bytes of the source are, if they lie in one piece in memory.
    pub(super) fn in_memory(&self, range: Range<u64>) -> Option<InMemory<'_>> {
        match self {
            Self::Source(store) => store.in_memory(range),
            Self::Copy { .. } => None,
        }
    }

    /// Fills the buffer from this offset of the source.
    pub(super) fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        match self {
            Self::Source(store) => store.read_at(offset, buffer),
            Self::Copy { file, start } => file.read_at(offset - start, buffer),
        }
    }
}

/// Some of a source's bytes, and the numbers of the regions in them. No region or chunk crosses its ends.
#[derive(Debug, PartialEq)]
pub(super) struct Segment {
    pub(super) bytes: Range<u64>,
    pub(super) regions: Range<usize>,
}

/// Divides a source of this length into segments of at least `segment_len` bytes, but for the last.
pub(super) fn segments(regions: &[Region], len: u64, segment_len: u64) -> Vec<Segment> {
    let mut segments = Vec::new();
    let mut start = 0;
    let mut first = 0;
    for (number, Region { range, .. }) in regions.iter().enumerate() {
        // A small region may share a chunk with the next.
        if range.end - start >= segment_len && range.end - range.start >= SMALL && range.end < len {
            segments.push(Segment { bytes: start..range.end, regions: first..number + 1 });
            start = range.end;
            first = number + 1;
        }
    }
    segments.push(Segment { bytes: start..len, regions: first..regions.len() });
    segments
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Dtype;
    use crate::pack::cut::chunk_spans;

    #[test]
    fn segments_tile_the_source_and_end_between_chunks() {
        let mut end = 80;
        let regions =
            [SMALL, 10, 20, 3 * SMALL, SMALL - 1, SMALL - 1, SMALL - 1, SMALL, 9 * SMALL].map(|len| {
                end += len;
                Region {
                    range: end - len..end,
                    name: String::new(),
                    dtype: Dtype::U8,
                    shape: vec![len],
                    record: None,
                }
            });
        let found = segments(&regions, end, 2 * SMALL);
        assert_eq!(Vec::from_iter(found.iter().map(|segment| segment.regions.clone())), [0..4, 4..8, 8..9]);
        let mut start = 0;
        for Segment { bytes, .. } in found {
            assert_eq!(bytes.start, start);
            assert!(chunk_spans(&regions, end, |_| false).any(|span| span.range.end == bytes.end));
            start = bytes.end;
        }
        assert_eq!(start, end);
    }
}
