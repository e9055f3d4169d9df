//! Checked reading of the format's bit streams. A position counts bits from the start of a slice.

use std::ops::Range;

use crate::error::{Error, Result};

/// Up to the first eight bytes as a little-endian number.
#[inline(always)]
pub(crate) fn little_endian(bytes: &[u8]) -> u64 {
    match bytes.first_chunk() {
        Some(word) => u64::from_le_bytes(*word),
        None => bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)),
    }
}

/// At least 57 bits from `position` upwards, with zeros past the end of `bytes`.
#[inline(always)]
pub(crate) fn above(bytes: &[u8], position: usize) -> u64 {
    little_endian(bytes.get(position / 8..).unwrap_or_default()) >> (position % 8)
}

/// At least 57 bits from just under `position` downwards, at the top of the result, with zeros before
/// the start of `bytes`.
#[inline(always)]
pub(crate) fn below(bytes: &[u8], position: isize) -> u64 {
    if position > 56 {
        let end = (position as usize).div_ceil(8);
        little_endian(&bytes[end - 8..end]) << (position.wrapping_neg() & 7)
    } else if position > 0 {
        little_endian(bytes) << (64 - position)
    } else {
        0
    }
}

/// Takes `count` bits, at most 32, off the top of `window`.
#[inline(always)]
pub(crate) fn take(window: &mut u64, count: u32) -> usize {
    let value = (*window >> 1) >> (63 - count);
    *window <<= count;
    value as usize
}

/// The position of the marker bit that ends the backward stream in `bytes[stream]`.
#[inline(always)]
pub(crate) fn marker(bytes: &[u8], stream: Range<usize>) -> Result<isize> {
    let end = stream.end;
    match bytes.get(stream).and_then(<[u8]>::last) {
        Some(&last) if last != 0 => Ok((end as isize - 1) * 8 + last.ilog2() as isize),
        _ => Err(Error::Corrupt("a bit stream has no end marker")),
    }
}
