//! Checking the training checkpoints that the Python package saves. Each has an index of its own in place of a manifest.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::{Job, Plan};
use crate::checkpoint::shards::missing_shard;
use crate::formats::store::Store;
use crate::{Error, Result};

/// An archive's name is its kind's prefix, this many hexadecimal digits, and the suffix.
const DIGITS: usize = 32;
const SUFFIX: &str = ".safetensors.wpk";

/// Its index has the names of its archives as plain text, and ends with its own SHA-256.
struct Kind {
    index_name: &'static str,
    prefix: &'static str,
    /// Whether the names are all in the first line, after which come the user's own values.
    lists_in_first_line: bool,
}

const KINDS: [Kind; 2] = [
    Kind { index_name: "weightpack.state", prefix: "state-", lists_in_first_line: true },
    Kind { index_name: "weightpack.metadata", prefix: "share-", lists_in_first_line: false },
];

impl Kind {
    /// The names of the archives, unless the index is damaged.
    fn archives<'a>(&self, index: &'a [u8]) -> Option<Vec<&'a str>> {
        let (mut listing, digest) = index.split_last_chunk::<32>()?;
        if Sha256::digest(listing)[..] != digest[..] {
            return None;
        }
        if self.lists_in_first_line {
            listing = listing.split(|&byte| byte == b'\n').next()?;
        }
        let is_name = |text: &&[u8]| {
            let digits = text
                .strip_prefix(self.prefix.as_bytes())
                .and_then(|rest| rest.strip_suffix(SUFFIX.as_bytes()));
            digits.is_some_and(|digits| digits.iter().all(u8::is_ascii_hexdigit))
        };
        let names = listing.windows(self.prefix.len() + DIGITS + SUFFIX.len()).filter(is_name);
        names.map(|name| str::from_utf8(name).ok()).collect()
    }
}

impl Plan {
    /// Fails if a checkpoint's index is damaged, or lists an archive that is not there. Returns the checkpoints' folders,
    /// but for those that have been decompressed, since nothing is known of what a plain file should hold.
    pub(super) fn check_training_checkpoints(&self) -> Result<HashSet<PathBuf>> {
        let files: HashSet<&Path> = self.jobs.iter().map(|job| job.relative.as_path()).collect();
        let mut folders = HashSet::new();
        for Job { source, relative, .. } in self.jobs.iter().filter(|job| job.expected.is_none()) {
            let Some(kind) = KINDS.iter().find(|kind| relative.ends_with(kind.index_name)) else { continue };
            let file = Store::open_plain(source)?;
            let index = file.read_file(0..file.file_len)?;
            let Some(archives) = kind.archives(&index) else {
                return Err(Error::corrupt("it fails its checksum").in_file(&source.name));
            };
            let mut is_packed = true;
            for archive in archives.into_iter().map(|name| relative.with_file_name(name)) {
                is_packed &= files.contains(archive.as_path());
                if !files.contains(archive.as_path()) && !files.contains(&*archive.with_extension("")) {
                    let note = format!("{} lists it", source.name.display());
                    return Err(missing_shard(&self.root().join(archive)).and(note));
                }
            }
            folders.extend(relative.parent().filter(|_| is_packed).map(Path::to_owned));
        }
        Ok(folders)
    }
}
