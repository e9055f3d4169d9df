//! FSE decoding tables for the fields of a sequence.

use crate::format::{Distribution, Field};

/// One state of a table.
#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
pub(super) struct State {
    /// Byte 0: the bits that choose the next state. Byte 1: the value's extra bits. Upper half: the
    /// signed distance in bytes from this state to the first of the next ones. Summing this word over
    /// the three fields totals both bit counts at once.
    pub step: u32,
    /// The value, less its extra bits.
    pub base: u32,
}

impl State {
    #[inline(always)]
    pub fn state_bits(self) -> u32 {
        self.step & 0xff
    }

    #[inline(always)]
    pub fn extra_bits(self) -> u32 {
        self.step >> 8 & 0xff
    }

    #[inline(always)]
    pub fn distance(self) -> isize {
        (self.step as i32 >> 16) as isize
    }
}

/// A table whose first `1 << log` states lead only to each other.
pub(super) struct FseTable {
    states: [State; 512],
    log: u32,
}

impl FseTable {
    pub fn new() -> Self {
        Self { states: [State::default(); _], log: 0 }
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
        let models = &MODELS[field as usize];
        let mut origin = 1 << log;
        for (state, &symbol) in self.states.iter_mut().zip(&spread[..1 << log]) {
            let symbol = usize::from(symbol & 63);
            let rank = ranks[symbol];
            ranks[symbol] += 1;
            let bits = rank.leading_zeros() - (31 - log);
            let distance = (rank << bits).wrapping_sub(origin) << (16 + size_of::<State>().ilog2());
            *state = State { step: models[symbol].step | bits | distance, base: models[symbol].base };
            origin += 1;
        }
    }
}

/// For each field and symbol, the parts of a state that do not depend on the table.
static MODELS: [[State; 64]; 3] = {
    let mut models = [[State { step: 0, base: 0 }; 64]; 3];
    let mut i = 0;
    while i < 3 * 64 {
        let codes = Field::ALL[i / 64].codes();
        if i % 64 < codes.len() {
            let code = codes[i % 64];
            models[i / 64][i % 64] = State { step: (code.extra_bits as u32) << 8, base: code.base };
        }
        i += 1;
    }
    models
};
