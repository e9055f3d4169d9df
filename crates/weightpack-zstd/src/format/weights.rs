//! Descriptions of Huffman tables.

use super::Distribution;
use crate::bits;
use crate::error::{Error, Result};

/// The weight of each literal in a complete prefix code.
///
/// Weight 0 marks a literal that does not occur; any other has a code of `max_bits + 1 - weight` bits.
/// Codes count up from zero in order of rising weight, and of rising literal within a weight.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HuffmanWeights {
    weights: [u8; 256],
    symbols: usize,
    max_bits: u32,
}

const SHORT: Error = Error::Corrupt("the Huffman weights run past their section");

impl HuffmanWeights {
    /// The longest code that a block may describe.
    pub const MAX_BITS: u32 = 11;
    /// The longest code in a dictionary's table. The format says 11, but dictionaries with 12 are in use.
    pub const MAX_DICTIONARY_BITS: u32 = 12;

    /// Parses a description, and returns it with its length in bytes.
    #[inline(always)]
    pub fn parse(bytes: &[u8]) -> Result<(Self, usize)> {
        Self::parse_within(bytes, Self::MAX_BITS)
    }

    #[inline(always)]
    pub(crate) fn parse_within(bytes: &[u8], longest: u32) -> Result<(Self, usize)> {
        let (&first, rest) = bytes.split_first().ok_or(SHORT)?;
        let mut weights = [0; 256];
        let (stored, len) = if first < 128 {
            let len = usize::from(first);
            (decode_weights(rest.get(..len).ok_or(SHORT)?, &mut weights)?, len)
        } else {
            let stored = usize::from(first - 127);
            let packed = rest.get(..stored.div_ceil(2)).ok_or(SHORT)?;
            for (pair, byte) in weights.as_chunks_mut().0.iter_mut().zip(packed) {
                *pair = [byte >> 4, byte & 15];
            }
            (stored, packed.len())
        };

        // The last weight is whichever completes the code.
        weights[stored] = 0;
        let used: u32 = weights.iter().map(|&weight| 1 << (weight & 15) >> 1).sum();
        let max_bits = 32 - used.leading_zeros();
        let missing = (1u32 << max_bits) - used;
        if used == 0 || max_bits > longest || !missing.is_power_of_two() {
            return Err(Error::Corrupt("the Huffman weights do not make a prefix code"));
        }
        weights[stored] = missing.ilog2() as u8 + 1;
        if !weights.iter().fold(false, |found, &weight| found | (weight == 1)) {
            return Err(Error::Corrupt("no Huffman code has the longest length"));
        }
        Ok((Self { weights, symbols: stored + 1, max_bits }, 1 + len))
    }

    /// The weights up to that of the last literal that occurs.
    pub fn weights(&self) -> &[u8] {
        &self.weights[..self.symbols]
    }

    /// The length of the longest code.
    pub fn max_bits(&self) -> u32 {
        self.max_bits
    }
}

/// Decodes FSE-coded weights, each under 16, and returns how many there are: at most 255.
#[inline(always)]
fn decode_weights(bytes: &[u8], weights: &mut [u8; 256]) -> Result<usize> {
    #[derive(Clone, Copy, Default)]
    #[repr(align(4))]
    struct State {
        weight: u8,
        bits: u8,
        next: u8,
    }

    let (distribution, len) = Distribution::parse_within(bytes, 16, 6)?;
    let log = distribution.log;
    let mut spread = [0; 512];
    distribution.spread(&mut spread);
    let mut ranks: [u32; 16] = std::array::from_fn(|i| distribution.counts[i].unsigned_abs().into());
    let mut table = [State::default(); 64];
    for (state, &weight) in table.iter_mut().zip(&spread[..1 << log]) {
        let rank = &mut ranks[usize::from(weight & 15)];
        let bits = log - (*rank | 1).ilog2();
        *state = State { weight, bits: bits as u8, next: ((*rank << bits) - (1 << log)) as u8 };
        *rank += 1;
    }

    let stream = &bytes[len..];
    let mut position = bits::marker(stream, 0..stream.len())?;
    let mut window = bits::below(stream, position);
    let mut states = [bits::take(&mut window, log), bits::take(&mut window, log)];
    position -= 2 * log as isize;
    if position < 0 {
        return Err(SHORT);
    }
    // Two states take turns. When one runs out of bits, the other gives the last weight.
    for (round, group) in weights.as_chunks_mut::<8>().0.iter_mut().enumerate() {
        window = bits::below(stream, position);
        for (i, weight) in group.iter_mut().enumerate() {
            let state = table[states[i % 2] & 63];
            *weight = state.weight;
            states[i % 2] = usize::from(state.next) + bits::take(&mut window, state.bits.into());
            position -= isize::from(state.bits);
            if position < 0 {
                let last = round * 8 + i + 1;
                if last >= 255 {
                    break;
                }
                weights[last] = table[states[1 - i % 2] & 63].weight;
                return Ok(last + 1);
            }
        }
    }
    Err(Error::Corrupt("there are too many Huffman weights"))
}
