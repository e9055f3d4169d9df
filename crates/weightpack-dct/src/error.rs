//! The crate's error type.

use std::fmt::Display;

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The bytes are in no HCT format.
    NotHct,
    /// The data ends early.
    Truncated,
    /// The data breaks a rule of its format.
    Corrupt,
    /// A stored checksum differs from the computed one.
    Checksum,
    /// The file does not store its shape, and none was given.
    MissingShape,
    /// A shape does not fit the data.
    WrongShape,
    /// A known variant, or a newer version, that this crate does not read.
    Unsupported,
    /// Something is over a limit of the format, of the options or of memory.
    TooLarge,
    /// An argument is out of range.
    InvalidArgument,
}

/// Why a transform, a read or a write failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    /// The class of the error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn new(kind: ErrorKind, message: String) -> Self {
        Self { kind, message }
    }

    /// Says in which tensor, block or fragment the error arose.
    pub(crate) fn within(self, place: impl Display) -> Self {
        Self::new(self.kind, format!("{place}: {}", self.message))
    }
}

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// Builds an [`Error`] from a kind and a format string.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns an [`Error`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::error!($kind, $($message)+));
        }
    };
}

pub(crate) use {ensure, error};

/// Zeroed memory, or an error where the system has none. Pages stay untouched until they are written.
pub(crate) fn zeroed<T: bytemuck::Zeroable>(len: usize) -> Result<Vec<T>> {
    bytemuck::allocation::try_zeroed_vec(len)
        .map_err(|()| error!(TooLarge, "not enough memory for {len} values of {} bytes", size_of::<T>()))
}
