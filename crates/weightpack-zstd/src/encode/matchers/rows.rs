//! The search that the greedy and lazy strategies share: a row of the latest positions for each hash.
#![allow(unsafe_code)]

use std::hint::select_unpredictable as select;

use super::table::Slots;
use super::text::Text;
use crate::cpu::Simd;

/// How many positions ahead rows are prefetched.
const LOOKAHEAD: usize = 8;
/// The bytes that must follow a position for it to be searched or entered.
pub(super) const MARGIN: usize = LOOKAHEAD + 8;
/// Of a longer match, only this many positions at each end are entered.
const ENDS: usize = 48;

#[derive(Clone, Copy)]
pub(super) struct Match {
    pub length: usize,
    pub offset: usize,
    /// What the match saves, roughly, in quarters of a literal.
    pub worth: isize,
}

impl Match {
    pub const NONE: Self = Self { length: 0, offset: 0, worth: 0 };
}

pub(super) struct Rows<'a, S, const WAYS: usize> {
    pub simd: S,
    pub slots: Slots<'a, WAYS>,
    pub text: Text<'a>,
    pub reach: usize,
}

impl<S: Simd, const WAYS: usize> Rows<'_, S, WAYS> {
    /// # Safety
    /// `at + MARGIN <= len`.
    #[inline(always)]
    pub unsafe fn enter(&mut self, at: usize) {
        // SAFETY: the caller's promise.
        let (word, later) = unsafe { (self.text.word(at), self.text.word(at + LOOKAHEAD)) };
        self.slots.prefetch(later);
        let (row, stamp) = self.slots.find(word, at);
        self.simd.row_push(row, stamp);
    }

    /// Enters the positions in `from..to`.
    ///
    /// # Safety
    /// `to + MARGIN <= len`.
    #[inline(always)]
    pub unsafe fn enter_all(&mut self, mut from: usize, to: usize) {
        // SAFETY: every position is under `to`.
        unsafe {
            if from + 2 * ENDS < to {
                for at in from..from + ENDS {
                    self.enter(at);
                }
                from = to - ENDS;
            }
            for at in from..to {
                self.enter(at);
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
            self.slots.prefetch(self.text.word(at + LOOKAHEAD));
            let (row, stamp) = self.slots.find(self.text.word(at), at);
            let reach = self.reach.min(at) as u32;
            let mut hits = 0u64;
            for (i, part) in row.as_chunks().0.iter().enumerate() {
                hits |= u64::from(self.simd.row_hits(part, stamp, reach)) << (8 * i);
            }
            let mut best = Match::NONE;
            while hits != 0 {
                let offset = stamp.wrapping_sub(row[hits.trailing_zeros() as usize % WAYS]) as usize >> 8;
                hits &= hits - 1;
                let length = self.text.ahead(self.simd, at, offset);
                let worth = 4 * length as isize - (offset + 3).ilog2() as isize + BIAS;
                let better = worth > best.worth;
                best = Match {
                    length: select(better, length, best.length),
                    offset: select(better, offset, best.offset),
                    worth: select(better, worth, best.worth),
                };
                if length >= ENOUGH {
                    break;
                }
            }
            self.simd.row_push(row, stamp);
            best
        }
    }
}

const BIAS: isize = 0;
/// A match this long ends the search.
const ENOUGH: usize = 256;

#[inline(always)]
pub(super) fn prime<const WAYS: usize>(
    simd: impl Simd,
    slots: Slots<'_, WAYS>,
    history: &[u8],
    from: usize,
    stride: usize,
) {
    let mut slots = slots;
    for at in (from..history.len().saturating_sub(7)).step_by(stride) {
        if let Some(later) = history.get(at + LOOKAHEAD * stride..) {
            slots.prefetch(crate::bits::little_endian(later));
        }
        let (row, stamp) = slots.find(crate::bits::little_endian(&history[at..]), at);
        simd.row_push(row, stamp);
    }
}
