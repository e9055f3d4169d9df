//! Choosing how to split a chunk's values, from counts of their top bits.
//!
//! All arithmetic is on integers, so every machine makes the same choice.

use crate::chunk::{GROUP, LANES, Split};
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
    pub(crate) counts: Vec<u32>,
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

#[inline(always)]
pub(crate) fn widen<const WIDTH: usize>(value: [u8; WIDTH]) -> u32 {
    let mut word = [0; 4];
    word[..WIDTH].copy_from_slice(&value);
    u32::from_le_bytes(word)
}

/// The bits that are set in every value, and those that are set in any. It works a run at a time, and so in vectors.
fn shared_bits<const WIDTH: usize>(values: &[[u8; WIDTH]]) -> (u32, u32) {
    let (runs, rest) = values.as_flattened().as_chunks::<RUN>();
    let (mut always, mut ever) = ([u8::MAX; RUN], [0; RUN]);
    for run in runs {
        for (index, byte) in run.iter().enumerate() {
            always[index] &= byte;
            ever[index] |= byte;
        }
    }
    let values = |bytes| <[u8]>::as_chunks::<WIDTH>(bytes).0.iter().map(|&value| widen(value));
    let always = values(&always).chain(values(rest)).fold(u32::MAX, |bits, value| bits & value);
    (always, values(&ever).chain(values(rest)).fold(0, |bits, value| bits | value))
}

/// What a filter adds to its small signed numbers, so that they lie side by side as unsigned values.
#[inline(always)]
pub(crate) const fn residual_bias(width: usize) -> u32 {
    if width == 1 { 0x80 } else { 0x8000 }
}

/// Counts of the values' top bits, and which bits differ between values.
pub(crate) struct Census {
    width: u8,
    values: usize,
    counts: Vec<u32>,
    /// The lowest bit of a key, and the key that the first count is of.
    shift: u8,
    origin: usize,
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
        let (bits, per_word) = (8 * WIDTH, 8 / WIDTH);
        let key = |word: u64, index: usize| {
            (word >> (bits * (index + 1) - key_bits as usize)) as usize % (1 << key_bits)
        };
        // Neighbours often share a key, and would wait for each other's increments in a single table.
        let mut tables = [[0u32; 1 << KEY_BITS]; 2];
        let (runs, rest) = sample.as_flattened().as_chunks::<RUN>();
        // Values are taken out of whole words, which saves a load for each.
        for run in runs {
            for &word in run.as_chunks::<8>().0 {
                let word = u64::from_le_bytes(word);
                (0..per_word).for_each(|index| tables[index % 2][key(word, index)] += 1);
            }
        }
        rest.as_chunks::<WIDTH>().0.iter().for_each(|&value| tables[0][key(widen(value).into(), 0)] += 1);
        let (always, ever) = shared_bits(sample);
        let counts = (0..1 << key_bits).map(|key| tables[0][key] + tables[1][key]).collect();
        let shift = (8 * WIDTH as u32 - key_bits) as u8;
        Self { width: WIDTH as u8, values, counts, shift, origin: 0, always, varying: always ^ ever }
    }

    /// Takes low bits for zeros if so few values have any of them set that patching those costs less.
    pub(crate) fn overlook_low_bits(&mut self, sample: &[u8]) {
        let mut counts = [0; 33];
        let values = if self.width == 4 { sample.as_chunks::<4>().0 } else { &[] };
        values.iter().for_each(|&value| counts[widen(value).trailing_zeros() as usize] += 1);
        let saving =
            |low: usize| (low * values.len()).saturating_sub(64 * counts[..low].iter().sum::<usize>());
        let low = (0..=16).rev().max_by_key(|&low| saving(low)).unwrap_or(0);
        (self.varying, self.always) = (self.varying >> low << low, self.always >> low << low);
    }

    /// The best model for values of two or four bytes that lie around [`residual_bias`].
    pub(crate) fn residuals(sample: &[u8], width: usize, values: usize) -> Model {
        const KEYS: usize = 4096;
        let (origin, mut counts) = (residual_bias(width) as usize - KEYS / 2, vec![0; KEYS]);
        // What lies outside is counted at the end, which only the coarsest window reaches.
        let mut count = |value: u32| counts[(value as usize).wrapping_sub(origin).min(KEYS - 1)] += 1;
        match width {
            2 => sample.as_chunks::<2>().0.iter().for_each(|&value| count(widen(value))),
            _ => sample.as_chunks::<4>().0.iter().for_each(|&value| count(widen(value))),
        }
        let census =
            Self { width: width as u8, values, counts: Vec::new(), shift: 0, origin, always: 0, varying: !0 };
        census.best_window(counts, false, 0)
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
        let mut shift = self.shift;
        let mut best: Option<Model> = None;
        while keys.len() >= NARROW {
            let (base, inside) = fullest_window(&keys, NARROW);
            let window = &keys[base..][..NARROW];
            let low = shift.min(self.varying.trailing_zeros() as u8);
            let flip = flip | self.always & ((1 << low) - 1);
            let base = (base + (self.origin >> (shift - self.shift))) as u16;
            let split = Split { width, shift, low, sign, base, flip };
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

    /// The model with 256 symbols from bit `shift` up. The census must be of every value.
    pub(crate) fn wide(&self, shift: u8) -> Model {
        let keys: Vec<u32> =
            self.counts.chunks(1 << (shift - self.shift)).map(|run| run.iter().sum()).collect();
        let base = fullest_window(&keys, WIDE).0;
        let mut counts = keys[base..][..WIDE].to_vec();
        if counts.iter().filter(|&&count| count > 0).count() < 2 {
            counts[..2].iter_mut().for_each(|count| *count += 1);
        }
        let low = shift.min(self.varying.trailing_zeros() as u8);
        let flip = self.always & ((1 << low) - 1);
        let split = Split { width: self.width, shift, low, sign: false, base: base as u16, flip };
        let size =
            bytes(entropy(&counts), self.values as u32, self.values) + split.raw_rows() * self.values / 8;
        let size = size + overhead(split, WIDE, WIDE_BLOCK_GROUPS, self.values);
        Model { split, counts, block_groups: WIDE_BLOCK_GROUPS, size }
    }
}

/// Whole bytes leave no raw bits for the states to carry, so their blocks are as long as can be.
const WIDE_BLOCK_GROUPS: usize = 64;

impl Model {
    /// Takes long blocks, which spend less on states and give a GPU fewer tasks.
    pub(crate) fn lengthen(&mut self) {
        // A block whose every value is a patch must still count them in 16 bits.
        self.block_groups = match (self.split.width, self.counts.len()) {
            (1, WIDE) => WIDE_BLOCK_GROUPS,
            (1, _) => 60,
            _ => 32,
        };
    }

    pub(crate) fn table(&self) -> Table {
        Table::from_counts(&self.counts)
    }
}

/// The start of the `len` neighbouring keys that hold the most values, and how many they hold.
fn fullest_window(keys: &[u32], len: usize) -> (usize, u32) {
    let mut inside: u32 = keys[..len].iter().sum();
    let mut best = (0, inside);
    for (start, (leaving, entering)) in keys.iter().zip(&keys[len..]).enumerate() {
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
        for run in runs {
            for &word in run.as_chunks::<8>().0 {
                let word = u64::from_le_bytes(word);
                (0..8).for_each(|byte| counts[byte % WIDTH][usize::from((word >> (8 * byte)) as u8)] += 1);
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
