//! Files in HCT, a lossy format that stores a tensor as its largest DCT coefficients.
//!
//! It suits smooth data, and not language-model weights. [`Checkpoint::open`](crate::Checkpoint::open) and the
//! loaders read these files too, and give their tensors as F32.

mod decompress;
mod describe;
mod write;

use std::path::Path;

pub use decompress::{decompress, verify};
pub use describe::{FileInfo, TensorInfo, inspect};
pub use weightpack_dct::hct::ReadOptions;
pub use write::{TensorLoss, compress};

use crate::formats::sniff;
use crate::formats::store::Store;
use crate::io::location::Location;
use crate::io::tree::{Node, Tree};
use crate::load::hct::pool;
use crate::{Error, ErrorKind, Result};

/// What the name of a file of one tensor ends with.
pub const EXTENSION: &str = "hct";

/// Whether this is an HCT file, even a damaged one, or a folder with some of those and no archives.
pub fn recognise(source: impl AsRef<Path>) -> Result<bool> {
    let source = Location::new(source.as_ref())?;
    let files = files_of(&source)?;
    if source.is_folder()? && files.iter().any(|file| has_extension(&file.name, crate::EXTENSION)) {
        return Ok(false);
    }
    for file in &files {
        if is_hct(file)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// The file itself, or the files in a folder and below.
fn files_of(source: &Location) -> Result<Vec<Location>> {
    if !source.is_folder()? {
        return Ok(vec![source.clone()]);
    }
    let files =
        Tree::new(source.clone())?.nodes()?.into_iter().filter(|(_, node)| matches!(node, Node::File));
    Ok(files.map(|(relative, _)| source.join(relative)).collect())
}

/// The same, less those of a folder that are not HCT.
fn hct_files_of(source: &Location) -> Result<Vec<Location>> {
    let (is_folder, mut files) = (source.is_folder()?, Vec::new());
    for file in files_of(source)? {
        if !is_folder || is_hct(&file)? {
            files.push(file);
        }
    }
    if files.is_empty() {
        return Err(Error::new(ErrorKind::WrongFormat, "it holds no HCT file").in_file(&source.name));
    }
    Ok(files)
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|found| found == extension)
}

/// A file that is named as HCT counts whatever it holds, so that its damage gets HCT's errors.
fn is_hct(file: &Location) -> Result<bool> {
    Ok(has_extension(&file.name, EXTENSION)
        || match sniff(&Store::open_plain(file)?) {
            Err(error) if error.is_about_content() => false,
            format => format?.is_hct(),
        })
}
