//! What literals and sequences are expected to cost, from the symbols that came before.

use super::matches::{Matches, SHORTEST};
use crate::encode::entropy::{Histogram, length_symbol, log2};
use crate::encode::params::Effort;
use crate::format::{DictionaryHeader, Field};

/// Prices are in this fraction of a bit.
pub(super) const BIT: i32 = 256;
/// More than any block costs, and small enough to add a block's cost to.
pub(super) const NEVER: i32 = 1 << 30;
/// The lengths that are priced at once.
pub(super) const LANES: usize = 8;
/// Shorter runs of literals have their prices in a table.
const TABLED_RUN: usize = 64;
/// How many of the latest literals and sequences the counts stand for.
const LITERAL_MEMORY: f32 = 8000.0;
const SEQUENCE_MEMORY: f32 = 2000.0;

/// Counts of symbols, in which older ones weigh less.
#[derive(Clone)]
pub(super) struct Statistics {
    literals: [f32; 256],
    fields: [[f32; 64]; 3],
}

impl Statistics {
    /// A first guess for a block that has nothing before it, light enough to be soon outweighed. The literals are
    /// taken to be the bytes that no match covers.
    pub fn guess(block: &[u8], matches: &Matches) -> Self {
        let mut statistics = Self { literals: [0.0; _], fields: [[0.0; _]; _] };
        let mut covered = 0;
        for (at, &byte) in block.iter().enumerate() {
            covered = covered.max(at + matches.at(at).last().map_or(0, |longest| longest.length as usize));
            statistics.literals[usize::from(byte)] += f32::from(at >= covered);
        }
        limit(&mut statistics.literals, 256.0);
        for (counts, field) in statistics.fields.iter_mut().zip(Field::ALL) {
            for (count, share) in counts.iter_mut().zip(field.predefined().counts()) {
                *count = f32::from(share.abs()) * 0.6;
            }
        }
        statistics
    }

    /// The statistics that a dictionary's tables stand for.
    pub fn of_dictionary(header: &DictionaryHeader) -> Self {
        let mut statistics = Self { literals: [0.0; _], fields: [[0.0; _]; _] };
        for (count, &weight) in statistics.literals.iter_mut().zip(header.weights.weights()) {
            *count = (1u32 << weight >> 1 << (12 - header.weights.max_bits())) as f32;
        }
        for (counts, distribution) in statistics.fields.iter_mut().zip(&header.distributions) {
            for (count, share) in counts.iter_mut().zip(distribution.counts()) {
                *count = (u32::from(share.unsigned_abs()) << (10 - distribution.log)) as f32;
            }
        }
        statistics
    }

    /// Fades the counts, and adds new ones.
    #[inline(always)]
    pub fn add(&mut self, seen: &Histogram) {
        limit(&mut self.literals, LITERAL_MEMORY);
        self.fields.iter_mut().for_each(|counts| limit(counts, SEQUENCE_MEMORY));
        let add = |counts: &mut [f32], seen: &[u32]| {
            counts.iter_mut().zip(seen).for_each(|(count, &seen)| *count += seen as i32 as f32);
        };
        add(&mut self.literals, &seen.literals);
        add(self.fields.as_flattened_mut(), seen.fields.as_flattened());
    }
}

/// The order of the additions is fixed, so the result is the same with any width of vector.
#[inline(always)]
fn sum<const N: usize>(counts: &[f32; N]) -> f32 {
    let mut lanes = [0.0; 8];
    for group in counts.as_chunks::<8>().0 {
        lanes.iter_mut().zip(group).for_each(|(lane, count)| *lane += count);
    }
    lanes.iter().sum()
}

#[inline(always)]
fn limit<const N: usize>(counts: &mut [f32; N], most: f32) {
    let scale = most / sum(counts).max(most);
    // Counts that faded without end would become subnormal, and slow.
    counts.iter_mut().for_each(|count| *count = (*count * scale).max(1e-3));
}

/// The price of each symbol, from `least` to 11 bits. Half a count is added to each, for those not yet seen.
#[inline(always)]
fn symbol_prices<const N: usize>(counts: &[f32; N], least: f32) -> [i32; N] {
    let total = log2(sum(counts) + 8.0);
    let mut prices = [0; N];
    for (price, count) in prices.iter_mut().zip(counts) {
        *price = ((total - log2(count + 0.5)).clamp(least, 11.0) * BIT as f32) as i32;
    }
    prices
}

/// Each price includes the symbol's extra bits.
pub(super) struct Prices {
    pub literals: [i32; 256],
    /// By symbol, in the order of `Field::ALL`.
    fields: [[i32; 64]; 3],
    runs: [i32; TABLED_RUN],
    /// By length plus [`LANES`]. Lengths that are too short cost [`NEVER`].
    lengths: [i32; Effort::MAX_SUFFICIENT + 2 * LANES],
}

impl Prices {
    pub const EMPTY: Self = Self { literals: [0; _], fields: [[0; _]; _], runs: [0; _], lengths: [NEVER; _] };

    /// Takes the prices from `statistics`, less a `discount` on each match. Only match lengths under `tabled` are put
    /// in the table.
    #[inline(always)]
    pub fn update(&mut self, statistics: &Statistics, tabled: usize, discount: i32) {
        self.literals = symbol_prices(&statistics.literals, 1.0);
        for field in Field::ALL {
            let prices = &mut self.fields[field as usize];
            *prices = symbol_prices(&statistics.fields[field as usize], 0.0);
            for (price, code) in prices.iter_mut().zip(field.codes()) {
                *price += i32::from(code.extra_bits) * BIT;
            }
        }
        self.fields[1].iter_mut().for_each(|price| *price -= discount);
        for (run, price) in self.runs.iter_mut().enumerate() {
            *price = self.fields[0][length_symbol(Field::LiteralLength, run as u32)];
        }
        for length in SHORTEST..tabled {
            self.lengths[LANES + length] = self.length(length);
        }
    }

    /// The price of saying that `run` literals come before a match.
    #[inline(always)]
    pub fn run(&self, run: u32) -> i32 {
        match self.runs.get(run as usize) {
            Some(&price) => price,
            None => self.fields[0][length_symbol(Field::LiteralLength, run)],
        }
    }

    /// The price of an offset's field, which is not 0.
    #[inline(always)]
    pub fn offset(&self, field: u32) -> i32 {
        self.fields[1][(field | 1).ilog2() as usize]
    }

    #[inline(always)]
    pub fn length(&self, length: usize) -> i32 {
        self.fields[2][length_symbol(Field::MatchLength, length as u32)]
    }

    /// The prices of the match lengths from `first - LANES` on.
    #[inline(always)]
    pub fn lengths(&self, first: usize) -> &[i32; LANES] {
        self.lengths[first..].first_chunk().expect("the length is in the table")
    }
}
