//! The codec with NEON. A 32-symbol table is looked up a byte at a time, for 16 lanes at once. Larger tables are
//! read by scalar loads, which leave the vector units free.
#![allow(unsafe_code)]

mod decode;
mod encode;
mod rows;

use std::arch::aarch64::*;
use std::arch::asm;

pub(super) use decode::DecodeTables;
pub(super) use encode::EncodeTables;

use super::vectors::{Plain, cast};
use super::{Readers, Writer};
use crate::rows::{Row, Symbols};
use crate::table::NARROW;

/// Proof that the processor has NEON, and that it is little-endian like the payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Neon(());

impl Neon {
    pub(super) fn detect() -> Option<Self> {
        cfg!(all(target_feature = "neon", target_endian = "little")).then_some(Self(()))
    }

    pub(super) fn decode<const N: usize>(
        self,
        tables: &DecodeTables,
        readers: &mut Readers<'_, N>,
        symbols: &mut [Symbols; N],
    ) -> Option<()> {
        // SAFETY: `self` proves the feature.
        unsafe { decode::decode(tables, readers, symbols) }
    }

    pub(super) fn merge(self, tables: &DecodeTables, symbols: &Symbols, raw: &[Row], out: &mut [Row]) {
        // SAFETY: `self` proves the feature.
        unsafe {
            match tables.moves.split.width {
                1 => rows::merge::<1>(&tables.moves, symbols, raw, out),
                2 => rows::merge::<2>(&tables.moves, symbols, raw, out),
                _ => rows::merge::<4>(&tables.moves, symbols, raw, out),
            }
        }
    }

    pub(super) fn separate(
        self,
        tables: &EncodeTables,
        values: &[Row],
        symbols: &mut Symbols,
        raw: &mut [Row],
    ) -> u32 {
        let (moves, count) = (&tables.moves, tables.symbol_count);
        // SAFETY: `self` proves the feature.
        unsafe {
            match moves.split.width {
                1 => rows::separate::<1>(moves, values, count, symbols, raw),
                2 => rows::separate::<2>(moves, values, count, symbols, raw),
                _ => rows::separate::<4>(moves, values, count, symbols, raw),
            }
        }
    }

    pub(super) fn encode<const N: usize>(self, tables: &EncodeTables, writers: &mut [Writer<'_>; N]) {
        // SAFETY: `self` proves the feature.
        unsafe { encode::encode(tables, writers) }
    }
}

impl Plain for usize {}
impl Plain for uint8x16_t {}
impl Plain for uint16x8_t {}
impl Plain for uint32x4_t {}

/// Hides where a vector came from. The compiler would otherwise rearrange the operations around it into more of them.
#[inline(always)]
fn opaque<T: Plain>(vector: T) -> T {
    let mut bytes: uint8x16_t = cast(vector);
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {0:v} */", inout(vreg) bytes, options(nomem, nostack, preserves_flags)) };
    cast(bytes)
}

/// [`opaque`] for a number.
#[inline(always)]
fn opaque_number(mut number: usize) -> usize {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {0} */", inout(reg) number, options(nomem, nostack, preserves_flags)) };
    number
}

/// `into`, with the bits that `mask` marks taken from `from`. The compiler makes up to three instructions of a select.
#[inline(always)]
fn insert<T: Plain>(into: T, from: T, mask: T) -> T {
    let (mut into, from, mask): (uint8x16_t, uint8x16_t, uint8x16_t) = (cast(into), cast(from), cast(mask));
    // SAFETY: it touches only these registers, and everything here runs under a `Neon`.
    unsafe {
        asm!(
            "bit {0:v}.16b, {1:v}.16b, {2:v}.16b",
            inout(vreg) into, in(vreg) from, in(vreg) mask,
            options(nomem, nostack, preserves_flags),
        )
    };
    cast(into)
}

/// A table of 32 bytes.
fn byte_table(entry: impl Fn(usize) -> u8) -> uint8x16x2_t {
    let [first, second] = cast::<[u8; NARROW], _>(std::array::from_fn(entry));
    uint8x16x2_t(first, second)
}

/// A table of 32 words, as their low and high bytes.
#[derive(Clone, Copy)]
struct WordTable([uint8x16x2_t; 2]);

impl WordTable {
    fn new(entry: impl Fn(usize) -> u16) -> Self {
        Self([0, 1].map(|byte| byte_table(|index| entry(index).to_le_bytes()[byte])))
    }

    /// The words for 16 lanes. An index outside the table gives zero.
    #[inline]
    #[target_feature(enable = "neon")]
    fn get(self, index: uint8x16_t) -> [uint16x8_t; 2] {
        let (low, high) = (vqtbl2q_u8(self.0[0], index), vqtbl2q_u8(self.0[1], index));
        cast([vzip1q_u8(low, high), vzip2q_u8(low, high)])
    }
}

/// Which of eight lanes take a word from the stream, or give one.
struct Marked {
    /// A bit for each lane.
    mask: usize,
    /// The bytes of their words: at most 16.
    len: usize,
}

impl Marked {
    /// Each lane must be all ones or all zeros.
    #[inline]
    #[target_feature(enable = "neon")]
    fn new(lanes: uint16x8_t) -> Self {
        // One sum has the mask in its low byte, and the length in its high one.
        const WEIGHTS: [u16; 8] = [0x201, 0x202, 0x204, 0x208, 0x210, 0x220, 0x240, 0x280];
        let sum = opaque_number(vaddvq_u16(vandq_u16(lanes, cast(WEIGHTS))).into());
        Self { mask: sum & 255, len: sum >> 8 }
    }
}
