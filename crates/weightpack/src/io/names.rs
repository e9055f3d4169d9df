//! Rules for the names of files.

use std::path::{Component, Path, PathBuf};

use crate::EXTENSION;

/// In a hub cache without links, an empty file below this folder of a repository marks each archive that packing made,
/// so that it is not taken for one of the repository's own files. The path below it is as below `snapshots`.
pub(crate) const HUB_CACHE_MARKS: &str = ".weightpack";

/// Whether a name from a shard index or a server stays within its folder.
pub(crate) fn is_contained(name: &str) -> bool {
    Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

/// The usual name of a file's archive.
pub(crate) fn packed_name(path: &Path) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(format!(".{EXTENSION}"));
    name.into()
}

/// A relative path without its `.` parts and doubled slashes, so that each file has one spelling.
pub(crate) fn without_dots(path: &Path) -> PathBuf {
    path.components().filter(|part| *part != Component::CurDir).collect()
}
