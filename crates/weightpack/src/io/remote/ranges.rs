//! A remote file that is read by range requests. Each reply must be of the version that was opened.

use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};

use super::byte_ranges::{self, ByteRanges};
use super::client::Client;
use super::local_copy::LocalCopy;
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
    /// All of the file, if it was downloaded to be opened.
    copy: OnceLock<LocalCopy>,
}

impl Ranges {
    pub(super) fn new(endpoint: Arc<dyn Endpoint>, version: Version, size: u64, start: Vec<u8>) -> Self {
        static OPENED: AtomicU64 = AtomicU64::new(1);
        let number = OPENED.fetch_add(1, Relaxed);
        Self {
            endpoint,
            version,
            size,
            start,
            number,
            wants_single_ranges: AtomicBool::new(false),
            copy: OnceLock::new(),
        }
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

    pub(super) fn wants_single_ranges(&self) -> bool {
        self.wants_single_ranges.load(Relaxed)
    }

    /// Gets several ranges by one request, or gives `None`. Single requests then report any fault that lasts.
    pub(super) fn request_together(&self, ranges: &[Range<u64>]) -> Option<Vec<Piece>> {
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
        self.receive(offset..offset + buffer.len() as u64, |at, piece| {
            buffer[(at - offset) as usize..][..piece.len()].copy_from_slice(piece);
            Ok(())
        })
    }

    /// Gives `take` each piece of a range in turn, with its offset. A broken transfer resumes where it broke.
    pub(super) fn receive(
        &self,
        mut rest: Range<u64>,
        mut take: impl FnMut(u64, &[u8]) -> Result<()>,
    ) -> Result<()> {
        self.client().retry(|| {
            let before = rest.start;
            let result = self.attempt(&mut rest, &mut take);
            result.map_err(|failure| failure.after_progress(rest.start - before >= MIN_PROGRESS as u64))
        })
    }

    fn attempt(&self, rest: &mut Range<u64>, take: &mut impl FnMut(u64, &[u8]) -> Result<()>) -> Attempt<()> {
        while !rest.is_empty() {
            let mut body = self.body(rest.clone())?;
            while let Some(piece) = body.next(self.client())? {
                take(rest.start, &piece)?;
                rest.start += piece.len() as u64;
            }
        }
        Ok(())
    }

    /// Says whether the copy took the whole file. It then serves every read.
    pub(super) fn download_to(&self, copy: LocalCopy) -> Result<bool> {
        let is_whole = copy.fill(self)?;
        if is_whole {
            self.copy.get_or_init(|| copy);
        }
        Ok(is_whole)
    }

    pub(super) fn copy(&self) -> Option<&LocalCopy> {
        self.copy.get()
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
        if let Some(copy) = self.copy() {
            return copy.read_at(offset, buffer);
        }
        scan::read(self, offset, buffer)
            .unwrap_or_else(|| self.request(offset, buffer))
            .map_err(io::Error::other)
    }

    fn is_remote(&self) -> bool {
        true
    }
}
