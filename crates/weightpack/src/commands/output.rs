//! What an output may replace.

use std::path::{Path, PathBuf};

use super::dependents::{Change, refuse_to_break_chains};
use crate::checkpoint::base::refuse_to_overwrite_base;
use crate::formats::store::Store;
use crate::io::access::Access;
use crate::io::location::Location;
#[cfg(feature = "remote")]
use crate::io::remote::ObjectOutput;
use crate::{Checkpoint, Error, ErrorKind, Hint, Options, Output, Result, Sink};

impl Output {
    /// Starts a file. Without the options' `force`, an existing one is an error, now and at the end. Their base is
    /// never replaced.
    pub fn create(path: impl AsRef<Path>, options: &Options) -> Result<Self> {
        Self::create_with(path.as_ref(), None, options)
    }

    /// The same for a file that holds what these do, and so is as private. One source gives it its very mode.
    #[doc(hidden)] // For weightpack's own crates: outside the promise of compatibility.
    pub fn create_from(path: &Path, sources: &[PathBuf], options: &Options) -> Result<Self> {
        let mut accesses =
            sources.iter().filter(|source| source.is_file()).filter_map(|source| Access::of(source));
        let access = if sources.len() == 1 { accesses.next() } else { Access::to_read_all(accesses) };
        Self::create_with(path, access, options)
    }

    /// Waits for the bytes to reach the disk, and gives the file its name, unless the options' progress has been
    /// cancelled by then. It fails in place of replacing a file that another archive is a difference from.
    pub fn commit(self) -> Result<()> {
        let change = Change { path: self.path.clone(), new_file: Some(self.temporary_path()) };
        refuse_to_break_chains([change], &Options::new().progress(&self.progress))?;
        self.finish()
    }

    /// Creates a file, has `write` fill it, and commits it. An object in a store is uploaded as it is written.
    pub fn write<T>(
        path: impl AsRef<Path>,
        options: &Options,
        write: impl FnOnce(Sink<'_>) -> Result<T>,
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
        write: impl FnOnce(Sink<'_>) -> Result<T>,
    ) -> Result<T> {
        #[cfg(feature = "remote")]
        if let Some(object) = options.progress.scope(|| ObjectOutput::begin(path, options.force))? {
            refuse_to_overwrite_base(path, options.base.as_deref())?;
            refuse_to_lose_exact_object(path, options)?;
            return options.progress.scope(|| {
                let written = write(object.sink())?;
                object.commit(&options.progress).map(|()| written)
            });
        }
        let output = Self::create_with(path, access, options)?;
        let written = write(output.file().into())?;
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
        return Err(would_lose_exact(old));
    }
    Ok(())
}

/// The same for an object in a store. What replaces it cannot be read first, so the options say whether it is lossy.
#[cfg(feature = "remote")]
pub(super) fn refuse_to_lose_exact_object(old: &Path, options: &Options) -> Result<()> {
    if !options.keep_exact || (options.bits.is_none() && options.hct_retention.is_none()) {
        return Ok(());
    }
    match Checkpoint::open(old) {
        Ok(checkpoint) if checkpoint.lossy().is_none() => Err(would_lose_exact(old)),
        _ => Ok(()),
    }
}

fn would_lose_exact(old: &Path) -> Error {
    let error = Error::new(ErrorKind::BadArgument, "it is exact, and lossy weights would replace it");
    error.with_hint(Hint::NameOutput).in_file(old)
}

pub(super) fn is_lossy(file: &Path) -> bool {
    let open = || Checkpoint::from_store(Store::open(&Location::new(file)?)?);
    open().is_ok_and(|checkpoint| checkpoint.lossy().is_some())
}
