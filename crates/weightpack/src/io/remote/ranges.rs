//! A remote file that is read by range requests. Each reply must be of the version that was opened.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::byte_ranges::{self, ByteRanges};
use super::client::Client;
use super::reply::{Body, Endpoint, Version};
use super::retry::{Attempt, MIN_PROGRESS};
use super::scan::{self, Piece};
use crate::{Result, Source};

/// What a reply may have beside each range's bytes: the part's header, and a gap that the server has chosen to fill.
const MAX_PART_OVERHEAD: u64 = 8 << 10;

pub(super) struct Ranges {
    endpoint: Arc<dyn Endpoint>,
    version: Version,
    pub(super) size: u64,
    /// The bytes that opening fetched.
    start: Vec<u8>,
    /// No other opening in this process has it.
    pub(super) number: u64,
    /// Set once the server has not given several ranges in one reply.
    wants_single_ranges: AtomicBool,
}

impl Ranges {
    pub(super) fn new(endpoint: Arc<dyn Endpoint>, version: Version, size: u64, start: Vec<u8>) -> Self {
        static OPENED: AtomicU64 = AtomicU64::new(1);
        let number = OPENED.fetch_add(1, Relaxed);
        Self { endpoint, version, size, start, number, wants_single_ranges: AtomicBool::new(false) }
    }

    pub(super) fn client(&self) -> &Client {
        self.endpoint.client()
    }

    /// Makes one attempt to get a range. A server may send only its first part.
    pub(super) fn body(&self, range: Range<u64>) -> Attempt<Body> {
        let reply = self.endpoint.get(Some(range.clone()))?;
        self.version.check(&reply.version)?;
        reply.check_range(&range)?;
        Ok(reply.body)
    }

    /// Gets several ranges by one request, or gives `None`. Single requests then report any fault that lasts.
    pub(super) fn request_together(&self, ranges: &[Range<u64>]) -> Option<Vec<Piece>> {
        if self.wants_single_ranges.load(Relaxed) {
            return None;
        }
        let request = || {
            let reply = self.client().try_once(|| self.endpoint.get_together(ranges)).ok()?;
            let ByteRanges { version, mut body, boundary } = reply?;
            self.version.check(&Version { size: Some(self.size), ..version }).ok()?;
            let limit: u64 = ranges.iter().map(|range| range.end - range.start + MAX_PART_OVERHEAD).sum();
            byte_ranges::parse(&body.read_up_to(self.client(), limit as usize).ok()?, &boundary, self.size)
        };
        let pieces = request();
        self.wants_single_ranges.store(pieces.is_none(), Relaxed);
        pieces
    }

    /// Fills a buffer by requests for just its bytes.
    pub(super) fn request(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let mut filled = 0;
        self.client().retry(|| {
            let before = filled;
            let result = self.fill(offset, buffer, &mut filled);
            result.map_err(|failure| failure.after_progress(filled - before >= MIN_PROGRESS))
        })
    }

    /// Fills `buffer` from `filled` on, and counts there what has arrived, so that a broken transfer can resume.
    fn fill(&self, offset: u64, buffer: &mut [u8], filled: &mut usize) -> Attempt<()> {
        while *filled < buffer.len() {
            let mut body = self.body(offset + *filled as u64..offset + buffer.len() as u64)?;
            while let Some(piece) = body.next(self.client())? {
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
        scan::read(self, offset, buffer)
            .unwrap_or_else(|| self.request(offset, buffer))
            .map_err(io::Error::other)
    }

    fn is_remote(&self) -> bool {
        true
    }
}
