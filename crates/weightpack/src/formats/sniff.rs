//! Telling a file's format from its first bytes.

use super::frames::Frames;
use super::listing::{Listing, Purpose};
use super::naming::FileKind;
use super::safetensors::{RawHeader, starts_with_header};
use super::store::Store;
use super::{gguf, hct, npy, npz, onnx, tar, torch, zip};
use crate::error::InFile;
use crate::{Error, ErrorKind, Result, archive};

/// How many of a file's bytes a container is recognised by.
pub(super) const MAGIC_LEN: u64 = tar::MAGIC_AT.end as u64;
/// All the others are recognised by this many.
const SHORT_MAGIC_LEN: u64 = 10;

/// The parser of a format that holds tensors as byte ranges. A new one needs its own file, and a line here.
const CONTAINERS: &[Container] = &[
    // A tar file starts with a name, which may spell another format's magic number.
    Container {
        kind: FileKind { what: "a tar file", extensions: &["tar"] },
        recognise: tar::recognise,
        list: tar::list,
    },
    Container {
        kind: FileKind {
            what: "a zip file, such as a PyTorch checkpoint",
            extensions: &["pt", "pth", "bin", "ckpt", "pkl", "tar", "ot", "distcp", "npz", "zip"],
        },
        recognise: |start| start.starts_with(&zip::MAGIC),
        list: list_zip,
    },
    Container {
        kind: FileKind { what: "a GGUF file", extensions: &["gguf"] },
        recognise: |start| start.starts_with(&gguf::MAGIC),
        list: |store, _| gguf::list(store).map(Some),
    },
    Container {
        kind: FileKind { what: "a NumPy array", extensions: &["npy"] },
        recognise: |start| start.starts_with(npy::MAGIC),
        list: |store, _| npy::list(store).map(Some),
    },
    Container {
        kind: FileKind { what: "a PyTorch file", extensions: &["pt", "pth", "bin", "ckpt", "pkl", "tar"] },
        recognise: torch::legacy::recognise,
        list: |store, _| torch::legacy::list(store).map(Some),
    },
    Container {
        kind: FileKind { what: "an ONNX model", extensions: &["onnx"] },
        recognise: onnx::recognise,
        list: |store, _| onnx::list(store).map(Some),
    },
];

pub(crate) struct Container {
    pub(super) kind: FileKind,
    recognise: fn(&[u8]) -> bool,
    /// Gives `None` if the file proves to be no checkpoint, as a zip file may.
    list: fn(&Store<'_>, Purpose) -> Result<Option<Listing>>,
}

impl Container {
    /// The one that a file is, going by its first bytes.
    pub(super) fn recognising(start: &[u8]) -> Option<&'static Self> {
        CONTAINERS.iter().find(|container| (container.recognise)(start))
    }

    /// Gives `None` if the file proves to be no checkpoint.
    pub(super) fn try_list(&self, store: &Store<'_>, purpose: Purpose) -> Result<Option<Listing>> {
        let mut listing = (self.list)(store, purpose).in_file(&store.name)?;
        if let Some(listing) = &mut listing {
            listing.sort_and_make_names_unique();
        }
        Ok(listing)
    }

    pub(super) fn list(&self, store: &Store<'_>, purpose: Purpose) -> Result<Listing> {
        self.try_list(store, purpose)?.ok_or_else(|| {
            let cause = format_args!("it is {}, and no weights were found in it", self.kind.what);
            Error::new(ErrorKind::WrongFormat, cause).in_file(&store.name)
        })
    }
}

/// The bytes that a file of this length is recognised by. `read_start` gives so many of its first bytes. In an archive
/// those may reach weights that need a base, and fewer must then do.
pub(super) fn read_magic(
    file_len: u64,
    mut read_start: impl FnMut(u64) -> Result<Vec<u8>>,
) -> Result<Vec<u8>> {
    for len in [MAGIC_LEN, SHORT_MAGIC_LEN] {
        match read_start(len.min(file_len)) {
            Err(error) if error.kind() == ErrorKind::WrongBase => {}
            start => return start,
        }
    }
    Ok(Vec::new())
}

/// What a file is, going by its first bytes alone.
pub(super) fn kind_of(start: &[u8]) -> Option<FileKind> {
    if start.starts_with(&archive::MAGIC) {
        Some(FileKind::ARCHIVE)
    } else if starts_with_header(start) {
        Some(FileKind::SAFETENSORS)
    } else {
        Container::recognising(start).map(|container| container.kind)
    }
}

fn list_zip(store: &Store<'_>, purpose: Purpose) -> Result<Option<Listing>> {
    let last = zip::read(store, store.len())?;
    if last.origin > 0 {
        return torch::list_joined(store, last, purpose).map(Some);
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
    if let Some(container) = Container::recognising(&read_magic(store.len(), |len| store.read_start(len))?) {
        return Ok(Format::Container(container));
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
