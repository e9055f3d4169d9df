//! Telling one content of a file from another, without reading it.

use std::fs::Metadata;
use std::time::SystemTime;

use crate::{Error, Result};

/// What a file was when it was opened.
#[derive(Clone, Default)]
pub(crate) struct Fingerprint {
    /// Unknown for bytes in memory, and for a remote file, which each read checks for itself.
    last_write: Option<LastWrite>,
    stamp: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct LastWrite {
    pub(crate) size: u64,
    pub(crate) time: SystemTime,
}

/// What tells a local file from any other, and from itself before a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct FileStamp {
    /// The device and inode, and the time of the last change to that, which no tool can set.
    #[cfg(unix)]
    identity: (u64, u64, i64, i64),
    #[cfg(not(unix))]
    identity: Option<SystemTime>,
    size: u64,
    modified: Option<SystemTime>,
}

impl FileStamp {
    pub(crate) fn of(metadata: &Metadata) -> Self {
        #[cfg(unix)]
        let identity = {
            use std::os::unix::fs::MetadataExt;
            (metadata.dev(), metadata.ino(), metadata.ctime(), metadata.ctime_nsec())
        };
        #[cfg(not(unix))]
        let identity = metadata.created().ok();
        Self { identity, size: metadata.len(), modified: metadata.modified().ok() }
    }
}

impl Fingerprint {
    pub(crate) fn of_file(metadata: &Metadata) -> Self {
        let Ok(time) = metadata.modified() else { return Self::default() };
        let size = metadata.len();
        // Copying tools keep the time of the last write, but cannot keep these.
        #[cfg(unix)]
        let identity = {
            use std::os::unix::fs::MetadataExt;
            (metadata.ino(), metadata.ctime(), metadata.ctime_nsec())
        };
        #[cfg(not(unix))]
        let identity = metadata.created().ok();
        Self {
            last_write: Some(LastWrite { size, time }),
            stamp: Some(format!("{size} {time:?} {identity:?}")),
        }
    }

    /// For a source that has no path to be opened by again.
    pub(crate) fn of_source(last_write: Option<LastWrite>) -> Self {
        Self { last_write, stamp: None }
    }

    #[cfg(feature = "remote")]
    pub(crate) fn remote(stamp: Option<String>) -> Self {
        Self { last_write: None, stamp }
    }

    /// Fails if the file has been written to since it was opened.
    pub(crate) fn check(&self, now: Option<LastWrite>) -> Result<()> {
        if self.last_write == now { Ok(()) } else { Err(Error::changed()) }
    }

    /// Text that is the same in a later process only if the content is.
    pub(crate) fn stamp(&self) -> Option<String> {
        self.stamp.clone()
    }
}
