//! The bytes that a matcher searches, with unchecked reads and comparisons.
#![allow(unsafe_code)]

use crate::cpu::Simd;

/// History, then the bytes to match, which run to the end.
#[derive(Clone, Copy)]
pub(super) struct Text<'a>(pub &'a [u8]);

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

    /// Whether the four bytes at `at` also stand `offset` earlier.
    ///
    /// # Safety
    /// `offset <= at` and `at + 4 <= len`.
    #[inline(always)]
    pub unsafe fn repeats(self, at: usize, offset: usize) -> bool {
        // SAFETY: the caller's promise.
        unsafe { u32::from_ne_bytes(*self.bytes(at)) == u32::from_ne_bytes(*self.bytes(at - offset)) }
    }

    /// How many bytes from `at` on also stand `offset` earlier.
    ///
    /// # Safety
    /// `offset <= at <= len`.
    #[inline(always)]
    pub unsafe fn ahead(self, simd: impl Simd, at: usize, offset: usize) -> usize {
        let mut end = at;
        // SAFETY: each loop checks its read at `end`, and the other read is `offset` before it.
        unsafe {
            while end + 32 <= self.0.len() {
                let common = simd.common_prefix(self.bytes(end), self.bytes(end - offset));
                end += common;
                if common < 32 {
                    return end - at;
                }
            }
            while end < self.0.len() && self.bytes::<1>(end) == self.bytes::<1>(end - offset) {
                end += 1;
            }
        }
        end - at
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
                let common = (self.word(at - 8) ^ self.word(at - offset - 8)).leading_zeros() as usize / 8;
                let common = common.min(at - anchor);
                if common < 8 {
                    return common;
                }
                start -= 8;
            }
            while start > anchor.max(offset)
                && self.bytes::<1>(start - 1) == self.bytes::<1>(start - offset - 1)
            {
                start -= 1;
            }
        }
        at - start
    }
}
