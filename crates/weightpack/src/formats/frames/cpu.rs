//! Decoding a file's frames on one CPU core.

use std::io::{self, BufRead, BufReader, Read};
use std::ops::ControlFlow;

use weightpack_zstd::{DecompressOptions, DecompressReader};

use super::{Frames, Kind, lz4};
use crate::error::InFile;
use crate::formats::store::Store;
use crate::{Error, ErrorKind, Result};

/// What `zstd --long=31` needs. A window takes memory only as content fills it.
pub(crate) const MAX_WINDOW: u64 = 1 << 31;

impl Frames {
    /// Hands `take` the content in order, with offsets, and returns its length. `on_read` hears of the file's bytes.
    pub(crate) fn decode(
        self,
        store: &Store<'_>,
        on_read: impl Fn(usize) -> Result<()>,
        mut take: impl FnMut(u64, &[u8]) -> Result<()>,
    ) -> Result<u64> {
        self.decode_while(store, on_read, |offset, bytes| {
            take(offset, bytes)?;
            Ok(ControlFlow::Continue(()))
        })
    }

    /// The first `len` bytes of the content, or all if it has fewer.
    pub(in crate::formats) fn start_of_content(self, store: &Store<'_>, len: usize) -> Result<Vec<u8>> {
        let mut start = Vec::new();
        let take = |_, bytes: &[u8]| {
            start.extend_from_slice(&bytes[..bytes.len().min(len - start.len())]);
            Ok(if start.len() < len { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        };
        self.decode_while(store, |_| Ok(()), take)?;
        Ok(start)
    }

    /// As [`Frames::decode`], until `take` breaks off.
    fn decode_while(
        self,
        store: &Store<'_>,
        on_read: impl Fn(usize) -> Result<()>,
        mut take: impl FnMut(u64, &[u8]) -> Result<ControlFlow<()>>,
    ) -> Result<u64> {
        on_read(self.start() as usize)?;
        let input = InOrder { store, offset: self.start(), on_read };
        let mut input = BufReader::with_capacity(if store.is_remote() { 4 << 20 } else { 256 << 10 }, input);
        let mut len = 0;
        let mut take = |bytes: &[u8]| {
            let offset = len;
            len += bytes.len() as u64;
            self.check_len(len, false)?;
            take(offset, bytes)
        };
        let flow = match self.kind {
            Kind::Zstd | Kind::Blob(_) => decode_zstd(&mut input, &mut take),
            Kind::Lz4 => lz4::decode(&mut input, &mut take),
        };
        let is_final = flow.in_file(&store.name)?.is_continue();
        self.check_len(len, is_final).in_file(&store.name)?;
        Ok(len)
    }
}

fn decode_zstd(
    input: &mut impl BufRead,
    take: &mut impl FnMut(&[u8]) -> Result<ControlFlow<()>>,
) -> Result<ControlFlow<()>> {
    let mut reader = DecompressReader::with_options(input, DecompressOptions::new().max_window(MAX_WINDOW));
    loop {
        let len = match reader.fill_buf().map_err(io::Error::downcast::<weightpack_zstd::Error>) {
            Ok([]) => return Ok(ControlFlow::Continue(())),
            Ok(bytes) => {
                if take(bytes)?.is_break() {
                    return Ok(ControlFlow::Break(()));
                }
                bytes.len()
            }
            Err(Ok(error)) => return Err(error.into()),
            Err(Err(error)) => return Err(error.into()),
        };
        reader.consume(len);
    }
}

impl From<weightpack_zstd::Error> for Error {
    fn from(error: weightpack_zstd::Error) -> Self {
        use weightpack_zstd::Error::*;
        let kind = match error {
            UnknownMagic => ErrorKind::WrongFormat,
            Truncated => ErrorKind::Truncated,
            WindowTooLarge { .. } | OutputTooLarge { .. } => ErrorKind::OverLimit,
            MissingDictionary { .. } | WrongDictionary { .. } | InvalidOption(_) => ErrorKind::BadArgument,
            _ => ErrorKind::Corrupt,
        };
        Self::new(kind, error)
    }
}

struct InOrder<'a, F> {
    store: &'a Store<'a>,
    offset: u64,
    on_read: F,
}

impl<F: Fn(usize) -> Result<()>> Read for InOrder<'_, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = buffer.len().min((self.store.file_len - self.offset) as usize);
        self.store.read_at(self.offset, &mut buffer[..len]).map_err(io::Error::other)?;
        (self.on_read)(len).map_err(io::Error::other)?;
        self.offset += len as u64;
        Ok(len)
    }
}
