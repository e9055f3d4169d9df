//! Bytes that many threads can read at once.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::path::Path;
use std::time::SystemTime;

use weightpack_cuda::{DeviceBuffer, DeviceSlice, Gpu};

use super::HostBuffer;
use super::fingerprint::{Fingerprint, LastWrite};
use super::local_file::keep_or_close;
use super::packed_name;
use crate::error::InFile;
use crate::{Error, ErrorKind, Result};

/// A file, a buffer, or anything else that can be read at any position from many threads.
pub trait Source: Send + Sync {
    /// The number of bytes.
    fn size(&self) -> io::Result<u64>;

    /// Fills all of `buffer` with the bytes from `offset` on.
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()>;

    /// When the bytes were last written, if they can change. A load of a plain file fails if this or the size is
    /// not what it was on opening.
    fn modified(&self) -> io::Result<Option<SystemTime>> {
        Ok(None)
    }

    /// Whether each read takes long to start, as over a network. Reads are then larger, and more are in flight.
    fn is_remote(&self) -> bool {
        false
    }

    /// Where these bytes are, if they lie in one piece in memory. They are then used there, with no copy.
    fn in_memory(&self, _range: Range<u64>) -> Option<InMemory<'_>> {
        None
    }
}

/// Bytes of a [`Source`] that are in memory.
#[derive(Clone, Copy, Debug)]
pub enum InMemory<'a> {
    /// The host's.
    Host(&'a [u8]),
    /// A GPU's. The work that writes them must have finished.
    Gpu(DeviceSlice<'a>),
}

impl<'a> InMemory<'a> {
    /// The bytes, if they are on this GPU.
    pub(crate) fn on(self, gpu: &Gpu) -> Option<DeviceSlice<'a>> {
        match self {
            Self::Gpu(slice) if slice.gpu().info().ordinal == gpu.info().ordinal => Some(slice),
            _ => None,
        }
    }
}

/// The source's size and the time of its last write, if it knows that time.
pub(crate) fn last_write(source: &dyn Source) -> io::Result<Option<LastWrite>> {
    let Some(time) = source.modified()? else { return Ok(None) };
    Ok(Some(LastWrite { size: source.size()?, time }))
}

/// A file that has just been opened.
pub(crate) struct Opened {
    pub(crate) source: Box<dyn Source>,
    pub(crate) fingerprint: Fingerprint,
}

impl Opened {
    /// Opens a regular file. Anything else could block, and cannot be read by position.
    pub(crate) fn file(path: &Path) -> Result<Self> {
        let metadata = fs::metadata(path).map_err(|error| match fs::read_link(path) {
            Ok(target) => Error::from(error).and(format_args!("it is a link to {}", target.display())),
            Err(_) if packed_name(path).is_file() => {
                Error::from(error).and("its archive is there, with .wpk added")
            }
            Err(_) => error.into(),
        });
        if !metadata.in_file(path)?.is_file() {
            return Err(Error::new(ErrorKind::BadArgument, "it is not a regular file").in_file(path));
        }
        let file = File::open(path).in_file(path)?;
        let fingerprint = Fingerprint::of_file(&file.metadata().in_file(path)?);
        Ok(Self { source: keep_or_close(file, path).in_file(path)?, fingerprint })
    }
}

/// Writes at a position, so that many threads may share the file.
pub(crate) fn write_at(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    #[cfg(unix)]
    return std::os::unix::fs::FileExt::write_all_at(file, bytes, offset);
    #[cfg(windows)]
    {
        let mut done = 0;
        while done < bytes.len() {
            done += std::os::windows::fs::FileExt::seek_write(file, &bytes[done..], offset + done as u64)?;
        }
        Ok(())
    }
}

impl Source for File {
    fn modified(&self) -> io::Result<Option<SystemTime>> {
        Ok(self.metadata()?.modified().ok())
    }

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

    fn in_memory(&self, range: Range<u64>) -> Option<InMemory<'_>> {
        self.get(range.start as usize..range.end as usize).map(InMemory::Host)
    }
}

impl Source for DeviceSlice<'_> {
    fn size(&self) -> io::Result<u64> {
        Ok(self.len() as u64)
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        match self.in_memory(offset..offset.saturating_add(buffer.len() as u64)) {
            Some(InMemory::Gpu(slice)) => {
                slice.read(buffer).map_err(|error| io::Error::other(Error::from(error)))
            }
            _ => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }

    fn in_memory(&self, range: Range<u64>) -> Option<InMemory<'_>> {
        within(*self, range)
    }
}

impl Source for DeviceBuffer {
    fn size(&self) -> io::Result<u64> {
        Ok(self.len() as u64)
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.slice(..).read_at(offset, buffer)
    }

    fn in_memory(&self, range: Range<u64>) -> Option<InMemory<'_>> {
        within(self.slice(..), range)
    }
}

fn within(whole: DeviceSlice<'_>, range: Range<u64>) -> Option<InMemory<'_>> {
    let fits = range.start <= range.end && range.end <= whole.len() as u64;
    fits.then(|| InMemory::Gpu(whole.slice(range.start as usize..range.end as usize)))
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

            fn modified(&self) -> io::Result<Option<SystemTime>> {
                <$inner as Source>::modified(self)
            }

            fn is_remote(&self) -> bool {
                <$inner as Source>::is_remote(self)
            }

            fn in_memory(&self, range: Range<u64>) -> Option<InMemory<'_>> {
                <$inner as Source>::in_memory(self, range)
            }
        }
    )*};
}

forward! {
    [] Vec<u8> => [u8];
    [] HostBuffer => [u8];
    [S: Source + ?Sized] &S => S;
    [S: Source + ?Sized] Box<S> => S;
    [S: Source + ?Sized] std::sync::Arc<S> => S;
}
