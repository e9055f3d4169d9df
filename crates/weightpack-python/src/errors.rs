//! Turning the library's errors into the exceptions of `weightpack._core.errors`.

use std::io;

use pyo3::prelude::*;
use weightpack::{Error, ErrorKind, Hint, printable};

pub(crate) fn to_exception(py: Python<'_>, error: &Error) -> PyErr {
    match exception(py, error) {
        Ok(exception) => PyErr::from_value(exception),
        Err(failure) => failure,
    }
}

fn exception<'py>(py: Python<'py>, error: &Error) -> PyResult<Bound<'py, PyAny>> {
    let errors = py.import("weightpack._core.errors")?;
    let file = error.file().map(|file| file.as_os_str());
    let advice = error.hint().map(advice);
    let message = match &advice {
        Some(advice) => format!("{error}; {}", printable(advice)),
        None => error.to_string(),
    };
    let class = match error.kind() {
        ErrorKind::OutOfMemory | ErrorKind::Io(io::ErrorKind::OutOfMemory) => {
            return py.get_type::<pyo3::exceptions::PyMemoryError>().call1((message,));
        }
        ErrorKind::Io(kind) => {
            // Windows has codes of its own.
            let code = error.os_error().filter(|_| cfg!(unix));
            let notes: Vec<_> = error.notes().iter().chain(&advice).collect();
            return errors.call_method1(
                "os_error",
                (code, errno_name(kind), error.cause(), notes, file, error.tensor()),
            );
        }
        ErrorKind::WrongFormat | ErrorKind::Truncated | ErrorKind::Corrupt | ErrorKind::OverLimit => {
            "FormatError"
        }
        ErrorKind::TooNew => "TooNewError",
        ErrorKind::NoSuchTensor => "MissingTensorError",
        ErrorKind::WrongBase => "WrongBaseError",
        ErrorKind::BadArgument => "ArgumentError",
        ErrorKind::NoGpu | ErrorKind::Gpu => "GpuError",
        _ => "WeightpackError",
    };
    let exception = errors.call_method1(class, (message,))?;
    exception.setattr("file", file)?;
    exception.setattr("tensor", error.tensor())?;
    Ok(exception)
}

/// A hint, as an argument of Python's calls.
fn advice(hint: &Hint) -> String {
    match hint {
        Hint::Overwrite => "pass force=True to replace it".into(),
        Hint::Accept(name) => format!("if that was on purpose, pass accept=[{name:?}]"),
        Hint::FollowLinks => "pass follow_links=True to follow it".into(),
        Hint::NameOutput => "name the output".into(),
        Hint::Shape => "the command `weightpack decompress` takes it as --shape R,C".into(),
    }
}

/// The name in Python's `errno` module for a failure that the system did not report itself.
fn errno_name(kind: io::ErrorKind) -> &'static str {
    use io::ErrorKind::*;
    match kind {
        NotFound => "ENOENT",
        PermissionDenied => "EACCES",
        AlreadyExists => "EEXIST",
        IsADirectory => "EISDIR",
        NotADirectory => "ENOTDIR",
        ReadOnlyFilesystem => "EROFS",
        StorageFull => "ENOSPC",
        QuotaExceeded => "EDQUOT",
        InvalidFilename => "ENAMETOOLONG",
        ResourceBusy => "EBUSY",
        FileTooLarge => "EFBIG",
        TimedOut => "ETIMEDOUT",
        ConnectionRefused => "ECONNREFUSED",
        ConnectionReset => "ECONNRESET",
        _ => "EIO",
    }
}

pub(crate) trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T> OrRaise<T> for weightpack::Result<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.map_err(|error| to_exception(py, &error))
    }
}

pub(crate) fn bad_argument(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::BadArgument, cause)
}

/// For errors that do not come from the library's own checks, and so name no tensor yet.
pub(crate) fn about_tensor(error: impl Into<Error>, name: &str) -> Error {
    error.into().in_tensor(name)
}
