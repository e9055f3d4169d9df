//! Counts of symbols, and estimates of what they cost to code.

use super::codes::length_symbol;
use crate::encode::parse::Sequence;
use crate::format::Field;

/// The symbols of a block or a part of one.
#[derive(Clone)]
pub(in crate::encode) struct Histogram {
    pub literals: [u32; 256],
    /// In the order of `Field::ALL`.
    pub fields: [[u32; 64]; 3],
}

/// What a table's description takes for each symbol that occurs, in bits.
const BITS_PER_WEIGHT: f32 = 2.5;
const BITS_PER_COUNT: f32 = 5.0;

impl Histogram {
    pub const EMPTY: Self = Self { literals: [0; _], fields: [[0; _]; _] };

    #[inline(always)]
    pub fn add_literals(&mut self, literals: &[u8]) {
        literals.iter().for_each(|&literal| self.literals[usize::from(literal)] += 1);
    }

    /// Counts the three symbols of a sequence whose offset has the given `field`.
    #[inline(always)]
    pub fn add_sequence(&mut self, sequence: Sequence, field: u32) {
        let [runs, offsets, lengths] = &mut self.fields;
        runs[length_symbol(Field::LiteralLength, sequence.literals)] += 1;
        offsets[field.ilog2() as usize] += 1;
        lengths[length_symbol(Field::MatchLength, sequence.length)] += 1;
    }

    #[inline(always)]
    pub fn plus(&self, other: &Self) -> Self {
        let mut total = Self::EMPTY;
        let add = |total: &mut [u32], a: &[u32], b: &[u32]| {
            total.iter_mut().zip(a.iter().zip(b)).for_each(|(total, (a, b))| *total = a + b);
        };
        add(&mut total.literals, &self.literals, &other.literals);
        add(total.fields.as_flattened_mut(), self.fields.as_flattened(), other.fields.as_flattened());
        total
    }

    /// About how many bits these symbols take as one block, tables included and extra bits left out.
    #[inline(always)]
    pub fn cost(&self, with_literals: bool) -> f32 {
        let mut bits = 0.0;
        if with_literals {
            let literals = Spread::of(&self.literals);
            bits = (literals.entropy + literals.symbols * BITS_PER_WEIGHT).min(literals.total * 8.0);
        }
        for counts in &self.fields {
            let field = Spread::of(counts);
            bits += field.entropy + field.symbols * BITS_PER_COUNT;
        }
        bits
    }
}

/// A summary of some counts.
pub(super) struct Spread {
    pub total: f32,
    /// How many are not zero.
    pub symbols: f32,
    /// The bits that an ideal code would take for all of them.
    pub entropy: f32,
}

impl Spread {
    /// The order of the sums is fixed, so the result is the same with any width of vector.
    #[inline(always)]
    pub fn of<const N: usize>(counts: &[u32; N]) -> Self {
        let mut lanes = [0.0; 8];
        for group in counts.as_chunks::<8>().0 {
            for (lane, &count) in lanes.iter_mut().zip(group) {
                *lane += count as i32 as f32 * log2(count as i32 as f32);
            }
        }
        let total = counts.iter().sum::<u32>() as f32;
        let symbols = counts.iter().map(|&count| u32::from(count != 0)).sum::<u32>() as f32;
        Self { total, symbols, entropy: total * log2(total) - lanes.iter().sum::<f32>() }
    }
}

/// Within 0.0002 for positive numbers, and finite for zero. Unlike the system's, it is the same everywhere.
#[inline(always)]
pub(in crate::encode) fn log2(x: f32) -> f32 {
    let exponent = ((x.to_bits() >> 23) as i32 - 127) as f32;
    let m = f32::from_bits(x.to_bits() & 0x007f_ffff | 0x3f80_0000) - 1.0;
    exponent + m * (1.438_07 + m * (-0.674_67 + m * (0.317_89 + m * -0.081_29)))
}

/// Sets `counts` to the number of times that each byte occurs.
#[inline(always)]
pub(super) fn count_bytes(bytes: &[u8], counts: &mut [u32; 256]) {
    counts.fill(0);
    let mut rest = bytes;
    if bytes.len() >= 512 {
        // Four tables, so that a run of one byte does not wait on its own counter.
        let mut tables = [[0u32; 256]; 4];
        let groups;
        (groups, rest) = bytes.as_chunks::<16>();
        for group in groups {
            for (i, &byte) in group.iter().enumerate() {
                tables[i % 4][usize::from(byte)] += 1;
            }
        }
        for (i, count) in counts.iter_mut().enumerate() {
            *count = tables[0][i] + tables[1][i] + tables[2][i] + tables[3][i];
        }
    }
    for &byte in rest {
        counts[usize::from(byte)] += 1;
    }
}
