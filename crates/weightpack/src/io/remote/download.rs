//! A remote file that is read from a single reply, through a temporary file.
//!
//! That is the only way with a server that ignores ranges. It is also the only safe way when nothing in a reply
//! would show that the file has changed, since two ranges could then be of two versions. The download goes only as
//! far as the reads need. After a break it starts again from the first byte, and what it has must come again.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::reply::{Body, Endpoint, Version, bad_reply};
use super::retry::{Attempt, MIN_PROGRESS, SingleFlight};
use crate::io::source::write_at;
use crate::{Error, Result, Source};

pub(super) struct Download {
    endpoint: Arc<dyn Endpoint>,
    /// If the server gave no size, opening has downloaded everything.
    version: Version,
    spool: File,
    spooled: AtomicU64,
    transfer: SingleFlight<Option<Transfer>>,
}

/// A reply that is being read.
struct Transfer {
    body: Body,
    position: u64,
}

fn spool_error(error: io::Error) -> Error {
    let folder = std::env::temp_dir();
    Error::from(error).and(format_args!("this server's files are downloaded to {} first", folder.display()))
}

impl Download {
    /// `start` is the file's first bytes, and `rest` is the reply that they came from, if that goes on.
    pub(super) fn new(
        endpoint: Arc<dyn Endpoint>,
        version: Version,
        start: &[u8],
        rest: Option<Body>,
    ) -> Result<Self> {
        let download = Self {
            endpoint,
            version,
            spool: tempfile::tempfile().map_err(spool_error)?,
            spooled: AtomicU64::new(0),
            transfer: SingleFlight::new(rest.map(|body| Transfer { body, position: start.len() as u64 })),
        };
        download.accept(0, start)?;
        if download.version.size.is_none() {
            download.spool_up_to(u64::MAX)?;
        }
        Ok(download)
    }

    /// Downloads until the spool has `end` bytes, or all that there are.
    fn spool_up_to(&self, end: u64) -> Result<()> {
        let client = self.endpoint.client();
        client.runtime()?;
        self.transfer.run(|transfer| {
            client.retry(|| {
                let before = self.spooled.load(Acquire);
                self.attempt(transfer, end).map_err(|failure| {
                    *transfer = None;
                    failure.after_progress(self.spooled.load(Acquire) - before >= MIN_PROGRESS as u64)
                })
            })
        })
    }

    fn attempt(&self, transfer: &mut Option<Transfer>, end: u64) -> Attempt<()> {
        while self.spooled.load(Acquire) < end {
            let Transfer { body, position } = match transfer {
                Some(transfer) => transfer,
                None => transfer.insert(self.request()?),
            };
            let Some(piece) = body.next(self.endpoint.client())? else {
                if *position < self.version.size.unwrap_or(self.spooled.load(Acquire)) {
                    return Err(Error::changed().into());
                }
                break;
            };
            self.accept(*position, &piece)?;
            *position += piece.len() as u64;
        }
        Ok(())
    }

    fn request(&self) -> Attempt<Transfer> {
        let reply = self.endpoint.get(self.version.size.map(|size| 0..size))?;
        let is_resized = reply.version.size.zip(self.version.size).is_some_and(|(now, then)| now != then);
        if is_resized || !self.version.is_kept_by(&reply.version) {
            return Err(Error::changed().into());
        }
        if reply.range.is_some_and(|range| range.start != 0 || Some(range.end) != self.version.size) {
            let cause = "the server will not send the whole file in one reply, and has no strong entity tag \
                         to show that its parts belong together";
            return Err(bad_reply(cause).into());
        }
        Ok(Transfer { body: reply.body, position: 0 })
    }

    /// Checks the bytes that the spool has already, and adds the others.
    fn accept(&self, position: u64, piece: &[u8]) -> Result<()> {
        let spooled = self.spooled.load(Acquire);
        let (known, new) = piece.split_at(piece.len().min((spooled - position) as usize));
        let mut before = vec![0; known.len()];
        self.spool.read_at(position, &mut before).map_err(spool_error)?;
        if before != known || self.version.size.is_some_and(|size| spooled + new.len() as u64 > size) {
            return Err(Error::changed());
        }
        write_at(&self.spool, spooled, new).map_err(spool_error)?;
        self.spooled.store(spooled + new.len() as u64, Release);
        Ok(())
    }
}

impl Source for Download {
    fn size(&self) -> io::Result<u64> {
        Ok(self.version.size.unwrap_or(self.spooled.load(Acquire)))
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let end = offset.saturating_add(buffer.len() as u64).min(self.size()?);
        if self.spooled.load(Acquire) < end {
            self.spool_up_to(end).map_err(io::Error::other::<Error>)?;
        }
        self.spool.read_at(offset, buffer)
    }
}
