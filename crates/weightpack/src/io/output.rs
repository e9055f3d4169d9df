//! Writing a file so that nothing unfinished ever has the final name.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use tempfile::{Builder, NamedTempFile};

use super::access::Access;
#[cfg(feature = "remote")]
use super::remote::{ObjectOutput, send_file};
use super::tree::{WORK_FILE_PREFIX, WORK_FILE_SUFFIX};
use crate::error::InFile;
use crate::{Address, Error, ErrorKind, Hint, Progress, Result};

/// A file that gets its name only when it is complete. Dropped before that, it leaves nothing.
///
/// For an address in an object store, the file is made in the temporary folder and uploaded when it is committed.
/// [`Output::write`] needs no such room.
#[derive(Debug)]
pub struct Output {
    file: NamedTempFile,
    pub(crate) path: PathBuf,
    overwrite: bool,
    pub(crate) progress: Progress,
    #[cfg(feature = "remote")]
    object: Option<ObjectOutput>,
}

impl Output {
    /// With no `access`, the file gets that of the one that it replaces, or else follows the umask.
    pub(crate) fn begin(
        path: &Path,
        overwrite: bool,
        access: Option<Access>,
        progress: &Progress,
    ) -> Result<Self> {
        Address::new(path).check_output()?;
        #[cfg(feature = "remote")]
        if let Some(object) = progress.scope(|| ObjectOutput::begin(path, overwrite))? {
            let file = temporary(0o600).tempfile().in_file(std::env::temp_dir())?;
            let progress = progress.clone();
            return Ok(Self { file, path: path.to_owned(), overwrite, progress, object: Some(object) });
        }
        check_vacant(path, overwrite)?;
        let access = access.or_else(|| Access::of(path));
        let file = temporary(if access.is_some() { 0o600 } else { 0o666 })
            .tempfile_in(folder_of(path))
            .map_err(|error| cannot_write(error, folder_of(path), path))?;
        if let Some(access) = access {
            access.apply(file.as_file());
        }
        Ok(Self {
            file,
            path: path.to_owned(),
            overwrite,
            progress: progress.clone(),
            #[cfg(feature = "remote")]
            object: None,
        })
    }

    /// The file to write to.
    pub fn file(&self) -> &File {
        self.file.as_file()
    }

    /// Where the file is until it is committed.
    pub(crate) fn temporary_path(&self) -> &Path {
        self.file.path()
    }

    /// Waits for the bytes to reach the disk, and gives the file its name, unless its progress has been cancelled by then.
    pub(crate) fn finish(self) -> Result<()> {
        #[cfg(feature = "remote")]
        if let Some(object) = self.object {
            self.progress.scope(|| send_file(self.file.as_file(), object.sink())).in_file(&self.path)?;
            return object.commit(&self.progress);
        }
        self.file().sync_all().in_file(&self.path)?;
        self.progress.advance(0)?;
        let named = if self.overwrite {
            self.file.persist(&self.path)
        } else {
            self.file.persist_noclobber(&self.path)
        };
        if let Err(failure) = named {
            return Err(match failure.error.kind() {
                io::ErrorKind::AlreadyExists => exists_already().in_file(&self.path),
                _ => Error::from(failure.error).in_file(&self.path),
            });
        }
        sync_folder(folder_of(&self.path));
        Ok(())
    }
}

pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Temporary names that get this mode, less the umask.
pub(super) fn temporary(_mode: u32) -> Builder<'static, 'static> {
    let mut builder = Builder::new();
    builder.prefix(WORK_FILE_PREFIX).suffix(WORK_FILE_SUFFIX);
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(_mode));
    builder
}

/// The tempfile crate adds the temporary name to its errors, which would only confuse. This leaves it out.
pub(super) fn cannot_write(error: io::Error, folder: &Path, path: &Path) -> Error {
    let reason = match error.kind() {
        io::ErrorKind::NotFound => "there is no such folder".to_owned(),
        kind => kind.to_string(),
    };
    let cause = format!("cannot write in {}: {reason}", folder.display());
    Error::new(ErrorKind::Io(error.kind()), cause).in_file(path)
}

pub(crate) fn exists_already() -> Error {
    Error::new(ErrorKind::Io(io::ErrorKind::AlreadyExists), "it exists already").with_hint(Hint::Overwrite)
}

/// Fails if something is in the way of a new file.
pub(crate) fn check_vacant(path: &Path, overwrite: bool) -> Result<()> {
    // `/dev/stdout` is such a link, and a rename would replace the link itself.
    if path.read_link().is_ok_and(|target| target.starts_with("/proc/self/fd")) {
        let cause = "it is a link to an open stream; the command takes `-` for standard output";
        return Err(Error::new(ErrorKind::BadArgument, cause).in_file(path));
    }
    if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
        return Err(Error::new(ErrorKind::BadArgument, "it exists and is not a regular file").in_file(path));
    }
    if !overwrite && path.symlink_metadata().is_ok() {
        return Err(exists_already().in_file(path));
    }
    Ok(())
}

/// Waits for a folder's names to reach the disk, so that the user may then delete the source. Not every system can.
pub(crate) fn sync_folder(path: &Path) {
    if let Ok(folder) = File::open(path) {
        let _ = folder.sync_all();
    }
}
