//! Files that the standard Zstandard and LZ4 tools wrote.

mod lz4;

use std::io::{self, BufRead, BufReader, Read};

use weightpack_zstd::{DecompressOptions, DecompressReader};

use crate::error::InFile;
use crate::store::Store;
use crate::{Error, ErrorKind, Options, Result};

/// What `zstd --long=31` needs. A window takes memory only as content fills it.
const MAX_WINDOW: u64 = 1 << 31;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Standard {
    Zstd,
    Lz4,
}

fn is_skippable(magic: u32) -> bool {
    magic & !15 == 0x184d_2a50
}

impl Standard {
    /// The format of a file's first frame. Skippable frames are the same in both, and are passed over.
    pub(crate) fn of(store: &Store<'_>) -> Result<Option<Self>> {
        let mut offset = 0;
        // A file may hold any number of them, and each costs a read.
        for _ in 0..100 {
            let start = store.read_file(offset.min(store.file_len)..store.file_len.min(offset + 8))?;
            let words: Vec<_> = start.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect();
            match words[..] {
                [0xfd2f_b528, ..] => return Ok(Some(Self::Zstd)),
                [lz4::MAGIC | lz4::LEGACY_MAGIC, ..] => return Ok(Some(Self::Lz4)),
                [magic, len] if is_skippable(magic) => offset += 8 + u64::from(len),
                _ => break,
            }
        }
        Ok((offset > 0).then_some(Self::Zstd))
    }

    /// Hands `write` the content in order, with offsets, and returns its length. Progress counts the file's bytes.
    pub(crate) fn decode(
        self,
        store: &Store<'_>,
        options: &Options,
        write: impl Fn(u64, &[u8]) -> Result<()>,
    ) -> Result<u64> {
        let mut input = BufReader::with_capacity(4 << 20, InOrder { store, offset: 0, options });
        let mut len = 0;
        let mut take = |bytes: &[u8]| {
            write(len, bytes)?;
            len += bytes.len() as u64;
            options.progress.advance(0)
        };
        match self {
            Self::Zstd => decode_zstd(&mut input, &mut take),
            Self::Lz4 => lz4::decode(&mut input, &mut take),
        }
        .in_file(&store.name)?;
        Ok(len)
    }
}

fn decode_zstd(input: &mut impl BufRead, take: &mut impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
    let mut reader = DecompressReader::with_options(input, DecompressOptions::new().max_window(MAX_WINDOW));
    let mut buffer = vec![0; 1 << 20];
    loop {
        match reader.read(&mut buffer).map_err(io::Error::downcast::<weightpack_zstd::Error>) {
            Ok(0) => return Ok(()),
            Ok(len) => take(&buffer[..len])?,
            Err(Ok(error)) => return Err(error.into()),
            Err(Err(error)) => return Err(error.into()),
        }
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

struct InOrder<'a> {
    store: &'a Store<'a>,
    offset: u64,
    options: &'a Options,
}

impl Read for InOrder<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = buffer.len().min((self.store.file_len - self.offset) as usize);
        let read = self.store.read_at(self.offset, &mut buffer[..len]);
        read.and_then(|()| self.options.progress.advance(len)).map_err(io::Error::other)?;
        self.offset += len as u64;
        Ok(len)
    }
}
