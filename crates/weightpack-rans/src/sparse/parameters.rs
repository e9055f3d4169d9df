//! How the writer codes one class. The GPU's encoder follows the same rules, and so gives the same bytes.

/// What one pass over a class finds. A change is *large* if its size is 2 or more.
#[derive(Clone, Copy, Debug, Default)]
pub struct Statistics {
    /// The values of the class.
    pub members: u64,
    /// Those that changed.
    pub changes: u64,
    /// The large changes.
    pub large: u64,
    /// The sum of the bit lengths of `size - 2`, over the large changes.
    pub large_bits: u64,
    /// The sum of the bit lengths of the zigzagged deltas.
    pub zigzag_bits: u64,
}

/// A class's mode, and the parameters of its codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parameters {
    /// Gaps between the changes.
    Gaps {
        /// Rice's parameter for the members between changes.
        gap: u32,
        /// Rice's parameter for the small changes between large ones.
        large_gap: u32,
        /// The order of the Exp-Golomb code of the large sizes.
        size: u32,
    },
    /// A delta for every member.
    Dense {
        /// The order of their Exp-Golomb code.
        order: u32,
    },
}

impl Statistics {
    /// The parameters for a class that has changes.
    pub fn parameters(&self) -> Parameters {
        if 2 * self.large >= self.members {
            return Parameters::Dense { order: order(self.zigzag_bits, self.members) };
        }
        Parameters::Gaps {
            gap: rice(self.changes, self.members - self.changes),
            large_gap: rice(self.large, self.changes - self.large),
            size: order(self.large_bits, self.large),
        }
    }
}

/// Rice's parameter for `count` codes that skip `skipped` in all.
fn rice(count: u64, skipped: u64) -> u32 {
    (0..24).find(|k| count << (k + 1) >= skipped + count / 2).unwrap_or(24)
}

/// The Exp-Golomb order for `count` numbers whose bit lengths add up to `bits`.
fn order(bits: u64, count: u64) -> u32 {
    ((2 * bits).saturating_sub(count) / (2 * count.max(1))) as u32
}
