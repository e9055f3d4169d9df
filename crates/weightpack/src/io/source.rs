//! Bytes that many threads can read at once.

use std::fs::File;
use std::io;

/// A file, a buffer, or anything else that can be read at any position from many threads.
pub trait Source: Send + Sync {
    /// The number of bytes.
    fn size(&self) -> io::Result<u64>;

    /// Fills all of `buffer` with the bytes from `offset` on.
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()>;

    /// Whether each read takes long to start, as over a network. Reads are then larger, and more are in flight.
    fn is_distant(&self) -> bool {
        false
    }
}

impl Source for File {
    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    #[cfg(unix)]
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        std::os::unix::fs::FileExt::read_exact_at(self, buffer, offset)
    }

    #[cfg(windows)]
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let mut done = 0;
        while done < buffer.len() {
            match std::os::windows::fs::FileExt::seek_read(self, &mut buffer[done..], offset + done as u64)? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                count => done += count,
            }
        }
        Ok(())
    }
}

impl Source for [u8] {
    fn size(&self) -> io::Result<u64> {
        Ok(self.len() as u64)
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let bytes = self.get(offset as usize..).and_then(|rest| rest.get(..buffer.len()));
        buffer.copy_from_slice(bytes.ok_or(io::ErrorKind::UnexpectedEof)?);
        Ok(())
    }
}

macro_rules! forward {
    ($([$($generics:tt)*] $type:ty => $inner:ty;)*) => {$(
        impl<$($generics)*> Source for $type {
            fn size(&self) -> io::Result<u64> {
                <$inner as Source>::size(self)
            }

            fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
                <$inner as Source>::read_at(self, offset, buffer)
            }

            fn is_distant(&self) -> bool {
                <$inner as Source>::is_distant(self)
            }
        }
    )*};
}

forward! {
    [] Vec<u8> => [u8];
    [S: Source + ?Sized] &S => S;
    [S: Source + ?Sized] Box<S> => S;
    [S: Source + ?Sized] std::sync::Arc<S> => S;
}
