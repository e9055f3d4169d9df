//! Building and describing length-limited Huffman codes.

use super::fse::{self, FseEncoder};
use super::writer::BitWriter;
use crate::cpu::Baseline;
use crate::format::HuffmanWeights;

const MAX_BITS: usize = HuffmanWeights::MAX_BITS as usize;

/// A prefix code for literals.
#[derive(Clone)]
pub(super) struct HuffmanCode {
    /// Each literal's length, at most 11; 0 if it has no code.
    lengths: [u8; 256],
    /// Each literal's code at the top of the word, and its length in the low byte.
    words: [u64; 256],
    max_bits: u8,
    /// One more than the last literal that has a code.
    symbols: usize,
}

impl HuffmanCode {
    /// A code with no literals.
    pub const EMPTY: Self = Self { lengths: [0; _], words: [0; _], max_bits: 0, symbols: 0 };

    /// The code of a dictionary, or no code if it is longer than the writer takes.
    pub fn of(description: &HuffmanWeights) -> Self {
        if description.max_bits() > HuffmanWeights::MAX_BITS {
            return Self::EMPTY;
        }
        let max_bits = description.max_bits() as u8;
        let mut code = Self { max_bits, symbols: description.weights().len(), ..Self::EMPTY };
        for (length, &weight) in code.lengths.iter_mut().zip(description.weights()) {
            *length = if weight == 0 { 0 } else { max_bits + 1 - weight };
        }
        code.assign_words();
        code
    }

    /// Leaves no literal with a code.
    pub fn clear(&mut self) {
        self.lengths = [0; _];
    }

    pub fn words(&self) -> &[u64; 256] {
        &self.words
    }

    /// The bits that literals with these counts take, if all of them have a code.
    #[inline(always)]
    pub fn cost(&self, counts: &[u32; 256]) -> Option<usize> {
        let (mut bits, mut complete) = (0, true);
        for (&count, &length) in counts.iter().zip(&self.lengths) {
            complete &= (count == 0) | (length != 0);
            bits += count * u32::from(length);
        }
        complete.then_some(bits as usize)
    }

    /// Chooses lengths for `counts`, of which at least two are not zero. [`Self::assign_words`] completes the code.
    #[inline(always)]
    pub fn choose_lengths(&mut self, counts: &[u32; 256], total: usize) {
        let mut keys = [0; 257];
        let mut len = 0;
        self.symbols = 256 - counts.iter().rev().take_while(|&&count| count == 0).count();
        for (literal, &count) in counts[..self.symbols].iter().enumerate() {
            keys[len & 255] = count << 8 | literal as u32;
            len += usize::from(count != 0);
        }
        let keys = &mut keys[..len];
        keys.sort_unstable();

        // Few literals do better with a shallow code, whose description is shorter.
        let limit = (total.ilog2() - 1).max(len.ilog2() + 2).min(MAX_BITS as u32) as usize;
        let mut ends = tree_levels(keys, limit);
        restore_balance(keys, &mut ends, limit);
        self.lengths = [0; 256];
        self.max_bits = 0;
        for bits in 1..=limit {
            for key in &keys[ends[bits + 1]..ends[bits]] {
                self.lengths[*key as usize & 255] = bits as u8;
                self.max_bits = bits as u8;
            }
        }
    }

    #[inline(always)]
    pub fn assign_words(&mut self) {
        let lengths = &self.lengths[..self.symbols];
        let mut next = [0u64; 16];
        for &length in lengths {
            next[usize::from(length & 15)] += 1;
        }
        let mut code = 0u64;
        for length in (1..=MAX_BITS).rev() {
            let span = next[length] << (64 - length);
            next[length] = code | length as u64;
            code = code.wrapping_add(span);
        }
        next[0] = 0;
        for (word, &length) in self.words.iter_mut().zip(lengths) {
            let next = &mut next[usize::from(length & 15)];
            *word = *next;
            *next = next.wrapping_add(1 << 63 >> (length & 15) << 1);
        }
    }

    /// Appends what `HuffmanWeights::parse` reads. Returns false if neither form can hold this code.
    #[inline(always)]
    pub fn describe(&self, out: &mut Vec<u8>) -> bool {
        let weights = self.lengths.map(|length| if length == 0 { 0 } else { self.max_bits + 1 - length });
        let weights = &weights[..self.symbols - 1];
        let start = out.len();
        if weights.len() > 8 {
            out.push(0);
            encode_weights(weights, out);
            let len = out.len() - start - 1;
            if len < 128 && (weights.len() > 128 || len < weights.len().div_ceil(2)) {
                out[start] = len as u8;
                return true;
            }
            out.truncate(start);
        }
        if weights.len() <= 128 {
            out.push(127 + weights.len() as u8);
            out.extend(weights.chunks(2).map(|pair| pair[0] << 4 | pair.get(1).unwrap_or(&0)));
        }
        weights.len() <= 128
    }
}

/// `levels[bits]` is the number of literals with codes of at least `bits` bits. As keys are sorted by rising
/// count, those of exactly that length are `levels[bits + 1]..levels[bits]`.
type Levels = [usize; MAX_BITS + 2];

/// The levels of the Huffman tree, with every leaf below `limit` lifted to it.
#[inline(always)]
fn tree_levels(keys: &[u32], limit: usize) -> Levels {
    // Inner nodes are made in order of weight, so the lightest is at the head of one of two queues.
    let (mut leaves, mut nodes) = ([u32::MAX; 256 + 2], [u32::MAX; 256]);
    for (leaf, key) in leaves.iter_mut().zip(keys) {
        *leaf = key >> 8;
    }
    // `nodes_used[i]` is how many inner nodes are children of those before node `i`.
    let mut nodes_used = [0u8; 256];
    let (mut leaf, mut node) = (0, 0);
    for made in 0..keys.len() - 1 {
        nodes_used[made & 255] = node as u8;
        let mut weight = 0;
        for _ in 0..2 {
            let (a, b) = (leaves[leaf], nodes[node & 255]);
            weight += a.min(b);
            leaf += usize::from(a <= b);
            node += usize::from(a > b);
        }
        nodes[made & 255] = weight;
    }
    // The inner nodes at or below a depth are the first `inner`; their children are all the nodes deeper.
    let mut levels = [0; _];
    let mut inner = keys.len() - 1;
    let mut inner_below = inner - 1;
    for level in &mut levels[1..=limit] {
        *level = 2 * inner - inner_below;
        inner = inner_below;
        inner_below = nodes_used[inner & 255].into();
    }
    levels
}

/// Lifting leaves overfills the code. Moves the cheapest literals between levels until it is exactly full.
#[inline(always)]
fn restore_balance(keys: &[u32], levels: &mut Levels, limit: usize) {
    let occupied = |levels: &Levels, bits: usize| levels[bits] > levels[bits + 1];
    let used: usize = (1..=limit).map(|bits| (levels[bits] - levels[bits + 1]) << (limit - bits)).sum();
    let mut excess = used as isize - (1 << limit);
    while excess > 0 {
        // Room freed beyond the excess is of no worth.
        let price = |&bits: &usize| {
            let freed = (1 << (limit - bits - 1)).min(excess as u32);
            (keys[levels[bits + 1]] >> 8 << 10) / freed
        };
        let Some(bits) = (1..limit).rev().filter(|&bits| occupied(levels, bits)).min_by_key(price) else {
            break;
        };
        levels[bits + 1] += 1;
        excess -= 1 << (limit - bits - 1);
    }
    while excess < 0 {
        let fits = |&bits: &usize| occupied(levels, bits) && 1 << (limit - bits) <= -excess;
        let gain = |&bits: &usize| keys[levels[bits] - 1] >> 8 << bits;
        let Some(bits) = (2..=limit).filter(fits).max_by_key(gain) else { break };
        levels[bits] -= 1;
        excess += 1 << (limit - bits);
    }
}

/// Appends at least two weights as an FSE table and a stream of two alternating states.
#[inline(always)]
fn encode_weights(weights: &[u8], out: &mut Vec<u8>) {
    let mut counts = [0; 16];
    for (weight, count) in counts[..=MAX_BITS].iter_mut().enumerate() {
        *count = weights.iter().fold(0u8, |count, &other| count + u8::from(other == weight as u8)).into();
    }
    let mut total = weights.len() as u32;
    if counts[usize::from(weights[0])] == total {
        // The stream ends by running out of bits, which a table of one symbol never would.
        counts[usize::from(weights[0] == 0)] = 1;
        total += 1;
    }
    let symbols = counts.iter().rposition(|&count| count != 0).map_or(0, |last| last + 1);
    let distribution = fse::normalise(&counts[..symbols], total, 5);
    fse::describe(&distribution, out);
    let mut table = FseEncoder::EMPTY;
    table.build(&distribution);

    let mut writer = BitWriter::new(out, 5 * weights.len());
    let (rest, last) = weights.split_at(weights.len() - 2);
    let (mut next, mut other) = (table.start(last[1]), table.start(last[0]));
    for group in rest.rchunks(8) {
        for &weight in group.iter().rev() {
            let (bits, count) = table.step(Baseline, &mut next, weight);
            writer.put(bits, count);
            (next, other) = (other, next);
        }
        writer.flush();
    }
    table.finish(next, &mut writer);
    table.finish(other, &mut writer);
    writer.mark();
}
