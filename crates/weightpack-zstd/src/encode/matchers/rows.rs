//! The search that the greedy and lazy strategies share: a row of the latest positions for each hash.
#![allow(unsafe_code)]

use super::table::Slots;
use super::text::Text;
use crate::cpu::Simd;
use crate::hint::opaque;

/// How many positions ahead rows are prefetched.
const LOOKAHEAD: usize = 8;
/// The bytes that must follow a position for it to be searched.
pub(super) const MARGIN: usize = 8;
/// Of a longer match, only this many positions at each end are entered.
const ENDS: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct Match {
    pub length: usize,
    pub offset: usize,
    /// What the match saves, roughly, in quarters of a literal.
    pub worth: isize,
}

impl Match {
    /// A match at a recent offset, which costs next to nothing.
    #[inline(always)]
    pub fn recent(length: usize, offset: usize) -> Self {
        Self { length, offset, worth: 4 * length as isize }
    }
}

pub(super) struct Rows<'a, S, const WAYS: usize, const TRACK: bool> {
    pub simd: S,
    pub slots: Slots<'a, WAYS, TRACK>,

    pub text: Text<'a>,
    pub reach: usize,
    /// A match must be worth more than minus this, which is under 32.
    pub leeway: u32,
}

impl<S: Simd, const WAYS: usize, const TRACK: bool> Rows<'_, S, WAYS, TRACK> {
    /// # Safety
    /// `at + LOOKAHEAD + 8 <= len`.
    #[inline(always)]
    unsafe fn enter(&mut self, at: usize) {
        // SAFETY: the caller's promise.
        let (word, later) = unsafe { (self.text.word(at), self.text.word(at + LOOKAHEAD)) };
        self.slots.prefetch(later);
        let (row, stamp) = self.slots.find(word, at);
        self.simd.row_push(row, stamp);
    }

    /// Enters the positions in `from..to`, but for those at the very end of the text.
    #[inline(always)]
    pub fn enter_all(&mut self, mut from: usize, to: usize) {
        let to = to.min(self.text.0.len().saturating_sub(LOOKAHEAD + 8));
        // SAFETY: every position is under `to`.
        unsafe {
            if from + 2 * ENDS < to {
                for at in from..from + ENDS {
                    self.enter(opaque(at));
                }
                from = to - ENDS;
            }
            while from < to {
                self.enter(from);
                from = opaque(from + 1);
            }
        }
    }

    /// Enters `at`, and returns the best match there, which may be too short to use.
    ///
    /// # Safety
    /// `0 < at` and `at + MARGIN <= len`.
    #[inline(always)]
    pub unsafe fn search(&mut self, at: usize) -> Match {
        // SAFETY: the caller's promise, and `row_hits` passes only offsets up to `at`.
        unsafe {
            self.slots.prefetch(self.text.word((at + LOOKAHEAD).min(self.text.0.len() - 8)));
            let (row, stamp) = self.slots.find(self.text.word(at), at);
            let reach = self.reach.min(at) as u32;
            let mut hits = 0u64;
            for (i, part) in row.as_chunks().0.iter().enumerate() {
                hits |= u64::from(self.simd.row_hits(part, stamp, reach)) << (8 * i);
            }
            // The length in quarters less the offset's bits, over the offset's complement: the largest wins.
            // It starts as a match of no length.
            let mut best = -i64::from(self.leeway) << 32 | i64::from(!(1u32 << self.leeway));
            while hits != 0 {
                let offset = stamp.wrapping_sub(row[hits.trailing_zeros() as usize % WAYS]);
                hits &= hits - 1;
                let length = self.text.end(self.simd, at, offset as usize) - at;
                let worth = 4 * length as i64 - i64::from(31 - offset.leading_zeros());
                best = best.max(worth << 32 | i64::from(!offset));
            }
            self.simd.row_push(row, stamp);
            let (worth, offset) = ((best >> 32) as isize, !(best as u32));
            Match {
                length: (worth + 31 - offset.leading_zeros() as isize) as usize / 4,
                offset: offset as usize,
                worth,
            }
        }
    }
}

/// Enters every `stride`th position of `history[from..]`.
#[inline(always)]
pub(super) fn prime<const WAYS: usize>(
    simd: impl Simd,
    mut slots: Slots<'_, WAYS, false>,
    history: &[u8],
    from: usize,
    stride: usize,
) {
    for at in (from..history.len().saturating_sub(7)).step_by(stride) {
        if let Some(later) = history.get(at + LOOKAHEAD * stride..) {
            slots.prefetch(crate::bits::little_endian(later));
        }
        let (row, stamp) = slots.find(crate::bits::little_endian(&history[at..]), at);
        simd.row_push(row, stamp);
    }
}
