//! The streams, as readers and writers.

mod compress;
mod decompress;

pub use compress::{CompressReader, CompressWriter};
pub use decompress::{DecompressReader, DecompressWriter};

use std::io::{self, BufRead, Read, Write};

/// [`Read::read`] for a type that holds its own buffer.
fn read_buffered(source: &mut impl BufRead, buffer: &mut [u8]) -> io::Result<usize> {
    if buffer.is_empty() {
        return Ok(0);
    }
    let len = source.fill_buf()?.read(buffer)?;
    source.consume(len);
    Ok(len)
}

/// Writes at least one of `bytes`, and returns how many. Unlike with `write_all`, an error loses nothing.
fn write_some(sink: &mut impl Write, bytes: &[u8]) -> io::Result<usize> {
    loop {
        match sink.write(bytes) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}

/// The accessors and `Debug` of a stream with an `inner` field.
macro_rules! wrapper {
    ($name:ident) => {
        impl<T> $name<T> {
            /// The stream underneath.
            pub fn get_ref(&self) -> &T {
                &self.inner
            }

            /// The stream underneath. Reading or writing it directly upsets this one.
            pub fn get_mut(&mut self) -> &mut T {
                &mut self.inner
            }
        }

        impl<T> std::fmt::Debug for $name<T> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    };
}
use wrapper;
