//! Reading the cache that `huggingface_hub` keeps. Nothing is ever written to it.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use serde::Deserialize;
use walkdir::WalkDir;

use super::repository::{Repository, Snapshot, is_plain_name};
use super::settings;
use crate::io::names::{HUB_CACHE_MARKS, is_contained, packed_name};

/// One repository's folder in the cache. It need not exist.
pub(super) struct Cache(PathBuf);

/// The list of a commit's files, which newer clients keep.
#[derive(Deserialize)]
struct Tree {
    files: BTreeMap<String, TreeEntry>,
}

#[derive(Deserialize)]
struct TreeEntry {
    size: u64,
}

impl Cache {
    pub(super) fn of(Repository { kind, owner, name, .. }: &Repository) -> Option<Self> {
        Some(Self(settings::cache()?.join(format!("{kind}--{owner}--{name}"))))
    }

    /// A file of this commit, if it is here and has the size that is expected.
    pub(super) fn file(&self, commit: &str, path: &str, size: Option<u64>) -> Option<PathBuf> {
        let file = self.0.join("snapshots").join(commit).join(path);
        let found = fs::metadata(&file).ok()?;
        (found.is_file() && size.is_none_or(|size| size == found.len())).then_some(file)
    }

    /// The archive by which `weightpack cache compress` has replaced a file of this commit. A repository's own archive
    /// links to a blob with a plain name or, where there are no links, has no mark.
    pub(super) fn packed_file(&self, commit: &str, path: &str) -> Option<PathBuf> {
        let file = self.0.join("snapshots").join(commit).join(path);
        let archive = packed_name(&file);
        let was_packed_here = match fs::read_link(&archive) {
            Ok(blob) => blob.extension() == archive.extension(),
            Err(_) => self.0.join(HUB_CACHE_MARKS).join(commit).join(path).exists(),
        };
        (was_packed_here && archive.is_file() && !file.exists()).then_some(archive)
    }

    /// What a revision was when it was last fetched. Where the cache has the list of its files, those that were
    /// never fetched are listed too, so that reading them fails and the model is not silently incomplete.
    pub(super) fn snapshot(&self, revision: &str) -> Option<Snapshot> {
        if !is_contained(revision) {
            return None;
        }
        let commit = match fs::read_to_string(self.0.join("refs").join(revision)) {
            Ok(commit) => commit.trim().to_owned(),
            Err(_) => revision.to_owned(),
        };
        let folder = self.0.join("snapshots").join(&commit);
        if !is_plain_name(&commit) || !folder.is_dir() {
            return None;
        }
        if let Ok(json) = fs::read(self.0.join("trees").join(format!("{commit}.json")))
            && let Ok(Tree { files }) = serde_json::from_slice(&json)
        {
            let files = files.into_iter().map(|(path, entry)| (path, Some(entry.size))).collect();
            return Some(Snapshot { commit, files, hashes: BTreeMap::new() });
        }
        let mut files = BTreeMap::new();
        for entry in WalkDir::new(&folder) {
            let entry = entry.ok()?;
            if !entry.file_type().is_dir() {
                let path = entry.path().strip_prefix(&folder).ok()?.to_str()?;
                files.insert(path.replace(std::path::MAIN_SEPARATOR, "/"), None);
            }
        }
        Some(Snapshot { commit, files, hashes: BTreeMap::new() })
    }
}
