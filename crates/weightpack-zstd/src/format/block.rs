//! The headers of a block and of its two sections.

use std::ops::Range;

use crate::bits::little_endian;
use crate::error::{Error, Result};

/// How a block is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlockKind {
    /// As it is.
    Raw = 0,
    /// As one byte to repeat.
    Run = 1,
    /// As literals and sequences.
    Compressed = 2,
}

/// The three bytes before a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockHeader {
    /// Whether this block ends the frame.
    pub last: bool,
    /// How it is stored.
    pub kind: BlockKind,
    /// The decoded size of a raw or run block; the stored size of a compressed one.
    pub size: usize,
}

impl BlockHeader {
    /// The length of the header.
    pub const LEN: usize = 3;

    /// Parses a header in a frame whose blocks are limited to `max_block_size`.
    #[inline]
    pub fn parse(bytes: &[u8], max_block_size: usize) -> Result<Self> {
        let word = little_endian(bytes.get(..Self::LEN).ok_or(Error::Truncated)?) as usize;
        let kind = match word >> 1 & 3 {
            0 => BlockKind::Raw,
            1 => BlockKind::Run,
            2 => BlockKind::Compressed,
            _ => return Err(Error::Corrupt("a block has the reserved type")),
        };
        if word >> 3 > max_block_size {
            return Err(Error::Corrupt("a block is larger than its frame allows"));
        }
        Ok(Self { last: word & 1 != 0, kind, size: word >> 3 })
    }

    /// The bytes between this header and the next.
    pub fn stored_size(&self) -> usize {
        if self.kind == BlockKind::Run { 1 } else { self.size }
    }

    pub(crate) fn to_bytes(self) -> [u8; Self::LEN] {
        let word = self.size << 3 | (self.kind as usize) << 1 | usize::from(self.last);
        [word as u8, (word >> 8) as u8, (word >> 16) as u8]
    }
}

/// How a block's literals are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LiteralsKind {
    /// As they are.
    Raw = 0,
    /// As one byte to repeat.
    Run = 1,
    /// As Huffman weights, then streams.
    Huffman = 2,
    /// As streams for the last Huffman table of the frame or its dictionary.
    Treeless = 3,
}

/// The start of a compressed block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LiteralsHeader {
    /// How the literals are stored.
    pub kind: LiteralsKind,
    /// The length of this header.
    pub header_len: usize,
    /// The number of literals.
    pub count: usize,
    /// The bytes between this header and the sequences, with any weights and jump table.
    pub stored_size: usize,
    /// Whether there are four Huffman streams rather than one; see [`four_streams`].
    pub four_streams: bool,
}

impl LiteralsHeader {
    /// Parses the header of `block`, a whole compressed block, and checks that the literals lie within it.
    #[inline]
    pub fn parse(block: &[u8], max_block_size: usize) -> Result<Self> {
        use LiteralsKind::*;
        let word = little_endian(block);
        let field = |start: u32, bits: u32| (word >> start & ((1 << bits) - 1)) as usize;
        let (kind, layout) = ([Raw, Run, Huffman, Treeless][field(0, 2)], field(2, 2));
        let header = if matches!(kind, Raw | Run) {
            let (header_len, count) = match layout {
                1 => (2, field(4, 12)),
                3 => (3, field(4, 20)),
                _ => (1, field(3, 5)),
            };
            let stored_size = if kind == Raw { count } else { 1 };
            Self { kind, header_len, count, stored_size, four_streams: false }
        } else {
            let (header_len, bits) = [(3, 10), (3, 10), (4, 14), (5, 18)][layout];
            let (count, stored_size) = (field(4, bits), field(4 + bits, bits));
            Self { kind, header_len, count, stored_size, four_streams: layout != 0 }
        };
        if header.header_len + header.stored_size > block.len() {
            return Err(Error::Corrupt("the literals run past their block"));
        }
        if header.count > max_block_size {
            return Err(Error::Corrupt("a block has more literals than its frame allows"));
        }
        Ok(header)
    }
}

/// Reads the jump table of `bytes`, which hold it and the four Huffman streams of `count` literals.
///
/// Returns where each stream lies in `bytes`. The first three decode to `count.div_ceil(4)` literals each.
#[inline]
pub fn four_streams(bytes: &[u8], count: usize) -> Result<[Range<usize>; 4]> {
    let sizes = little_endian(bytes);
    let size = |i: u32| usize::from((sizes >> (16 * i)) as u16);
    let second = 6 + size(0);
    let third = second + size(1);
    let fourth = third + size(2);
    if fourth >= bytes.len() {
        return Err(Error::Corrupt("the Huffman streams run past their section"));
    }
    if count < 6 {
        return Err(Error::Corrupt("too few literals for four streams"));
    }
    Ok([6..second, second..third, third..fourth, fourth..bytes.len()])
}

/// Where the table for one [`Field`](super::Field) of a block comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TableMode {
    /// [`Field::predefined`](super::Field::predefined).
    Predefined = 0,
    /// One byte follows, for [`Distribution::single`](super::Distribution::single).
    Single = 1,
    /// A description follows, for [`Distribution::parse`](super::Distribution::parse).
    Described = 2,
    /// The table that this field last used, in the frame or its dictionary.
    Repeat = 3,
}

/// The start of the section after the literals.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SequencesHeader {
    /// The length of this header.
    pub header_len: usize,
    /// The number of sequences.
    pub count: usize,
    /// The modes in the order of [`Field::ALL`](super::Field::ALL). With no sequences they mean nothing.
    pub modes: [TableMode; 3],
}

impl SequencesHeader {
    /// Parses the header of `section`, which runs to the end of the block.
    #[inline]
    pub fn parse(section: &[u8]) -> Result<Self> {
        use TableMode::*;
        const SHORT: Error = Error::Corrupt("the sequences header runs past its block");
        let (count, len) = match *section {
            [first @ 0..128, ..] => (usize::from(first), 1),
            [first @ 128..=254, second, ..] => (usize::from(u16::from_be_bytes([first - 128, second])), 2),
            [255, low, high, ..] => (usize::from(u16::from_le_bytes([low, high])) + 0x7f00, 3),
            _ => return Err(SHORT),
        };
        if count == 0 {
            if section.len() > len {
                return Err(Error::Corrupt("bytes follow an empty sequences section"));
            }
            return Ok(Self { header_len: len, count, modes: [Repeat; 3] });
        }
        let modes = usize::from(*section.get(len).ok_or(SHORT)?);
        if modes & 3 != 0 {
            return Err(Error::Corrupt("reserved bits of the sequences header are set"));
        }
        let mode = |shift: u32| [Predefined, Single, Described, Repeat][modes >> shift & 3];
        Ok(Self { header_len: len + 1, count, modes: [mode(6), mode(4), mode(2)] })
    }
}
