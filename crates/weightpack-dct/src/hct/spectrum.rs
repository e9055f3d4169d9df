//! A matrix's kept DCT coefficients, checked but not expanded.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::bitmap;
use crate::error::{Result, ensure, zeroed};
use crate::{Dct, parallel};

/// The type of the stored coefficients.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// IEEE binary16: V3-A and V3-B.
    F16,
    /// IEEE binary32: the older payloads and HTNS.
    F32,
}

impl Precision {
    /// The bytes in one value.
    pub fn bytes(self) -> usize {
        match self {
            Self::F16 => 2,
            Self::F32 => 4,
        }
    }

    pub(super) fn all_finite(self, values: &[u8]) -> bool {
        // Folds rather than searches, so that the loops vectorise.
        match self {
            Self::F16 => {
                let magnitudes =
                    values.as_chunks().0.iter().map(|&value| i16::from_le_bytes(value) & i16::MAX);
                magnitudes.fold(0, i16::max) < 0x7c00
            }
            Self::F32 => values
                .as_chunks()
                .0
                .iter()
                .fold(true, |all, &value| all & f32::from_le_bytes(value).is_finite()),
        }
    }
}

/// Where a spectrum's bitmap and values lie.
#[derive(Clone)]
pub(super) struct Storage<'a> {
    pub(super) bytes: Cow<'a, [u8]>,
    pub(super) bitmap: Range<usize>,
    /// The number of set bits.
    pub(super) kept: usize,
    /// Joined, these are the start of the list of values.
    pub(super) runs: Vec<Range<usize>>,
}

impl Storage<'_> {
    /// Room for a bitmap of `len` positions, followed by `kept` values.
    pub(super) fn zeroed(len: usize, kept: usize, precision: Precision) -> Result<Self> {
        let bitmap = 0..len.div_ceil(8);
        let values = bitmap.end..bitmap.end + kept * precision.bytes();
        Ok(Self { bytes: zeroed(values.end)?.into(), bitmap, kept, runs: vec![values] })
    }

    /// The bitmap and the values of storage made by [`Storage::zeroed`].
    pub(super) fn parts_mut(&mut self) -> (&mut [u8], &mut [u8]) {
        self.bytes.to_mut().split_at_mut(self.bitmap.end)
    }
}

/// The kept coefficients of a matrix's orthonormal 2-D DCT-II, in one form for every layout.
///
/// To decode it, give the `k`-th value to the position of the `k`-th set bit, zero to every other position,
/// and take the inverse DCT. A decoder can rely on these facts:
///
/// - neither side is zero, and the bitmap has `(rows * cols).div_ceil(8)` bytes;
/// - exactly [`kept`](Self::kept) bits are set, and none in the padding;
/// - there are at most that many values, all finite.
///
/// For a bare V3-A stream the slices point into the caller's bytes. They have no particular alignment.
#[derive(Clone)]
pub struct Spectrum<'a> {
    rows: usize,
    cols: usize,
    precision: Precision,
    storage: Storage<'a>,
}

impl<'a> Spectrum<'a> {
    pub(super) fn new(rows: usize, cols: usize, precision: Precision, storage: Storage<'a>) -> Result<Self> {
        let spectrum = Self { rows, cols, precision, storage };
        let parts = spectrum.values().flat_map(|run| run.chunks(parallel::SCAN_GRAIN));
        let parts = parallel::scan(parts, spectrum.kept(), |part| precision.all_finite(part));
        Self::require_finite(!parts.contains(&false)).map(|()| spectrum)
    }

    pub(super) fn require_finite(finite: bool) -> Result<()> {
        ensure!(
            finite,
            Corrupt,
            "a coefficient is infinite or NaN, so no decoded value would be finite; its encoder may have overflowed"
        );
        Ok(())
    }

    /// For values that are checked elsewhere to be finite.
    pub(super) fn of_finite(rows: usize, cols: usize, precision: Precision, storage: Storage<'a>) -> Self {
        Self { rows, cols, precision, storage }
    }

    /// The matrix's rows.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The matrix's columns.
    pub fn cols(&self) -> usize {
        self.cols
    }

    /// The type of the values.
    pub fn precision(&self) -> Precision {
        self.precision
    }

    /// The number of set bits in the bitmap.
    pub fn kept(&self) -> usize {
        self.storage.kept
    }

    /// The kept positions. Position `i = row * cols + column` is bit `i % 8` of byte `i / 8`.
    pub fn bitmap(&self) -> &[u8] {
        &self.storage.bytes[self.storage.bitmap.clone()]
    }

    /// The number of set bits in each `bytes` bytes of the bitmap.
    ///
    /// # Panics
    /// If `bytes` is zero.
    #[doc(hidden)] // For weightpack's own crates: outside the promise of compatibility.
    pub fn counts(&self, bytes: usize) -> Vec<u32> {
        self.bitmap().chunks(bytes).map(|part| bitmap::count(part) as u32).collect()
    }

    /// Runs of little-endian values that, joined, start the list. Values past their end are zero.
    pub fn values(&self) -> impl Iterator<Item = &[u8]> {
        self.storage.runs.iter().map(|run| &self.storage.bytes[run.clone()])
    }

    /// Fills `output` with the list's bytes from byte `offset` on, and with zeros past the stored ones.
    ///
    /// The whole list takes `kept() * precision().bytes()` bytes. It can be copied in pieces, as through a
    /// staging buffer.
    #[doc(hidden)] // For weightpack's own crates: outside the promise of compatibility.
    pub fn copy_values(&self, mut offset: usize, mut output: &mut [u8]) {
        for run in self.values() {
            let skipped = offset.min(run.len());
            offset -= skipped;
            let (filled, rest) = output.split_at_mut((run.len() - skipped).min(output.len()));
            filled.copy_from_slice(&run[skipped..][..filled.len()]);
            output = rest;
        }
        output.fill(0);
    }

    /// Decodes the matrix on the CPU.
    ///
    /// # Errors
    /// If there is not enough memory.
    pub fn decode(&self) -> Result<Vec<f32>> {
        let mut output = zeroed(self.rows * self.cols)?;
        self.decode_into(&mut output)?;
        Ok(output)
    }

    pub(super) fn into_bytes(self) -> Cow<'a, [u8]> {
        self.storage.bytes
    }

    pub(super) fn decode_into(&self, output: &mut [f32]) -> Result<()> {
        // This comes first, since it can refuse before any of the output is touched.
        let dct = Dct::new(self.rows, self.cols)?;
        let mut rank = 0;
        let pieces = output.chunks_mut(parallel::GRAIN).zip(self.bitmap().chunks(parallel::GRAIN / 8));
        let pieces = pieces.map(|(output, bitmap)| {
            let first = rank;
            rank += bitmap::count(bitmap);
            (output, bitmap, first..rank)
        });
        parallel::map(pieces, |(output, bitmap, ranks)| scatter(&self.widen(ranks), bitmap, output));
        dct.inverse(output)
    }

    /// Part of the list of values, as f32.
    fn widen(&self, ranks: Range<usize>) -> Vec<f32> {
        let mut bytes = vec![0; ranks.len() * self.precision.bytes()];
        self.copy_values(ranks.start * self.precision.bytes(), &mut bytes);
        match self.precision {
            Precision::F16 => {
                let halves: Vec<f16> =
                    bytes.as_chunks().0.iter().map(|&value| f16::from_le_bytes(value)).collect();
                let mut values = vec![0.0; halves.len()];
                halves.convert_to_f32_slice(&mut values);
                values
            }
            Precision::F32 => bytes.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)).collect(),
        }
    }
}

fn scatter(values: &[f32], bitmap: &[u8], output: &mut [f32]) {
    output.fill(0.0);
    let mut values = values.iter();
    for (output, word) in output.chunks_mut(64).zip(bitmap::words(bitmap)) {
        bitmap::ones(word).zip(&mut values).for_each(|(bit, &value)| output[bit] = value);
    }
}

impl fmt::Debug for Spectrum<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Spectrum({} x {}, {} kept as {:?})", self.rows, self.cols, self.kept(), self.precision)
    }
}
