//! The base model that an archive's deltas are from.

mod chain;
mod distant;
mod files;
mod folder;
mod matching;
mod memory;
mod reading;
mod search;

use std::ops::Range;
use std::ptr;

pub use chain::Chain;
pub(crate) use chain::{MAX_LINKS, open_link, places_of, relative_path, spellings};
pub(crate) use distant::{note_difference, noted_differences};
pub(crate) use files::{BaseFiles, refuse_to_overwrite_base};
pub(super) use folder::BaseFolder;
pub(super) use matching::Endings;
pub(crate) use matching::{Matcher, display_name};
pub(crate) use reading::read_content;
pub(super) use search::Search;
use weightpack_rans::filter::digest;

use crate::archive::{Entry, Link, Links};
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
#[derive(Clone, Copy)]
pub(crate) struct BaseBytes<'a> {
    pub(crate) store: &'a Store<'static>,
    pub(crate) start: u64,
    /// The base that was given for that store, which may be a difference too.
    pub(crate) base: Option<&'a Checkpoint>,
}

/// The references to a base of the chunks that hold any of these bytes of a store's content.
pub(crate) fn base_refs<'a>(
    store: &'a Store<'a>,
    range: Range<u64>,
) -> impl DoubleEndedIterator<Item = BaseRef<'a>> {
    let links = store.links();
    links
        .into_iter()
        .flat_map(move |links| links.within(&range).iter().map(move |link| BaseRef { store, links, link }))
}

/// Fails unless the base has the tensors that a store needs, and the first and last bytes needed are right. The rest
/// are checked as they are used.
pub(crate) fn check(store: &Store<'_>, base: Option<&Checkpoint>, isa: Isa) -> Result<()> {
    let all = || base_refs(store, 0..store.len());
    for base_ref in all() {
        base_ref.candidates(base)?;
    }
    for base_ref in [all().next(), all().next_back()].into_iter().flatten() {
        base_ref.read(base, isa)?;
    }
    Ok(())
}

impl<'a> BaseRef<'a> {
    pub(crate) fn len(self) -> usize {
        (self.link.range.end - self.link.range.start) as usize
    }

    /// The chunk's line in its archive's index.
    pub(crate) fn entry(self) -> &'a Entry {
        &self.store.index.as_ref().expect("only archives have links").entries[self.link.chunk as usize]
    }

    pub(crate) fn tensor_name(self) -> &'a str {
        &self.links.tensors[self.link.tensor as usize]
    }

    fn wrong_base(self, cause: impl std::fmt::Display) -> Error {
        self.links.wrong_base(cause).in_file(&self.store.name)
    }

    /// Finds the bytes in the base that was given or, with none, in the files that the archive recorded. They are not
    /// read, unless that alone tells which of several tensors is meant.
    pub(crate) fn locate(self, given: Option<&'a Checkpoint>) -> Result<BaseBytes<'a>> {
        match self.candidates(given)?[..] {
            [only] => Ok(only),
            _ => reading::read_base(self, given, Isa::best(), &mut vec![0; self.len()]),
        }
    }

    /// The places where the bytes may be, the likeliest first. There is at least one.
    ///
    /// A base that is given is never passed over for a whole model that the archive recorded, or a wrong one would seem
    /// right. But it may be meant for a later link of the chain, so recorded differences are tried too.
    pub(crate) fn candidates(self, given: Option<&'a Checkpoint>) -> Result<Vec<BaseBytes<'a>>> {
        let mut found = Vec::<BaseBytes<'a>>::new();
        let mut unusable = None;
        let mut searched = Vec::new();
        let mut add = |part: &'a Checkpoint, base: Option<&'a Checkpoint>| {
            searched.push(part);
            let Some(tensor) = part.find(self.tensor_name()) else { return };
            let is_known = |other: &BaseBytes<'_>| {
                ptr::eq(other.store, &*tensor.store)
                    || (other.store.place.is_some() && other.store.place == tensor.store.place)
            };
            if !self.fits(tensor) || found.iter().any(is_known) {
                return;
            }
            match check_usable(tensor) {
                Ok(()) => {
                    let start = tensor.entry.range.start + self.link.offset;
                    found.push(BaseBytes { store: &tensor.store, start, base });
                }
                Err(error) => unusable = Some(error),
            }
        };
        match given {
            Some(given) => {
                for part in given.parts_for_reading(self.store, &self.links.name)? {
                    add(part, given.base.as_deref());
                }
                for part in chain::recorded(self.store).unwrap_or_default() {
                    if part.stores().any(|store| store.links().is_some()) {
                        add(part, Some(given));
                    }
                }
            }
            None => chain::recorded(self.store)?.iter().for_each(|part| add(part, None)),
        }
        if !found.is_empty() {
            return Ok(found);
        }
        if let Some(error) = unusable {
            return Err(error);
        }
        for &part in &searched {
            if let Some(bytes) = search::find(part, self)? {
                return Ok(vec![bytes]);
            }
        }
        Err(self.wrong_base(format_args!(
            "and {} is another: it lacks that model's tensor \"{}\"",
            given.unwrap_or(searched[0]).name().display(),
            self.tensor_name()
        )))
    }

    /// Fails unless this is the digest of the right bytes.
    pub(crate) fn confirm(self, digest: u64) -> Result<()> {
        if digest == self.link.digest { Ok(()) } else { Err(self.differs("the one given")) }
    }

    /// The error for a base, in these words, whose bytes are not the right ones.
    fn differs(self, base: impl std::fmt::Display) -> Error {
        self.wrong_base(format_args!("and {base} is another: its tensor \"{}\" differs", self.tensor_name()))
    }

    /// Reads the bytes from the base, and confirms them.
    pub(crate) fn read(self, given: Option<&'a Checkpoint>, isa: Isa) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.len()];
        self.read_into(given, isa, &mut bytes)?;
        Ok(bytes)
    }

    /// Whether one file has the right bytes under the recorded name.
    pub(crate) fn is_served_by(self, file: &Checkpoint, isa: Isa) -> bool {
        let Some(tensor) = file.find(self.tensor_name()).filter(|tensor| self.fits(tensor)) else {
            return false;
        };
        let bytes = BaseBytes {
            store: &tensor.store,
            start: tensor.entry.range.start + self.link.offset,
            base: None,
        };
        let mut out = vec![0; self.len()];
        check_usable(tensor).is_ok()
            && read_content(bytes, isa, &mut out).is_ok()
            && digest(isa, &out) == self.link.digest
    }

    fn fits(self, tensor: &Tensor) -> bool {
        self.link.offset.saturating_add(self.len() as u64) <= tensor.byte_len() as u64
    }

    /// As [`BaseRef::read`], into a buffer of their length.
    pub(crate) fn read_into(self, given: Option<&'a Checkpoint>, isa: Isa, out: &mut [u8]) -> Result<()> {
        reading::read_base(self, given, isa, out).map(drop)
    }
}

/// Fails unless a tensor can serve as a base, for which any run of its bytes must be readable alone.
pub(crate) fn check_usable(tensor: &Tensor) -> Result<()> {
    let cause = match tensor.entry.storage {
        Storage::Content | Storage::Blocks(_) => return Ok(()),
        Storage::Frames(_) | Storage::Hct(_) => "its file cannot be read in parts; decompress that first",
        Storage::View(_) | Storage::Unloadable(_) => {
            "it is not stored as plain rows; save the model as safetensors first"
        }
    };
    let error = Error::new(ErrorKind::WrongBase, format_args!("it cannot serve as a base, since {cause}"));
    Err(error.in_tensor(tensor.name()).in_file(tensor.file()))
}
