//! A split's raw bits as shifts and masks of whole rows, for the instruction sets that have their own
//! [`Packing::merge`](crate::rows::Packing::merge).

use crate::chunk::Split;
use crate::rows::{Packing, USUAL};

/// Bits of a raw row that belong in a row of values. A move whose mask is empty may name any row.
#[derive(Clone, Copy)]
pub(super) struct Move {
    pub(super) raw_row: usize,
    /// How far the bits move up within each word. A negative number moves them down.
    pub(super) lift: i32,
    /// Where they lie in each word of values.
    pub(super) mask: u32,
}

/// What one row of values takes: the bits under the symbol, those of them that spill into another row, and the sign.
pub(super) type RowMoves = [Move; 3];

pub(super) struct Moves {
    pub(super) split: Split,
    rows: [RowMoves; 32],
    is_usual: bool,
}

impl Moves {
    pub(super) const fn new(packing: &Packing) -> Self {
        let split = packing.split;
        let (bits, low) = (split.bits() as i32, split.low as i32);
        let mut rows = [[Move { raw_row: 0, lift: 0, mask: 0 }; 3]; 32];
        let mut row = 0;
        while row < bits as usize {
            let place = packing.places[row];
            let lift = low - place.offset as i32;
            rows[row] = [
                Move { raw_row: place.first, lift, mask: place.mask << low },
                Move { raw_row: place.first + 1, lift: lift + bits, mask: place.spill_mask << low },
                Move {
                    raw_row: split.field_bits() as usize,
                    lift: bits - 1 - row as i32,
                    mask: split.spread((split.sign as u32) << (bits - 1)),
                },
            ];
            row += 1;
        }
        Self { split, rows, is_usual: packing.is_usual() }
    }

    /// Calls `visit(row, split, moves)`, which must be inlined, for each row of a group of values of this width. The
    /// split's base is not to be used.
    #[inline(always)]
    pub(super) fn for_each_row<const WIDTH: usize>(&self, mut visit: impl FnMut(usize, Split, &RowMoves)) {
        if WIDTH == 2 && self.is_usual {
            // Spelled out, with the split known, every shift and mask is a constant.
            const KNOWN: Moves = Moves::new(&USUAL);
            macro_rules! rows {
                ($($row:literal)*) => { $(visit($row, KNOWN.split, &KNOWN.rows[$row]);)* };
            }
            rows!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
        } else {
            for (row, moves) in self.rows[..8 * WIDTH].iter().enumerate() {
                visit(row, self.split, moves);
            }
        }
    }
}
