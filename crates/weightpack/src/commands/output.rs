//! Writing a file so that nothing unfinished ever has the final name.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use tempfile::{Builder, NamedTempFile};

use crate::checkpoint::base;
use crate::error::InFile;
use crate::{Address, Error, ErrorKind, Hint, Options, Result};

pub(super) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Temporary names that get the usual permissions, less the umask.
pub(super) fn temporary(_mode: u32) -> Builder<'static, 'static> {
    let mut builder = Builder::new();
    builder.prefix(".weightpack-").suffix(".partial");
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(_mode));
    builder
}

/// The library adds the temporary name to its errors, which would only confuse.
pub(super) fn without_name(error: io::Error, path: &Path) -> Error {
    let cause = format!("cannot write in {}: {}", folder_of(path).display(), error.kind());
    Error::new(ErrorKind::Io(error.kind()), cause).in_file(path)
}

pub(super) fn exists_error(path: &Path) -> Error {
    Error::new(ErrorKind::Io(io::ErrorKind::AlreadyExists), "it exists already")
        .with_hint(Hint::Overwrite)
        .in_file(path)
}

/// Fails if something is in the way of a new file.
pub(super) fn check_vacant(path: &Path, force: bool) -> Result<()> {
    match fs::metadata(path) {
        Ok(found) if !found.is_file() => {
            Err(Error::new(ErrorKind::BadArgument, "it exists and is not a regular file").in_file(path))
        }
        _ if !force && path.symlink_metadata().is_ok() => Err(exists_error(path)),
        _ => Ok(()),
    }
}

/// A replaced file's successor keeps its permissions.
pub(super) fn inherit_permissions(old: &Path, new: &Path) -> Result<()> {
    fs::metadata(old).map_or(Ok(()), |found| fs::set_permissions(new, found.permissions()).in_file(old))
}

/// Waits for a folder's names to reach the disk, so that the user may then delete the source. Not every system can.
pub(super) fn sync_folder(path: &Path) {
    let _ = File::open(path).and_then(|folder| folder.sync_all());
}

/// A file that gets its name only when it is complete. Dropped before that, it leaves nothing.
#[derive(Debug)]
pub struct Output {
    file: NamedTempFile,
    path: PathBuf,
    force: bool,
}

impl Output {
    /// Starts a file. Without the options' `force`, an existing one is an error, now and at the end. Their base is
    /// never replaced.
    pub fn create(path: impl AsRef<Path>, options: &Options) -> Result<Self> {
        let (path, force) = (path.as_ref(), options.force);
        Address::new(path).local()?;
        base::refuse_to_overwrite_base(path, options.base.as_deref())?;
        check_vacant(path, force)?;
        let file =
            temporary(0o666).tempfile_in(folder_of(path)).map_err(|error| without_name(error, path))?;
        inherit_permissions(path, file.path())?;
        Ok(Self { file, path: path.to_owned(), force })
    }

    /// The file to write to.
    pub fn file(&self) -> &File {
        self.file.as_file()
    }

    /// Waits for the bytes to reach the disk, and gives the file its name.
    pub fn commit(self) -> Result<()> {
        self.file().sync_all().in_file(&self.path)?;
        let named =
            if self.force { self.file.persist(&self.path) } else { self.file.persist_noclobber(&self.path) };
        named.map(|_| sync_folder(folder_of(&self.path))).map_err(|failure| match failure.error.kind() {
            io::ErrorKind::AlreadyExists => exists_error(&self.path),
            _ => Error::from(failure.error).in_file(&self.path),
        })
    }
}
