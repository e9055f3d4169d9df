//! Telling a folder's weight files from the rest.

use std::path::Path;

use crate::formats::safetensors::Header;
use crate::formats::store::Store;
use crate::io::location::Location;
use crate::io::tree::{Node, Tree};
use crate::{EXTENSION, Error, ErrorKind, Result};

/// An archive in a source folder is packed once more, so that unpacking gives it back as it was.
const WEIGHT_EXTENSIONS: &str =
    "safetensors bin pt pth ckpt gguf onnx onnx_data npy npz h5 msgpack ot distcp wpk";

pub(super) fn is_archive_name(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == EXTENSION)
}

pub(super) fn is_weights(file: &Location) -> Result<bool> {
    let by_name =
        file.name.extension().is_some_and(|found| WEIGHT_EXTENSIONS.split(' ').any(|known| found == known));
    Ok(by_name || Header::read(&Store::open_plain(file)?).is_ok())
}

/// The archives and other weight files in a folder and below.
pub(crate) fn weight_files(folder: &Location) -> Result<Vec<Location>> {
    let mut files = Vec::new();
    for (relative, node) in Tree::new(folder.clone())?.nodes()? {
        let file = folder.join(relative);
        if matches!(node, Node::File) && is_weights(&file)? {
            files.push(file);
        }
    }
    if files.is_empty() {
        return Err(Error::new(ErrorKind::BadArgument, "it holds no weight files").in_file(&folder.name));
    }
    Ok(files)
}
