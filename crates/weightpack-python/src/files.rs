//! Compressing, decompressing and verifying files and folders.

use std::path::PathBuf;

use pyo3::prelude::*;
use weightpack::{Codec, Options, Report, Result};

use crate::calls::cancellable;
use crate::checkpoint::Checkpoint;
use crate::errors::{OrRaise, misuse};

/// A report's fields, in their order.
pub(crate) type Fields = (usize, u64, u64, u64, u64, u64, Option<f64>, Vec<String>);

pub(crate) fn fields(report: Report) -> Fields {
    let Report {
        files, bytes, stored_bytes, bytes_decoded_on_cpu: on_cpu, bytes_encoded_on_gpu: on_gpu, ..
    } = report;
    let error = report.loss.map(|loss| loss.relative_error);
    (files, bytes, stored_bytes, on_cpu, on_gpu, report.bytes_from_base, error, report.warnings)
}

/// Whether to pack for the smallest size, the base, and the bits for each weight.
#[derive(FromPyObject)]
pub(crate) struct Modes(bool, Option<Py<Checkpoint>>, Option<f64>);

impl Modes {
    pub(crate) fn options(self) -> Options {
        self.2.into_iter().fold(over(self.1).best(self.0), Options::bits)
    }
}

fn over(base: Option<Py<Checkpoint>>) -> Options {
    base.map(|base| base.get().inner.clone()).into_iter().fold(Options::new(), Options::base)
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
    modes: Modes,
) -> PyResult<Fields> {
    let options = modes.options().codec(codec_named(codec).or_raise(py)?).force(force).threads(threads);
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
    base: Option<Py<Checkpoint>>,
) -> PyResult<Fields> {
    let options = over(base).device(device.parse().or_raise(py)?).force(force).threads(threads);
    cancellable(py, options, |options| weightpack::decompress(source, output, options).map(fields))
}

#[pyfunction]
pub(crate) fn verify(
    py: Python<'_>,
    source: PathBuf,
    device: &str,
    threads: usize,
    base: Option<Py<Checkpoint>>,
) -> PyResult<Fields> {
    let options = over(base).device(device.parse().or_raise(py)?).threads(threads);
    cancellable(py, options, |options| weightpack::verify(source, options).map(fields))
}
