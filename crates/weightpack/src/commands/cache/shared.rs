//! The store in which newer clients keep one copy of a file for all repositories.
//!
//! A payload is `blobs/XX/HASH`, and `HASH.refs` lists the repositories' blobs that link to it. The client measures and
//! prunes only names of 64 hexadecimal digits, so a payload's archive has one too: `HASH` with all but its first two
//! digits inverted.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::layout::entries;
use super::lock::{Lock, share};
use crate::checkpoint::folder::split;
use crate::commands::swap::{Link, remove, with_ending};
use crate::error::InFile;
use crate::io::output::folder_of;
use crate::{Progress, Result};

const MARKER: &str = ".huggingface-shared-blobs";
/// What the marker holds, in the only layout that is known.
const VERSION: &str = "1\n";

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Payload {
    pub(super) path: PathBuf,
}

fn store(cache: &Path) -> Option<PathBuf> {
    let store = cache.join("blobs");
    fs::read_to_string(store.join(MARKER)).is_ok_and(|version| version == VERSION).then_some(store)
}

/// The store's subfolders.
pub(super) fn folders(cache: &Path) -> Result<Vec<PathBuf>> {
    let Some(store) = store(cache) else { return Ok(Vec::new()) };
    Ok(entries(&store)?.into_iter().filter(|folder| folder.is_dir()).collect())
}

impl Payload {
    fn at(path: PathBuf) -> Option<Self> {
        let hash = path.file_name()?.to_str()?;
        let is_hash =
            hash.len() == 64 && hash.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'));
        (is_hash && folder_of(&path).ends_with(&hash[..2])).then_some(Self { path })
    }

    /// The one that a repository's blob links to.
    pub(super) fn behind(blob: &Path, cache: &Path) -> Option<Self> {
        let payload = Self::at(Link::at(blob)?.next_name())?;
        (payload.path.ancestors().nth(2)? == store(cache)?).then_some(payload)
    }

    /// Those in a subfolder of the store that have a list of references.
    pub(super) fn all_in(folder: &Path) -> Result<Vec<Self>> {
        let lists =
            entries(folder)?.into_iter().filter(|path| path.extension().is_some_and(|found| found == "refs"));
        Ok(lists.filter_map(|list| Self::at(list.with_extension(""))).collect())
    }

    /// The archive of a plain payload, or the reverse.
    pub(super) fn other_form(&self) -> Self {
        let hash = split(&self.path).1.to_string_lossy();
        let inverted = hash[2..].chars().filter_map(|digit| char::from_digit(15 - digit.to_digit(16)?, 16));
        Self { path: self.path.with_file_name(String::from_iter(hash[..2].chars().chain(inverted))) }
    }

    pub(super) fn lock(&self, progress: &Progress) -> Result<Lock> {
        Lock::take(&with_ending(&self.path, ".lock"), progress)
    }

    fn references(&self) -> PathBuf {
        with_ending(&self.path, ".refs")
    }

    /// Lists a blob, by its path in the cache, before that links here. The lock must be held.
    pub(super) fn add_reference(&self, blob: &str) -> Result<()> {
        let path = self.references();
        if fs::read_to_string(&path).is_ok_and(|list| list.lines().any(|line| line == blob)) {
            return Ok(());
        }
        let append = || {
            let mut file = File::options().append(true).create(true).open(&path)?;
            share(&file);
            file.write_all(format!("{blob}\n").as_bytes())?;
            file.sync_all()
        };
        append().in_file(&path)
    }

    /// Removes it unless a blob may link to it, and tells whether it is gone. The lock must be held.
    pub(super) fn remove_if_unused(&self, cache: &Path) -> Result<bool> {
        let Ok(list) = fs::read_to_string(self.references()) else { return Ok(!self.path.exists()) };
        for blob in list.lines().map(|line| cache.join(line)) {
            let is_unknown =
                blob.symlink_metadata().is_err_and(|error| error.kind() != io::ErrorKind::NotFound);
            if is_unknown || Self::behind(&blob, cache).as_ref() == Some(self) {
                return Ok(false);
            }
        }
        remove(&self.path)?;
        remove(&self.references())?;
        Ok(true)
    }
}
