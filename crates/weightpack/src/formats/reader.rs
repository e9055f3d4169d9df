//! Reading a container's small fields, which lie between its weights.

use std::io;

use crate::error::bytes_are;
use crate::formats::store::Store;
use crate::{Error, Result};

/// Reading ahead starts small after each jump, and doubles while the fields follow each other.
const MIN_READ_AHEAD: usize = 256;
const MAX_READ_AHEAD: usize = 256 << 10;

pub(super) struct Reader<'a> {
    store: &'a Store<'a>,
    pub(super) position: u64,
    buffer: Vec<u8>,
    buffer_start: u64,
}

impl<'a> Reader<'a> {
    pub(super) fn new(store: &'a Store<'a>) -> Self {
        Self { store, position: 0, buffer: Vec::new(), buffer_start: 0 }
    }

    pub(super) fn at(&mut self, position: u64) -> &mut Self {
        self.position = position;
        self
    }

    /// Passes over bytes, which must exist.
    pub(super) fn skip(&mut self, len: u64) -> Result<()> {
        let end = self.position.saturating_add(len);
        if end > self.store.len() {
            return Err(Error::truncated(format_args!("at least {}", bytes_are(end - self.store.len()))));
        }
        self.position = end;
        Ok(())
    }

    pub(super) fn bytes(&mut self, len: usize) -> Result<&[u8]> {
        if len == 0 {
            return Ok(&[]);
        }
        let start = self.position;
        let buffered = self.buffer_start..=self.buffer_start + self.buffer.len() as u64;
        self.skip(len as u64)?;
        if !buffered.contains(&start) || !buffered.contains(&self.position) {
            let end = match self.store.chunk_end(self.position - 1) {
                // The rest of a chunk costs nothing more, and the next may be weights that need a base.
                Some(end) => end,
                None if buffered.contains(&start) => {
                    self.position + (2 * self.buffer.len()).clamp(MIN_READ_AHEAD, MAX_READ_AHEAD) as u64
                }
                None => self.position + MIN_READ_AHEAD as u64,
            };
            self.buffer = self.store.read(start..end.min(self.store.len()))?;
            self.buffer_start = start;
        }
        Ok(&self.buffer[(start - self.buffer_start) as usize..][..len])
    }

    /// An unsigned little-endian number of up to eight bytes.
    pub(super) fn number(&mut self, len: usize) -> Result<u64> {
        self.bytes(len).map(little_endian)
    }

    pub(super) fn text(&mut self, len: usize) -> Result<String> {
        self.bytes(len).map(|bytes| String::from_utf8_lossy(bytes).into_owned())
    }
}

pub(super) fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

impl io::Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = buffer.len().min(self.store.len().saturating_sub(self.position) as usize);
        buffer[..len].copy_from_slice(self.bytes(len).map_err(io::Error::other)?);
        Ok(len)
    }
}
