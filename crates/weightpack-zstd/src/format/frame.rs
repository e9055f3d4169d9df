//! Frame headers.

use super::{MAGIC, MAX_BLOCK_SIZE};
use crate::bits::little_endian;
use crate::error::{Error, Result};

/// The start of a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame {
    /// A frame with content.
    Data(FrameHeader),
    /// A frame that decoders pass over.
    Skippable {
        /// Its length in bytes, with its eight-byte header.
        len: u64,
    },
}

/// What a frame says of itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FrameHeader {
    /// Bytes from the start of the magic number to the first block.
    pub header_len: usize,
    /// How far back a match may reach. This is a claim: do not allocate it unseen.
    pub window_size: u64,
    /// The decoded size, if declared. This too is a claim.
    pub content_size: Option<u64>,
    /// The dictionary needed. Zero names none, though one may still be needed.
    pub dictionary_id: u32,
    /// Whether the low half of the content's XXH64 follows the last block.
    pub has_checksum: bool,
}

impl Frame {
    /// The most bytes that [`Frame::parse`] needs.
    pub const MAX_HEADER_LEN: usize = 18;

    /// Parses a magic number and the header after it. [`Error::Truncated`] means that more bytes may help.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let starts_with = |magic: [u8; 4], first_mask: u8| {
            bytes.iter().zip(magic).zip([first_mask, 255, 255, 255]).all(|((b, m), mask)| b & mask == m)
        };
        if starts_with(MAGIC, 0xff) {
            FrameHeader::parse(bytes).map(Self::Data)
        } else if starts_with([0x50, 0x2a, 0x4d, 0x18], 0xf0) {
            Ok(Self::Skippable { len: 8 + little_endian(bytes.get(4..8).ok_or(Error::Truncated)?) })
        } else {
            Err(Error::UnknownMagic)
        }
    }
}

impl FrameHeader {
    fn parse(bytes: &[u8]) -> Result<Self> {
        let flags = *bytes.get(4).ok_or(Error::Truncated)?;
        if flags & 0x08 != 0 {
            return Err(Error::Corrupt("a reserved bit of the frame header is set"));
        }
        let single_segment = flags & 0x20 != 0;
        let id_start = 5 + usize::from(!single_segment);
        let size_start = id_start + [0, 1, 2, 4][usize::from(flags & 3)];
        let size_len = [usize::from(single_segment), 2, 4, 8][usize::from(flags >> 6)];
        let header = bytes.get(..size_start + size_len).ok_or(Error::Truncated)?;

        let size = little_endian(&header[size_start..]) + if size_len == 2 { 256 } else { 0 };
        Ok(Self {
            header_len: header.len(),
            window_size: match single_segment {
                true => size,
                false => u64::from(8 + (header[5] & 7)) << (7 + (header[5] >> 3)),
            },
            content_size: (size_len > 0).then_some(size),
            dictionary_id: little_endian(&header[id_start..size_start]) as u32,
            has_checksum: flags & 0x04 != 0,
        })
    }

    /// The most that a block of this frame may store or decode to.
    pub fn max_block_size(&self) -> usize {
        self.window_size.min(MAX_BLOCK_SIZE as u64) as usize
    }
}
