//! Turning a file into another, without ever touching the source.

use std::fs::File;
use std::path::{Path, PathBuf};

use super::folder;
use super::output::Output;
use crate::error::InFile;
use crate::formats::store::Store;
use crate::io::location::Location;
use crate::io::{packed_name, write_at};
use crate::load::unpack::Unpacker;
use crate::pack::{copy_store, pack_store};
use crate::{Address, Error, ErrorKind, Options, Report, Result};

#[derive(Clone, Copy)]
pub(crate) enum Action<'a> {
    Pack,
    Unpack(&'a Unpacker<'a>),
    Copy,
    Other(&'a dyn Conversion),
}

/// An action that another module defines. It tells the progress what to expect as it goes.
pub(crate) trait Conversion {
    fn rename(&self, path: &Path) -> PathBuf;
    fn run(&self, source: &Location, output: &File, name: &Path, options: &Options) -> Result<Report>;
}

impl Action<'_> {
    pub(super) fn rename(self, path: &Path) -> PathBuf {
        match self {
            Self::Pack => packed_name(path),
            Self::Unpack(_) => path.with_extension(""),
            Self::Copy => path.to_owned(),
            Self::Other(conversion) => conversion.rename(path),
        }
    }

    pub(super) fn open(self, source: &Location) -> Result<Store<'static>> {
        if let Self::Unpack(_) = self { Store::open(source) } else { Store::open_plain(source) }
    }

    /// The bytes that the file will count for in the progress. An archive that does not open fails here.
    pub(super) fn measure(self, source: &Location) -> Result<u64> {
        match self {
            Self::Unpack(unpacker) => unpacker.measure(&self.open(source)?),
            Self::Other(_) => Ok(0),
            _ => Ok(self.open(source)?.len()),
        }
    }

    /// `store` is the source as [`Action::open`] gives it, and `name` is what the output will be called.
    pub(super) fn run(
        self,
        source: &Location,
        store: &Store<'_>,
        output: &File,
        name: &Path,
        options: &Options,
    ) -> Result<Report> {
        let report = match self {
            Self::Pack => pack_store(store, None, output, name, options),
            Self::Other(conversion) => conversion.run(source, output, name, options),
            Self::Copy => copy_store(store, output, name, options),
            Self::Unpack(unpacker) => {
                unpacker.unpack(store, |offset, bytes| write_at(output, offset, bytes).in_file(name))
            }
        }?;
        store.check_unchanged().map(|()| report)
    }
}

pub(super) fn would_touch_source(output: &Path, how: &str) -> Error {
    Error::new(ErrorKind::BadArgument, format_args!("the output {how}")).in_file(output)
}

/// `alone` applies if the source is a file, and `in_folder` chooses for each file of a folder.
pub(crate) fn convert<'a>(
    source: &Path,
    output: &Path,
    alone: Action<'a>,
    in_folder: impl Fn(&Location) -> Result<Action<'a>>,
    options: &Options,
) -> Result<Report> {
    Address::new(output).local()?;
    let source = &Location::new(source)?;
    if source.is_folder()? {
        return folder::convert(source, output, in_folder, options);
    }
    options.progress.expect(alone.measure(source)?);
    if output.is_file() && same_file::is_same_file(&source.name, output).unwrap_or(false) {
        return Err(would_touch_source(output, "is the source"));
    }
    let file = Output::create(output, options)?;
    let report = alone.run(source, &alone.open(source)?, file.file(), output, options)?;
    file.commit()?;
    Ok(report)
}
