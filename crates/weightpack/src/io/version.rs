//! Telling one content of a file from another, without reading it.

use std::fs::{File, Metadata};
use std::io;
use std::sync::Arc;

/// What a file was when it was opened.
#[derive(Default)]
pub(crate) enum Version {
    #[default]
    Unknown,
    Local(Arc<File>, Box<Metadata>),
    /// The server's entity tag.
    #[cfg(feature = "remote")]
    Remote(String),
}

impl Version {
    pub(crate) fn of(file: &Arc<File>) -> io::Result<Self> {
        Ok(Self::Local(file.clone(), file.metadata()?.into()))
    }

    /// Fails if the file has been written to since. A remote one is checked by each read.
    pub(crate) fn check(&self) -> io::Result<()> {
        let Self::Local(file, then) = self else { return Ok(()) };
        let now = file.metadata()?;
        if (now.len(), now.modified().ok()) != (then.len(), then.modified().ok()) {
            return Err(io::Error::other("it changed while being read"));
        }
        Ok(())
    }

    /// Text that is the same in a later process only if the content is.
    pub(crate) fn stamp(&self) -> Option<String> {
        match self {
            Self::Unknown => None,
            Self::Local(_, metadata) => {
                // Copying tools keep the time of the last write, but cannot keep these.
                #[cfg(unix)]
                let identity = {
                    use std::os::unix::fs::MetadataExt;
                    (metadata.ino(), metadata.ctime(), metadata.ctime_nsec())
                };
                #[cfg(not(unix))]
                let identity = metadata.created().ok();
                Some(format!("{} {:?} {identity:?}", metadata.len(), metadata.modified().ok()?))
            }
            #[cfg(feature = "remote")]
            Self::Remote(tag) => Some(tag.clone()),
        }
    }
}
