//! What an output may replace.

use std::fs::File;
use std::path::Path;

use crate::checkpoint::base::refuse_to_overwrite_base;
use crate::formats::store::Store;
use crate::io::access::Access;
use crate::io::location::Location;
use crate::{Checkpoint, Error, ErrorKind, Hint, Options, Output, Result};

impl Output {
    /// Starts a file. Without the options' `force`, an existing one is an error, now and at the end. Their base is
    /// never replaced.
    pub fn create(path: impl AsRef<Path>, options: &Options) -> Result<Self> {
        Self::create_with(path.as_ref(), None, options)
    }

    /// Creates a file, has `write` fill it, and commits it.
    pub fn write<T>(
        path: impl AsRef<Path>,
        options: &Options,
        write: impl FnOnce(&File) -> Result<T>,
    ) -> Result<T> {
        Self::write_with(path.as_ref(), None, options, write)
    }

    fn create_with(path: &Path, access: Option<Access>, options: &Options) -> Result<Self> {
        refuse_to_overwrite_base(path, options.base.as_deref())?;
        Self::begin(path, options.force, access, &options.progress)
    }

    pub(super) fn write_with<T>(
        path: &Path,
        access: Option<Access>,
        options: &Options,
        write: impl FnOnce(&File) -> Result<T>,
    ) -> Result<T> {
        let output = Self::create_with(path, access, options)?;
        let written = write(output.file())?;
        refuse_to_lose_exact(output.temporary_path(), path, options)?;
        output.commit()?;
        Ok(written)
    }
}

pub(super) fn would_touch_source(output: &Path, how: &str) -> Error {
    Error::new(ErrorKind::BadArgument, format_args!("the output {how}")).in_file(output)
}

/// Fails if the options keep exact files, and `old` is one that the lossy file `new` is about to replace.
pub(super) fn refuse_to_lose_exact(new: &Path, old: &Path, options: &Options) -> Result<()> {
    if options.keep_exact && old.is_file() && is_lossy(new) && !is_lossy(old) {
        let error = Error::new(ErrorKind::BadArgument, "it is exact, and lossy weights would replace it");
        return Err(error.with_hint(Hint::NameOutput).in_file(old));
    }
    Ok(())
}

pub(super) fn is_lossy(file: &Path) -> bool {
    let open = || Checkpoint::from_store(Store::open(&Location::new(file)?)?);
    open().is_ok_and(|checkpoint| checkpoint.lossy().is_some())
}
