//! The encoding steps.

use std::arch::aarch64::*;
use std::hint::black_box;

use super::{Marked, WordTable, insert, opaque, opaque_number};
use crate::chunk::LANES;
use crate::coder::Writer;
use crate::coder::moves::Moves;
use crate::coder::vectors::{COMPRESS, cast};
use crate::rows::Packing;
use crate::table::{NARROW, SLOTS, Table, WIDE};

/// The steps divide in floating point, so a quotient may be one too high and its remainder negative. Nothing corrects
/// that: the table has slots for those remainders too, less by what the quotient adds.
pub(in crate::coder) struct EncodeTables {
    pub(super) symbol_count: usize,
    pub(super) moves: Moves,
    /// For each symbol, `origin << 16 | frequency`. The slot for a remainder is at `origin + remainder`.
    entries: [u32; WIDE],
    slots: [i16; 2 * SLOTS],
}

impl EncodeTables {
    pub(in crate::coder) fn new(table: &Table, packing: &Packing) -> Box<Self> {
        let (symbol_count, moves) = (table.buckets().len(), Moves::new(packing));
        let mut tables = Box::new(Self { symbol_count, moves, entries: [0; WIDE], slots: [0; 2 * SLOTS] });
        let Self { entries, slots, .. } = &mut *tables;
        let mut start = 0;
        for (entry, bucket) in entries.iter_mut().zip(table.buckets()) {
            let frequency = u32::from(bucket.frequency);
            *entry = (start + frequency) << 16 | frequency;
            start += 2 * frequency;
        }
        for (number, bucket) in table.buckets().iter().enumerate() {
            let (own, size) = (usize::from(bucket.own), SLOTS / symbol_count);
            let alias_rank = own.wrapping_add_signed(bucket.adjust.into());
            // A bucket has a run of its own symbol's ranks, and then one of its alias's.
            for (symbol, rank, offsets) in [(number, 0, 0..own), (bucket.alias.into(), alias_rank, own..size)]
            {
                let (origin, frequency) = ((entries[symbol] >> 16) as usize, entries[symbol] as u16);
                let (negative, positive) =
                    slots[origin - usize::from(frequency) + rank..].split_at_mut(frequency.into());
                let mut slot = (offsets.start * symbol_count + number) as i16;
                for (negative, positive) in negative.iter_mut().zip(&mut positive[..offsets.len()]) {
                    (*negative, *positive) = (slot - SLOTS as i16, slot);
                    slot += symbol_count as i16;
                }
            }
        }
        tables
    }
}

/// The entries of eight lanes' symbols.
#[derive(Clone, Copy)]
struct Entries {
    frequencies: uint16x8_t,
    origins: uint16x8_t,
}

/// A block between two steps. Each state is `quotient * 4096 + slot`.
#[repr(C)]
struct Block {
    quotients: [u32; LANES],
    /// Where the slots lie in the table.
    places: [u32; LANES],
    /// These may be negative.
    slots: [u32; LANES],
    /// The symbols of the step that was taken last.
    symbols: *const [u8; LANES],
    /// The stream's first word so far.
    stream: *mut u8,
}

#[target_feature(enable = "neon")]
pub(super) fn encode<const N: usize>(tables: &EncodeTables, writers: &mut [Writer<'_>; N]) {
    if tables.symbol_count == NARROW {
        let frequencies = WordTable::new(|symbol| tables.entries[symbol] as u16);
        let origins = WordTable::new(|symbol| (tables.entries[symbol] >> 16) as u16);
        encode_with(tables, writers, |symbols| {
            let (frequencies, origins) = (frequencies.get(cast(*symbols)), origins.get(cast(*symbols)));
            [0, 1].map(|half| Entries { frequencies: frequencies[half], origins: origins[half] })
        });
    } else {
        encode_with(tables, writers, |symbols| {
            let found = symbols.map(|symbol| tables.entries[usize::from(symbol)]);
            cast::<_, [[uint16x8_t; 2]; 2]>(found).map(|[first, second]| Entries {
                frequencies: vuzp1q_u16(first, second),
                origins: vuzp2q_u16(first, second),
            })
        });
    }
}

#[target_feature(enable = "neon")]
fn encode_with<const N: usize>(
    tables: &EncodeTables,
    writers: &mut [Writer<'_>; N],
    entries_of: impl Fn(&[u8; 16]) -> [Entries; 2],
) {
    let steps = writers[0].symbols.len();
    let mut blocks = writers.each_mut().map(|writer| {
        assert!(writer.symbols.len() == steps && writer.start >= steps * LANES);
        Block {
            quotients: writer.states.map(|state| state / SLOTS as u32),
            places: [0; LANES],
            slots: writer.states.map(|state| state % SLOTS as u32),
            symbols: writer.symbols.as_ptr_range().end,
            stream: writer.words[..writer.start].as_mut_ptr_range().end.cast(),
        }
    });
    let slot_count = opaque(vdupq_n_u32(SLOTS as u32));
    // Each stage runs for all blocks before the next, so that no load waits for a store just before it.
    for _ in 0..steps {
        for block in &mut blocks {
            // SAFETY: each block has this many steps.
            let symbols = unsafe {
                block.symbols = block.symbols.sub(1);
                (*block.symbols).as_chunks().0
            };
            // SAFETY: there is room for a word from every symbol.
            unsafe {
                block.step::<1>(entries_of(&symbols[1]), slot_count);
                block.step::<0>(entries_of(&symbols[0]), slot_count);
            }
        }
        // Scalar loads and stores cost less than moves out of vectors and into them.
        for block in black_box(&mut blocks) {
            // SAFETY: `step` masks each place to the table's length.
            let slot_at =
                |place: u32| opaque_number(unsafe { *tables.slots.get_unchecked(place as usize) } as usize);
            // In pairs, each of which is one load and one store.
            for lane in (0..LANES).step_by(2) {
                let (first, second) = (slot_at(block.places[lane]), slot_at(block.places[lane + 1]));
                (block.slots[lane], block.slots[lane + 1]) = (first as u32, second as u32);
            }
        }
    }
    for (writer, block) in writers.iter_mut().zip(blocks) {
        writer.start = (block.stream.addr() - writer.words.as_ptr().addr()) / 2;
        writer.states = std::array::from_fn(|lane| {
            block.quotients[lane].wrapping_mul(SLOTS as u32).wrapping_add(block.slots[lane])
        });
    }
}

impl Block {
    /// Takes 16 lanes through a step, as far as the places of their slots.
    ///
    /// # Safety
    /// The stream must have room for 16 more words.
    #[inline]
    #[target_feature(enable = "neon")]
    unsafe fn step<const HALF: usize>(&mut self, entries: [Entries; 2], slot_count: uint32x4_t) {
        let states = load(&self.slots.as_chunks().0[HALF]);
        let mut quotients = load(&self.quotients.as_chunks().0[HALF]);
        let (mut places, mut stream) = (quotients, self.stream);
        for index in (0..2).rev() {
            let Entries { frequencies, origins } = entries[index];
            let first = vmlaq_u32(states[index][0], quotients[index][0], slot_count);
            let second = vmlaq_u32(states[index][1], quotients[index][1], slot_count);
            let (low, high) = (vuzp1q_u16(cast(first), cast(second)), vuzp2q_u16(cast(first), cast(second)));
            let full = opaque(vcgeq_u16(vshrq_n_u16::<4>(high), frequencies));
            let marked = Marked::new(full);
            // SAFETY: the caller's promise, since each store has eight words and at most that many are kept.
            unsafe { vst1q_u8(stream.sub(16), vqtbl1q_u8(cast(low), cast(COMPRESS[marked.mask]))) };
            stream = stream.with_addr(opaque_number(stream.addr() - marked.len));

            // Where a word has left the state, its place goes to the divisor.
            let (kept, lifted) = (vbicq_u16(frequencies, full), vandq_u16(frequencies, full));
            quotients[index] = [
                divide(first, cast(vzip1q_u16(kept, lifted))),
                divide(second, cast(vzip2q_u16(kept, lifted))),
            ];
            let quotient = vuzp1q_u16(cast(quotients[index][0]), cast(quotients[index][1]));
            let place = vmlsq_u16(opaque(vaddq_u16(origins, insert(low, high, full))), quotient, frequencies);
            let place = opaque(vandq_u16(place, vdupq_n_u16(2 * SLOTS as u16 - 1)));
            places[index] = [vmovl_u16(vget_low_u16(place)), vmovl_high_u16(place)];
        }
        store(&mut self.quotients.as_chunks_mut().0[HALF], quotients);
        store(&mut self.places.as_chunks_mut().0[HALF], places);
        self.stream = stream;
    }
}

#[inline]
#[target_feature(enable = "neon")]
fn load(lanes: &[u32; 16]) -> [[uint32x4_t; 2]; 2] {
    // SAFETY: the load covers the array.
    let uint32x4x4_t(a, b, c, d) = unsafe { vld1q_u32_x4(lanes.as_ptr()) };
    [[a, b], [c, d]]
}

#[inline]
#[target_feature(enable = "neon")]
fn store(lanes: &mut [u32; 16], [[a, b], [c, d]]: [[uint32x4_t; 2]; 2]) {
    // SAFETY: the store covers the array.
    unsafe { vst1q_u32_x4(lanes.as_mut_ptr(), uint32x4x4_t(a, b, c, d)) }
}

/// The quotient or one more, for quotients under 2^20. In f32 those are off by at most an eighth.
#[inline]
#[target_feature(enable = "neon")]
fn divide(dividend: uint32x4_t, divisor: uint32x4_t) -> uint32x4_t {
    vcvtnq_u32_f32(vdivq_f32(vcvtq_f32_u32(dividend), vcvtq_f32_u32(divisor)))
}
