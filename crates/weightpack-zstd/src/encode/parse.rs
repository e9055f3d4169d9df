//! What a matcher makes of a block: sequences, and the literals between their matches.
#![allow(unsafe_code)]

use crate::copy::{self, WIDE};
use crate::hint::unlikely;

/// No matcher with a hash table reports a shorter match.
pub(super) const MIN_MATCH: usize = 4;

/// A run of literals, then a match. The offset is a plain distance; recent offsets are found later.
#[derive(Clone, Copy)]
pub(super) struct Sequence {
    pub literals: u32,
    pub length: u32,
    pub offset: u32,
}

#[derive(Default)]
pub(super) struct Parse {
    pub sequences: Vec<Sequence>,
    /// Left empty if there are no sequences, as the literals are then the block itself.
    pub literals: Vec<u8>,
}

impl Parse {
    /// Empties the parse and makes room for a block of `len` bytes.
    pub fn reset(&mut self, len: usize) {
        self.sequences.clear();
        self.literals.clear();
        self.sequences.reserve_exact(len / MIN_MATCH);
        self.literals.reserve_exact(len + WIDE);
    }

    /// Adds a sequence that no [`Recorder`] found.
    pub fn push(&mut self, literals: &[u8], offset: u32, length: u32) {
        self.literals.extend_from_slice(literals);
        self.sequences.push(Sequence { literals: literals.len() as u32, length, offset });
    }

    /// Starts to add sequences that cover `data` from `start` on.
    #[inline(always)]
    pub fn record<'a>(&'a mut self, data: &'a [u8], start: usize) -> Recorder<'a> {
        let len = data[start..].len();
        let (sequences, literals) = (self.sequences.spare_capacity_mut(), self.literals.spare_capacity_mut());
        assert!(sequences.len() >= len / MIN_MATCH && literals.len() >= len + WIDE);
        let (sequence, literal) = (sequences.as_mut_ptr().cast(), literals.as_mut_ptr().cast());
        Recorder { parse: self, data, anchor: start, sequence, literal }
    }
}

/// Adds to a [`Parse`] that has room for whatever covers the rest of `data`.
pub(super) struct Recorder<'a> {
    parse: &'a mut Parse,
    data: &'a [u8],
    anchor: usize,
    sequence: *mut Sequence,
    literal: *mut u8,
}

impl Recorder<'_> {
    /// The first byte that no sequence covers yet.
    #[inline(always)]
    pub fn anchor(&self) -> usize {
        self.anchor
    }

    /// Records the literals before `at` and the match there.
    ///
    /// # Safety
    /// `anchor() <= at`, `length >= MIN_MATCH` and `at + length <= data.len()`.
    #[inline(always)]
    pub unsafe fn push(&mut self, at: usize, offset: usize, length: usize) {
        debug_assert!(self.anchor <= at && length >= MIN_MATCH && at + length <= self.data.len());
        debug_assert!(offset > 0 && self.data[at - offset..][..length] == self.data[at..][..length]);
        let literals = at - self.anchor;
        // SAFETY: sequences cover separate parts of the data, so `record` left room for them and for a
        // wide copy of their literals. The wide copy is used only where it stays inside `data`.
        unsafe {
            let from = self.data.as_ptr().add(self.anchor);
            if at + WIDE <= self.data.len() {
                copy::wide(from, self.literal, literals);
            } else {
                unlikely();
                for i in 0..literals {
                    self.literal.add(i).write_volatile(*from.add(i));
                }
            }
            self.literal = self.literal.add(literals);
            self.sequence.write(Sequence {
                literals: literals as u32,
                length: length as u32,
                offset: offset as u32,
            });
            self.sequence = self.sequence.add(1);
        }
        self.anchor = at + length;
    }

    /// Returns the first byte that no sequence covers.
    #[inline(always)]
    pub fn finish(self) -> usize {
        let Parse { sequences, literals } = self.parse;
        // SAFETY: `push` has written everything up to the two cursors.
        unsafe {
            sequences.set_len(self.sequence.offset_from_unsigned(sequences.as_ptr()));
            literals.set_len(self.literal.offset_from_unsigned(literals.as_ptr()));
        }
        self.anchor
    }
}
