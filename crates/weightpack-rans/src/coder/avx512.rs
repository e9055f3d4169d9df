//! The steps with AVX-512, for 32-symbol tables. One register holds a half of every lane's state, and one
//! permute looks up a table. Processors without VBMI2's word expansion use the AVX2 steps.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use super::avx2::Avx2;
use super::moves::Moves;
use super::vectors::cast;
use super::{Readers, Writer, prefetch_share, window};
use crate::chunk::{GROUP, LANES};
use crate::rows::{Packing, Row, Symbols};
use crate::table::{SLOTS, Table};

/// Proof that the processor has AVX-512 F, BW, VL, VBMI and VBMI2, and all that [`Avx2`] proves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Avx512 {
    pub(super) avx2: Avx2,
    detected: (),
}

impl Avx512 {
    pub(super) fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vbmi")
            && is_x86_feature_detected!("avx512vbmi2");
        Avx2::detect().filter(|_| found).map(|avx2| Self { avx2, detected: () })
    }

    #[inline(always)]
    pub(super) fn run<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vbmi,avx512vbmi2,bmi2,popcnt")]
        fn compiled<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: `self` proves the features.
        unsafe { compiled(work) }
    }

    pub(super) fn decode<const N: usize>(
        self,
        tables: &WordTables,
        readers: &mut Readers<'_, N>,
        symbols: &mut [Symbols; N],
    ) -> Option<()> {
        // SAFETY: `self` proves the features.
        unsafe { decode(tables, readers, symbols) }
    }

    pub(super) fn merge(self, tables: &WordTables, symbols: &Symbols, raw: &[Row], out: &mut [Row]) {
        // SAFETY: `self` proves the features.
        unsafe {
            match tables.moves.split.width {
                1 => merge::<1>(tables, symbols, raw, out),
                2 => merge::<2>(tables, symbols, raw, out),
                _ => merge::<4>(tables, symbols, raw, out),
            }
        }
    }

    pub(super) fn encode<const N: usize>(self, table: &SearchTables, writers: &mut [Writer<'_>; N]) {
        // SAFETY: `self` proves the features.
        unsafe { encode(table, writers) }
    }
}

/// What the decoder looks up. A permute reads only the low bits of each index, so no index is masked.
pub(super) struct WordTables {
    /// For each bucket, a number that its alias's slots are above and its own are not. Its slots are 32 apart, so
    /// there is such a number whose low five bits are the alias.
    thresholds: __m512i,
    adjust: __m512i,
    /// Sixteen times each frequency.
    scales: __m512i,
    /// Each symbol's value without its raw bits, repeated to fill two registers.
    keys: [__m512i; 2],
    moves: Moves,
}

impl WordTables {
    pub(super) fn new(table: &Table, packing: &Packing) -> Self {
        let (buckets, split) = (table.buckets(), packing.split);
        let words = |word: &dyn Fn(usize) -> u16| cast::<[u16; LANES], _>(std::array::from_fn(word));
        let threshold = |number: usize| {
            let last_own = (i16::from(buckets[number].own) - 1) * 32 + number as i16;
            (last_own + (i16::from(buckets[number].alias) - last_own).rem_euclid(32)) as u16
        };
        let key = |index: usize| (u32::from(split.base) + index as u32 % 32) << split.shift ^ split.flip;
        Self {
            thresholds: words(&threshold),
            adjust: words(&|number| buckets[number].adjust as u16),
            scales: words(&|symbol| buckets[symbol].frequency << 4),
            keys: match split.width {
                1 => cast::<[u8; 128], _>(std::array::from_fn(|index| key(index) as u8)),
                2 => cast::<[u16; 64], _>(std::array::from_fn(|index| key(index) as u16)),
                _ => cast::<[u32; 32], _>(std::array::from_fn(key)),
            },
            moves: Moves::new(packing),
        }
    }
}

/// Hides where a value came from, so that the compiler keeps the instruction that it is given to.
#[inline]
#[target_feature(enable = "avx512f")]
fn opaque(mut value: __m512i) -> __m512i {
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!("/* {0} */", inout(zmm_reg) value, options(pure, nomem, nostack, preserves_flags))
    };
    value
}

/// A permute of bytes, by the index that each byte of the result comes from.
#[inline(always)]
fn byte_order(source: impl Fn(usize) -> usize) -> __m512i {
    let mut order = [0u8; 64];
    for (index, byte) in order.iter_mut().enumerate() {
        *byte = source(index) as u8;
    }
    cast(order)
}

/// Intel's cores have only two ports for these instructions, and keep both busy here, so each one counts. Only the
/// low five bits of each symbol are right.
#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vbmi,avx512vbmi2,bmi2,popcnt")]
fn decode<const N: usize>(
    tables: &WordTables,
    readers: &mut Readers<'_, N>,
    symbols: &mut [Symbols; N],
) -> Option<()> {
    let mut lows: [__m512i; N] = readers.blocks.each_ref().map(|reader| cast(reader.low));
    let mut highs: [__m512i; N] = readers.blocks.each_ref().map(|reader| cast(reader.high));
    let mut places = readers.blocks.each_ref().map(|reader| reader.at);
    // Knowing these, the compiler would narrow the symbols, and add a carry, in two operations each.
    let (low_bytes, one) = (opaque(byte_order(|index| 2 * index)), opaque(_mm512_set1_epi16(1)));
    let (mut ranks, mut scales) = (lows, lows);
    // Each stage runs for all blocks before the next, so that the processor sees their chains together.
    for step in 0..GROUP / LANES {
        for (block, symbols) in symbols.iter_mut().enumerate() {
            prefetch_share(&readers.upcoming, block, step);
            let low = lows[block];
            let slot = _mm512_and_si512(low, _mm512_set1_epi16(SLOTS as i16 - 1));
            let threshold = _mm512_permutexvar_epi16(low, tables.thresholds);
            let is_alias = _mm512_cmpgt_epi16_mask(slot, threshold);
            let symbol = _mm512_mask_mov_epi16(low, is_alias, opaque(threshold));
            symbols[step] = cast(_mm512_castsi512_si256(_mm512_permutexvar_epi8(low_bytes, symbol)));
            let (offset, adjust) =
                (_mm512_srli_epi16::<5>(slot), _mm512_permutexvar_epi16(low, tables.adjust));
            ranks[block] = _mm512_mask_add_epi16(offset, is_alias, offset, adjust);
            scales[block] = _mm512_permutexvar_epi16(symbol, tables.scales);
        }
        for block in 0..N {
            // The next state is (state >> 12) * frequency + rank, which is high * scale + rest.
            let (high, scale) = (highs[block], scales[block]);
            let above_slot = opaque(_mm512_andnot_si512(_mm512_set1_epi16(SLOTS as i16 - 1), lows[block]));
            let rest = _mm512_add_epi16(_mm512_mulhi_epu16(above_slot, scale), ranks[block]);
            let lower = _mm512_add_epi16(_mm512_mullo_epi16(high, scale), rest);
            let upper = _mm512_mulhi_epu16(high, scale);
            let carries = _mm512_cmplt_epu16_mask(lower, rest);
            let upper = _mm512_mask_add_epi16(upper, carries, upper, one);

            let empty = _mm512_testn_epi16_mask(upper, upper);
            // The load is kept apart from the expansion, whose memory form is microcoded on Zen 4.
            let words = opaque(cast(*window(readers.payload, places[block])?));
            highs[block] = _mm512_mask_mov_epi16(upper, empty, lower);
            lows[block] = _mm512_mask_expand_epi16(lower, empty, words);
            places[block] += 2 * empty.count_ones() as usize;
        }
    }
    for (block, reader) in readers.blocks.iter_mut().enumerate() {
        (reader.low, reader.high, reader.at) = (cast(lows[block]), cast(highs[block]), places[block]);
    }
    Some(())
}

#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vbmi,avx512vbmi2,bmi2,popcnt")]
fn merge<const WIDTH: usize>(tables: &WordTables, symbols: &Symbols, raw: &[Row], out: &mut [Row]) {
    // A word of values has a symbol from each of the row's steps. These bring each symbol to its value's first byte.
    let orders = [0, 16].map(|lane| opaque(byte_order(|index| index % 4 / WIDTH * LANES + lane + index / 4)));
    let (symbols, out, keys) = (symbols.as_flattened(), &mut out[..8 * WIDTH], tables.keys);
    tables.moves.for_each_row::<WIDTH>(
        #[inline(always)]
        |row, _, moves| {
            let mut values = orders;
            for (half, (values, order)) in values.iter_mut().zip(orders).enumerate() {
                *values = match WIDTH {
                    1 => {
                        let [first, second]: [__m512i; 2] = cast(symbols.as_chunks::<128>().0[row]);
                        _mm512_permutexvar_epi8(_mm512_permutex2var_epi8(first, order, second), keys[0])
                    }
                    2 => {
                        let steps = cast(symbols.as_chunks::<64>().0[row]);
                        _mm512_permutexvar_epi16(_mm512_permutexvar_epi8(order, steps), keys[0])
                    }
                    _ => {
                        let lanes = cast(symbols.as_chunks::<16>().0[2 * row + half]);
                        _mm512_permutex2var_epi32(keys[0], _mm512_cvtepu8_epi32(lanes), keys[1])
                    }
                };
            }
            for bits in moves {
                if bits.mask == 0 {
                    continue;
                }
                let (lift, mask) = (_mm512_set1_epi32(bits.lift), _mm512_set1_epi32(bits.mask as i32));
                for (values, raw) in values.iter_mut().zip(cast::<_, [__m512i; 2]>(raw[bits.raw_row])) {
                    // This is values ^ rotated & mask.
                    *values = _mm512_ternarylogic_epi32::<0x78>(*values, _mm512_rolv_epi32(raw, lift), mask);
                }
            }
            out[row] = cast(values);
        },
    );
}

/// What the encoder looks up. With all slots in the order of their symbols and ranks, each bucket's alias is one
/// run of them. Searching the runs in registers is several times faster than gathering from a list of slots.
pub(super) struct SearchTables {
    frequencies: [u32; LANES],
    own: __m512i,
    /// Where each symbol's slots start in that order.
    firsts: __m512i,
    /// The start of the run 16, 8, 4, 2 and 1 after each.
    later_starts: [__m512i; 5],
    /// For each run, a slot less 32 times its place in the order.
    origins: __m512i,
}

impl SearchTables {
    pub(super) fn new(table: &Table) -> Self {
        let (buckets, mut sum) = (table.buckets(), 0);
        let firsts: [u16; LANES] = std::array::from_fn(|symbol| {
            sum += buckets[symbol].frequency;
            sum - buckets[symbol].frequency
        });
        let mut runs: [(u16, u16); LANES] = std::array::from_fn(|number| {
            let bucket = &buckets[number];
            let zero = firsts[usize::from(bucket.alias)].wrapping_add_signed(bucket.adjust);
            let start = if usize::from(bucket.own) < SLOTS / LANES {
                zero.wrapping_add(bucket.own.into())
            } else {
                u16::MAX
            };
            (start, (number as u16).wrapping_sub(zero << 5))
        });
        runs.sort_unstable();
        let words = |word: &dyn Fn(usize) -> u16| cast::<[u16; LANES], _>(std::array::from_fn(word));
        Self {
            frequencies: std::array::from_fn(|symbol| buckets[symbol].frequency.into()),
            own: words(&|symbol| buckets[symbol].own.into()),
            firsts: cast(firsts),
            later_starts: [16, 8, 4, 2, 1].map(|by| words(&|run| runs[(run + by) % LANES].0)),
            origins: words(&|run| runs[run].1),
        }
    }

    /// The slot of each lane's symbol and rank.
    #[inline]
    #[target_feature(enable = "avx512f,avx512bw")]
    fn slots<const N: usize>(&self, symbols: [__m512i; N], ranks: [__m512i; N]) -> [__m512i; N] {
        let (mut places, mut runs) = (ranks, [_mm512_setzero_si512(); N]);
        for (places, &symbols) in places.iter_mut().zip(&symbols) {
            *places = _mm512_add_epi16(*places, _mm512_permutexvar_epi16(symbols, self.firsts));
        }
        for (level, &starts) in self.later_starts.iter().enumerate() {
            for (runs, &places) in runs.iter_mut().zip(&places) {
                let is_later = _mm512_cmpge_epu16_mask(places, _mm512_permutexvar_epi16(*runs, starts));
                *runs = _mm512_mask_add_epi16(*runs, is_later, *runs, _mm512_set1_epi16(16 >> level));
            }
        }
        for (block, slots) in runs.iter_mut().enumerate() {
            let is_alias =
                _mm512_cmpge_epu16_mask(ranks[block], _mm512_permutexvar_epi16(symbols[block], self.own));
            let own = _mm512_add_epi16(symbols[block], _mm512_slli_epi16::<5>(ranks[block]));
            let origins = _mm512_permutexvar_epi16(*slots, self.origins);
            *slots = _mm512_mask_add_epi16(own, is_alias, origins, _mm512_slli_epi16::<5>(places[block]));
        }
        runs
    }
}

#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vbmi,avx512vbmi2,bmi2,popcnt")]
fn encode<const N: usize>(table: &SearchTables, writers: &mut [Writer<'_>; N]) {
    let inverses: [__m512i; 2] = cast(table.frequencies.map(|frequency| (1.0 / frequency as f32).to_bits()));
    let frequencies: [__m512i; 2] = cast(table.frequencies);
    // Picks the low word of each of 32 states.
    let low_words: __m512i = cast::<[u16; LANES], _>(std::array::from_fn(|lane| 2 * lane as u16));
    let low_half = _mm512_set1_epi32(0xffff);
    let mut states: [[__m512i; 2]; N] = writers.each_ref().map(|writer| cast(writer.states));
    let mut starts = writers.each_ref().map(|writer| writer.start);
    for step in (0..writers[0].symbols.len()).rev() {
        // Each half of a step is taken for all blocks in turn, so that the processor sees their chains together.
        let (mut all_symbols, mut all_ranks) = ([low_half; N], [low_half; N]);
        for (symbols, writer) in all_symbols.iter_mut().zip(&*writers) {
            *symbols = _mm512_cvtepu8_epi16(cast(writer.symbols[step]));
        }
        for (((writer, states), start), all_ranks) in
            writers.iter_mut().zip(&mut states).zip(&mut starts).zip(&mut all_ranks)
        {
            let words = _mm512_permutex2var_epi16(states[0], low_words, states[1]);
            let symbols: [__m128i; 2] = cast(writer.symbols[step]);
            let (mut full, mut ranks) = ([0; 2], [low_half; 2]);
            for half in 0..2 {
                let (state, symbol) = (states[half], _mm512_cvtepu8_epi32(symbols[half]));
                let frequency = _mm512_permutex2var_epi32(frequencies[0], symbol, frequencies[1]);
                let inverse =
                    _mm512_castsi512_ps(_mm512_permutex2var_epi32(inverses[0], symbol, inverses[1]));
                full[half] = _mm512_cmpge_epu32_mask(_mm512_srli_epi32::<20>(state), frequency);
                let rest = _mm512_mask_srli_epi32::<16>(state, full[half], state);

                // The quotient is under 2^20, so in f32 it is off by under 0.3. Less a half, it is right or
                // one short.
                let quotient = _mm512_cvttps_epi32(_mm512_fmsub_ps(
                    _mm512_cvtepu32_ps(rest),
                    inverse,
                    _mm512_set1_ps(0.5),
                ));
                let rank = _mm512_and_si512(
                    _mm512_sub_epi16(rest, _mm512_mullo_epi16(quotient, frequency)),
                    low_half,
                );
                let short = _mm512_cmpge_epu32_mask(rank, frequency);
                ranks[half] = _mm512_mask_sub_epi32(rank, short, rank, frequency);
                states[half] = _mm512_slli_epi32::<12>(_mm512_mask_add_epi32(
                    quotient,
                    short,
                    quotient,
                    _mm512_set1_epi32(1),
                ));
            }
            *all_ranks = _mm512_permutex2var_epi16(ranks[0], low_words, ranks[1]);
            let full = u32::from(full[0]) | u32::from(full[1]) << 16;
            let count = full.count_ones();
            let room = &mut writer.words[*start - count as usize..*start];
            let words = _mm512_maskz_compress_epi16(full, words);
            // SAFETY: the mask lets through the first `count` words, which is the length of `room`.
            unsafe { _mm512_mask_storeu_epi16(room.as_mut_ptr().cast(), _bzhi_u32(!0, count), words) };
            *start -= count as usize;
        }
        let slots = table.slots(all_symbols, all_ranks);
        for (states, slots) in states.iter_mut().zip(slots) {
            for (state, slots) in states.iter_mut().zip(cast::<_, [__m256i; 2]>(slots)) {
                *state = _mm512_or_si512(*state, _mm512_cvtepu16_epi32(slots));
            }
        }
    }
    for ((writer, states), start) in writers.iter_mut().zip(states).zip(starts) {
        (writer.states, writer.start) = (cast(states), start);
    }
}
