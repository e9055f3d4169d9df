//! A remote file that is read by range requests. Each reply must be of the version that was opened.

use std::io;
use std::sync::Arc;

use super::reply::{Endpoint, Version};
use super::retry::{Attempt, MIN_PROGRESS};
use crate::{Error, Source};

pub(super) struct Ranges {
    endpoint: Arc<dyn Endpoint>,
    version: Version,
    size: u64,
    /// The bytes that opening fetched.
    start: Vec<u8>,
}

impl Ranges {
    pub(super) fn new(endpoint: Arc<dyn Endpoint>, version: Version, size: u64, start: Vec<u8>) -> Self {
        Self { endpoint, version, size, start }
    }

    /// Fills `buffer` from `filled` on, and counts there what has arrived, so that a broken transfer can resume.
    fn fill(&self, offset: u64, buffer: &mut [u8], filled: &mut usize) -> Attempt<()> {
        // A server may send a shorter range than was asked for.
        while *filled < buffer.len() {
            let range = offset + *filled as u64..offset + buffer.len() as u64;
            let mut reply = self.endpoint.get(Some(range.clone()))?;
            self.version.check(&reply.version)?;
            reply.check_range(&range)?;
            while let Some(piece) = reply.body.next(self.endpoint.client())? {
                buffer[*filled..][..piece.len()].copy_from_slice(&piece);
                *filled += piece.len();
            }
        }
        Ok(())
    }
}

impl Source for Ranges {
    fn size(&self) -> io::Result<u64> {
        Ok(self.size)
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        if buffer.is_empty() || self.start.read_at(offset, buffer).is_ok() {
            return Ok(());
        }
        if offset.saturating_add(buffer.len() as u64) > self.size {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let mut filled = 0;
        let attempt = || {
            let before = filled;
            let result = self.fill(offset, buffer, &mut filled);
            result.map_err(|failure| failure.after_progress(filled - before >= MIN_PROGRESS))
        };
        self.endpoint.client().retry(attempt).map_err(io::Error::other::<Error>)
    }

    fn is_remote(&self) -> bool {
        true
    }
}
