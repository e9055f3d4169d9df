//! The base model that an archive's differences are from.

mod matching;

use std::ops::Range;
use std::path::Path;

pub(crate) use matching::{Matcher, display_name};
use weightpack_rans::filter::digest;

use crate::archive::{Link, Links};
use crate::formats::store::Store;
use crate::{Error, ErrorKind, Options, Result, Tensor};

/// Where a load finds the base.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Base {
    InOptions,
    InTargets,
}

/// A chunk that is a difference, and the store that it is in.
#[derive(Clone, Copy)]
pub(crate) struct Need<'a> {
    pub(crate) store: &'a Store<'a>,
    links: &'a Links,
    pub(crate) link: &'a Link,
}

/// What these bytes of a store need of its base.
pub(crate) fn needs<'a>(
    store: &'a Store<'a>,
    range: Range<u64>,
) -> impl DoubleEndedIterator<Item = Need<'a>> {
    let links = store.index.as_ref().and_then(|index| index.base.as_ref()).filter(|_| !range.is_empty());
    links.into_iter().flat_map(move |links| {
        let from = &links.links[links.links.partition_point(|link| link.range.end <= range.start)..];
        let reached = &from[..from.partition_point(|link| link.range.start < range.end)];
        reached.iter().map(move |link| Need { store, links, link })
    })
}

/// Fails unless the options' base has the tensors that a store needs, and its first and last bytes are right. The
/// rest are checked as they are used.
pub(crate) fn check(store: &Store<'_>, options: &Options) -> Result<()> {
    let all = || needs(store, 0..store.len());
    all().try_for_each(|need| need.locate(options).map(drop))?;
    all().next().into_iter().chain(all().next_back()).try_for_each(|need| need.read(options).map(drop))
}

/// Fails if an output is one of the base's files, or the folder that they are in.
pub(crate) fn spare(output: &Path, options: &Options) -> Result<()> {
    let Some(base) = options.base.as_ref().filter(|_| output.is_file() || output.is_dir()) else {
        return Ok(());
    };
    for file in base.stores().map(|store| &*store.name).chain([base.name()]).filter(|file| file.is_file()) {
        let (kept, cause) = match output.is_dir() {
            true => (file.with_file_name("."), "the output is the base's folder"),
            false => (file.to_owned(), "the output is the base, or part of it"),
        };
        if same_file::is_same_file(kept, output).unwrap_or(false) {
            return Err(Error::new(ErrorKind::BadArgument, cause).in_file(output));
        }
    }
    Ok(())
}

impl<'a> Need<'a> {
    pub(crate) fn len(self) -> usize {
        (self.link.range.end - self.link.range.start) as usize
    }

    pub(crate) fn tensor_name(self) -> &'a str {
        &self.links.tensors[self.link.tensor as usize]
    }

    fn refuse(self, cause: impl std::fmt::Display) -> Error {
        let cause = format_args!("it is a difference from the base model \"{}\", {cause}", self.links.name);
        Error::new(ErrorKind::WrongBase, cause).in_file(&self.store.name)
    }

    /// The store of the options' base that holds the bytes, and their start in it.
    pub(crate) fn locate(self, options: &Options) -> Result<(&Store<'static>, u64)> {
        let base = options.base.as_ref().ok_or_else(|| self.refuse("and no base was given"))?;
        let end = self.link.offset.saturating_add(self.len() as u64);
        match base.tensor(self.tensor_name()) {
            Ok(tensor) if end <= tensor.byte_len() as u64 => {
                check_fit(tensor).map(|()| (&*tensor.store, tensor.entry.range.start + self.link.offset))
            }
            _ => Err(self.refuse(format_args!(
                "and {} is another: it lacks that model's tensor \"{}\"",
                base.name().display(),
                self.tensor_name()
            ))),
        }
    }

    /// Fails unless this is the digest of the right bytes.
    pub(crate) fn confirm(self, found: u64) -> Result<()> {
        if found == self.link.digest {
            return Ok(());
        }
        Err(self.refuse(format_args!(
            "and the one given is another: its tensor \"{}\" differs",
            self.tensor_name()
        )))
    }

    pub(crate) fn read(self, options: &Options) -> Result<Vec<u8>> {
        let (store, start) = self.locate(options)?;
        let bytes = store.read(start..start + self.len() as u64)?;
        self.confirm(digest(options.isa, &bytes))?;
        Ok(bytes)
    }
}

/// Fails unless any run of the tensor's bytes can be read alone.
pub(crate) fn check_fit(tensor: &Tensor) -> Result<()> {
    let cause = match () {
        () if tensor.base().is_some() => "it is itself a difference; decompress its file first",
        () if !tensor.store.hct.is_empty() || tensor.store.frames.is_some() => {
            "its file cannot be read in parts; decompress that first"
        }
        () if tensor.view().is_some() => {
            "it is not stored as plain rows; save the model as safetensors first"
        }
        () => return Ok(()),
    };
    let error = Error::new(ErrorKind::WrongBase, format_args!("it cannot serve as a base, since {cause}"));
    Err(error.in_tensor(tensor.name()).in_file(tensor.file()))
}
