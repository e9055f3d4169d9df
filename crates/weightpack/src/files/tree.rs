//! Listing a folder, and telling its weight files from the rest.

use std::fs;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use crate::error::InFile;
use crate::safetensors::Header;
use crate::store::{Store, open_file};
use crate::{EXTENSION, Error, ErrorKind, Result};

/// An archive in a source folder is packed once more, so that unpacking gives it back as it was.
const WEIGHT_EXTENSIONS: [&str; 15] = [
    "safetensors",
    "bin",
    "pt",
    "pth",
    "ckpt",
    "gguf",
    "onnx",
    "onnx_data",
    "npy",
    "npz",
    "h5",
    "msgpack",
    "ot",
    "distcp",
    EXTENSION,
];

pub(super) enum Node {
    Folder,
    /// A regular file, or a link to one.
    File,
    /// A link that leads nowhere, or round in a circle, and what it says.
    BrokenLink(PathBuf),
}

/// All that is in a folder and below, by relative path, with links followed and parents first.
pub(super) fn walk(root: &Path) -> Result<Vec<(PathBuf, Node)>> {
    let relative = |path: &Path| path.strip_prefix(root).expect("the walk stays under its root").to_owned();
    let node = |entry: walkdir::Result<walkdir::DirEntry>| match entry {
        Ok(entry) if entry.file_type().is_dir() => Ok((relative(entry.path()), Node::Folder)),
        Ok(entry) => Ok((relative(entry.path()), Node::File)),
        Err(error) => {
            let path = error.path().unwrap_or(root).to_owned();
            let is_broken = error.loop_ancestor().is_some() || !path.exists();
            match fs::read_link(&path) {
                Ok(target) if is_broken => Ok((relative(&path), Node::BrokenLink(target))),
                _ => Err(error.into_io_error().unwrap_or_else(|| std::io::Error::other("a loop of links")))
                    .in_file(path),
            }
        }
    };
    WalkDir::new(root).min_depth(1).follow_links(true).sort_by_file_name().into_iter().map(node).collect()
}

pub(super) fn is_archive_name(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == EXTENSION)
}

/// The usual name of a file's archive.
pub(crate) fn packed_name(path: &Path) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(format!(".{EXTENSION}"));
    name.into()
}

pub(super) fn is_weights(path: &Path) -> Result<bool> {
    let by_name = path.extension().is_some_and(|found| WEIGHT_EXTENSIONS.iter().any(|known| found == *known));
    Ok(by_name || Header::read(&Store::plain(path, open_file(path)?)?).is_ok())
}

/// The archives and other weight files in a folder and below.
pub(crate) fn weight_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for (relative, node) in walk(folder)? {
        let path = folder.join(relative);
        if matches!(node, Node::File) && is_weights(&path)? {
            files.push(path);
        }
    }
    if files.is_empty() {
        return Err(Error::new(ErrorKind::BadArgument, "it holds no weight files").in_file(folder));
    }
    Ok(files)
}
