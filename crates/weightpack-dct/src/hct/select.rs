//! Chooses the largest coefficients and rounds them to f16.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::bitmap;
use crate::error::{Result, ensure};
use crate::parallel;

/// A histogram bucket is the exponent and the top four mantissa bits.
const BUCKET_SHIFT: u32 = 19;
const BUCKETS: usize = 1 << (31 - BUCKET_SHIFT);

/// The least magnitude that rounds to infinity in f16.
const F16_OVERFLOW: f32 = 65520.0;

/// The kept coefficients as V3 stores them.
#[derive(Default)]
pub(super) struct Selection {
    pub(super) bitmap: Vec<u8>,
    pub(super) values: Vec<u8>,
    pub(super) energy: Energy,
}

/// Sums of squares. The DCT is orthonormal, so they are the same for the tensor as for its coefficients.
#[derive(Clone, Copy, Default)]
pub(super) struct Energy {
    pub(super) original: f64,
    pub(super) decoded: f64,
    pub(super) error: f64,
}

/// Keeps the `kept` largest magnitudes; of equal ones, those at lower positions.
///
/// `kept` is at least 1 and at most the length, which fits 32 bits.
pub(super) fn select(coefficients: &[f32], kept: usize) -> Result<Selection> {
    let threshold = threshold(coefficients, kept)?;
    let pieces =
        parallel::map(pieces(coefficients, parallel::GRAIN), |(start, piece)| pack(piece, start, threshold));
    let mut all = Selection {
        bitmap: Vec::with_capacity(coefficients.len().div_ceil(8)),
        values: Vec::with_capacity(2 * kept),
        energy: Energy::default(),
    };
    for piece in pieces {
        all.bitmap.extend(piece.bitmap);
        all.values.extend(piece.values);
        all.energy.original += piece.energy.original;
        all.energy.decoded += piece.energy.decoded;
        all.energy.error += piece.energy.error;
    }
    Ok(all)
}

/// Pieces of `len` values, each with its first position.
fn pieces(coefficients: &[f32], len: usize) -> impl Iterator<Item = (usize, &[f32])> {
    (0..).step_by(len).zip(coefficients.chunks(len))
}

fn magnitude(value: f32) -> u32 {
    value.abs().to_bits()
}

/// Orders coefficients by magnitude and then by nearness to the start. No two have the same key.
fn key(value: f32, position: usize) -> u64 {
    u64::from(magnitude(value)) << 32 | u64::from(!(position as u32))
}

/// The key of the last coefficient to keep: a histogram finds its bucket, and a selection finds it there.
fn threshold(coefficients: &[f32], kept: usize) -> Result<u64> {
    let piece_len = coefficients.len().div_ceil(parallel::tasks(coefficients.len()));
    let histograms = parallel::map(coefficients.chunks(piece_len), |piece| {
        let mut counts = vec![0u32; BUCKETS];
        let mut largest = 0;
        for &value in piece {
            counts[(magnitude(value) >> BUCKET_SHIFT) as usize] += 1;
            largest = largest.max(magnitude(value));
        }
        (counts, largest)
    });
    let largest = f32::from_bits(histograms.iter().fold(0, |all, (_, largest)| all.max(*largest)));
    ensure!(
        largest < F16_OVERFLOW,
        InvalidArgument,
        "a DCT coefficient of {largest} does not fit HCT's f16, which ends at 65504: scale the tensor down or \
         store it losslessly"
    );

    let (mut bucket, mut wanted) = (BUCKETS - 1, kept);
    loop {
        let count: usize = histograms.iter().map(|(counts, _)| counts[bucket] as usize).sum();
        if count >= wanted {
            break;
        }
        wanted -= count;
        bucket -= 1;
    }
    let mut candidates = parallel::map(pieces(coefficients, piece_len), |(start, piece)| {
        let inside =
            (start..).zip(piece).filter(|&(_, &value)| magnitude(value) >> BUCKET_SHIFT == bucket as u32);
        inside.map(|(position, &value)| key(value, position)).collect::<Vec<_>>()
    })
    .concat();
    let rank = candidates.len() - wanted;
    Ok(*candidates.select_nth_unstable(rank).1)
}

fn pack(piece: &[f32], start: usize, threshold: u64) -> Selection {
    let mut bitmap = Vec::with_capacity(piece.len().div_ceil(8));
    let mut kept = Vec::with_capacity(piece.len());
    let mut dropped = piece.to_vec();
    for (group, start) in dropped.chunks_mut(64).zip((start..).step_by(64)) {
        let word = marks(group, start, threshold);
        bitmap.extend_from_slice(&word.to_le_bytes()[..group.len().div_ceil(8)]);
        kept.extend(bitmap::ones(word).map(|bit| std::mem::take(&mut group[bit])));
    }

    let mut halves = vec![f16::ZERO; kept.len()];
    halves.convert_from_f32_slice(&kept);
    let mut rounded = vec![0.0; kept.len()];
    halves.convert_to_f32_slice(&mut rounded);
    let lost = sum_of_squares(&dropped);
    let (original, decoded) = (lost + sum_of_squares(&kept), sum_of_squares(&rounded));
    kept.iter_mut().zip(&rounded).for_each(|(value, rounded)| *value -= rounded);
    let values: Vec<[u8; 2]> = halves.iter().map(|half| half.to_le_bytes()).collect();
    let energy = Energy { original, decoded, error: lost + sum_of_squares(&kept) };
    Selection { bitmap, values: values.into_flattened(), energy }
}

/// The bitmap of up to 64 values. It compares keys by halves, because 32-bit lanes vectorise everywhere.
fn marks(group: &[f32], start: usize, threshold: u64) -> u64 {
    let (least, last_tie) = ((threshold >> 32) as i32, !(threshold as u32) as usize);
    let ties = (last_tie + 1).saturating_sub(start).min(64) as i32;
    let mut flags = [0u8; 64];
    for (bit, (flag, &value)) in flags.iter_mut().zip(group).enumerate() {
        *flag = u8::from(magnitude(value) as i32 > least - i32::from((bit as i32) < ties));
    }
    // The product gathers the low bits of eight bytes in its top byte.
    let gather = |flags: &[u8; 8]| u64::from_le_bytes(*flags).wrapping_mul(0x0102_0408_1020_4080) >> 56;
    flags.as_chunks().0.iter().rev().fold(0, |word, flags| word << 8 | gather(flags))
}

fn sum_of_squares(values: &[f32]) -> f64 {
    let square = |value: &f32| f64::from(*value) * f64::from(*value);
    // Separate sums let the loop vectorise.
    let (groups, tail) = values.as_chunks::<8>();
    let sums =
        groups.iter().fold([0.0; 8], |sums, group| std::array::from_fn(|i| sums[i] + square(&group[i])));
    sums.into_iter().chain(tail.iter().map(square)).fold(0.0, |all, sum| all + sum)
}
