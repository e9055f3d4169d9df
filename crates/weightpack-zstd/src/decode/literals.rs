//! The loops that decode Huffman streams.
//!
//! A stream may be read past its start, into the input before it. That is harmless: such a stream does
//! not end where it must, and is refused. Only the start of the whole input bounds the loops.
#![allow(unsafe_code)]

use std::ops::Range;

use crate::bits;
use crate::cpu::{Cpu, dispatch};
use crate::error::{Error, Result};
use crate::format;
use crate::hint::opaque_pointer;
use crate::tables::{HuffmanTable, PairTable};

/// Look-ups between refills: five codes of 11 bits fit the 56 bits that a refill guarantees.
const ROUND: usize = 5;
/// The most that a round moves a stream back, in bytes.
const ROUND_BYTES: usize = 7;

/// Decodes the stream in `input[stream]`, which must fill `out` exactly.
pub(super) fn decode_one(
    cpu: Cpu,
    table: &HuffmanTable,
    input: &[u8],
    stream: Range<usize>,
    out: &mut [u8],
) -> Result<()> {
    let position = bits::marker(input, stream.clone())?;
    dispatch!(cpu, |_| finish(table, input, position, stream.start, out))
}

/// Decodes the jump table and four streams in `input[section]`, which must fill `out` exactly.
pub(super) fn decode_four(
    cpu: Cpu,
    table: &HuffmanTable,
    pairs: Option<&PairTable>,
    input: &[u8],
    section: Range<usize>,
    out: &mut [u8],
) -> Result<()> {
    let streams = format::four_streams(&input[section.clone()], out.len())?
        .map(|stream| section.start + stream.start..section.start + stream.end);
    let quarter = out.len().div_ceil(4);
    let mut progress = Progress {
        positions: [0; 4],
        written: [0, quarter, 2 * quarter, 3 * quarter],
        ends: [quarter, 2 * quarter, 3 * quarter, out.len()],
    };
    for (position, stream) in progress.positions.iter_mut().zip(&streams) {
        *position = bits::marker(input, stream.clone())?;
    }
    match pairs {
        Some(pairs) if pairs.width <= 11 => dispatch!(cpu, |_| progress.run_pairs::<5>(pairs, input, out)),
        Some(pairs) => dispatch!(cpu, |_| progress.run_pairs::<4>(pairs, input, out)),
        None => {}
    }
    if table.is_shallow() {
        dispatch!(cpu, |_| progress.run_singles(table, input, out));
    }
    dispatch!(cpu, |_| {
        for (i, stream) in streams.iter().enumerate() {
            let rest = &mut out[progress.written[i]..progress.ends[i]];
            finish(table, input, progress.positions[i], stream.start, rest)?;
        }
        Ok(())
    })
}

/// Decodes the rest of one stream, which must end at byte `start`.
#[inline(always)]
fn finish(
    table: &HuffmanTable,
    input: &[u8],
    mut position: isize,
    start: usize,
    out: &mut [u8],
) -> Result<()> {
    for round in out.chunks_mut(if table.is_shallow() { ROUND } else { ROUND - 1 }) {
        let mut window = bits::below(input, position);
        for literal in round {
            let entry = table.entries[(window >> (64 - table.max_bits)) as usize % table.entries.len()];
            *literal = entry.literal;
            window <<= entry.bits;
            position -= isize::from(entry.bits);
        }
    }
    if position != start as isize * 8 {
        return Err(Error::Corrupt("a Huffman stream does not match its number of literals"));
    }
    Ok(())
}

/// Where four streams stand. Each position lies within the input, and
/// `written[i] <= ends[i] <= out.len()`.
struct Progress {
    positions: [isize; 4],
    written: [usize; 4],
    ends: [usize; 4],
}

/// A stream in a fast loop. `window` is the word at `word`, less the bits used, with a 1 after its end
/// so that its trailing zeros count those bits.
#[derive(Clone, Copy)]
struct Lane {
    word: *const u8,
    window: u64,
}

impl Lane {
    /// # Safety
    /// The 8 bytes that end with the bit under `position` must lie within `input`.
    #[inline(always)]
    unsafe fn new(input: &[u8], position: isize) -> Self {
        // SAFETY: the caller's promise.
        unsafe {
            let word = input.as_ptr().offset(((position + 7) >> 3) - 8);
            Self { word, window: Self::load(word) << (position.wrapping_neg() & 7) }
        }
    }

    /// # Safety
    /// `word` must point to 8 readable bytes.
    #[inline(always)]
    unsafe fn load(word: *const u8) -> u64 {
        // SAFETY: the caller's promise.
        u64::from_le(unsafe { word.cast::<u64>().read_unaligned() }) | 1
    }

    /// # Safety
    /// At most a round has passed since the last refill, and the input has [`ROUND_BYTES`] before `word`.
    #[inline(always)]
    unsafe fn refill(&mut self) {
        let used = self.window.trailing_zeros() as usize;
        // SAFETY: `used` is at most 7 + 56, so the word moves back by at most 7 bytes.
        unsafe {
            self.word = self.word.sub(used / 8);
            self.window = Self::load(self.word) << (used % 8);
        }
    }

    #[inline(always)]
    fn position(self, input: &[u8]) -> isize {
        (self.word.addr() - input.as_ptr().addr()) as isize * 8 + 64 - self.window.trailing_zeros() as isize
    }
}

impl Progress {
    /// How many rounds of up to `literals` each stay inside the input and each stream's part of the output.
    #[inline(always)]
    fn safe_rounds(&self, literals: usize) -> usize {
        let (mut lowest, mut room) = (isize::MAX, usize::MAX);
        for i in 0..4 {
            lowest = lowest.min(self.positions[i]);
            room = room.min(self.ends[i] - self.written[i]);
        }
        ((lowest / 8 - 8).max(0) as usize / ROUND_BYTES).min(room / literals)
    }

    #[inline(always)]
    fn run_singles(&mut self, table: &HuffmanTable, input: &[u8], out: &mut [u8]) {
        let shift = 64 - table.max_bits;
        let out = out.as_mut_ptr();
        while let rounds @ 1.. = self.safe_rounds(ROUND) {
            // SAFETY: `safe_rounds` bounds every read of the input and every write. An index has
            // `max_bits` bits, which the table covers.
            unsafe {
                let mut lanes = [0, 1, 2, 3].map(|i| Lane::new(input, self.positions[i]));
                let ends = self.written.map(|written| out.add(written + rounds * ROUND));
                let mut at = -((rounds * ROUND) as isize);
                while at != 0 {
                    for step in 0..ROUND as isize {
                        for (lane, end) in lanes.iter_mut().zip(ends) {
                            let entry = table.entries.get_unchecked((lane.window >> shift) as usize);
                            lane.window = lane.window.wrapping_shl(entry.bits.into());
                            *end.offset(at + step) = entry.literal;
                        }
                    }
                    for lane in &mut lanes {
                        lane.refill();
                    }
                    at += ROUND as isize;
                }
                self.positions = lanes.map(|lane| lane.position(input));
                self.written = self.written.map(|written| written + rounds * ROUND);
            }
        }
    }

    #[inline(always)]
    fn run_pairs<const STEPS: usize>(&mut self, table: &PairTable, input: &[u8], out: &mut [u8]) {
        assert!(table.entries.len() >> table.width > 0 && (1..=56).contains(&(STEPS * table.width as usize)));
        let (entries, shift) = (table.entries.as_ptr(), 64 - table.width);
        let out = out.as_mut_ptr();
        while let rounds @ 1.. = self.safe_rounds(2 * STEPS) {
            // SAFETY: `safe_rounds` bounds every read of the input and, as a look-up writes two bytes and
            // advances by at most two, every write.
            unsafe {
                let mut lanes = [0, 1, 2, 3].map(|i| Lane::new(input, self.positions[i]));
                let mut cursors = self.written.map(|written| out.add(written));
                for _ in 0..rounds {
                    for _ in 0..STEPS {
                        for (lane, cursor) in lanes.iter_mut().zip(&mut cursors) {
                            let entry = &*entries.add((lane.window >> shift) as usize);
                            lane.window = lane.window.wrapping_shl(entry[2].into());
                            let count = usize::from(entry[3]);
                            cursor.copy_from_nonoverlapping(entry.as_ptr(), 2);
                            *cursor = opaque_pointer(cursor.add(count)).cast_mut();
                        }
                    }
                    for lane in &mut lanes {
                        lane.refill();
                    }
                }
                self.positions = lanes.map(|lane| lane.position(input));
                self.written = cursors.map(|cursor| cursor.offset_from_unsigned(out));
            }
        }
    }
}
