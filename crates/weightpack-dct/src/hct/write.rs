//! Writes V3-A streams.

use super::envelope::{self, RECORD_LEN};
use super::select::{Energy, Selection, select};
use super::shape::matrix_shape;
use super::v3_header::{BITMAP_FIELDS, F16_MAGIC};
use crate::error::{Result, ensure, error, zeroed};
use crate::{Dct, Error};

/// The share of the values in the first of several fragments.
const FIRST_SHARE: f32 = 0.2;
const ZSTD_LEVEL: i32 = 1;

/// How to write a tensor.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct WriteOptions {
    retention: f32,
    fragments: u16,
    zstd: bool,
}

impl WriteOptions {
    /// Keeps the share `retention` of the coefficients, which is above 0 and at most 1, in four fragments
    /// inside a Zstandard frame.
    pub fn new(retention: f32) -> Self {
        Self { retention, fragments: 4, zstd: true }
    }

    /// Sets the number of fragments. Together they always hold every kept coefficient.
    pub fn fragments(mut self, count: u16) -> Self {
        self.fragments = count;
        self
    }

    /// Sets whether a Zstandard frame wraps the stream.
    pub fn zstd(mut self, wrap: bool) -> Self {
        self.zstd = wrap;
        self
    }

    /// The rows and columns, if a tensor of `len` values and this shape can be written with these options.
    fn check(&self, len: usize, shape: &[usize]) -> Result<(usize, usize)> {
        let Self { retention, fragments, .. } = *self;
        ensure!(
            retention > 0.0 && retention <= 1.0,
            InvalidArgument,
            "retention {retention} is not above 0 and at most 1"
        );
        ensure!(fragments > 0, InvalidArgument, "a stream needs at least one fragment");
        let (rows, cols) = matrix_shape(shape)?;
        ensure!(len == rows * cols, WrongShape, "{len} values do not fit shape {shape:?}");
        Ok((rows, cols))
    }
}

/// A V3 stream, and what it lost.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Encoded {
    /// The stream: a whole `.hct` file, or one tensor of a model file.
    pub bytes: Vec<u8>,
    /// The number of coefficients kept.
    pub kept: usize,
    /// The RMS of the change over the RMS of the tensor. It is 0 for a tensor of zeros.
    pub relative_error: f64,
    /// The cosine between the tensor and its decoded form. It is 1 for a tensor of zeros.
    pub cosine: f64,
}

/// Encodes a row-major tensor.
///
/// # Errors
/// If the options or the shape are wrong, a value is not finite, or a coefficient would overflow f16.
pub fn encode(values: &[f32], shape: &[usize], options: &WriteOptions) -> Result<Encoded> {
    encode_with(values, shape, options, |data, rows, cols| Dct::new(rows, cols)?.forward(data))
}

/// As [`encode`], with a `transform` that replaces a matrix of so many rows and columns by its DCT.
///
/// # Errors
/// As [`encode`], or the transform's.
pub fn encode_with<E: From<Error>>(
    values: &[f32],
    shape: &[usize],
    options: &WriteOptions,
    transform: impl FnOnce(&mut [f32], usize, usize) -> std::result::Result<(), E>,
) -> std::result::Result<Encoded, E> {
    let (rows, cols) = options.check(values.len(), shape)?;
    if !values.iter().fold(true, |all, value| all & value.is_finite()) {
        return Err(
            error!(InvalidArgument, "the tensor holds an infinity or a NaN, which HCT cannot store").into()
        );
    }
    let mut coefficients = zeroed(values.len())?;
    coefficients.copy_from_slice(values);
    transform(&mut coefficients, rows, cols)?;
    Ok(encode_coefficients(&coefficients, rows, cols, options)?)
}

fn encode_coefficients(
    coefficients: &[f32],
    rows: usize,
    cols: usize,
    options: &WriteOptions,
) -> Result<Encoded> {
    let kept = share_of(coefficients.len(), options.retention);
    let selection = select(coefficients, kept)?;
    let stream = stream(&selection, rows, cols, options.fragments)?;
    let bytes = if options.zstd { weightpack_zstd::compress(&stream, ZSTD_LEVEL) } else { stream };

    let Energy { original, decoded, error } = selection.energy;
    let (relative_error, cosine) = if original == 0.0 {
        (0.0, 1.0)
    } else if decoded == 0.0 {
        (1.0, 0.0)
    } else {
        let dot = (original + decoded - error) / 2.0;
        ((error / original).sqrt(), (dot / (original * decoded).sqrt()).min(1.0))
    };
    Ok(Encoded { bytes, kept, relative_error, cosine })
}

/// The format takes this product in f32, which can differ from the exact count. A share of 1 is all.
fn share_of(count: usize, share: f32) -> usize {
    if share == 1.0 { count } else { ((count as f32 * share) as usize).clamp(1, count) }
}

fn stream(selection: &Selection, rows: usize, cols: usize, fragments: u16) -> Result<Vec<u8>> {
    let Selection { bitmap, values, .. } = selection;
    let kept = values.len() / 2;
    let first = if fragments == 1 { kept } else { share_of(kept, FIRST_SHARE) };
    let later = (kept - first).div_ceil(usize::from(fragments - 1).max(1));

    let overhead = 2 + usize::from(fragments) * (RECORD_LEN + BITMAP_FIELDS);
    let mut stream = Vec::with_capacity(overhead + bitmap.len() + values.len());
    stream.extend(fragments.to_le_bytes());
    let fields = [cols, rows, kept, first, later].map(|field| (field as u32).to_le_bytes());
    let (held, mut rest) = values.split_at(2 * first);
    envelope::write_fragment(&mut stream, 0, &[F16_MAGIC, fields.as_flattened(), bitmap, held])?;
    for index in 1..fragments {
        let held;
        (held, rest) = rest.split_at(rest.len().min(2 * later));
        let count = (held.len() / 2) as u32;
        let parts = [&index.to_le_bytes()[..], &fragments.to_le_bytes(), &count.to_le_bytes(), held];
        envelope::write_fragment(&mut stream, index, &parts)?;
    }
    Ok(stream)
}

#[cfg(test)]
mod tests {
    use super::share_of;

    #[test]
    fn the_kept_count_is_rounded_in_f32() {
        assert_eq!(share_of(100, 0.29), 29);
        assert_eq!(share_of(4096 * 11008, 0.7), 31_562_138);
        assert_eq!(share_of(3, 0.05), 1);
        assert_eq!(share_of((1 << 24) + 3, 1.0), (1 << 24) + 3);
        assert_eq!(share_of((1 << 24) + 1, 1.0), (1 << 24) + 1);
    }
}
