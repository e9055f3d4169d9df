//! The bytes that a matcher searches, with unchecked reads and comparisons.
#![allow(unsafe_code)]

use crate::cpu::Simd;
use crate::encode::parse::MIN_MATCH;
use crate::hint::{opaque, unlikely};

/// History, then the bytes to match, which run to the end.
#[derive(Clone, Copy)]
pub(in crate::encode) struct Text<'a>(pub &'a [u8]);

impl<'a> Text<'a> {
    /// # Safety
    /// `at + N <= len`.
    #[inline(always)]
    pub unsafe fn bytes<const N: usize>(self, at: usize) -> &'a [u8; N] {
        debug_assert!(at + N <= self.0.len());
        // SAFETY: the caller's promise.
        unsafe { &*self.0.as_ptr().add(at).cast() }
    }

    /// # Safety
    /// `at + 8 <= len`.
    #[inline(always)]
    pub unsafe fn word(self, at: usize) -> u64 {
        // SAFETY: the caller's promise.
        u64::from_le_bytes(unsafe { *self.bytes(at) })
    }

    /// # Safety
    /// `offset <= at` and `at - offset + N <= len`.
    #[inline(always)]
    unsafe fn earlier<const N: usize>(self, at: usize, offset: usize) -> &'a [u8; N] {
        debug_assert!(offset <= at && at - offset + N <= self.0.len());
        // SAFETY: the caller's promise.
        unsafe { &*self.0.as_ptr().add(at - offset).cast() }
    }

    /// Whether the four bytes at `at` also stand `offset` earlier.
    ///
    /// # Safety
    /// `offset <= at` and `at + 4 <= len`.
    #[inline(always)]
    pub unsafe fn repeats(self, at: usize, offset: usize) -> bool {
        // SAFETY: the caller's promise.
        unsafe { u32::from_ne_bytes(*self.bytes(at)) == u32::from_ne_bytes(*self.earlier(at, offset)) }
    }

    /// Where the bytes from `at` on stop being those `offset` earlier.
    ///
    /// # Safety
    /// `offset <= at <= len`.
    #[inline(always)]
    pub unsafe fn end(self, simd: impl Simd, mut at: usize, offset: usize) -> usize {
        // SAFETY: each loop checks its read at `at`, and the other read is `offset` before it.
        unsafe {
            while at as isize <= self.0.len() as isize - 32 {
                let common = simd.common_prefix(self.bytes(at), self.earlier(at, offset));
                if common < 32 {
                    return at + common;
                }
                at = opaque(at + 32);
            }
            unlikely();
            while at < self.0.len() && self.bytes::<1>(at) == self.earlier::<1>(at, offset) {
                at += 1;
            }
        }
        at
    }

    /// How many bytes from `at` on also stand `offset` earlier.
    #[inline(always)]
    pub fn length(self, simd: impl Simd, at: usize, offset: usize) -> usize {
        assert!(offset <= at && at <= self.0.len());
        // SAFETY: just checked.
        unsafe { self.end(simd, at, offset) - at }
    }

    /// Bit `i` tells whether `offsets[i]` is from 1 to `reach`, and the three bytes at `at` also stand that much
    /// earlier. No bit is set in the last three bytes.
    #[inline(always)]
    pub fn which_repeat<const N: usize>(self, at: usize, offsets: [u32; N], reach: usize) -> u32 {
        let Some(&here) = self.0[at..].first_chunk() else { return 0 };
        let mut repeats = 0;
        for (i, offset) in offsets.into_iter().enumerate() {
            let is_usable = (offset as usize).wrapping_sub(1) < reach.min(at);
            // SAFETY: four bytes follow `at`, and the offset is at most `at`.
            let there =
                unsafe { *self.earlier(at, std::hint::select_unpredictable(is_usable, offset as usize, 0)) };
            let is_same = (u32::from_le_bytes(here) ^ u32::from_le_bytes(there)) << 8 == 0;
            repeats |= u32::from(is_usable & is_same) << i;
        }
        repeats
    }

    /// The end of the match that a table suggests, if it is one.
    ///
    /// # Safety
    /// `at <= len`.
    #[inline(always)]
    pub unsafe fn confirm(self, simd: impl Simd, at: usize, offset: usize) -> Option<usize> {
        let offset = opaque(offset);
        // SAFETY: the caller's promise, and the offset is checked first.
        unsafe {
            if offset.wrapping_sub(1) < at {
                let end = self.end(simd, at, offset);
                if end >= at + MIN_MATCH {
                    return Some(end);
                }
            }
        }
        unlikely();
        None
    }

    /// How many bytes before `at`, and not before `anchor`, also stand `offset` earlier.
    ///
    /// # Safety
    /// `offset <= at <= len` and `anchor <= at`.
    #[inline(always)]
    pub unsafe fn behind(self, at: usize, offset: usize, anchor: usize) -> usize {
        let mut start = at;
        // SAFETY: all reads end at or before `at`, and the conditions keep them from starting before 0.
        unsafe {
            if at >= offset + 8 {
                let common = (self.word(at - 8) ^ u64::from_le_bytes(*self.earlier(at - 8, offset)))
                    .leading_zeros() as usize
                    / 8;
                let common = common.min(at - anchor);
                if common < 8 {
                    return common;
                }
                start -= 8;
            }
            unlikely();
            while start > anchor.max(offset)
                && self.bytes::<1>(start - 1) == self.bytes::<1>(start - offset - 1)
            {
                start -= 1;
            }
        }
        at - start
    }
}
