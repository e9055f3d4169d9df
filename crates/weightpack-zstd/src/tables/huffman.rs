//! Huffman decoding tables.

use crate::format::HuffmanWeights;

/// The bits that may index a [`PairTable`]. The wider suits the long codes of model weights.
pub(crate) const PAIR_WIDTHS: [u32; 2] = [11, 13];

/// The literal that some bits start with.
#[derive(Clone, Copy, Default)]
#[repr(C, align(2))]
pub(crate) struct Single {
    pub bits: u8,
    pub literal: u8,
}

/// Maps the next `max_bits` bits to a literal. Every entry in use takes from 1 to `max_bits` bits.
pub(crate) struct HuffmanTable {
    pub entries: [Single; 1 << HuffmanWeights::MAX_DICTIONARY_BITS],
    /// From 1 to 12.
    pub max_bits: u32,
    /// The literals by rising weight; those of weight `w` are at `starts[w]..starts[w + 1]`.
    sorted: [u8; 256],
    starts: [u16; 17],
}

impl HuffmanTable {
    pub fn new() -> Self {
        Self { entries: [Single { bits: 1, literal: 0 }; _], max_bits: 1, sorted: [0; _], starts: [0; _] }
    }

    #[inline(always)]
    pub fn build(&mut self, description: &HuffmanWeights) {
        self.max_bits = description.max_bits();
        self.sort(description.weights());
        let mut rest = &mut self.entries[..];
        for weight in 1..=self.max_bits as usize {
            let literals = &self.sorted[self.starts[weight].into()..self.starts[weight + 1].into()];
            let bits = (self.max_bits + 1) as u8 - weight as u8;
            let (entries, after) = rest.split_at_mut(literals.len() << (weight - 1));
            rest = after;
            match weight {
                1 => fill::<1>(entries, literals, bits, 0),
                2 => fill::<2>(entries, literals, bits, 0),
                3 => fill::<4>(entries, literals, bits, 0),
                4 => fill::<8>(entries, literals, bits, 0),
                _ => fill::<16>(entries, literals, bits, weight - 5),
            }
        }
    }

    /// A counting sort. Neighbours often share a weight, so four quarters advance side by side and no
    /// counter waits on its own last update.
    #[inline(always)]
    fn sort(&mut self, weights: &[u8]) {
        let quarter = weights.len().div_ceil(4);
        let mut padded = [0; 256];
        padded[..weights.len()].copy_from_slice(weights);
        let mut next = [[0u32; 16]; 4];
        for i in 0..quarter {
            for (part, next) in next.iter_mut().enumerate() {
                next[usize::from(padded[(part * quarter + i) & 255] & 15)] += 1;
            }
        }
        let mut total = 0;
        for weight in 0..14 {
            self.starts[weight] = total as u16;
            for next in &mut next {
                total += std::mem::replace(&mut next[weight], total);
            }
        }
        for i in 0..quarter {
            for (part, next) in next.iter_mut().enumerate() {
                let literal = (part * quarter + i) & 255;
                let slot = &mut next[usize::from(padded[literal] & 15)];
                self.sorted[*slot as usize & 255] = literal as u8;
                *slot += 1;
            }
        }
    }

    /// Whether the codes are short enough for the fast loops, as all but a dictionary's are.
    pub fn is_shallow(&self) -> bool {
        self.max_bits <= HuffmanWeights::MAX_BITS
    }

    fn literals_of_length(&self, bits: u32) -> &[u8] {
        let weight = (self.max_bits + 1 - bits) as usize;
        &self.sorted[self.starts[weight].into()..self.starts[weight + 1].into()]
    }

    /// The share of look-ups, out of 256, in which a [`PairTable`] of `width` would give two literals.
    pub fn pair_share(&self, width: u32) -> usize {
        let share = |bits| {
            if bits <= self.max_bits { self.literals_of_length(bits).len() << (width - bits) } else { 0 }
        };
        let (mut fitting, mut total) = (0, 0);
        for second in 1..width {
            fitting += share(second);
            total += share(width - second) * fitting;
        }
        total >> (2 * width - 8)
    }
}

/// Gives each literal `N << doublings` entries.
#[inline(always)]
fn fill<const N: usize>(entries: &mut [Single], literals: &[u8], bits: u8, doublings: usize) {
    let groups = entries.as_chunks_mut::<N>().0;
    if doublings == 0 {
        for (group, &literal) in groups.iter_mut().zip(literals) {
            *group = [Single { bits, literal }; N];
        }
    } else {
        for (i, group) in groups.iter_mut().enumerate() {
            *group = [Single { bits, literal: literals[i >> doublings] }; N];
        }
    }
}

/// Maps the next `width` bits to one or two literals.
///
/// From the lowest byte up, an entry holds two literals, the bits taken (at most `width`), and how many of
/// the literals count (1 or 2).
#[derive(Default)]
pub(crate) struct PairTable {
    /// At least `1 << width`, once the table is built.
    pub entries: Vec<[u8; 4]>,
    pub width: u32,
}

impl PairTable {
    /// `table` must have no code longer than `width`.
    #[inline(always)]
    pub fn build(&mut self, table: &HuffmanTable, width: u32) {
        self.width = width;
        self.entries.resize(self.entries.len().max(1 << width), [0, 0, 1, 1]);
        let mut rest = &mut self.entries[..];
        for bits in (1..=table.max_bits).rev() {
            let Some((&first, others)) = table.literals_of_length(bits).split_first() else { continue };
            // All codes of one length are followed by the same choices, so one row serves as a model.
            let spare = width - bits;
            let (model, after) = rest.split_at_mut(1 << spare);
            for (i, entry) in model.iter_mut().enumerate() {
                let second = table.entries[(i << table.max_bits >> spare) % table.entries.len()];
                let fits = u32::from(second.bits) <= spare;
                let tail = std::hint::select_unpredictable(fits, u32::from(second.bits) | 1 << 8, 0);
                let head = u32::from(first) | u32::from(second.literal) << 8;
                *entry = (head | (tail + bits + (1 << 8)) << 16).to_le_bytes();
            }
            let (rows, after) = after.split_at_mut(others.len() << spare);
            rest = after;
            for (row, &literal) in rows.chunks_exact_mut(1 << spare).zip(others) {
                for (entry, model) in row.iter_mut().zip(&*model) {
                    *entry = (u32::from_le_bytes(*model) ^ u32::from(first ^ literal)).to_le_bytes();
                }
            }
        }
    }
}
