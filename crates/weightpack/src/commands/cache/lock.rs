//! The locks of the Hub's client, which are `flock` on a file.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{io, thread};

use crate::commands::swap::POLL;
use crate::error::InFile;
use crate::io::output::folder_of;
use crate::{Error, ErrorKind, Progress, Result};

/// The client holds a blob's lock for as long as it downloads that blob, which may be hours.
const PATIENCE: Duration = Duration::from_secs(15);

pub(super) struct Lock {
    _file: File,
    /// Its path, if it did not exist before, and so is to be removed.
    own_path: Option<PathBuf>,
}

impl Lock {
    pub(super) fn take(path: &Path, progress: &Progress) -> Result<Self> {
        let started = Instant::now();
        loop {
            if let Some(lock) = Self::try_to_take(path).in_file(path)? {
                return Ok(lock);
            }
            if started.elapsed() > PATIENCE {
                let cause = "another program holds this lock, as it does while it downloads; try again later";
                return Err(Error::new(ErrorKind::Io(io::ErrorKind::ResourceBusy), cause).in_file(path));
            }
            thread::sleep(POLL);
            progress.advance(0)?;
        }
    }

    fn try_to_take(path: &Path) -> io::Result<Option<Self>> {
        fs::create_dir_all(folder_of(path))?;
        let (file, is_new) = match File::create_new(path) {
            Ok(file) => (file, true),
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            Err(_) => match File::options().write(true).open(path).or_else(|_| File::open(path)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
                file => (file?, false),
            },
        };
        if is_new {
            share(&file);
        }
        // The client does without locks too where the file system has none.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            return Ok(None);
        }
        // The last holder may have removed the file before it let go.
        let held = same_file::Handle::from_file(file.try_clone()?)?;
        let is_still_named = same_file::Handle::from_path(path).is_ok_and(|named| named == held);
        Ok(is_still_named.then(|| Self { _file: file, own_path: is_new.then(|| path.to_owned()) }))
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        if let Some(path) = &self.own_path {
            let _ = fs::remove_file(path);
        }
    }
}

/// Lets every user of the cache write to a lock or a list of references, as the client does.
pub(super) fn share(_file: &File) {
    #[cfg(unix)]
    let _ = _file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
}
