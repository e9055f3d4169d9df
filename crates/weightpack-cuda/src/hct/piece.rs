//! A run of a spectrum's positions, laid out in pinned memory for `hct_expand`.
//!
//! A piece is the ranks of its blocks, then its bitmap padded to whole blocks, then its values.

use std::ops::Range;

use weightpack_dct::hct::{Checks, Spectrum};

/// The positions that a block of threads takes.
pub(super) const BLOCK: usize = 8192;
/// The bytes of a slot of pinned memory.
pub(super) const SLOT: usize = 2 << 20;
pub(super) const BITMAP_START: usize = 512;

pub(super) struct Piece {
    pub(super) positions: Range<usize>,
    /// The number of values before it.
    first: usize,
    /// The number of its own values before each block, and after the last.
    ranks: Vec<u32>,
}

impl Piece {
    /// Cuts a spectrum into pieces that each fit a slot.
    pub(super) fn cut(spectrum: &Spectrum<'_>) -> Vec<Self> {
        let (len, mut kept) = (spectrum.rows() * spectrum.cols(), 0);
        let blocks = (SLOT - BITMAP_START) / (BLOCK / 8 + BLOCK * spectrum.precision().bytes());
        let piece = |(index, counts): (usize, &[u32])| {
            let mut ranks = vec![0];
            counts.iter().for_each(|count| ranks.push(ranks[ranks.len() - 1] + count));
            let (start, first) = (index * blocks * BLOCK, kept);
            kept += ranks[counts.len()] as usize;
            Self { positions: start..len.min(start + blocks * BLOCK), first, ranks }
        };
        spectrum.counts(BLOCK / 8).chunks(blocks).enumerate().map(piece).collect()
    }

    pub(super) fn blocks(&self) -> usize {
        self.ranks.len() - 1
    }

    pub(super) fn values_start(&self) -> usize {
        BITMAP_START + self.blocks() * BLOCK / 8
    }

    pub(super) fn write(&self, spectrum: &Spectrum<'_>, checks: Option<&mut Checks<'_>>, slot: &mut [u8]) {
        let size = spectrum.precision().bytes();
        let (head, values) = slot.split_at_mut(self.values_start());
        let (ranks, bitmap) = head.split_at_mut(BITMAP_START);
        ranks[..4 * self.ranks.len()].copy_from_slice(bytemuck::cast_slice(&self.ranks));
        let bits = &spectrum.bitmap()[self.positions.start / 8..self.positions.end.div_ceil(8)];
        bitmap[..bits.len()].copy_from_slice(bits);
        bitmap[bits.len()..].fill(0);
        let (offset, values) = (self.first * size, &mut values[..self.ranks[self.blocks()] as usize * size]);
        match checks {
            Some(checks) => checks.copy_values(spectrum, offset, values),
            None => spectrum.copy_values(offset, values),
        }
    }
}
