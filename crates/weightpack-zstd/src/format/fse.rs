//! The three fields of a sequence, their codes, and descriptions of FSE tables.

use crate::bits;
use crate::error::{Error, Result};

/// One of the three numbers in a sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    /// How many literals come before the match.
    LiteralLength = 0,
    /// A recent offset (1 to 3), or the distance plus 3.
    Offset = 1,
    /// How long the match is.
    MatchLength = 2,
}

/// The meaning of a symbol: `base` plus a number of `extra_bits` bits from the stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Code {
    /// The smallest value with this symbol.
    pub base: u32,
    /// How many bits tell its values apart.
    pub extra_bits: u8,
}

/// Codes that tile the numbers from `base` up: `exact` with no extra bits, then `irregular`, then
/// one more bit each.
const fn tile<const N: usize>(mut base: u32, exact: usize, irregular: &[u8]) -> [Code; N] {
    let mut codes = [Code { base, extra_bits: 0 }; N];
    let (mut i, mut extra_bits) = (0, 0);
    while i < N {
        if i >= exact + irregular.len() {
            extra_bits += 1;
        } else if i >= exact {
            extra_bits = irregular[i - exact];
        }
        codes[i] = Code { base, extra_bits };
        base = base.wrapping_add(1 << extra_bits);
        i += 1;
    }
    codes
}

const LITERAL_LENGTH_CODES: [Code; 36] = tile(0, 16, &[1, 1, 1, 1, 2, 2, 3, 3, 4, 6]);
const OFFSET_CODES: [Code; 32] = tile(1, 1, &[]);
const MATCH_LENGTH_CODES: [Code; 53] = tile(3, 32, &[1, 1, 1, 1, 2, 2, 3, 3, 4, 4, 5, 7]);

/// A distribution from runs of (count, number of symbols).
const fn from_runs(log: u32, runs: &[(i16, usize)]) -> Distribution {
    let mut result = Distribution { log, symbols: 0, counts: [0; 64] };
    let mut run = 0;
    while run < runs.len() {
        let end = result.symbols + runs[run].1;
        while result.symbols < end {
            result.counts[result.symbols] = runs[run].0;
            result.symbols += 1;
        }
        run += 1;
    }
    result
}

static PREDEFINED: [Distribution; 3] = [
    from_runs(6, &[(4, 1), (3, 1), (2, 11), (1, 3), (2, 9), (3, 1), (2, 1), (1, 5), (-1, 4)]),
    from_runs(5, &[(1, 6), (2, 3), (1, 15), (-1, 5)]),
    from_runs(6, &[(1, 1), (4, 1), (3, 1), (2, 6), (1, 37), (-1, 7)]),
];

impl Field {
    /// The fields in the order of a block's table descriptions and starting states.
    pub const ALL: [Self; 3] = [Self::LiteralLength, Self::Offset, Self::MatchLength];

    /// The meaning of each symbol.
    pub const fn codes(self) -> &'static [Code] {
        match self {
            Self::LiteralLength => &LITERAL_LENGTH_CODES,
            Self::Offset => &OFFSET_CODES,
            Self::MatchLength => &MATCH_LENGTH_CODES,
        }
    }

    /// The logarithm of the largest table allowed.
    pub const fn max_log(self) -> u32 {
        if matches!(self, Self::Offset) { 8 } else { 9 }
    }

    /// The distribution that needs no description.
    pub fn predefined(self) -> &'static Distribution {
        &PREDEFINED[self as usize]
    }
}

/// How the states of an FSE table are shared among symbols. The counts always fill the table exactly.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Distribution {
    pub(crate) log: u32,
    pub(crate) symbols: usize,
    pub(crate) counts: [i16; 64],
}

impl Distribution {
    /// Parses a description for `field`, and returns it with its length in bytes.
    pub fn parse(bytes: &[u8], field: Field) -> Result<(Self, usize)> {
        Self::parse_within(bytes, field.codes().len(), field.max_log())
    }

    /// The table of one state, which always gives `symbol`.
    pub fn single(symbol: u8, field: Field) -> Result<Self> {
        if usize::from(symbol) >= field.codes().len() {
            return Err(Error::Corrupt("a sequence symbol is out of range"));
        }
        let mut counts = [0; 64];
        counts[usize::from(symbol)] = 1;
        Ok(Self { log: 0, symbols: usize::from(symbol) + 1, counts })
    }

    /// The logarithm of the number of states.
    pub fn log(&self) -> u32 {
        self.log
    }

    /// The states of each symbol. A count of -1 is one state, taken from the end of the table.
    pub fn counts(&self) -> &[i16] {
        &self.counts[..self.symbols]
    }

    #[inline(always)]
    pub(crate) fn parse_within(bytes: &[u8], max_symbols: usize, max_log: u32) -> Result<(Self, usize)> {
        let log = 5 + (bits::above(bytes, 0) & 15) as u32;
        if log > max_log {
            return Err(Error::Corrupt("an FSE table is too large"));
        }
        let mut counts = [0; 64];
        let (mut position, mut symbols) = (4, 0);
        let (mut window, mut window_start) = (bits::above(bytes, 0), 0);
        // A count is stored plus one, so this is the largest value that can come next.
        let mut largest = (1u32 << log) + 1;
        while largest > 1 {
            if symbols >= max_symbols {
                return Err(Error::Corrupt("an FSE table has too many symbols"));
            }
            if position - window_start > 47 {
                (window, window_start) = (bits::above(bytes, position), position);
            }
            // The values that `width + 1` bits can hold but that cannot occur shorten the smallest ones.
            let width = largest.ilog2();
            let spare = (2 << width) - 1 - largest;
            let word = (window >> (position - window_start)) as u32;
            let low = word & ((1 << width) - 1);
            let is_long = low >= spare;
            let is_high = is_long & (word >> width & 1 != 0);
            let value = low + std::hint::select_unpredictable(is_high, (1 << width) - spare, 0);
            position += width as usize + usize::from(is_long);
            counts[symbols & 63] = value as i16 - 1;
            symbols += 1;
            largest -= value.abs_diff(1);
            let mut more_zeros = value == 1;
            while more_zeros {
                let zeros = bits::above(bytes, position) as usize & 3;
                position += 2;
                symbols += zeros;
                more_zeros = zeros == 3;
            }
        }
        if position.div_ceil(8) > bytes.len() {
            return Err(Error::Corrupt("an FSE table runs past its section"));
        }
        Ok((Self { log, symbols, counts }, position.div_ceil(8)))
    }

    /// Writes the symbol of each state to the start of `states`.
    #[inline(always)]
    pub fn spread(&self, states: &mut [u8; 512]) {
        let size = 1usize << self.log;
        let mut in_order = [0; 512 + 16];
        let (mut rare, mut rare_len) = ([0; 64], 0);
        let mut common_len = 0;
        for (symbol, &count) in self.counts().iter().enumerate() {
            rare[rare_len & 63] = symbol as u8;
            rare_len += usize::from(count < 0);
            let end = common_len + count.max(0) as usize;
            loop {
                in_order[common_len..][..16].copy_from_slice(&[symbol as u8; 16]);
                common_len += 16;
                if common_len >= end {
                    break;
                }
            }
            common_len = end;
        }
        // The walk visits every state once. What it leaves in the rare symbols' states is overwritten.
        let step = size / 2 + size / 8 + 3;
        let mask = (size - 1) & 511;
        let (mut state, mut next) = (0, 0);
        for _ in 0..size.div_ceil(4) {
            for _ in 0..4 {
                states[state & mask] = in_order[next & 511];
                next += usize::from(state & mask < common_len);
                state += step;
            }
        }
        if size == 1 {
            states[0] = in_order[0];
        }
        for (state, &symbol) in states[common_len..size].iter_mut().rev().zip(&rare) {
            *state = symbol;
        }
    }
}
