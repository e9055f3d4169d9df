//! The list of what a packed folder holds. Each folder has its own, so a subfolder can be moved or checked alone.
//!
//! It is one line, so that no tool's treatment of line ends can alter it: a tag, the version, the hash of the JSON,
//! and the JSON. `docs/packed-folders.md` describes the fields.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_128;

use crate::error::InFile;
use crate::formats::safetensors::diagnose;
use crate::formats::store::Store;
pub(crate) use crate::io::tree::MANIFEST;
use crate::io::{is_contained, packed_name};
use crate::{Error, ErrorKind, Result};

const TAG: &str = "weightpack-manifest";
const VERSION: &str = "1";
const MAX_LEN: u64 = 256 << 20;

#[derive(Debug, Default)]
pub(crate) struct Manifest {
    /// The permissions of the source folder, if it had any.
    pub(crate) mode: Option<u32>,
    /// By the names that they have in the packed folder.
    pub(crate) entries: BTreeMap<OsString, Entry>,
    /// The archives, in this folder or below, that the others are differences from.
    pub(crate) base: Vec<PathBuf>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub(crate) enum Entry {
    Archive(FileEntry),
    Copy(FileEntry),
    Hct(FileEntry),
    /// A link that could not be followed.
    Link {
        target: Name,
    },
    /// The hash is the one at the start of that folder's own manifest.
    Folder {
        hash: Hash,
    },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct FileEntry {
    #[serde(flatten)]
    pub(crate) digest: Digest,
    /// The permissions of the source file, if it had any.
    pub(crate) mode: Option<u32>,
}

/// What identifies a file: an archive's source length and source hash, or another file's size and XXH3-128.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Digest {
    pub(crate) size: u64,
    pub(crate) hash: Hash,
}

impl Digest {
    /// That of an archive, which its header holds.
    pub(crate) fn of_archive(store: &Store<'_>) -> Option<Self> {
        store.index.as_ref().map(|index| Self { size: index.source_len, hash: Hash(index.source_hash) })
    }
}

/// In JSON it is 32 hexadecimal digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub(crate) struct Hash(pub(crate) u128);

impl From<Hash> for String {
    fn from(hash: Hash) -> Self {
        format!("{:032x}", hash.0)
    }
}

impl TryFrom<String> for Hash {
    type Error = std::num::ParseIntError;

    fn try_from(text: String) -> std::result::Result<Self, Self::Error> {
        u128::from_str_radix(&text, 16).map(Self)
    }
}

/// A path in JSON: a string, or its bytes if it is not UTF-8.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Name {
    Text(String),
    Bytes(Vec<u8>),
}

impl Name {
    pub(crate) fn new(path: impl AsRef<OsStr>) -> Self {
        match path.as_ref().to_str() {
            Some(text) => Self::Text(text.to_owned()),
            None => Self::Bytes(path.as_ref().as_encoded_bytes().to_vec()),
        }
    }

    pub(crate) fn to_path(&self) -> PathBuf {
        match self {
            Self::Text(text) => text.into(),
            #[cfg(unix)]
            Self::Bytes(bytes) => <OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(bytes).into(),
            #[cfg(not(unix))]
            Self::Bytes(bytes) => String::from_utf8_lossy(bytes).into_owned().into(),
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Json {
    mode: Option<u32>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    base: Vec<Name>,
    entries: Vec<NamedEntry>,
}

#[derive(Serialize, Deserialize)]
struct NamedEntry {
    /// The name in the source folder.
    name: Name,
    #[serde(flatten)]
    entry: Entry,
}

/// A manifest's file, as read or about to be written.
pub(crate) struct Sealed<T> {
    pub(crate) content: T,
    pub(crate) hash: Hash,
}

impl Manifest {
    pub(crate) fn to_text(&self) -> Sealed<String> {
        let named = |(stored, entry): (&OsString, &Entry)| {
            let name = match entry {
                Entry::Archive(_) => super::names::original_name(stored),
                _ => stored,
            };
            NamedEntry { name: Name::new(name), entry: entry.clone() }
        };
        let json = Json {
            mode: self.mode,
            base: self.base.iter().map(Name::new).collect(),
            entries: self.entries.iter().map(named).collect(),
        };
        let json = serde_json::to_string(&json).expect("all its keys are strings");
        let hash = Hash(XxHash3_128::oneshot(json.as_bytes()));
        Sealed { content: format!("{TAG} {VERSION} {} {json}", String::from(hash)), hash }
    }

    pub(crate) fn read(file: &Store<'_>) -> Result<Sealed<Self>> {
        if file.file_len > MAX_LEN {
            let cause = "a manifest may have at most 256 MiB";
            return Err(Error::new(ErrorKind::OverLimit, cause).in_file(&file.name));
        }
        Self::parse(&file.read_file(0..file.file_len)?).in_file(&file.name)
    }

    fn parse(bytes: &[u8]) -> Result<Sealed<Self>> {
        let words: Vec<_> = bytes.splitn(4, |&byte| byte == b' ').collect();
        let [tag, version, stated, json] = words[..] else { return Err(damaged("it is not a manifest")) };
        let hash = Hash(XxHash3_128::oneshot(json));
        if tag != TAG.as_bytes() || stated != String::from(hash).as_bytes() {
            return Err(damaged("it fails its checksum"));
        }
        if version != VERSION.as_bytes() {
            return Err(Error::too_new(format_args!("manifest version {}", version.escape_ascii())));
        }
        let json: Json = serde_json::from_slice(json).map_err(damaged)?;
        let mut manifest = Self { mode: json.mode, ..Self::default() };
        for NamedEntry { name, entry } in json.entries {
            let name = name.to_path();
            if name.file_name() != Some(name.as_os_str()) {
                return Err(outside(&name));
            }
            let stored = if let Entry::Archive(_) = entry { packed_name(&name) } else { name };
            manifest.entries.insert(stored.into(), entry);
        }
        for name in json.base.iter().map(Name::to_path) {
            if !is_contained(&name.to_string_lossy()) {
                return Err(outside(&name));
            }
            manifest.base.push(name);
        }
        Ok(Sealed { content: manifest, hash })
    }
}

fn damaged(cause: impl fmt::Display) -> Error {
    Error::corrupt(cause).and("without this manifest the folder opens, with fewer checks")
}

fn outside(name: &Path) -> Error {
    damaged(format_args!("it names a file outside its folder: {}", name.display()))
}

/// The error for a file that a manifest lists and its folder lacks.
pub(crate) fn missing(path: &Path) -> Error {
    let cause = format_args!("it is missing, and the folder's {MANIFEST} lists it");
    Error::new(ErrorKind::Io(std::io::ErrorKind::NotFound), cause).in_file(path)
}

/// The error for a file that differs from its entry.
/// For a file that is not the archive that was listed. It says what the file is instead, such as a Git LFS pointer.
pub(crate) fn other_archive(file: &Store<'_>) -> Error {
    let start = if file.index.is_none() { file.read_start(256).ok() } else { None };
    match start.as_deref().and_then(diagnose) {
        Some(diagnosis) => changed(&file.name).and(diagnosis),
        None => changed(&file.name),
    }
}

pub(crate) fn changed(path: &Path) -> Error {
    let cause = format_args!("it has changed since the folder was packed, going by its {MANIFEST}");
    Error::new(ErrorKind::Corrupt, cause).in_file(path)
}
