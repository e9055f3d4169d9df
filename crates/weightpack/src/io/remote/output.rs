//! An output that is one object in a store.

use std::fs::File;
use std::io::{self, BufReader, Seek};
use std::path::{Path, PathBuf};

use super::Upload;
use crate::error::InFile;
use crate::io::Sink;
use crate::io::location::Location;
use crate::io::output::exists_already;
use crate::{Address, Error, ErrorKind, Progress, Result};

/// The object appears only when it is committed. Dropped before that, it leaves no parts.
pub(crate) struct ObjectOutput {
    upload: Upload,
    name: PathBuf,
    overwrite: bool,
}

/// Those who may write an object need not be allowed to look at it, or at its neighbours.
fn unless_forbidden(answer: Result<bool>) -> Result<bool> {
    match answer {
        Err(error) if error.http_status() == Some(403) => Ok(false),
        answer => answer,
    }
}

impl ObjectOutput {
    /// `None` unless the path is an address in a store.
    pub(crate) fn begin(path: &Path, overwrite: bool) -> Result<Option<Self>> {
        if !Address::new(path).is_in_store() {
            return Ok(None);
        }
        let location = Location::new(path)?;
        let object = location.object()?;
        let check = || {
            let is_folder = location.name.to_string_lossy().ends_with('/') || location.is_root();
            if is_folder || unless_forbidden(object.is_folder())? {
                return Err(Error::new(
                    ErrorKind::BadArgument,
                    "it is a folder, and a file's address is needed",
                ));
            }
            if !overwrite && unless_forbidden(object.size().map(|size| size.is_some()))? {
                return Err(exists_already());
            }
            Ok(())
        };
        check().in_file(&location.name)?;
        Ok(Some(Self { upload: Upload::new(object), name: location.name, overwrite }))
    }

    pub(crate) fn sink(&self) -> Sink<'_> {
        Sink::upload(&self.upload)
    }

    /// Waits for the store to have all the bytes, and makes the object appear, unless the call is cancelled by then.
    pub(crate) fn commit(self, progress: &Progress) -> Result<()> {
        let Self { upload, name, overwrite } = self;
        let commit = || {
            let mut staged = upload.close(u64::MAX)?;
            staged.wait()?;
            progress.advance(0)?;
            staged.commit(overwrite)
        };
        progress.scope(commit).in_file(name)
    }
}

impl std::fmt::Debug for ObjectOutput {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.name.fmt(f)
    }
}

/// Writes all of a local file to a sink.
pub(crate) fn send_file(mut file: &File, mut sink: Sink<'_>) -> io::Result<()> {
    file.rewind()?;
    io::copy(&mut BufReader::with_capacity(1 << 20, file), &mut sink).map(drop)
}
