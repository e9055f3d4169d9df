//! Compressing, decompressing and verifying files and folders.

use std::path::PathBuf;

use pyo3::prelude::*;

use crate::calls::cancellable;
use crate::errors::OrRaise;
use crate::options::Options;

/// It reaches Python as a dictionary.
#[derive(IntoPyObject)]
pub(crate) struct Report {
    files: usize,
    files_resumed: usize,
    bytes: u64,
    stored_bytes: u64,
    bytes_decoded_on_cpu: u64,
    bytes_encoded_on_gpu: u64,
    bytes_from_base: u64,
    loss: Option<Loss>,
    warnings: Vec<String>,
}

#[derive(IntoPyObject)]
struct Loss {
    bits: f64,
    bytes: u64,
    stored_bytes: u64,
    weights: u64,
    relative_error: f64,
}

impl From<weightpack::Report> for Report {
    fn from(report: weightpack::Report) -> Self {
        let loss = |weightpack::Loss { bits, bytes, stored_bytes, weights, relative_error, .. }| Loss {
            bits,
            bytes,
            stored_bytes,
            weights,
            relative_error,
        };
        Self {
            files: report.files,
            files_resumed: report.files_resumed,
            bytes: report.bytes,
            stored_bytes: report.stored_bytes,
            bytes_decoded_on_cpu: report.bytes_decoded_on_cpu,
            bytes_encoded_on_gpu: report.bytes_encoded_on_gpu,
            bytes_from_base: report.bytes_from_base,
            loss: report.loss.map(loss),
            warnings: report.warnings,
        }
    }
}

#[pyfunction]
pub(crate) fn compress(
    py: Python<'_>,
    source: PathBuf,
    output: PathBuf,
    options: &Options,
) -> PyResult<Report> {
    Ok(cancellable(py, options.to_library(), |options| weightpack::compress(source, output, options))?.into())
}

#[pyfunction]
pub(crate) fn decompress(
    py: Python<'_>,
    source: PathBuf,
    output: PathBuf,
    options: &Options,
) -> PyResult<Report> {
    Ok(cancellable(py, options.to_library(), |options| weightpack::decompress(source, output, options))?
        .into())
}

#[pyfunction]
pub(crate) fn verify(py: Python<'_>, source: PathBuf, options: &Options) -> PyResult<Report> {
    Ok(cancellable(py, options.to_library(), |options| weightpack::verify(source, options))?.into())
}

#[pyfunction]
pub(crate) fn check_removable(py: Python<'_>, files: Vec<PathBuf>) -> PyResult<()> {
    cancellable(py, weightpack::Options::new(), |options| weightpack::check_removable(files, options))
}

#[pyfunction]
pub(crate) fn unlist(py: Python<'_>, archives: Vec<PathBuf>) -> PyResult<()> {
    cancellable(py, weightpack::Options::new(), |options| weightpack::unlist(&archives, options))
}

#[pyfunction]
pub(crate) fn is_packed_name(py: Python<'_>, path: PathBuf) -> PyResult<bool> {
    weightpack::is_packed_name(path).or_raise(py)
}
