//! Copies for literals and matches.
#![allow(unsafe_code)]

use crate::cpu::Simd;
use crate::hint::opaque;

/// The bytes that a wide copy moves at once, and the most that it touches past the end of either side.
pub(crate) const WIDE: usize = 32;

/// Moves `N` bytes, which may overlap.
///
/// # Safety
/// Both pointers must be valid for `N` bytes.
#[inline(always)]
pub(crate) unsafe fn chunk<const N: usize>(from: *const u8, to: *mut u8) {
    // SAFETY: the caller's promise.
    unsafe { std::ptr::copy(from, to, N) }
}

/// Copies `len` bytes forwards, a chunk at a time.
///
/// # Safety
/// Both pointers must be valid for `len + WIDE` bytes.
#[inline(always)]
pub(crate) unsafe fn wide(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: every chunk starts at or before `len`.
    unsafe {
        chunk::<WIDE>(from, to);
        let mut done = WIDE;
        while done < len {
            chunk::<WIDE>(from.add(done), to.add(done));
            done = opaque(done + WIDE);
        }
    }
}

/// `STRIDES[period]` is the largest multiple of `period` that fits a chunk.
static STRIDES: [u8; WIDE] = {
    let mut strides = [0; WIDE];
    let mut period = 1;
    while period < WIDE {
        strides[period] = (WIDE / period * period) as u8;
        period += 1;
    }
    strides
};

/// Writes `len` bytes that repeat the `period` bytes before `to`.
///
/// # Safety
/// `period` must be from 1 to `WIDE - 1`, and `to` valid from `-period` to `len + WIDE`.
#[inline(always)]
pub(crate) unsafe fn periodic(simd: impl Simd, to: *mut u8, period: usize, len: usize) {
    // SAFETY: the loads start `period` back and every store starts at or before `len`.
    unsafe {
        let from = to.sub(period);
        // Past 16 only the first period of the pattern is right, but then the stride is one period.
        let pattern = match period {
            ..=16 => simd.repeat(from.cast::<[u8; 16]>().read(), period),
            _ => from.cast::<[u8; WIDE]>().read(),
        };
        let stride = usize::from(STRIDES[period % WIDE]);
        to.cast::<[u8; WIDE]>().write(pattern);
        // A run of one byte can go on from anywhere, and aligned stores never straddle cache lines.
        let mut done = if period == 1 { WIDE - to.addr() % WIDE } else { stride };
        while done < len {
            to.add(done).cast::<[u8; WIDE]>().write(pattern);
            done = opaque(done + stride);
        }
    }
}

/// Copies between slices of one length. Short ones avoid `memcpy`, which is slow to start on musl.
#[inline(always)]
pub(crate) fn exact(from: &[u8], to: &mut [u8]) {
    #[inline(always)]
    fn both_ends<const N: usize>(from: &[u8], to: &mut [u8]) {
        let tail = from.len() - N;
        to[..N].copy_from_slice(&from[..N]);
        to[tail..][..N].copy_from_slice(&from[tail..]);
    }
    assert_eq!(from.len(), to.len());
    match from.len() {
        0 => {}
        len @ 1..4 => [to[0], to[len / 2], to[len - 1]] = [from[0], from[len / 2], from[len - 1]],
        4..8 => both_ends::<4>(from, to),
        8..16 => both_ends::<8>(from, to),
        16..=32 => both_ends::<16>(from, to),
        _ => to.copy_from_slice(from),
    }
}
