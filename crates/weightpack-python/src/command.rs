//! The `weightpack` command.

use std::ffi::OsString;

use pyo3::prelude::*;

/// Runs a command line and returns its exit status. It takes over the process's signals for good.
#[pyfunction]
pub(crate) fn run_command(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| weightpack_cli::run(arguments))
}
