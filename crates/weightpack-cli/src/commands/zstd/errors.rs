//! Errors that name their file.

use std::io;
use std::path::Path;

use weightpack::{Error, ErrorKind};

pub fn refuse(file: &Path, cause: &str) -> Error {
    Error::new(ErrorKind::BadArgument, cause).in_file(file)
}

/// Converts an I/O error, which may wrap one of the codec's.
pub fn about(file: &Path) -> impl Fn(io::Error) -> Error {
    move |error| match error.downcast::<weightpack_zstd::Error>() {
        Ok(error @ weightpack_zstd::Error::WindowTooLarge { .. }) => {
            refuse(file, &format!("{error}; raise it with --long=LOG or --memory=SIZE"))
        }
        Ok(error) => Error::from(error).in_file(file),
        Err(error) => Error::from(error).in_file(file),
    }
}
