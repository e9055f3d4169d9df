//! A payload, parsed and validated into the description that every decoder works from.

use std::ops::Range;

use crate::Error;
pub use crate::table::{Bucket, Table};
use crate::table::{NARROW, WIDE};

/// The number of interleaved rANS states.
pub const LANES: usize = 32;
/// Values in a group, the unit in which raw bits are packed.
pub const GROUP: usize = 1024;
/// Bytes in a row: one 32-bit word for each lane.
pub const ROW: usize = 4 * LANES;
/// A part's fixed-size data starts at a multiple of this from the start of the payload.
pub const ALIGNMENT: usize = 32;
/// The most groups in a block, so that a patch's position fits 16 bits.
pub(crate) const MAX_GROUPS: usize = 64;

pub(crate) const STORED: u8 = 0;
pub(crate) const CONSTANT: u8 = 1;
pub(crate) const CODED: u8 = 2;

/// A payload that has been parsed and validated, and is ready to decode.
// All ranges in it lie within the payload.
#[derive(Debug)]
pub struct Chunk<'a> {
    pub(crate) payload: &'a [u8],
    pub(crate) len: usize,
    pub(crate) parts: Vec<Part>,
}

/// The whole chunk or, where there are `n` parts, every `n`th byte of it.
#[derive(Debug)]
pub enum Part {
    /// The bytes as they are.
    Stored(Range<usize>),
    /// These bytes, repeated. There are 1, 2, 4 or 8.
    Constant(Range<usize>),
    /// Symbols and raw bits.
    Coded(Coded),
}

/// An entropy-coded part.
#[derive(Debug)]
pub struct Coded {
    /// How a value is made from its symbol and raw bits.
    pub split: Split,
    /// The symbols' frequencies.
    pub table: Table,
    /// The blocks in order. All but the last have the same number of groups.
    pub blocks: Vec<Block>,
    /// The bytes after the last whole group, as they are.
    pub tail: Range<usize>,
}

/// The fields of a value, from its top bit down:
///
/// ```text
/// | sign (optional, raw) | base + symbol | raw bits | zeros |   all XOR `flip`
///                                   shift ^      low ^
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Split {
    /// Bytes in a value: 1, 2 or 4.
    pub width: u8,
    /// The lowest bit of the symbol's field.
    pub shift: u8,
    /// The lowest raw bit.
    pub low: u8,
    /// Whether the top bit is raw.
    pub sign: bool,
    /// What symbol 0 stands for.
    pub base: u16,
    /// XORed with each value last.
    pub flip: u32,
}

/// Groups that decode without any others.
#[derive(Debug)]
pub struct Block {
    /// The number of groups.
    pub groups: usize,
    /// The 32 states, then the raw rows.
    pub fixed: Range<usize>,
    /// The 16-bit words that refill the states, at an even offset. At least [`ROW`] bytes of payload follow them.
    pub words: Range<usize>,
    /// Values to put in last, each a 16-bit position and a value. Positions rise and lie in the block.
    pub patches: Range<usize>,
}

impl Split {
    pub(crate) const fn bits(self) -> u32 {
        8 * self.width as u32
    }

    /// The number of raw bits below the symbol.
    pub(crate) const fn field_bits(self) -> u32 {
        (self.shift - self.low) as u32
    }

    /// Raw bits in a value, which is also raw rows in a group.
    pub(crate) fn raw_rows(self) -> usize {
        self.field_bits() as usize + usize::from(self.sign)
    }

    /// Repeats one value across a 32-bit word.
    #[doc(hidden)]
    pub const fn spread(self, value: u32) -> u32 {
        value * (u32::MAX / (u32::MAX >> (32 - self.bits())))
    }

    /// The size of a block's states and raw rows. The states carry half of the last row.
    pub(crate) fn fixed_len(self, groups: usize) -> usize {
        ROW + (groups * self.raw_rows() * ROW).saturating_sub(ROW / 2)
    }

    fn is_valid(self, symbols: usize) -> bool {
        matches!(self.width, 1 | 2 | 4)
            && self.low <= self.shift
            && u32::from(self.shift) < self.bits()
            && u64::from(self.flip) >> self.bits() == 0
            && (u64::from(self.base) + symbols as u64) << self.shift
                <= 1 << (self.bits() - u32::from(self.sign))
    }
}

impl<'a> Chunk<'a> {
    /// Parses a payload that stands for `len` bytes. It allocates in proportion to the payload alone.
    pub fn parse(payload: &'a [u8], len: usize) -> Result<Self, Error> {
        Self::read(Cursor::new(payload), len)
    }

    /// Parses a payload of which only the header and the directory need be there, and so checks no patch. That is
    /// enough to plan a GPU's decoding, which clips each patch. It is not for decoding on the CPU.
    #[doc(hidden)] // For weightpack's own crates: outside the promise of compatibility.
    pub fn outline(payload: &'a [u8], len: usize) -> Result<Self, Error> {
        Self::read(Cursor { checks_patches: false, ..Cursor::new(payload) }, len)
    }

    fn read(mut cursor: Cursor<'a>, len: usize) -> Result<Self, Error> {
        let payload = cursor.payload;
        let count = usize::from(cursor.byte()?);
        if !matches!(count, 1 | 2 | 4 | 8) || !len.is_multiple_of(count) {
            return Err(Error::Corrupt("the number of byte planes does not fit the chunk"));
        }
        let parts = (0..count).map(|_| cursor.part(len / count, count > 1)).collect::<Result<_, _>>()?;
        cursor.finish()?;
        Ok(Self { payload, len, parts })
    }

    /// The bytes that the parts' ranges refer to.
    #[doc(hidden)] // For weightpack's own crates: outside the promise of compatibility.
    pub fn payload(&self) -> &'a [u8] {
        self.payload
    }

    /// The number of bytes that the chunk decodes to.
    pub fn decoded_len(&self) -> usize {
        self.len
    }

    /// One part, or one for each byte plane. Byte planes hold one-byte values.
    #[doc(hidden)] // For weightpack's own crates: outside the promise of compatibility.
    pub fn parts(&self) -> &[Part] {
        &self.parts
    }
}

pub(crate) struct Cursor<'a> {
    payload: &'a [u8],
    at: usize,
    checks_patches: bool,
}

impl<'a> Cursor<'a> {
    pub(crate) fn new(payload: &'a [u8]) -> Self {
        Self { payload, at: 0, checks_patches: true }
    }

    pub(crate) fn rest(&self) -> &'a [u8] {
        &self.payload[self.at..]
    }

    pub(crate) fn finish(self) -> Result<(), Error> {
        if self.rest().is_empty() {
            Ok(())
        } else {
            Err(Error::Corrupt("bytes are left over after the coded data"))
        }
    }

    pub(crate) fn align(&mut self, to: usize) -> Result<(), Error> {
        self.take(self.at.next_multiple_of(to) - self.at).map(drop)
    }

    /// Reads a 4-byte number.
    pub(crate) fn length(&mut self) -> Result<usize, Error> {
        self.array().map(|bytes| u32::from_le_bytes(bytes) as usize)
    }

    pub(crate) fn take(&mut self, len: usize) -> Result<Range<usize>, Error> {
        if len > self.payload.len() - self.at {
            return Err(Error::Truncated);
        }
        self.at += len;
        Ok(self.at - len..self.at)
    }

    pub(crate) fn array<const N: usize>(&mut self) -> Result<[u8; N], Error> {
        let bytes = self.payload[self.at..].first_chunk().ok_or(Error::Truncated)?;
        self.at += N;
        Ok(*bytes)
    }

    pub(crate) fn byte(&mut self) -> Result<u8, Error> {
        self.array().map(|[byte]| byte)
    }

    fn part(&mut self, len: usize, is_plane: bool) -> Result<Part, Error> {
        let kind = self.byte()?;
        match kind {
            STORED => return self.take(len).map(Part::Stored),
            CONSTANT | CODED => {}
            _ => return Err(Error::TooNew(kind)),
        }
        let width = self.byte()?;
        if !matches!(width, 1 | 2 | 4 | 8) || !len.is_multiple_of(width.into()) || (is_plane && width > 1) {
            return Err(Error::Corrupt("the width of the values does not fit the chunk"));
        }
        if kind == CONSTANT {
            self.take(width.into()).map(Part::Constant)
        } else {
            self.coded(len, width).map(Part::Coded)
        }
    }

    fn coded(&mut self, len: usize, width: u8) -> Result<Coded, Error> {
        let [last_symbol, shift, low, sign, block_groups] = self.array()?;
        let (base, flip) = (u16::from_le_bytes(self.array()?), u32::from_le_bytes(self.array()?));
        let split = Split { width, shift, low, sign: sign == 1, base, flip };
        let (symbols, block_groups) = (usize::from(last_symbol) + 1, usize::from(block_groups));
        if !matches!(symbols, NARROW | WIDE) || sign > 1 || !split.is_valid(symbols) {
            return Err(Error::Corrupt("the bit fields do not fit the values"));
        }
        if !(1..=MAX_GROUPS).contains(&block_groups) {
            return Err(Error::Corrupt("the block size is out of range"));
        }
        let table = Table::read(self, symbols)?;

        let width = usize::from(width);
        let all_groups = len / width / GROUP;
        let directory = self.take(4 * all_groups.div_ceil(block_groups))?;
        let mut blocks = Vec::with_capacity(directory.len() / 4);
        for &[w0, w1, p0, p1] in self.payload[directory].as_chunks().0 {
            let groups = block_groups.min(all_groups - blocks.len() * block_groups);
            self.align(2)?;
            let words = self.take(2 * usize::from(u16::from_le_bytes([w0, w1])))?;
            let patches = self.take((2 + width) * usize::from(u16::from_le_bytes([p0, p1])))?;
            let mut free = 0;
            for (position, _) in self::patches(&self.payload[patches.clone()], width) {
                if self.checks_patches && !(free..groups * GROUP).contains(&position) {
                    return Err(Error::Corrupt("a patch is out of place"));
                }
                free = position + 1;
            }
            blocks.push(Block { groups, fixed: 0..0, words, patches });
        }
        self.align(ALIGNMENT)?;
        for block in &mut blocks {
            block.fixed = self.take(split.fixed_len(block.groups))?;
        }
        let tail = self.take(len - all_groups * GROUP * width)?;
        Ok(Coded { split, table, blocks, tail })
    }
}

/// The position and value of each patch in a list.
pub(crate) fn patches(list: &[u8], width: usize) -> impl Iterator<Item = (usize, &[u8])> {
    list.chunks_exact(2 + width).map(|patch| (u16::from_le_bytes([patch[0], patch[1]]).into(), &patch[2..]))
}
