//! A server's reply to a request for a file, whatever the kind of server.

use std::ops::Range;
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt, TryStreamExt};

use super::byte_ranges::ByteRanges;
use super::client::Client;
use super::retry::{Attempt, Failure, MIN_PROGRESS};
use crate::{Error, ErrorKind, Result};

/// One file on a server.
pub(super) trait Endpoint: Send + Sync {
    fn client(&self) -> &Client;

    /// Makes one attempt to get a range of the file, or all of it.
    fn get(&self, range: Option<Range<u64>>) -> Attempt<Reply>;

    /// Makes one attempt to get several ranges in one reply. Gives `None` if the server does not do that, as no store does.
    fn get_together(&self, _ranges: &[Range<u64>]) -> Attempt<Option<ByteRanges>> {
        Ok(None)
    }
}

pub(super) struct Reply {
    /// The bytes of the file that the body holds. `None` if it holds them all, as when a server ignores ranges.
    pub(super) range: Option<Range<u64>>,
    pub(super) version: Version,
    /// When the server made the reply, by its own clock.
    pub(super) date: Option<SystemTime>,
    pub(super) body: Body,
}

/// What a reply says of the whole file.
#[derive(Clone)]
pub(super) struct Version {
    pub(super) size: Option<u64>,
    pub(super) entity_tag: Option<String>,
    pub(super) modified: Option<SystemTime>,
}

impl Version {
    /// Whether a later reply has the same entity tag, and the same date if this has one.
    pub(super) fn is_kept_by(&self, later: &Self) -> bool {
        self.entity_tag == later.entity_tag && (self.modified.is_none() || self.modified == later.modified)
    }

    /// Fails unless a later reply is of the same version.
    pub(super) fn check(&self, later: &Self) -> Result<()> {
        // Mirrors of one file may differ in their dates, so an entity tag has the last word.
        let has_same_date = self.entity_tag.is_some() || later.modified == self.modified;
        if later.size == self.size && later.entity_tag == self.entity_tag && has_same_date {
            Ok(())
        } else {
            Err(Error::changed())
        }
    }
}

/// A reply that breaks the rules of HTTP.
pub(super) fn bad_reply(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Io(std::io::ErrorKind::InvalidData), cause)
}

impl Reply {
    /// Fails unless the body starts where `asked` does, and ends within it.
    pub(super) fn check_range(&self, asked: &Range<u64>) -> Result<()> {
        match &self.range {
            Some(sent) if sent.start == asked.start && !sent.is_empty() && sent.end <= asked.end => Ok(()),
            Some(sent) => {
                Err(bad_reply(format_args!("the server sent the bytes {sent:?} in place of {asked:?}")))
            }
            None => Err(bad_reply("the server has stopped answering range requests")),
        }
    }
}

/// The bytes of a reply, as they arrive.
pub(super) struct Body {
    pieces: BoxStream<'static, Attempt<Bytes>>,
    /// The length that the reply's headers gave it.
    stated_len: Option<u64>,
    received: u64,
    /// The bytes received and the time waited since the last [`MIN_PROGRESS`] bytes were complete.
    recent_bytes: usize,
    recent_wait: Duration,
}

impl Body {
    pub(super) fn new(
        pieces: impl Stream<Item = Attempt<Bytes>> + Send + 'static,
        stated_len: Option<u64>,
    ) -> Self {
        Self { pieces: pieces.boxed(), stated_len, received: 0, recent_bytes: 0, recent_wait: Duration::ZERO }
    }

    pub(super) fn of(response: reqwest::Response, stated_len: Option<u64>) -> Self {
        Self::new(response.bytes_stream().map_err(Failure::from), stated_len)
    }

    /// The next piece. It fails if the reply stalls, or is longer or shorter than was stated.
    pub(super) fn next(&mut self, client: &Client) -> Attempt<Option<Bytes>> {
        let started = Instant::now();
        let limit = client.timeouts.stall.saturating_sub(self.recent_wait);
        let piece = client.wait(limit, self.pieces.try_next())??;
        let len = piece.as_ref().map_or(0, Bytes::len);
        self.received += len as u64;
        self.recent_bytes += len;
        self.recent_wait += started.elapsed();
        if self.recent_bytes >= MIN_PROGRESS {
            self.recent_bytes = 0;
            self.recent_wait = Duration::ZERO;
        }
        let received = self.received;
        match self.stated_len {
            Some(len) if received > len => {
                Err(bad_reply(format_args!("the server sent more than the range of {len} bytes")).into())
            }
            Some(len) if received < len && piece.is_none() => {
                Err(bad_reply(format_args!("the server sent {received} bytes of a range of {len}")).into())
            }
            _ => Ok(piece),
        }
    }

    /// Reads to the end, or until there are more than `limit` bytes.
    pub(super) fn read_up_to(&mut self, client: &Client, limit: usize) -> Attempt<Vec<u8>> {
        let mut bytes = Vec::new();
        while bytes.len() <= limit
            && let Some(piece) = self.next(client)?
        {
            bytes.extend_from_slice(&piece);
        }
        Ok(bytes)
    }
}
