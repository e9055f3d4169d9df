//! Opening a remote file, and choosing a way to read it that cannot mix two versions.

use std::sync::Arc;
use std::time::Duration;

use super::download::Download;
use super::ranges::Ranges;
use super::reply::{Endpoint, Reply, Version};
use super::retry::Attempt;
use crate::io::fingerprint::Fingerprint;
use crate::io::source::Opened;
use crate::{Error, Result, Source};

/// Opening fetches this much, which usually holds the header.
const START_LEN: usize = 128 << 10;

/// A file whose first bytes have arrived.
pub(super) struct RemoteFile {
    endpoint: Arc<dyn Endpoint>,
    reply: Reply,
    start: Vec<u8>,
}

/// A file with no strong validator, as it was when first opened.
pub(super) struct Unvalidated {
    version: Version,
    start_hash: u64,
    source: Arc<dyn Source>,
}

impl RemoteFile {
    pub(super) fn request(endpoint: Arc<dyn Endpoint>) -> Result<Self> {
        let (reply, start) = endpoint.client().retry(|| get_start(&*endpoint))?;
        Ok(Self { endpoint, reply, start })
    }

    /// Text that is the same in a later reply only if the content is. It is made of what RFC 9110 calls a strong
    /// validator: a strong entity tag or, with no tag, a date so far past that another write would change it.
    fn stamp(&self) -> Option<String> {
        let Version { size, entity_tag, modified } = &self.reply.version;
        let validator = match entity_tag {
            // A weak tag promises the same meaning, and not the same bytes.
            Some(tag) if tag.starts_with("W/") => return None,
            Some(tag) => tag.clone(),
            None if (*modified)? + Duration::from_secs(60) <= self.reply.date? => format!("{modified:?}"),
            None => return None,
        };
        Some(format!("{} {validator}", (*size)?))
    }

    /// Whether ranges of it can be had, and a change between two of them would show.
    pub(super) fn is_validated(&self) -> bool {
        self.reply.range.is_some() && self.stamp().is_some()
    }

    /// `is_immutable` says that the address always gives the same bytes, as that of a file in a commit does.
    pub(super) fn open(self, is_immutable: bool) -> Result<Opened> {
        let fingerprint = Fingerprint::remote(self.stamp());
        let has_ranges = self.reply.range.is_some();
        let may_use_ranges = self.is_validated() || (has_ranges && is_immutable);
        let Self { endpoint, reply, start } = self;
        let source: Box<dyn Source> = match reply.version.size {
            Some(size) if size == start.len() as u64 => Box::new(start),
            Some(size) if may_use_ranges => Box::new(Ranges::new(endpoint, reply.version, size, start)),
            size => {
                // With no size, all must be read now, so the reply in hand goes on.
                let rest = (!has_ranges && size.is_none()).then_some(reply.body);
                Box::new(Download::new(endpoint, size, &start, rest)?)
            }
        };
        Ok(Opened { source, fingerprint })
    }

    pub(super) fn open_unvalidated(self) -> Result<Unvalidated> {
        let version = self.reply.version.clone();
        Ok(Unvalidated { version, start_hash: self.start_hash(), source: self.open(false)?.source.into() })
    }

    fn start_hash(&self) -> u64 {
        twox_hash::XxHash3_64::oneshot(&self.start[..self.start.len().min(START_LEN)])
    }
}

impl Unvalidated {
    /// Fails if a later reply shows any sign of a change.
    pub(super) fn check(&self, later: &RemoteFile) -> Result<()> {
        let Reply { version, date, .. } = &later.reply;
        // Some servers give the time of the reply as the file's date.
        let is_dated_now = version
            .modified
            .zip(*date)
            .is_some_and(|(modified, now)| modified + Duration::from_secs(1) >= now);
        let is_same = later.start_hash() == self.start_hash
            && version.size == self.version.size
            && version.entity_tag == self.version.entity_tag
            && (version.modified == self.version.modified || is_dated_now);
        if is_same { Ok(()) } else { Err(Error::changed()) }
    }

    pub(super) fn share(&self) -> Opened {
        Opened { source: Box::new(self.source.clone()), fingerprint: Fingerprint::remote(None) }
    }
}

fn get_start(endpoint: &dyn Endpoint) -> Attempt<(Reply, Vec<u8>)> {
    let range = 0..START_LEN as u64;
    let mut reply = match endpoint.get(Some(range.clone())) {
        // An empty file has no ranges.
        Err(failure) if failure.error.http_status() == Some(416) => endpoint.get(None)?,
        reply => reply?,
    };
    if reply.range.is_some() {
        reply.check_range(&range)?;
    }
    let start = reply.body.read_up_to(endpoint.client(), START_LEN)?;
    Ok((reply, start))
}
