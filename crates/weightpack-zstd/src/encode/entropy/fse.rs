//! Choosing, describing and building FSE tables.

use super::writer::BitWriter;
use crate::cpu::Simd;
use crate::format::Distribution;

/// Costs are counted in this fraction of a bit.
pub(super) const COST_SCALE: u32 = 256;

/// `LOG2[n]` is the logarithm of `n`, times [`COST_SCALE`].
static LOG2: [u16; 513] = {
    let mut table = [0; 513];
    let mut n = 1usize;
    while n <= 512 {
        // Squaring a number between 1 and 2 brings out its logarithm one bit at a time.
        let (mut log, mut x) = (n.ilog2(), (n as u64) << (30 - n.ilog2()));
        let mut scale = 1;
        while scale < COST_SCALE {
            x = (x * x) >> 30;
            let bit = (x >> 31) as u32;
            log = 2 * log + bit;
            x >>= bit;
            scale *= 2;
        }
        table[n] = log as u16;
        n += 1;
    }
    table
};

/// Shares `1 << log` states among the symbols of `counts`, which sum to `total`. At least two of them occur,
/// the last among them, and no more than there are states.
#[inline(always)]
pub(super) fn normalise(counts: &[u32], total: u32, log: u32) -> Distribution {
    let mut result = Distribution { log, symbols: counts.len(), counts: [0; 64] };
    let shares = &mut result.counts[..counts.len()];
    // Symbols too rare for a whole state get one all the same, at the expense of the others.
    let rare_limit = total >> log;
    let (mut states, mut weight) = (1u32 << log, total);
    for &count in counts {
        let rare = count.wrapping_sub(1) < rare_limit;
        states -= u32::from(rare);
        weight -= if rare { count } else { 0 };
    }
    let scale = (u64::from(states) << 32) / u64::from(weight.max(1));
    let mut surplus = -(1 << log);
    for (share, &count) in shares.iter_mut().zip(counts) {
        *share = (((u64::from(count) * scale + (1 << 31)) >> 32) as i16).max(i16::from(count > 0));
        surplus += *share;
    }
    // Settle the rounding where it costs least. The worth of the state that takes a share from `n` to
    // `n + 1` is close to `count / (n + 1/2)`.
    let worth = |count: u32, n: i16| (count as f32 / (f32::from(n) + 0.5)).to_bits() & !63;
    while surplus != 0 {
        let symbols = counts.iter().zip(&*shares).zip(0..);
        let chosen = if surplus > 0 {
            symbols.map(|((&count, &n), i)| if n > 1 { worth(count, n - 1) | i } else { u32::MAX }).min()
        } else {
            symbols.map(|((&count, &n), i)| worth(count, n) | i).max()
        };
        shares[chosen.unwrap_or(0) as usize & 63] -= surplus.signum();
        surplus -= surplus.signum();
    }
    // The states at the end of the table are the least visited, which suits the rarest symbols.
    for (share, &count) in shares.iter_mut().zip(counts) {
        *share = if *share == 1 && count * 4 <= rare_limit * 3 { -1 } else { *share };
    }
    result
}

/// The members of a set of symbols.
#[inline(always)]
fn members(mut set: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let symbol = (set != 0).then(|| set.trailing_zeros() as usize);
        set &= set.wrapping_sub(1);
        symbol
    })
}

/// What the `present` symbols of `counts` cost with each distribution; `u32::MAX` with one that lacks any.
#[inline(always)]
pub(super) fn costs<const N: usize>(
    distributions: [&Distribution; N],
    counts: &[u32],
    present: u64,
) -> [u32; N] {
    let (mut totals, mut lacking) = ([0; N], [false; N]);
    for symbol in members(present) {
        for (i, distribution) in distributions.iter().enumerate() {
            let share = usize::from(distribution.counts[symbol].unsigned_abs());
            lacking[i] |= share == 0;
            totals[i] += counts[symbol] * (distribution.log * COST_SCALE - u32::from(LOG2[share.min(512)]));
        }
    }
    std::array::from_fn(|i| if lacking[i] { u32::MAX } else { totals[i] })
}

/// A quick guess, on the low side, at the cost of a few symbols with a table and description of their own.
#[inline(always)]
pub(super) fn least_fresh_cost(counts: &[u32], present: u64, total: u32) -> u32 {
    if total > 128 {
        return 0;
    }
    let bits =
        |symbol: usize| counts[symbol] * u32::from(LOG2[total as usize] - LOG2[counts[symbol] as usize]);
    members(present).map(bits).sum::<u32>() + (8 + 5 * present.count_ones()) * COST_SCALE
}

/// Appends what `Distribution::parse` reads.
#[inline(always)]
pub(super) fn describe(distribution: &Distribution, out: &mut Vec<u8>) {
    let mut writer = BitWriter::new(out, 4 + 12 * 64);
    writer.put(u64::from(distribution.log - 5), 4);
    let mut largest = (1u32 << distribution.log) + 1;
    let mut rest = distribution.counts();
    while let [count, after @ ..] = rest {
        rest = after;
        let (value, width) = ((count + 1) as u32, largest.ilog2());
        let spare = (2 << width) - 1 - largest;
        let coded = value + if value >> width != 0 { spare } else { 0 };
        writer.put(coded.into(), width + u32::from(value >= spare));
        largest -= u32::from(count.unsigned_abs());
        if *count == 0 {
            let zeros = rest.iter().take_while(|&&count| count == 0).count();
            rest = &rest[zeros..];
            let threes = zeros as u32 / 3 * 2;
            writer.put(((zeros as u64 % 3 + 1) << threes) - 1, threes + 2);
        }
        writer.flush();
    }
    writer.pad();
}

#[derive(Clone, Copy, Default)]
struct Transition {
    /// Added to a state, its upper half is the number of bits to write.
    bits: u32,
    /// Added to what is left of the state, it indexes `states`.
    start: u32,
}

/// An encoding table. Its states run from `1 << log` to twice that.
#[derive(Clone)]
pub(super) struct FseEncoder {
    pub distribution: Distribution,
    transitions: [Transition; 64],
    states: [u16; 512],
}

impl FseEncoder {
    /// A table with no symbols.
    pub const EMPTY: Self = Self {
        distribution: Distribution { log: 0, symbols: 0, counts: [0; _] },
        transitions: [Transition { bits: 0, start: 0 }; _],
        states: [0; _],
    };

    #[inline(always)]
    pub fn build(&mut self, distribution: &Distribution) {
        self.distribution.clone_from(distribution);
        let log = distribution.log;
        let mut next = [0u32; 64];
        let mut start = 0u32;
        for ((transition, next), share) in
            self.transitions.iter_mut().zip(&mut next).zip(distribution.counts())
        {
            let share = u32::from(share.unsigned_abs());
            let most_bits = log - (share | 1).ilog2();
            let bits = (most_bits << 16).wrapping_sub(share << most_bits);
            *transition = Transition { bits, start: start.wrapping_sub(share) };
            *next = start;
            start += share;
        }
        let mut spread = [0; 512];
        distribution.spread(&mut spread);
        for (state, &symbol) in (1 << log..).zip(&spread[..1 << log]) {
            let next = &mut next[usize::from(symbol & 63)];
            self.states[*next as usize & 511] = state;
            *next += 1;
        }
    }

    /// The state to start from for the last symbol: the one whose successor would take the most bits.
    #[inline(always)]
    pub fn start(&self, symbol: u8) -> u32 {
        let symbol = usize::from(symbol & 63);
        let share = self.distribution.counts[symbol].unsigned_abs();
        self.states[self.transitions[symbol].start.wrapping_add(share.into()) as usize & 511].into()
    }

    /// Moves to a state of `symbol`. Returns the bits that lead back, and their number.
    #[inline(always)]
    pub fn step(&self, simd: impl Simd, state: &mut u32, symbol: u8) -> (u64, u32) {
        let transition = self.transitions[usize::from(symbol & 63)];
        let count = state.wrapping_add(transition.bits) >> 16;
        let bits = simd.low_bits((*state).into(), count);
        let index = state.wrapping_shr(count).wrapping_add(transition.start);
        *state = self.states[index as usize & 511].into();
        (bits, count)
    }

    #[inline(always)]
    pub fn finish(&self, state: u32, writer: &mut BitWriter) {
        writer.put((state - (1 << self.distribution.log)).into(), self.distribution.log);
    }
}
