//! Python's buffers and files as sources of bytes.
#![allow(unsafe_code)]

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::time::SystemTime;

use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyMemoryView};
use weightpack::{Address, InMemory, Source};

#[pyfunction]
pub(crate) fn is_url(path: PathBuf) -> bool {
    Address::new(path).is_remote()
}

#[pyfunction]
pub(crate) fn name_without_secrets(path: PathBuf) -> OsString {
    Address::new(path).name().into()
}

/// An object with the buffer protocol, read in place.
pub(crate) struct Buffer(PyUntypedBuffer);

impl Buffer {
    pub(crate) fn new(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let buffer = PyUntypedBuffer::get(object)?;
        if !buffer.is_c_contiguous() {
            return Err(PyValueError::new_err("the buffer is not contiguous"));
        }
        Ok(Self(buffer))
    }
}

/// It stays valid while the view is held.
#[pyfunction]
pub(crate) fn address_of(view: &Bound<'_, PyMemoryView>) -> PyResult<usize> {
    Ok(Buffer::new(view)?.0.buf_ptr().expose_provenance())
}

impl Source for Buffer {
    fn size(&self) -> io::Result<u64> {
        Ok(self.0.len_bytes() as u64)
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        if offset.saturating_add(buffer.len() as u64) > self.size()? {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        // SAFETY: the range is within a contiguous export, which cannot move or shrink while it is held.
        unsafe {
            let from = self.0.buf_ptr().cast::<u8>().add(offset as usize);
            std::ptr::copy(from, buffer.as_mut_ptr(), buffer.len());
        }
        Ok(())
    }

    fn in_memory(&self, range: Range<u64>) -> Option<InMemory<'_>> {
        if self.0.len_bytes() == 0 {
            return None;
        }
        // SAFETY: as for a read. No other thread may write the buffer during a call, as with any extension.
        let bytes = unsafe { std::slice::from_raw_parts(self.0.buf_ptr().cast::<u8>(), self.0.len_bytes()) };
        bytes.in_memory(range)
    }
}

/// A function from an offset and a length to at most that many bytes.
pub(crate) struct Reader {
    pub(crate) read: Py<PyAny>,
    pub(crate) size: u64,
    /// The regular file that the bytes come from, if there is one. It is only asked when it was last written.
    pub(crate) backing: Option<File>,
}

impl Source for Reader {
    fn size(&self) -> io::Result<u64> {
        Ok(self.size)
    }

    fn modified(&self) -> io::Result<Option<SystemTime>> {
        match &self.backing {
            Some(file) => file.modified(),
            None => Ok(None),
        }
    }

    fn read_at(&self, mut offset: u64, mut buffer: &mut [u8]) -> io::Result<()> {
        let fill = |py: Python<'_>| {
            while !buffer.is_empty() {
                let failed = |error: PyErr| io::Error::other(format!("reading it raised {error}"));
                let answer = self.read.bind(py).call1((offset, buffer.len())).map_err(failed)?;
                let bytes = answer.cast::<PyBytes>().map_err(|error| failed(error.into()))?.as_bytes();
                if bytes.is_empty() {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
                let piece = buffer.split_off_mut(..bytes.len());
                piece
                    .ok_or_else(|| io::Error::other("it gave more bytes than were asked for"))?
                    .copy_from_slice(bytes);
                offset += bytes.len() as u64;
            }
            Ok(())
        };
        Python::try_attach(fill).unwrap_or_else(|| Err(io::Error::other("the interpreter is shutting down")))
    }
}

/// A second handle to a file that Python has open. It reads by position, so the first one does not move.
#[cfg(unix)]
pub(crate) fn duplicate(file: &Bound<'_, PyAny>) -> PyResult<File> {
    let descriptor: u32 = file.call_method0("fileno")?.extract()?;
    // SAFETY: the file has just reported the descriptor, and closing it needs the lock that this thread holds.
    Ok(unsafe { std::os::fd::BorrowedFd::borrow_raw(descriptor.try_into()?) }.try_clone_to_owned()?.into())
}

#[cfg(not(unix))]
pub(crate) fn duplicate(_: &Bound<'_, PyAny>) -> PyResult<File> {
    Err(PyValueError::new_err("descriptors are shared only on POSIX systems"))
}
