//! The steps with AVX-512, for 32-symbol tables. One register holds a half of every lane's state, and one
//! permute looks up a table. Processors without VBMI2's word expansion use the AVX2 steps.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use super::avx2::{Avx2, cast};
use super::{Reader, Writer};
use crate::chunk::{GROUP, LANES};
use crate::rows::Symbols;
use crate::table::{SLOTS, Table};

/// Proof that the processor has AVX-512 F, BW, VL and VBMI2, and all that [`Avx2`] proves.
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
            && is_x86_feature_detected!("avx512vbmi2");
        Avx2::detect().filter(|_| found).map(|avx2| Self { avx2, detected: () })
    }

    #[inline(always)]
    pub(super) fn run<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vbmi2,bmi2,popcnt")]
        fn compiled<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: `self` proves the features.
        unsafe { compiled(work) }
    }

    pub(super) fn decode<const N: usize>(
        self,
        tables: &WordTables,
        readers: &mut [Reader<'_>; N],
        symbols: &mut [Symbols; N],
    ) -> Option<()> {
        // SAFETY: `self` proves the features.
        unsafe { decode(tables, readers, symbols) }
    }

    pub(super) fn encode<const N: usize>(self, table: &SearchTables, writers: &mut [Writer<'_>; N]) {
        // SAFETY: `self` proves the features.
        unsafe { encode(table, writers) }
    }
}

pub(super) struct WordTables {
    own: __m512i,
    alias: __m512i,
    adjust: __m512i,
    frequency: __m512i,
}

impl WordTables {
    pub(super) fn new(table: &Table) -> Self {
        let buckets = table.buckets();
        Self {
            own: cast::<[u16; LANES], _>(std::array::from_fn(|i| buckets[i].own.into())),
            alias: cast::<[u16; LANES], _>(std::array::from_fn(|i| buckets[i].alias.into())),
            adjust: cast::<[u16; LANES], _>(std::array::from_fn(|i| buckets[i].adjust as u16)),
            frequency: cast::<[u16; LANES], _>(std::array::from_fn(|i| buckets[i].frequency)),
        }
    }
}

#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vbmi2,bmi2,popcnt")]
fn decode<const N: usize>(
    tables: &WordTables,
    readers: &mut [Reader<'_>; N],
    symbols: &mut [Symbols; N],
) -> Option<()> {
    let mut lows: [__m512i; N] = readers.each_ref().map(|reader| cast(reader.low));
    let mut highs: [__m512i; N] = readers.each_ref().map(|reader| cast(reader.high));
    let mut rests = readers.each_ref().map(|reader| reader.rest);
    for step in 0..GROUP / LANES {
        for (block, symbols) in symbols.iter_mut().enumerate() {
            readers[block].prefetch(step);
            let (low, high) = (lows[block], highs[block]);
            let bucket = _mm512_and_si512(low, _mm512_set1_epi16(31));
            let offset = _mm512_and_si512(_mm512_srli_epi16::<5>(low), _mm512_set1_epi16(127));
            let is_alias = _mm512_cmpge_epu16_mask(offset, _mm512_permutexvar_epi16(low, tables.own));
            let symbol = _mm512_mask_permutexvar_epi16(bucket, is_alias, low, tables.alias);
            symbols[step] = cast(_mm512_cvtepi16_epi8(symbol));
            let rank =
                _mm512_mask_add_epi16(offset, is_alias, offset, _mm512_permutexvar_epi16(low, tables.adjust));
            let frequency = _mm512_permutexvar_epi16(symbol, tables.frequency);

            // (state >> 12) * frequency + rank, in 16-bit halves.
            let (middle, top) = (_mm512_shrdi_epi16::<12>(low, high), _mm512_srli_epi16::<12>(high));
            let lower = _mm512_add_epi16(_mm512_mullo_epi16(middle, frequency), rank);
            let upper =
                _mm512_add_epi16(_mm512_mulhi_epu16(middle, frequency), _mm512_mullo_epi16(top, frequency));
            let upper = _mm512_mask_add_epi16(
                upper,
                _mm512_cmplt_epu16_mask(lower, rank),
                upper,
                _mm512_set1_epi16(1),
            );

            let empty = _mm512_testn_epi16_mask(upper, upper);
            let mut words: __m512i = cast(*rests[block].first_chunk::<{ 2 * LANES }>()?);
            // SAFETY: the block is empty. It keeps the load apart from the expansion, whose memory form is
            // microcoded on Zen 4.
            unsafe {
                std::arch::asm!("/* {0} */", inout(zmm_reg) words, options(pure, nomem, nostack, preserves_flags))
            };
            highs[block] = _mm512_mask_mov_epi16(upper, empty, lower);
            lows[block] = _mm512_mask_expand_epi16(lower, empty, words);
            rests[block] = &rests[block][2 * empty.count_ones() as usize..];
        }
    }
    for (block, reader) in readers.iter_mut().enumerate() {
        (reader.low, reader.high, reader.rest) = (cast(lows[block]), cast(highs[block]), rests[block]);
    }
    Some(())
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

#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vbmi2,bmi2,popcnt")]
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
