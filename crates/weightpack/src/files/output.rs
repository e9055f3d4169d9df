//! Writing files and folders so that nothing unfinished ever has the final name.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use tempfile::{Builder, NamedTempFile, TempDir};

use crate::error::InFile;
use crate::{Error, ErrorKind, Options, Result, base};

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Temporary names that get the usual permissions, less the umask.
fn temporary(_mode: u32) -> Builder<'static, 'static> {
    let mut builder = Builder::new();
    builder.prefix(".weightpack-").suffix(".partial");
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(_mode));
    builder
}

/// The library adds the temporary name to its errors, which would only confuse.
fn without_name(error: io::Error, path: &Path) -> Error {
    let cause = format!("cannot write in {}: {}", folder_of(path).display(), error.kind());
    Error::new(ErrorKind::Io(error.kind()), cause).in_file(path)
}

fn exists_error(path: &Path) -> Error {
    Error::new(ErrorKind::Io(io::ErrorKind::AlreadyExists), "it exists already; use --force to replace it")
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
fn inherit_permissions(old: &Path, new: &Path) -> Result<()> {
    fs::metadata(old).map_or(Ok(()), |found| fs::set_permissions(new, found.permissions()).in_file(old))
}

/// A file that gets its name only when it is complete. Dropped before that, it leaves nothing.
#[derive(Debug)]
pub struct Output {
    file: NamedTempFile,
    path: PathBuf,
    force: bool,
}

impl Output {
    /// Starts a file. Without `force`, an existing one is an error, now and at the end.
    pub fn create(path: impl AsRef<Path>, force: bool) -> Result<Self> {
        let path = path.as_ref();
        check_vacant(path, force)?;
        let file =
            temporary(0o666).tempfile_in(folder_of(path)).map_err(|error| without_name(error, path))?;
        inherit_permissions(path, file.path())?;
        Ok(Self { file, path: path.to_owned(), force })
    }

    /// The same with the options' `force`. Their base is never replaced.
    pub fn create_with(path: impl AsRef<Path>, options: &Options) -> Result<Self> {
        base::spare(path.as_ref(), options)?;
        Self::create(path, options.force)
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
        named.map(drop).map_err(|failure| match failure.error.kind() {
            io::ErrorKind::AlreadyExists => exists_error(&self.path),
            _ => Error::from(failure.error).in_file(&self.path),
        })
    }
}

/// The same for a folder. If it exists already, its files of the same names are replaced and the others stay.
pub(super) struct OutputFolder {
    staging: TempDir,
    path: PathBuf,
}

impl OutputFolder {
    pub(super) fn create(path: &Path, force: bool) -> Result<Self> {
        let parent = match fs::read_dir(path) {
            Ok(mut entries) => {
                (force || entries.next().is_none()).then_some(path).ok_or_else(|| exists_error(path))?
            }
            Err(error) if path.symlink_metadata().is_ok() => return Err(error).in_file(path),
            Err(_) => folder_of(path),
        };
        let staging = temporary(0o777).tempdir_in(parent).map_err(|error| without_name(error, path))?;
        Ok(Self { staging, path: path.to_owned() })
    }

    pub(super) fn staging(&self) -> &Path {
        self.staging.path()
    }

    pub(super) fn commit(self) -> Result<()> {
        merge(self.staging.path(), &self.path)
    }
}

fn merge(from: &Path, to: &Path) -> Result<()> {
    let kind = from.symlink_metadata().in_file(to)?;
    if kind.is_dir() && to.is_dir() {
        let names: Vec<_> = fs::read_dir(from).and_then(Iterator::collect).in_file(to)?;
        return names.iter().try_for_each(|entry| merge(&entry.path(), &to.join(entry.file_name())));
    }
    if kind.is_file() {
        inherit_permissions(to, from)?;
    }
    fs::rename(from, to).in_file(to)
}

pub(super) fn write_at(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    #[cfg(unix)]
    return std::os::unix::fs::FileExt::write_all_at(file, bytes, offset);
    #[cfg(windows)]
    {
        let mut done = 0;
        while done < bytes.len() {
            done += std::os::windows::fs::FileExt::seek_write(file, &bytes[done..], offset + done as u64)?;
        }
        Ok(())
    }
}
