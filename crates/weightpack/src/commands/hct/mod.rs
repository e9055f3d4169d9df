//! HCT, a lossy format that stores a tensor as its largest DCT coefficients.
//!
//! It suits smooth data, and not language-model weights. It is one more format for [`crate::compress`], given
//! [`Options::hct`], and for [`crate::decompress`], [`crate::verify`] and [`crate::inspect`]. The functions here are
//! those with the HCT options as arguments. The loaders read these files too, and give their tensors as F32.

mod decode;
mod describe;
mod encode;

use std::path::{Path, PathBuf};

pub(super) use decode::{Decoder, open};
pub use describe::TensorInfo;
pub(super) use describe::describe;
pub(super) use encode::{Encoder, check_for_encoding};
pub use weightpack_dct::hct::ReadOptions;

pub use crate::FileInfo;
use crate::checkpoint::folder::names::has_extension;
pub(super) use crate::formats::hct::FORMAT;
use crate::formats::sniff;
use crate::formats::store::Store;
pub use crate::report::TensorLoss;
use crate::{Options, Report, Result, Tensor};

/// What the name of a file of one tensor ends with.
pub const EXTENSION: &str = "hct";

/// Tensors are encoded and decoded in groups of about this many bytes.
const GROUP_LEN: usize = 256 << 20;

/// Encodes a safetensors file as an HCT model file, or makes a folder in which each is encoded under its own name
/// and the other files are copied. See [`Options::hct`].
pub fn compress(
    source: impl AsRef<Path>,
    output: impl AsRef<Path>,
    retention: f32,
    options: &Options,
) -> Result<(Report, Vec<TensorLoss>)> {
    let report = crate::compress(source, output, &options.clone().hct(retention))?;
    let losses = report.tensor_losses.clone();
    Ok((report, losses))
}

/// Decodes an HCT file to a safetensors file, or makes a folder in which each one is decoded. A file of one tensor
/// names it after itself.
pub fn decompress(
    source: impl AsRef<Path>,
    output: impl AsRef<Path>,
    reading: &ReadOptions,
    options: &Options,
) -> Result<Report> {
    crate::decompress(source, output, &options.clone().hct_reading(reading.clone()))
}

/// Decodes and checks an HCT file, or all those in a folder and below, and writes nothing.
pub fn verify(source: impl AsRef<Path>, reading: &ReadOptions, options: &Options) -> Result<Report> {
    crate::verify(source, &options.clone().hct_reading(reading.clone()))
}

/// Describes an HCT file, or each of those in a folder and below. Every stream is read and checked.
pub fn inspect(source: impl AsRef<Path>, reading: &ReadOptions, options: &Options) -> Result<Vec<FileInfo>> {
    let mut files = crate::inspect_with(source, &options.clone().hct_reading(reading.clone()))?;
    files.retain(|file| file.format == Some(FORMAT));
    for file in &files {
        file.checkpoint.as_ref().map_err(Clone::clone)?;
    }
    Ok(files)
}

/// Whether a file is HCT, and not inside an archive or named as a `.zst` file, which are only unwrapped. One that is
/// named as HCT counts whatever it holds, so that its damage gets HCT's errors.
pub(super) fn is_bare_hct(file: &Store<'_>) -> Result<bool> {
    if file.index.is_some() || has_extension(&file.name, "zst") {
        return Ok(false);
    }
    if has_extension(&file.name, EXTENSION) {
        return Ok(true);
    }
    match sniff(file) {
        Ok(format) => Ok(format.is_hct()),
        Err(error) if error.is_about_content() => Ok(false),
        Err(error) => Err(error),
    }
}

/// What a folder's file is called once decoded. `model.safetensors.hct` and `model.hct` give `model.safetensors`.
pub(super) fn decoded_name(path: &Path) -> PathBuf {
    let stem = path.with_extension("");
    if !has_extension(path, EXTENSION) {
        path.to_owned()
    } else if has_extension(&stem, "safetensors") {
        stem
    } else {
        path.with_extension("safetensors")
    }
}

/// Cuts tensors into runs that each load to about [`GROUP_LEN`] bytes, or are one tensor.
fn groups(mut tensors: &[Tensor]) -> impl Iterator<Item = &[Tensor]> {
    std::iter::from_fn(move || {
        let mut bytes = 0;
        let fitting = tensors.iter().take_while(|tensor| {
            bytes += tensor.byte_len();
            bytes <= GROUP_LEN
        });
        let count = fitting.count().max(1);
        tensors.split_off(..count)
    })
}
