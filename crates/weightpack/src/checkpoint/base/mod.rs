//! The base model that an archive's deltas are from.

mod matching;
mod search;

use std::ops::Range;
use std::path::Path;

pub(crate) use matching::{Matcher, display_name};
pub(super) use search::Search;
use weightpack_rans::filter::digest;

use crate::archive::{Link, Links};
use crate::formats::Storage;
use crate::formats::store::Store;
use crate::{Checkpoint, Error, ErrorKind, Isa, Result, Tensor};

/// A chunk's reference to the bytes of the base that it is a delta from.
#[derive(Clone, Copy)]
pub(crate) struct BaseRef<'a> {
    /// The archive that has the chunk.
    pub(crate) store: &'a Store<'a>,
    links: &'a Links,
    pub(crate) link: &'a Link,
}

/// Where the bytes of a [`BaseRef`] are.
pub(crate) struct BaseBytes<'a> {
    pub(crate) store: &'a Store<'static>,
    pub(crate) start: u64,
}

/// The references to a base of the chunks that hold any of these bytes of a store's content.
pub(crate) fn base_refs<'a>(
    store: &'a Store<'a>,
    range: Range<u64>,
) -> impl DoubleEndedIterator<Item = BaseRef<'a>> {
    let links = store.index.as_ref().and_then(|index| index.base.as_ref());
    links
        .into_iter()
        .flat_map(move |links| links.within(&range).iter().map(move |link| BaseRef { store, links, link }))
}

/// Fails unless the base has the tensors that a store needs, and the first and last bytes needed are right. The rest
/// are checked as they are used.
pub(crate) fn check(store: &Store<'_>, base: Option<&Checkpoint>, isa: Isa) -> Result<()> {
    let all = || base_refs(store, 0..store.len());
    for base_ref in all() {
        base_ref.locate(base)?;
    }
    for base_ref in [all().next(), all().next_back()].into_iter().flatten() {
        base_ref.read(base, isa)?;
    }
    Ok(())
}

/// Fails if an output is one of the base's files, or the folder that they are in.
pub(crate) fn refuse_to_overwrite_base(output: &Path, base: Option<&Checkpoint>) -> Result<()> {
    let address = crate::Address::new(output);
    if let Some(base) = base.filter(|_| address.is_in_store()) {
        let is_output = |file: &Path| file == address.name() || file.parent() == Some(address.name());
        if base.stores().any(|store| is_output(&store.name)) {
            return Err(
                Error::new(ErrorKind::BadArgument, "the output is the base, or part of it").in_file(output)
            );
        }
    }
    let Some(base) = base.filter(|_| output.is_file() || output.is_dir()) else {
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

impl<'a> BaseRef<'a> {
    pub(crate) fn len(self) -> usize {
        (self.link.range.end - self.link.range.start) as usize
    }

    pub(crate) fn tensor_name(self) -> &'a str {
        &self.links.tensors[self.link.tensor as usize]
    }

    fn wrong_base(self, cause: impl std::fmt::Display) -> Error {
        self.links.wrong_base(cause).in_file(&self.store.name)
    }

    /// Finds the bytes in the base. They are not read, unless their tensor's name is unknown there.
    pub(crate) fn locate(self, base: Option<&Checkpoint>) -> Result<BaseBytes<'_>> {
        let base = base.ok_or_else(|| self.links.missing().in_file(&self.store.name))?;
        let end = self.link.offset.saturating_add(self.len() as u64);
        match base.tensor(self.tensor_name()) {
            Ok(tensor) if end <= tensor.byte_len() as u64 => {
                check_usable(tensor)?;
                Ok(BaseBytes { store: &tensor.store, start: tensor.entry.range.start + self.link.offset })
            }
            _ => search::find(base, self)?.ok_or_else(|| {
                self.wrong_base(format_args!(
                    "and {} is another: it lacks that model's tensor \"{}\"",
                    base.name().display(),
                    self.tensor_name()
                ))
            }),
        }
    }

    /// Fails unless this is the digest of the right bytes.
    pub(crate) fn confirm(self, digest: u64) -> Result<()> {
        if digest == self.link.digest {
            return Ok(());
        }
        Err(self.wrong_base(format_args!(
            "and the one given is another: its tensor \"{}\" differs",
            self.tensor_name()
        )))
    }

    /// Reads the bytes from the base, and confirms them.
    pub(crate) fn read(self, base: Option<&Checkpoint>, isa: Isa) -> Result<Vec<u8>> {
        let BaseBytes { store, start } = self.locate(base)?;
        let bytes = store.read(start..start + self.len() as u64)?;
        self.confirm(digest(isa, &bytes))?;
        Ok(bytes)
    }
}

/// Fails unless a tensor can serve as a base, for which any run of its bytes must be readable alone.
pub(crate) fn check_usable(tensor: &Tensor) -> Result<()> {
    let cause = match tensor.entry.storage {
        Storage::Content | Storage::Blocks(_) if tensor.base().is_none() => return Ok(()),
        Storage::Content | Storage::Blocks(_) => "it is itself a difference; decompress its file first",
        Storage::Frames(_) | Storage::Hct(_) => "its file cannot be read in parts; decompress that first",
        Storage::View(_) | Storage::Unloadable(_) => {
            "it is not stored as plain rows; save the model as safetensors first"
        }
    };
    let error = Error::new(ErrorKind::WrongBase, format_args!("it cannot serve as a base, since {cause}"));
    Err(error.in_tensor(tensor.name()).in_file(tensor.file()))
}
