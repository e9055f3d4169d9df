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
/// Two downloads of a file are compared in pieces of this size.
const COMPARED_LEN: usize = 1 << 20;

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
    /// Whether it could change with no sign in its date or its first bytes.
    can_change_unseen: bool,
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
            None if self.has_old_date() => format!("{modified:?}"),
            None => return None,
        };
        Some(format!("{} {validator}", (*size)?))
    }

    fn has_old_date(&self) -> bool {
        let dates = self.reply.version.modified.zip(self.reply.date);
        dates.is_some_and(|(modified, now)| modified + Duration::from_secs(60) <= now)
    }

    /// What later replies must say too. Some servers give the time of the reply as the file's date, which is left out.
    fn lasting_version(&self) -> Version {
        let Reply { version, date, .. } = &self.reply;
        let is_now = |modified| date.is_some_and(|now| modified + Duration::from_secs(1) >= now);
        Version { modified: version.modified.filter(|&modified| !is_now(modified)), ..version.clone() }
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
        let lasting = self.lasting_version();
        let Self { endpoint, reply, start } = self;
        let source: Box<dyn Source> = match reply.version.size {
            Some(size) if size == start.len() as u64 => Box::new(start),
            Some(size) if may_use_ranges => Box::new(Ranges::new(endpoint, reply.version, size, start)),
            size => {
                // With no size, all must be read now, so the reply in hand goes on.
                let rest = (!has_ranges && size.is_none()).then_some(reply.body);
                Box::new(Download::new(endpoint, lasting, &start, rest)?)
            }
        };
        Ok(Opened { source, fingerprint })
    }

    pub(super) fn open_unvalidated(self) -> Result<Unvalidated> {
        Ok(Unvalidated {
            version: self.lasting_version(),
            start_hash: self.start_hash(),
            can_change_unseen: self.start.len() >= START_LEN
                && !self.has_old_date()
                && self.stamp().is_none(),
            source: self.open(false)?.source.into(),
        })
    }

    fn start_hash(&self) -> u64 {
        twox_hash::XxHash3_64::oneshot(&self.start[..self.start.len().min(START_LEN)])
    }
}

impl Unvalidated {
    /// Fails if a later reply shows any sign of a change.
    pub(super) fn check(&self, later: &RemoteFile) -> Result<()> {
        let is_same = later.start_hash() == self.start_hash
            && later.reply.version.size == self.version.size
            && self.version.is_kept_by(&later.reply.version);
        if is_same { Ok(()) } else { Err(Error::changed()) }
    }

    /// Downloads the rest now, if a later download could be of another version with no sign of that.
    pub(super) fn fix_content(&self) -> Result<()> {
        if self.can_change_unseen {
            self.source.read_at(self.source.size()? - 1, &mut [0])?;
        }
        Ok(())
    }

    /// Fails unless a later reply has the same bytes. It downloads them again if nothing else would show a change.
    pub(super) fn check_content(&self, later: RemoteFile) -> Result<()> {
        self.check(&later)?;
        if !self.can_change_unseen {
            return Ok(());
        }
        let later = later.open(false)?.source;
        let size = self.source.size()?;
        if later.size()? != size {
            return Err(Error::changed());
        }
        let (mut then, mut now) = (vec![0; COMPARED_LEN], vec![0; COMPARED_LEN]);
        for offset in (0..size).step_by(COMPARED_LEN) {
            let len = (size - offset).min(COMPARED_LEN as u64) as usize;
            self.source.read_at(offset, &mut then[..len])?;
            later.read_at(offset, &mut now[..len])?;
            if then[..len] != now[..len] {
                return Err(Error::changed());
            }
        }
        Ok(())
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
