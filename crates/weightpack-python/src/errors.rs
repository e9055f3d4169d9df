//! Turning the library's errors into the exceptions of `weightpack._core.errors`.

use pyo3::prelude::*;
use weightpack::{Error, ErrorKind};

pub(crate) fn to_exception(py: Python<'_>, error: &Error) -> PyErr {
    let kind = match error.kind() {
        ErrorKind::Io(kind) => format!("Io.{kind:?}"),
        kind => format!("{kind:?}"),
    };
    let arguments = (kind, error.to_string(), error.file().map(|file| file.as_os_str()), error.tensor());
    let made =
        py.import("weightpack._core.errors").and_then(|errors| errors.call_method1("from_native", arguments));
    made.map_or_else(|failure| failure, PyErr::from_value)
}

pub(crate) trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T> OrRaise<T> for weightpack::Result<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.map_err(|error| to_exception(py, &error))
    }
}

pub(crate) fn misuse(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::BadArgument, cause)
}

/// For errors that do not come from the library's own checks, and so name no tensor yet.
pub(crate) fn about_tensor(error: impl Into<Error>, name: &str) -> Error {
    error.into().in_tensor(name)
}
