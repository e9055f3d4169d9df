//! The decoding steps.

use std::arch::aarch64::*;
use std::hint::black_box;

use super::{Marked, WordTable, byte_table, insert, opaque, opaque_number};
use crate::chunk::{GROUP, LANES};
use crate::coder::moves::Moves;
use crate::coder::vectors::{EXPAND, cast};
use crate::coder::{Reader, Readers, window};
use crate::rows::{Packing, Symbols};
use crate::table::{NARROW, SLOTS, Table};

pub(in crate::coder) struct DecodeTables {
    lookup: Lookup,
    pub(super) moves: Moves,
}

enum Lookup {
    Buckets(Buckets),
    /// For each slot, `frequency << 20 | symbol % 16 << 16 | symbol / 16 << 12 | rank`.
    Slots(Box<[u32; SLOTS]>),
}

struct Buckets {
    own: uint8x16x2_t,
    alias: uint8x16x2_t,
    adjust: WordTable,
    frequency: WordTable,
}

impl DecodeTables {
    pub(in crate::coder) fn new(table: &Table, packing: &Packing) -> Self {
        let buckets = table.buckets();
        let lookup = if buckets.len() == NARROW {
            Lookup::Buckets(Buckets {
                own: byte_table(|i| buckets[i].own),
                alias: byte_table(|i| buckets[i].alias),
                adjust: WordTable::new(|i| buckets[i].adjust as u16),
                frequency: WordTable::new(|i| buckets[i].frequency),
            })
        } else {
            let mut slots = Box::new([0; SLOTS]);
            table.for_each_slot(|slot, symbol, rank| {
                let rest = (symbol % 16) << 16 | (symbol / 16) << 12 | rank;
                slots[slot] = u32::from(buckets[symbol].frequency) << 20 | rest as u32;
            });
            Lookup::Slots(slots)
        };
        Self { lookup, moves: Moves::new(packing) }
    }
}

/// What 16 lanes' slots stand for.
#[derive(Clone, Copy)]
struct Found {
    symbols: uint8x16_t,
    ranks: [uint16x8_t; 2],
    frequencies: [uint16x8_t; 2],
}

impl Buckets {
    #[inline]
    #[target_feature(enable = "neon")]
    fn find(&self, low: [uint16x8_t; 2]) -> Found {
        let bucket = vandq_u8(vuzp1q_u8(cast(low[0]), cast(low[1])), vdupq_n_u8(31));
        let shifted = opaque(vshrn_high_n_u16::<5>(vshrn_n_u16::<5>(low[0]), low[1]));
        let offset = opaque(vandq_u8(shifted, vdupq_n_u8(127)));
        // Where the slot is the bucket's own, this lies outside every table.
        let aliased = vorrq_u8(bucket, vcgtq_u8(vqtbl2q_u8(self.own, bucket), offset));
        let symbols = vqtbx2q_u8(bucket, self.alias, aliased);
        let adjust = self.adjust.get(aliased);
        let ranks = [vaddw_u8(adjust[0], vget_low_u8(offset)), vaddw_high_u8(adjust[1], offset)];
        Found { symbols, ranks, frequencies: self.frequency.get(symbols) }
    }
}

/// Looks up each lane's slot. Scalar loads and stores cost less than moves out of vectors and into them.
#[inline(always)]
fn gather(slots: &[u32; SLOTS], low: &[u16; LANES], entries: &mut [u32; LANES]) {
    for (entries, &four) in entries.as_chunks_mut::<4>().0.iter_mut().zip(low.as_chunks::<4>().0) {
        let four = opaque_number(cast(four));
        for (lane, entry) in entries.iter_mut().enumerate() {
            *entry = slots[(four >> (16 * lane)) % SLOTS];
        }
    }
    black_box(entries);
}

/// Takes apart 16 entries of [`Lookup::Slots`].
#[inline]
#[target_feature(enable = "neon")]
fn unpack(entries: &[u32; 16]) -> Found {
    // SAFETY: the two loads cover the array.
    let (a, b) = unsafe { (vld2q_u16(entries.as_ptr().cast()), vld2q_u16(entries[8..].as_ptr().cast())) };
    let (upper, lower) = (vuzp2q_u8(cast(a.0), cast(b.0)), vuzp1q_u8(cast(a.1), cast(b.1)));
    let rank_mask = vdupq_n_u16(SLOTS as u16 - 1);
    Found {
        symbols: vbslq_u8(vdupq_n_u8(15), lower, upper),
        ranks: [vandq_u16(a.0, rank_mask), vandq_u16(b.0, rank_mask)],
        frequencies: [vshrq_n_u16::<4>(a.1), vshrq_n_u16::<4>(b.1)],
    }
}

impl Reader {
    /// The low halves of 16 lanes' states.
    #[inline(always)]
    fn low_of(&self, half: usize) -> [uint16x8_t; 2] {
        cast(self.low.as_chunks::<16>().0[half])
    }

    /// Takes 16 lanes to their next states, and returns where the words after theirs start.
    ///
    /// # Safety
    /// There must be 16 words at `next`.
    #[inline]
    #[target_feature(enable = "neon")]
    unsafe fn advance(&mut self, half: usize, found: Found, mut next: *const u8) -> *const u8 {
        let mut lows = self.low_of(half);
        let mut highs: [uint16x8_t; 2] = cast(self.high.as_chunks::<16>().0[half]);
        for (index, (low, high)) in lows.iter_mut().zip(&mut highs).enumerate() {
            // The next state is (state >> 12) * frequency + rank, which is high * scale + rest.
            let frequency = found.frequencies[index];
            let scale = vshlq_n_u16::<4>(frequency);
            let rest = vmlaq_u16(opaque(found.ranks[index]), vshrq_n_u16::<12>(*low), frequency);
            let first = vmlal_u16(vmovl_u16(vget_low_u16(rest)), vget_low_u16(*high), vget_low_u16(scale));
            let second = vmlal_high_u16(vmovl_high_u16(rest), *high, scale);
            let (lower, upper) =
                (vuzp1q_u16(cast(first), cast(second)), vuzp2q_u16(cast(first), cast(second)));

            let empty = vceqzq_u16(upper);
            let marked = Marked::new(empty);
            // SAFETY: the caller's promise, since each load has eight words and at most that many are taken.
            let words = unsafe { vld1q_u8(next) };
            *high = insert(upper, lower, empty);
            *low = cast(vqtbx1q_u8(cast(lower), words, cast(EXPAND[marked.mask])));
            next = next.with_addr(opaque_number(next.addr() + marked.len));
        }
        self.low.as_chunks_mut::<16>().0[half] = cast(lows);
        self.high.as_chunks_mut::<16>().0[half] = cast(highs);
        next
    }

    /// Takes all lanes through a step. `find` is given the number of a half of them.
    #[inline]
    #[target_feature(enable = "neon")]
    fn step(&mut self, payload: &[u8], find: impl Fn(&Self, usize) -> Found) -> Option<[u8; LANES]> {
        let start = window(payload, self.at)?.as_ptr();
        let first = find(self, 0);
        // SAFETY: the window has 32 words.
        let middle = unsafe { self.advance(0, first, start) };
        let second = find(self, 1);
        // SAFETY: at most 16 of them have been taken.
        let end = unsafe { self.advance(1, second, middle) };
        self.at = end.addr() - payload.as_ptr().addr();
        Some(cast([first.symbols, second.symbols]))
    }
}

/// The states stay in memory, since the tables and one block's step fill the registers. The blocks take turns, so that
/// the processor can start on one while another's chain is under way.
#[target_feature(enable = "neon")]
pub(super) fn decode<const N: usize>(
    tables: &DecodeTables,
    readers: &mut Readers<'_, N>,
    symbols: &mut [Symbols; N],
) -> Option<()> {
    match &tables.lookup {
        Lookup::Buckets(buckets) => decode_narrow(buckets, readers, symbols),
        Lookup::Slots(slots) => decode_wide(slots, readers, symbols),
    }
}

#[inline(never)]
#[target_feature(enable = "neon")]
fn decode_narrow<const N: usize>(
    buckets: &Buckets,
    readers: &mut Readers<'_, N>,
    symbols: &mut [Symbols; N],
) -> Option<()> {
    for step in 0..GROUP / LANES {
        for (reader, symbols) in readers.blocks.iter_mut().zip(&mut *symbols) {
            symbols[step] = reader.step(readers.payload, |reader, half| buckets.find(reader.low_of(half)))?;
        }
    }
    Some(())
}

#[inline(never)]
#[target_feature(enable = "neon")]
fn decode_wide<const N: usize>(
    slots: &[u32; SLOTS],
    readers: &mut Readers<'_, N>,
    symbols: &mut [Symbols; N],
) -> Option<()> {
    let mut entries = [[0; LANES]; N];
    for step in 0..GROUP / LANES {
        for (reader, entries) in readers.blocks.iter().zip(&mut entries) {
            gather(slots, &reader.low, entries);
        }
        for ((reader, symbols), entries) in readers.blocks.iter_mut().zip(&mut *symbols).zip(&entries) {
            symbols[step] = reader.step(readers.payload, |_, half| unpack(&entries.as_chunks().0[half]))?;
        }
    }
    Some(())
}
