//! Choosing how to split a chunk's values, from counts of their top bits.
//!
//! All arithmetic is on integers, so every machine makes the same choice.

use crate::layout::{GROUP, LANES, Split};
use crate::table::{NARROW, Table, WIDE};

/// Costs are in bits, with this many binary places.
const PLACES: u32 = 12;
/// A symbol comes from at most this many top bits: a bf16's sign, exponent and two more.
const KEY_BITS: u32 = 11;
/// A sample is made of runs of this many bytes: a cache line.
const RUN: usize = 64;

/// A way to code a part, and what it should cost.
pub(crate) struct Model {
    pub(crate) split: Split,
    /// Counts for each symbol. Each symbol that can occur has one above zero.
    counts: Vec<u32>,
    pub(crate) block_groups: usize,
    /// The expected size of the part in bytes.
    pub(crate) size: usize,
}

/// log2 of 1 + i / 256, by repeated squaring.
const LOG2: [u32; 257] = {
    let mut table = [1 << PLACES; 257];
    let mut i = 0;
    while i < 256 {
        let (mut x, mut log, mut place) = ((256 + i as u64) << 22, 0, 0);
        while place < PLACES {
            x = (x * x) >> 30;
            let carry = x >> 31;
            (x, log, place) = (x >> carry, log << 1 | carry as u32, place + 1);
        }
        table[i] = log;
        i += 1;
    }
    table
};

/// `count * log2(count)`.
fn weighted_log(count: u32) -> u64 {
    let Some(exponent) = count.checked_ilog2() else { return 0 };
    let mantissa = count << (31 - exponent) << 1;
    let (index, between) = ((mantissa >> 24) as usize, mantissa >> 16 & 255);
    let log = (exponent << PLACES) + LOG2[index] + (((LOG2[index + 1] - LOG2[index]) * between) >> 8);
    u64::from(count) * u64::from(log)
}

/// The ideal cost of all the counted symbols.
fn entropy(counts: &[u32]) -> u64 {
    weighted_log(counts.iter().sum()).saturating_sub(counts.iter().map(|&count| weighted_log(count)).sum())
}

/// Turns the cost of `seen` values into bytes for `values` of them.
fn bytes(cost: u64, seen: u32, values: usize) -> usize {
    ((cost / u64::from(seen) * values as u64) >> (PLACES + 3)) as usize
}

/// Copies about 16,384 values into `sample`, in runs spread over the data at offsets that follow no stride.
/// A loop that only copies keeps many cache misses in flight, which one that counts does not.
pub(crate) fn take_sample(data: &[u8], width: usize, sample: &mut Vec<u8>) {
    let runs_per_span = (data.len() / width / (16 * GROUP)).clamp(1, 16);
    sample.clear();
    for (index, span) in data.as_chunks::<RUN>().0.chunks_exact(runs_per_span).enumerate() {
        let run = (u64::from((index as u32).wrapping_mul(0x9e37_79b9)) * runs_per_span as u64) >> 32;
        sample.extend_from_slice(&span[run as usize]);
    }
}

fn widen<const WIDTH: usize>(value: [u8; WIDTH]) -> u32 {
    let mut word = [0; 4];
    word[..WIDTH].copy_from_slice(&value);
    u32::from_le_bytes(word)
}

/// Counts of the values' top bits, and which bits differ between values.
pub(crate) struct Census {
    width: u8,
    values: usize,
    counts: Vec<u32>,
    always: u32,
    varying: u32,
}

impl Census {
    /// Counts a sample that stands for `values` values. Whatever it misses ends up as a patch.
    pub(crate) fn new(sample: &[u8], width: usize, values: usize) -> Self {
        match width {
            1 => Self::count::<1>(sample.as_chunks().0, values),
            2 => Self::count::<2>(sample.as_chunks().0, values),
            _ => Self::count::<4>(sample.as_chunks().0, values),
        }
    }

    fn count<const WIDTH: usize>(sample: &[[u8; WIDTH]], values: usize) -> Self {
        let key_bits = KEY_BITS.min(8 * WIDTH as u32);
        let key = |value| (widen(value) >> (8 * WIDTH as u32 - key_bits)) as usize;
        // Neighbours often share a key, and would wait for each other's increments in a single table.
        let mut tables = [[0u32; 1 << KEY_BITS]; 2];
        let (pairs, odd) = sample.as_chunks::<2>();
        for &[a, b] in pairs {
            tables[0][key(a)] += 1;
            tables[1][key(b)] += 1;
        }
        odd.iter().for_each(|&value| tables[0][key(value)] += 1);
        let always = sample.iter().fold(u32::MAX, |bits, &value| bits & widen(value));
        let ever = sample.iter().fold(0, |bits, &value| bits | widen(value));
        let counts = (0..1 << key_bits).map(|key| tables[0][key] + tables[1][key]).collect();
        Self { width: WIDTH as u8, values, counts, always, varying: always ^ ever }
    }

    /// The best model with a window of 32 symbols.
    pub(crate) fn narrow(&self) -> Model {
        let top = 1 << (8 * self.width - 1);
        let (positive, negative) = self.counts.split_at(self.counts.len() / 2);
        let magnitudes = positive.iter().zip(negative).map(|(a, b)| a + b).collect();
        let mut best = if self.varying & top == 0 && self.width > 1 {
            self.best_window(magnitudes, false, self.always & top)
        } else {
            self.best_window(magnitudes, true, 0)
        };
        if self.width == 1 {
            // Bytes may also be unsigned or two's complement integers, whatever their dtype says.
            for (keys, flip) in [(self.counts.clone(), 0), ([negative, positive].concat(), top)] {
                best = std::cmp::min_by_key(best, self.best_window(keys, false, flip), |model| model.size);
            }
        }
        best
    }

    /// Tries each number of raw bits, halving `keys` as it goes.
    fn best_window(&self, mut keys: Vec<u32>, sign: bool, flip: u32) -> Model {
        let (width, seen) = (self.width, keys.iter().sum::<u32>());
        let patch_bits = 8 * (2 + u64::from(width));
        let mut shift = 8 * width - self.counts.len().ilog2() as u8;
        let mut best: Option<Model> = None;
        while keys.len() >= NARROW {
            let (base, inside) = fullest_window(&keys);
            let window = &keys[base..][..NARROW];
            let low = shift.min(self.varying.trailing_zeros() as u8);
            let flip = flip | self.always & ((1 << low) - 1);
            let split = Split { width, shift, low, sign, base: base as u16, flip };
            let plain = u64::from(seen) * split.raw_rows() as u64 + u64::from(seen - inside) * patch_bits;
            let size = bytes(entropy(window) + (plain << PLACES), seen, self.values);
            // A block of 8,192 floats lets one layer fill a GPU. Bytes have less to spread the states over.
            let block_groups = if width == 1 { 16 } else { 8 };
            let size = size + overhead(split, NARROW, block_groups, self.values);
            if best.as_ref().is_none_or(|best| size < best.size) {
                // Each symbol keeps a slot, since the sample may have missed it.
                let counts = window.iter().map(|&count| (4 * count).max(1)).collect();
                best = Some(Model { split, counts, block_groups, size });
            }
            keys = keys.as_chunks().0.iter().map(|[a, b]| a + b).collect();
            shift += 1;
        }
        best.expect("there are at least 32 keys")
    }

    /// The model that codes whole bytes. The census must be of every byte, and two must differ.
    pub(crate) fn wide(&self) -> Model {
        let split = Split { width: 1, shift: 0, low: 0, sign: false, base: 0, flip: 0 };
        let size = bytes(entropy(&self.counts), self.values as u32, self.values);
        let size = size + overhead(split, WIDE, WIDE_BLOCK_GROUPS, self.values);
        Model { split, counts: self.counts.clone(), block_groups: WIDE_BLOCK_GROUPS, size }
    }
}

/// Whole bytes leave no raw bits for the states to carry, so their blocks are as long as can be.
const WIDE_BLOCK_GROUPS: usize = 64;

impl Model {
    pub(crate) fn table(&self) -> Table {
        Table::from_counts(&self.counts)
    }
}

/// The start of the 32 neighbouring keys that hold the most values, and how many they hold.
fn fullest_window(keys: &[u32]) -> (usize, u32) {
    let mut inside: u32 = keys[..NARROW].iter().sum();
    let mut best = (0, inside);
    for (start, (leaving, entering)) in keys.iter().zip(&keys[NARROW..]).enumerate() {
        inside = inside + entering - leaving;
        if inside > best.1 {
            best = (start + 1, inside);
        }
    }
    best
}

/// Bytes that a part spends on its header, its table and the unused bits of its states.
fn overhead(split: Split, symbols: usize, block_groups: usize, values: usize) -> usize {
    let per_block = 4 + LANES * if split.raw_rows() > 0 { 1 } else { 3 };
    40 + symbols + per_block * values.div_ceil(block_groups * GROUP)
}

/// The expected size, as byte planes, of the `values` values that a sample stands for.
pub(crate) fn planes_size(sample: &[u8], width: usize, values: usize) -> usize {
    fn estimate<const WIDTH: usize>(sample: &[u8], values: usize) -> usize {
        let runs = sample.as_chunks::<RUN>().0.iter().step_by((sample.len() / WIDTH / (4 * GROUP)).max(1));
        let mut counts = [[0u32; WIDE]; WIDTH];
        for value in runs.flat_map(|run| run.as_chunks::<WIDTH>().0) {
            for (counts, &byte) in counts.iter_mut().zip(value) {
                counts[usize::from(byte)] += 1;
            }
        }
        let plane_size = |counts: &[u32; WIDE]| {
            let used = counts.iter().filter(|&&count| count > 0).count() as u64;
            // A sample understates entropy by about 0.72 bits for each symbol that it sees, after the first.
            let cost = entropy(counts) + ((used - 1) << PLACES) * 72 / 100;
            let table = if used > 1 { WIDE + values / 512 } else { 0 };
            (bytes(cost, counts.iter().sum(), values) + table).min(values)
        };
        counts.iter().map(plane_size).sum()
    }
    match width {
        1 => estimate::<1>(sample, values),
        2 => estimate::<2>(sample, values),
        4 => estimate::<4>(sample, values),
        _ => estimate::<8>(sample, values),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn integer_logarithms_are_close() {
        for count in (1..5000).chain([1 << 20, 123_456_789]) {
            let log = weighted_log(count) as f64 / f64::from(count) / f64::from(1 << PLACES);
            assert!((log - f64::from(count).log2()).abs() < 1e-3, "log2({count}) is not {log}");
        }
    }
}
