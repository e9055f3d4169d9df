//! The steps with AVX2. A 32-symbol table is looked up a byte at a time with shuffles, for all 32 lanes at
//! once, which is several times faster than gathering.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use super::vectors::{COMPRESS, EXPAND, Plain, cast};
use super::{Readers, SlotList, Writer, prefetch_share, window};
use crate::chunk::{GROUP, LANES};
use crate::rows::Symbols;
use crate::table::{NARROW, SLOTS, Table};

/// Proof that the processor has AVX2, BMI2 and POPCNT.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Avx2(());

impl Avx2 {
    pub(super) fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("bmi2")
            && is_x86_feature_detected!("popcnt");
        found.then_some(Self(()))
    }

    #[inline(always)]
    pub(super) fn run<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx2,bmi2,popcnt")]
        fn compiled<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: `self` proves the features.
        unsafe { compiled(work) }
    }

    pub(super) fn decode<const N: usize>(
        self,
        tables: &ByteTables,
        readers: &mut Readers<'_, N>,
        symbols: &mut [Symbols; N],
    ) -> Option<()> {
        // SAFETY: `self` proves the features.
        unsafe { decode(tables, readers, symbols) }
    }

    pub(super) fn decode_gathered<const N: usize>(
        self,
        slots: &[u32; SLOTS],
        readers: &mut Readers<'_, N>,
        symbols: &mut [Symbols; N],
    ) -> Option<()> {
        // SAFETY: `self` proves the features.
        (0..N).try_for_each(|block| unsafe { decode_gathered(slots, readers, block, &mut symbols[block]) })
    }

    pub(super) fn encode<const N: usize>(self, table: &SlotList, writers: &mut [Writer<'_>; N]) {
        // SAFETY: `self` proves the features.
        unsafe { encode(table, writers) }
    }
}

#[inline(always)]
pub(super) fn prefetch(start: *const u8, len: usize) {
    for line in 0..len / 64 {
        // SAFETY: every x86-64 processor has the instruction, and it never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(start.wrapping_add(64 * line).cast()) };
    }
}

impl Plain for __m128i {}
impl Plain for __m256i {}
impl Plain for __m512i {}

/// A table of 32 bytes, as two halves that are each repeated across a register.
#[derive(Clone, Copy)]
struct ByteTable([__m256i; 2]);

impl ByteTable {
    fn new(entry: impl Fn(usize) -> u8) -> Self {
        Self([0, 16].map(|first| cast::<[u8; 32], _>(std::array::from_fn(|i| entry(first + i % 16)))))
    }

    /// `index` comes from [`both_halves`].
    #[inline]
    #[target_feature(enable = "avx2")]
    fn get(&self, index: [__m256i; 2]) -> __m256i {
        _mm256_or_si256(_mm256_shuffle_epi8(self.0[0], index[0]), _mm256_shuffle_epi8(self.0[1], index[1]))
    }
}

/// An index below 32 for each half of a table, negative where it belongs to the other half.
#[inline]
#[target_feature(enable = "avx2")]
fn both_halves(index: __m256i) -> [__m256i; 2] {
    [_mm256_add_epi8(index, _mm256_set1_epi8(0x70)), _mm256_sub_epi8(index, _mm256_set1_epi8(16))]
}

/// Joins low and high bytes into words: those of lanes 0-7 and 16-23, then those of 8-15 and 24-31.
#[inline]
#[target_feature(enable = "avx2")]
fn join(low: __m256i, high: __m256i) -> [__m256i; 2] {
    [_mm256_unpacklo_epi8(low, high), _mm256_unpackhi_epi8(low, high)]
}

pub(super) struct ByteTables {
    own: ByteTable,
    alias: ByteTable,
    adjust: [ByteTable; 2],
    frequency: [ByteTable; 2],
}

impl ByteTables {
    pub(super) fn new(table: &Table) -> Self {
        let buckets = table.buckets();
        Self {
            own: ByteTable::new(|i| buckets[i].own),
            alias: ByteTable::new(|i| buckets[i].alias),
            adjust: [0, 1].map(|byte| ByteTable::new(|i| buckets[i].adjust.to_le_bytes()[byte])),
            frequency: [0, 1].map(|byte| ByteTable::new(|i| buckets[i].frequency.to_le_bytes()[byte])),
        }
    }
}

/// Changes 32 words from lane order to that of [`join`], or back.
#[inline(always)]
fn reorder<A: Plain, B: Plain>(words: A) -> B {
    let [a, b, c, d]: [__m128i; 4] = cast(words);
    cast([a, c, b, d])
}

#[target_feature(enable = "avx2,bmi2,popcnt")]
fn decode<const N: usize>(
    tables: &ByteTables,
    readers: &mut Readers<'_, N>,
    symbols: &mut [Symbols; N],
) -> Option<()> {
    let mut lows: [[__m256i; 2]; N] = readers.blocks.each_ref().map(|reader| reorder(reader.low));
    let mut highs: [[__m256i; 2]; N] = readers.blocks.each_ref().map(|reader| reorder(reader.high));
    let mut places = readers.blocks.each_ref().map(|reader| reader.at);
    let zero = _mm256_setzero_si256();
    let (mut ranks, mut frequencies, mut empties, mut masks) =
        ([[zero; 2]; N], [[zero; 2]; N], [[zero; 2]; N], [0; N]);
    // Each stage runs for all blocks before the next. A whole step is a longer chain than the processor's
    // scheduler can hold while it looks for the next block's work.
    for step in 0..GROUP / LANES {
        for (block, symbols) in symbols.iter_mut().enumerate() {
            prefetch_share(&readers.upcoming, block, step);
            let low = lows[block];
            let bucket = _mm256_packus_epi16(
                _mm256_and_si256(low[0], _mm256_set1_epi16(31)),
                _mm256_and_si256(low[1], _mm256_set1_epi16(31)),
            );
            let offset = [
                _mm256_and_si256(_mm256_srli_epi16::<5>(low[0]), _mm256_set1_epi16(127)),
                _mm256_and_si256(_mm256_srli_epi16::<5>(low[1]), _mm256_set1_epi16(127)),
            ];
            let index = both_halves(bucket);
            let is_own = _mm256_cmpgt_epi8(tables.own.get(index), _mm256_packus_epi16(offset[0], offset[1]));
            let symbol = _mm256_blendv_epi8(tables.alias.get(index), bucket, is_own);
            symbols[step] = cast(symbol);
            let adjust = join(
                _mm256_andnot_si256(is_own, tables.adjust[0].get(index)),
                _mm256_andnot_si256(is_own, tables.adjust[1].get(index)),
            );
            ranks[block] = [_mm256_add_epi16(offset[0], adjust[0]), _mm256_add_epi16(offset[1], adjust[1])];
            let index = both_halves(symbol);
            frequencies[block] = join(tables.frequency[0].get(index), tables.frequency[1].get(index));
        }
        for block in 0..N {
            let (low, high, empty) = (&mut lows[block], &mut highs[block], &mut empties[block]);
            for half in 0..2 {
                // (state >> 12) * frequency + rank, in 16-bit halves.
                let frequency = frequencies[block][half];
                let middle =
                    _mm256_or_si256(_mm256_srli_epi16::<12>(low[half]), _mm256_slli_epi16::<4>(high[half]));
                let top = _mm256_srli_epi16::<12>(high[half]);
                let product = _mm256_mullo_epi16(middle, frequency);
                low[half] = _mm256_add_epi16(product, ranks[block][half]);
                // The rank is small, so there is a carry exactly when the sum clears the product's top bit.
                let carry = _mm256_srli_epi16::<15>(_mm256_andnot_si256(low[half], product));
                let upper = _mm256_add_epi16(
                    _mm256_mulhi_epu16(middle, frequency),
                    _mm256_mullo_epi16(top, frequency),
                );
                let upper = _mm256_add_epi16(upper, carry);
                empty[half] = _mm256_cmpeq_epi16(upper, zero);
                high[half] = _mm256_blendv_epi8(upper, low[half], empty[half]);
            }
            masks[block] = _mm256_movemask_epi8(_mm256_packs_epi16(empty[0], empty[1])) as u32;
        }
        for (block, mask) in masks.into_iter().enumerate() {
            let window = window(readers.payload, places[block])?;
            // The words for the eight lanes from `8 * eighth` on, and the shuffle that deals them.
            let deal = |eighth: usize| {
                let before = _bzhi_u32(mask, 8 * eighth as u32).count_ones() as usize;
                // SAFETY: at most 24 lanes come before, so the 16 bytes end within the window's 64.
                let words = unsafe { window.as_ptr().add(2 * before).cast::<[u8; 16]>().read() };
                (words, EXPAND[usize::from((mask >> (8 * eighth)) as u8)])
            };
            for (half, low) in lows[block].iter_mut().enumerate() {
                let (first, second) = (deal(half), deal(half + 2));
                let words = _mm256_shuffle_epi8(cast([first.0, second.0]), cast([first.1, second.1]));
                *low = _mm256_blendv_epi8(*low, words, empties[block][half]);
            }
            places[block] += 2 * mask.count_ones() as usize;
        }
    }
    for (block, reader) in readers.blocks.iter_mut().enumerate() {
        (reader.low, reader.high) = (reorder(lows[block]), reorder(highs[block]));
        reader.at = places[block];
    }
    Some(())
}

#[target_feature(enable = "avx2,bmi2,popcnt")]
fn decode_gathered<const N: usize>(
    slots: &[u32; SLOTS],
    readers: &mut Readers<'_, N>,
    block: usize,
    symbols: &mut Symbols,
) -> Option<()> {
    let reader = &mut readers.blocks[block];
    let state = |lane: usize| u32::from(reader.high[lane]) << 16 | u32::from(reader.low[lane]);
    let mut states: [__m256i; 4] =
        std::array::from_fn(|eighth| cast::<[u32; 8], _>(std::array::from_fn(|i| state(8 * eighth + i))));
    let slot_mask = _mm256_set1_epi32(SLOTS as i32 - 1);
    for (number, step) in symbols.iter_mut().enumerate() {
        prefetch_share(&readers.upcoming, block, number);
        let mut rest = &window(readers.payload, reader.at)?[..];
        let mut found = [_mm256_setzero_si256(); 4];
        for (state, found) in states.iter_mut().zip(&mut found) {
            let slot = _mm256_and_si256(*state, slot_mask);
            // SAFETY: each index is masked to the table's length.
            let entry = unsafe { _mm256_i32gather_epi32::<4>(slots.as_ptr().cast(), slot) };
            *found = _mm256_and_si256(entry, _mm256_set1_epi32(255));
            let product = _mm256_mullo_epi32(_mm256_srli_epi32::<20>(entry), _mm256_srli_epi32::<12>(*state));
            let next = _mm256_add_epi32(product, _mm256_and_si256(_mm256_srli_epi32::<8>(entry), slot_mask));
            let empty = _mm256_cmpeq_epi32(_mm256_srli_epi32::<16>(next), _mm256_setzero_si256());
            let mask = _mm256_movemask_ps(_mm256_castsi256_ps(empty)) as u8;
            let (words, deal) = (*rest.first_chunk::<16>()?, EXPAND[usize::from(mask)]);
            let words = _mm256_castsi256_si128(_mm256_shuffle_epi8(cast([words; 2]), cast([deal; 2])));
            let refilled = _mm256_or_si256(_mm256_slli_epi32::<16>(next), _mm256_cvtepu16_epi32(words));
            *state = _mm256_blendv_epi8(next, refilled, empty);
            rest = &rest[2 * mask.count_ones() as usize..];
        }
        reader.at += 2 * LANES - rest.len();
        let bytes = _mm256_packus_epi16(
            _mm256_packus_epi32(found[0], found[1]),
            _mm256_packus_epi32(found[2], found[3]),
        );
        *step = cast(_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
    }
    let states: [[u32; 8]; 4] = states.map(cast);
    reader.low = std::array::from_fn(|lane| states[lane / 8][lane % 8] as u16);
    reader.high = std::array::from_fn(|lane| (states[lane / 8][lane % 8] >> 16) as u16);
    Some(())
}

#[target_feature(enable = "avx2,bmi2,popcnt")]
fn encode<const N: usize>(table: &SlotList, writers: &mut [Writer<'_>; N]) {
    let bytes = [0, 1, 2, 3].map(|byte| ByteTable::new(|symbol| table.entries[symbol].to_le_bytes()[byte]));
    let mut states: [[__m256i; 4]; N] = writers.each_ref().map(|writer| cast(writer.states));
    let mut indices = [[_mm256_setzero_si256(); 4]; N];
    let low_half = _mm256_set1_epi32(0xffff);
    for step in (0..writers[0].symbols.len()).rev() {
        for (block, writer) in writers.iter_mut().enumerate() {
            let step = writer.symbols[step];
            let entries: [__m256i; 4] = if table.symbol_count == NARROW {
                // Unpacking twice transposes groups of four lanes; this does the opposite beforehand.
                let order = _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7);
                let index = both_halves(_mm256_permutevar8x32_epi32(cast(step), order));
                let low = join(bytes[0].get(index), bytes[1].get(index));
                let high = join(bytes[2].get(index), bytes[3].get(index));
                [
                    _mm256_unpacklo_epi16(low[0], high[0]),
                    _mm256_unpackhi_epi16(low[0], high[0]),
                    _mm256_unpacklo_epi16(low[1], high[1]),
                    _mm256_unpackhi_epi16(low[1], high[1]),
                ]
            } else {
                let mut entries = [0; LANES];
                for (entry, symbol) in entries.iter_mut().zip(step) {
                    *entry = table.entries[usize::from(symbol)];
                }
                cast(entries)
            };
            let mut start = writer.start;
            for eighth in (0..4).rev() {
                let (state, entry) = (states[block][eighth], entries[eighth]);
                let frequency = _mm256_and_si256(entry, low_half);
                let fits = _mm256_cmpgt_epi32(frequency, _mm256_srli_epi32::<20>(state));
                let full = !_mm256_movemask_ps(_mm256_castsi256_ps(fits)) as u8;
                let words: [__m128i; 2] = cast(_mm256_and_si256(state, low_half));
                let words =
                    _mm_shuffle_epi8(_mm_packus_epi32(words[0], words[1]), cast(COMPRESS[usize::from(full)]));
                writer.words[start - 8..start].copy_from_slice(&cast::<_, [u16; 8]>(words));
                start -= full.count_ones() as usize;
                let rest = _mm256_blendv_epi8(_mm256_srli_epi32::<16>(state), state, fits);
                let (quotient, rank) = divide(rest, frequency);
                states[block][eighth] = _mm256_slli_epi32::<12>(quotient);
                indices[block][eighth] = _mm256_add_epi32(rank, _mm256_srli_epi32::<16>(entry));
            }
            writer.start = start;
        }
        // Scalar loads beat a gather here, provided that the indices go through memory and are not extracted.
        let mut slots = [[0u16; LANES]; N];
        for (slots, indices) in slots.iter_mut().zip(&indices) {
            let indices: [u32; LANES] = std::hint::black_box(cast(*indices));
            for (slot, index) in slots.iter_mut().zip(indices) {
                *slot = table.slots[index as usize % SLOTS];
            }
        }
        for (state, slots) in
            states.as_flattened_mut().iter_mut().zip(slots.as_flattened().as_chunks::<8>().0)
        {
            *state = _mm256_or_si256(*state, _mm256_cvtepu16_epi32(cast(*slots)));
        }
    }
    for (writer, states) in writers.iter_mut().zip(states) {
        writer.states = cast(states);
    }
}

/// Quotients and remainders, for quotients under 2^20 and divisors under 2^12.
#[inline]
#[target_feature(enable = "avx2")]
fn divide(dividend: __m256i, divisor: __m256i) -> (__m256i, __m256i) {
    let wrap = _mm256_castps_si256(_mm256_set1_ps(4_294_967_296.0));
    let wrap = _mm256_castsi256_ps(_mm256_and_si256(_mm256_srai_epi32::<31>(dividend), wrap));
    let inverse = _mm256_div_ps(_mm256_set1_ps(1.0), _mm256_cvtepi32_ps(divisor));
    // In f32 the quotient is off by under 0.3. Less a half, it is right or one short.
    let close = _mm256_mul_ps(_mm256_add_ps(_mm256_cvtepi32_ps(dividend), wrap), inverse);
    let quotient = _mm256_cvttps_epi32(_mm256_sub_ps(close, _mm256_set1_ps(0.5)));
    let rest = _mm256_sub_epi16(dividend, _mm256_mullo_epi16(quotient, divisor));
    let rest = _mm256_and_si256(rest, _mm256_set1_epi32(0xffff));
    let remainder = _mm256_min_epu32(rest, _mm256_sub_epi32(rest, divisor));
    let right = _mm256_cmpgt_epi32(divisor, rest);
    (_mm256_add_epi32(_mm256_add_epi32(quotient, _mm256_set1_epi32(1)), right), remainder)
}
