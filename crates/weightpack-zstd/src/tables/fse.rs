//! FSE decoding tables for the fields of a sequence.

use crate::format::{Distribution, Field};

/// One state of a table.
#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
pub(crate) struct State {
    /// From the lowest byte up: the bits that choose the next state, and the value's extra bits. Summing
    /// these over the three fields totals both at once.
    pub bits: [u8; 2],
    /// How many states after this one the first of the next ones is.
    pub distance: i16,
    /// The value, less its extra bits.
    pub base: u32,
}

impl State {
    #[inline(always)]
    pub fn state_bits(&self) -> u32 {
        self.bits[0].into()
    }

    #[inline(always)]
    pub fn extra_bits(&self) -> u32 {
        self.bits[1].into()
    }

    #[inline(always)]
    pub fn both_bits(&self) -> u32 {
        u16::from_le_bytes(self.bits).into()
    }
}

/// A table whose first `1 << log` states lead only to each other.
pub(crate) struct FseTable {
    states: [State; 512],
    log: u32,
    /// For offsets: the share of states, out of 256, that name a recent offset.
    pub recent_share: u32,
}

impl FseTable {
    pub fn new() -> Self {
        Self { states: [State::default(); _], log: 0, recent_share: 0 }
    }

    pub fn of(distribution: &Distribution, field: Field) -> Self {
        let mut table = Self::new();
        table.build(distribution, field);
        table
    }

    pub fn states(&self) -> &[State; 512] {
        &self.states
    }

    pub fn log(&self) -> u32 {
        self.log
    }

    #[inline(always)]
    pub fn build(&mut self, distribution: &Distribution, field: Field) {
        let log = distribution.log();
        self.log = log;
        let mut spread = [0; 512];
        distribution.spread(&mut spread);
        // The states of a symbol with count `n` are ranked from `n` up. Shifting a rank until it is as
        // large as the table gives both the bits to read and where they lead.
        let mut ranks: [u32; 64] = std::array::from_fn(|i| distribution.counts[i].unsigned_abs().into());
        self.recent_share = (ranks[0] + ranks[1]) << 8 >> log;
        let models = &MODELS[field as usize];

        for (i, (state, &symbol)) in self.states.iter_mut().zip(&spread[..1 << log]).enumerate() {
            let symbol = usize::from(symbol & 63);
            let rank = ranks[symbol];
            ranks[symbol] += 1;
            let bits = rank.leading_zeros() - (31 - log);
            let distance = (rank << bits).wrapping_sub((1 << log) + i as u32) << 16;
            // Put together as one word, which the compiler then stores as one.
            let word = models[symbol] | u64::from(bits | distance);
            *state = State {
                bits: (word as u16).to_le_bytes(),
                distance: (word >> 16) as i16,
                base: (word >> 32) as u32,
            };
        }
    }
}

/// For each field and symbol, the parts of a state that do not depend on the table.
static MODELS: [[u64; 64]; 3] = {
    let mut models = [[0; 64]; 3];
    let mut i = 0;
    while i < 3 * 64 {
        let codes = Field::ALL[i / 64].codes();
        if i % 64 < codes.len() {
            let code = codes[i % 64];
            models[i / 64][i % 64] = (code.extra_bits as u64) << 8 | (code.base as u64) << 32;
        }
        i += 1;
    }
    models
};
