//! Compressing, decompressing and verifying files and folders.

use std::path::PathBuf;

use pyo3::prelude::*;
use weightpack::{Codec, Options, Report, Result};

use crate::calls::cancellable;
use crate::errors::{OrRaise, misuse};

/// A report's fields, in their order.
pub(crate) type Fields = (usize, u64, u64, u64, u64, Vec<String>);

pub(crate) fn fields(report: Report) -> Fields {
    let Report { files, bytes, stored_bytes, bytes_decoded_on_cpu, bytes_encoded_on_gpu, warnings, .. } =
        report;
    (files, bytes, stored_bytes, bytes_decoded_on_cpu, bytes_encoded_on_gpu, warnings)
}

fn codec_named(name: &str) -> Result<Codec> {
    match name {
        "auto" => Ok(Codec::Auto),
        "zstd" => Ok(Codec::Zstd),
        "lz4" => Ok(Codec::Lz4),
        _ => Err(misuse(format_args!("\"{name}\" is not auto, zstd or lz4"))),
    }
}

#[pyfunction]
pub(crate) fn compress(
    py: Python<'_>,
    source: PathBuf,
    output: PathBuf,
    codec: &str,
    force: bool,
    threads: usize,
) -> PyResult<Fields> {
    let options = Options::new().codec(codec_named(codec).or_raise(py)?).force(force).threads(threads);
    cancellable(py, options, |options| weightpack::compress(source, output, options).map(fields))
}

#[pyfunction]
pub(crate) fn decompress(
    py: Python<'_>,
    source: PathBuf,
    output: PathBuf,
    device: &str,
    force: bool,
    threads: usize,
) -> PyResult<Fields> {
    let options = Options::new().device(device.parse().or_raise(py)?).force(force).threads(threads);
    cancellable(py, options, |options| weightpack::decompress(source, output, options).map(fields))
}

#[pyfunction]
pub(crate) fn verify(py: Python<'_>, source: PathBuf, device: &str, threads: usize) -> PyResult<Fields> {
    let options = Options::new().device(device.parse().or_raise(py)?).threads(threads);
    cancellable(py, options, |options| weightpack::verify(source, options).map(fields))
}
