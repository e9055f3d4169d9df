//! Telling a file's format from its first bytes.

use super::frames::Frames;
use super::listing::Listing;
use super::safetensors::{self, RawHeader};
use super::store::Store;
use super::{gguf, hct, npy, npz, onnx, torch, zip};
use crate::error::InFile;
use crate::{Error, ErrorKind, Result};

/// How many of a file's bytes a container is recognised by.
const MAGIC_LEN: u64 = 8;

/// The parser of a format that holds tensors as byte ranges. A new one needs its own file, and a line here.
const CONTAINERS: &[Container] = &[
    Container { recognise: |start| start.starts_with(&zip::MAGIC), list: list_zip },
    Container {
        recognise: |start| start.starts_with(&gguf::MAGIC),
        list: |store| gguf::list(store).map(Some),
    },
    Container { recognise: |start| start.starts_with(npy::MAGIC), list: |store| npy::list(store).map(Some) },
    Container { recognise: torch::legacy::recognise, list: |store| torch::legacy::list(store).map(Some) },
    Container { recognise: onnx::recognise, list: |store| onnx::list(store).map(Some) },
];

pub(crate) struct Container {
    recognise: fn(&[u8]) -> bool,
    /// Gives `None` if the file proves to be no checkpoint, as a zip file may.
    list: fn(&Store<'_>) -> Result<Option<Listing>>,
}

impl Container {
    pub(super) fn list(&self, store: &Store<'_>) -> Result<Listing> {
        let Some(mut listing) = (self.list)(store).in_file(&store.name)? else {
            return Err(safetensors::refusal(store));
        };
        listing.sort_and_make_names_unique();
        Ok(listing)
    }
}

fn list_zip(store: &Store<'_>) -> Result<Option<Listing>> {
    let last = zip::read(store, store.len())?;
    if last.origin > 0 {
        return torch::list_joined(store, last).map(Some);
    }
    match torch::list(store, &last.members)? {
        Some(listing) => Ok(Some(listing)),
        None => npz::list(store, &last.members),
    }
}

/// What a file's content is. An archive counts as the file that it holds.
pub(crate) enum Format {
    Safetensors(RawHeader),
    /// A safetensors header that gives some tensors an HCT dtype.
    HctModel(RawHeader),
    HctTensor,
    Container(&'static Container),
    /// Zstandard or LZ4 around a whole file, or a layer blob.
    Frames(Frames),
    /// None of those. The error says what it seems to be instead.
    Unknown(Error),
}

impl Format {
    pub(crate) fn is_hct(&self) -> bool {
        matches!(self, Self::HctModel(_) | Self::HctTensor)
    }
}

/// Finds a file's format. That does not show it to be sound.
pub(crate) fn sniff(store: &Store<'_>) -> Result<Format> {
    let refusal = match RawHeader::read(store) {
        Ok(header) if hct::is_model(&header) => return Ok(Format::HctModel(header)),
        Ok(header) => return Ok(Format::Safetensors(header)),
        // Wording the refusal reads on into the file, which may reach weights that need a base.
        Err(error) if error.is_about_content() || error.kind() == ErrorKind::WrongBase => error,
        Err(error) => return Err(error),
    };
    // Other readers would refuse another container under this name, so its owner should hear what it is.
    if store.name.extension().is_none_or(|extension| extension != "safetensors") {
        let start = store.read_start(MAGIC_LEN)?;
        if let Some(container) = CONTAINERS.iter().find(|container| (container.recognise)(&start)) {
            return Ok(Format::Container(container));
        }
    }
    // An HCT tensor may be wrapped in Zstandard, so it is looked for first.
    if hct::is_tensor(store)? {
        return Ok(Format::HctTensor);
    }
    Ok(match Frames::of(store)? {
        Some(frames) => Format::Frames(frames),
        None => Format::Unknown(refusal),
    })
}
