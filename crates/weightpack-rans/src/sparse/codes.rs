//! Rice, Exp-Golomb and LEB128 codes. Bits go from each byte's lowest up.

use crate::Error;
use crate::chunk::Cursor;
use crate::filter::peek;

/// The bits of a code's parameter, at the start of a stream.
const PARAMETER_BITS: u32 = 5;
/// A Rice code stands for no more than this, which is more than a chunk has values.
const MAX_RICE: u64 = 1 << 24;

pub(super) fn write_leb128(mut number: usize, out: &mut Vec<u8>) {
    while number >= 128 {
        out.push(number as u8 | 128);
        number >>= 7;
    }
    out.push(number as u8);
}

pub(super) fn read_leb128(cursor: &mut Cursor<'_>) -> Result<usize, Error> {
    let mut number = 0;
    for shift in [0, 7, 14, 21] {
        let byte = cursor.byte()?;
        number |= usize::from(byte & 127) << shift;
        if byte < 128 {
            return Ok(number);
        }
    }
    Err(Error::Corrupt("the length of a stream takes more than four bytes"))
}

/// Appends one stream to a buffer.
pub(super) struct Writer<'a> {
    out: &'a mut Vec<u8>,
    word: u64,
    /// The bits of `word` in use, which are under 32 between calls.
    held: u32,
}

impl<'a> Writer<'a> {
    pub(super) fn new(out: &'a mut Vec<u8>) -> Self {
        Self { out, word: 0, held: 0 }
    }

    /// Appends a number of at most 32 bits.
    #[inline(always)]
    pub(super) fn bits(&mut self, number: u64, count: u32) {
        self.word |= number << self.held;
        self.held += count;
        if self.held >= 32 {
            self.out.extend_from_slice(&(self.word as u32).to_le_bytes());
            self.word >>= 32;
            self.held -= 32;
        }
    }

    pub(super) fn parameter(&mut self, k: u32) {
        self.bits(k.into(), PARAMETER_BITS);
    }

    /// Appends some zeros, a one, and the low `count` bits of a number.
    #[inline(always)]
    fn code(&mut self, mut zeros: u32, number: u64, count: u32) {
        let low = number & ((1 << count) - 1);
        if zeros + count < 32 {
            return self.bits((low << 1 | 1) << zeros, zeros + 1 + count);
        }
        while zeros >= 32 {
            self.bits(0, 32);
            zeros -= 32;
        }
        self.bits(1 << zeros, zeros + 1);
        self.bits(low, count);
    }

    #[inline(always)]
    pub(super) fn rice(&mut self, number: u32, k: u32) {
        self.code(number >> k, number.into(), k);
    }

    #[inline(always)]
    pub(super) fn exp_golomb(&mut self, number: u32, k: u32) {
        let shifted = u64::from(number) + (1 << k);
        self.code(shifted.ilog2() - k, shifted, shifted.ilog2());
    }

    /// Pads the stream to a byte, and returns the buffer's length.
    pub(super) fn finish(self) -> usize {
        self.out.extend_from_slice(&self.word.to_le_bytes()[..self.held.div_ceil(8) as usize]);
        self.out.len()
    }
}

/// Reads one stream, which goes on with zeros. A code is `None` where the stream has ended.
#[derive(Clone, Copy)]
pub(super) struct Reader<'a> {
    bytes: &'a [u8],
    position: usize,
}

impl<'a> Reader<'a> {
    pub(super) fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, position: 0 }
    }

    /// Takes at most 32 bits.
    #[inline(always)]
    pub(super) fn bits(&mut self, count: u32) -> u64 {
        let number = peek(self.bytes, self.position) & ((1 << count) - 1);
        self.position += count as usize;
        number
    }

    pub(super) fn parameter(&mut self) -> u32 {
        self.bits(PARAMETER_BITS) as u32
    }

    /// Takes zeros and a one, and returns the number of zeros.
    #[inline(always)]
    fn unary(&mut self) -> Option<u64> {
        let start = self.position;
        loop {
            let word = peek(self.bytes, self.position);
            if word != 0 {
                self.position += word.trailing_zeros() as usize + 1;
                return Some((self.position - 1 - start) as u64);
            }
            self.position += 56;
            if self.position >= 8 * self.bytes.len() {
                return None;
            }
        }
    }

    #[inline(always)]
    pub(super) fn rice(&mut self, k: u32) -> Option<u32> {
        let high = self.unary()?.min(MAX_RICE);
        Some((high << k | self.bits(k)).min(MAX_RICE) as u32)
    }

    /// A Rice code and the bit after it. Most lie within one look at the stream.
    #[inline(always)]
    pub(super) fn rice_and_bit(&mut self, k: u32) -> Option<(u32, bool)> {
        let word = peek(self.bytes, self.position);
        let zeros = word.trailing_zeros();
        if zeros + k > 54 {
            return Some((self.rice(k)?, self.bits(1) == 1));
        }
        self.position += (zeros + k + 2) as usize;
        let rest = word >> (zeros + 1);
        let number = u64::from(zeros) << k | rest & ((1 << k) - 1);
        Some((number.min(MAX_RICE) as u32, rest >> k & 1 == 1))
    }

    #[inline(always)]
    pub(super) fn exp_golomb(&mut self, k: u32) -> Option<u64> {
        let count = self.unary()? + u64::from(k);
        if count > 32 {
            return None;
        }
        Some((1 << count | self.bits(count as u32)) - (1 << k))
    }
}
