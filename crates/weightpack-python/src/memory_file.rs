//! A file that is only in memory. Many builds of Python lack `os.memfd_create`.

use pyo3::prelude::*;

/// The descriptor of a new file of `len` zeros, which the caller must close.
#[cfg(target_os = "linux")]
#[pyfunction]
pub(crate) fn memory_file(len: u64) -> std::io::Result<Option<i32>> {
    use std::os::fd::IntoRawFd;

    use rustix::fs::{MemfdFlags, memfd_create};

    let file = std::fs::File::from(memfd_create("weightpack", MemfdFlags::CLOEXEC)?);
    file.set_len(len)?;
    Ok(Some(file.into_raw_fd()))
}

/// This system has no such files.
#[cfg(not(target_os = "linux"))]
#[pyfunction]
pub(crate) fn memory_file(_len: u64) -> Option<i32> {
    None
}
