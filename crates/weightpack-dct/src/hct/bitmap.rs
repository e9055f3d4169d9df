//! Bitmaps of kept positions. Position `i` is bit `i % 8` of byte `i / 8`.

use crate::error::{Result, ensure};

/// The bitmap as 64-bit words, the last padded with zeros.
pub(super) fn words(bitmap: &[u8]) -> impl Iterator<Item = u64> {
    let (whole, tail) = bitmap.as_chunks::<8>();
    let last = tail.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
    whole.iter().map(|&bytes| u64::from_le_bytes(bytes)).chain((!tail.is_empty()).then_some(last))
}

pub(super) fn count(bitmap: &[u8]) -> usize {
    words(bitmap).map(|word| word.count_ones() as usize).sum()
}

/// The indices of a word's set bits, lowest first.
pub(super) fn ones(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        (word != 0).then(|| {
            let bit = word.trailing_zeros() as usize;
            word &= word - 1;
            bit
        })
    })
}

/// Checks that a bitmap of `len` positions marks `kept` of them, and nothing in its padding.
pub(super) fn check(bitmap: &[u8], len: usize, kept: usize) -> Result<()> {
    let padding = bitmap.get(len / 8).map_or(0, |byte| byte >> (len % 8));
    ensure!(padding == 0, Corrupt, "the bitmap marks positions beyond the shape's {len} values");
    let marked = count(bitmap);
    ensure!(marked == kept, Corrupt, "the bitmap marks {marked} coefficients, but the count says {kept}");
    Ok(())
}
