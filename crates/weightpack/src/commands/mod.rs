//! Compressing, decompressing and verifying files and folders.

mod convert;
mod folder;
pub mod hct;
mod inspect;
#[cfg(feature = "async")]
pub mod nonblocking;
mod output;
mod partial;
mod tree;

use std::path::Path;

pub(crate) use convert::{Action, Conversion, convert};
pub use inspect::{FileInfo, inspect};
pub use output::Output;
pub(crate) use tree::weight_files;
use tree::{is_archive_name, is_weights};

use crate::checkpoint::folder::names::is_index;
use crate::checkpoint::folder::{Folder, split};
use crate::checkpoint::shards;
use crate::formats::store::Store;
use crate::io::location::Location;
use crate::io::tree::{Node, Tree};
use crate::load::unpack::Unpacker;
use crate::{Error, ErrorKind, Options, Report, Result};

/// Packs a file, or makes a folder in which weight files are packed and the others copied. A file that is
/// damaged or of no known format is archived exactly, with a warning.
///
/// The output appears only when it is complete, and the source is never changed. A folder that fails or is cancelled
/// keeps its finished files in a work folder, and the same call resumes from them.
pub fn compress(source: impl AsRef<Path>, output: impl AsRef<Path>, options: &Options) -> Result<Report> {
    options.check_for_packing().map_err(|error| error.in_file(&output))?;
    let in_folder = |file: &Location| Ok(if is_weights(file)? { Action::Pack } else { Action::Copy });
    convert(source.as_ref(), output.as_ref(), Action::Pack, in_folder, options)
}

/// Undoes [`compress`], and checks the result against the hash of the source. It also decodes a single Zstandard
/// or LZ4 file, and makes a layer blob a safetensors file of one tensor, named `tensor`.
pub fn decompress(source: impl AsRef<Path>, output: impl AsRef<Path>, options: &Options) -> Result<Report> {
    let unpacker = Unpacker::new(options)?;
    let unpack = Action::Unpack(&unpacker);
    let in_folder = |file: &Location| Ok(if is_archive_name(&file.name) { unpack } else { Action::Copy });
    convert(source.as_ref(), output.as_ref(), unpack, in_folder, options)
}

/// Copies a file or folder as it is, with the same care. Its use is to download from an address.
pub fn copy(source: impl AsRef<Path>, output: impl AsRef<Path>, options: &Options) -> Result<Report> {
    options.refuse_gpu("a copy")?;
    options.refuse_packing("a copy")?;
    convert(source.as_ref(), output.as_ref(), Action::Copy, |_| Ok(Action::Copy), options)
}

/// Decodes and checks an archive, or all those in a folder and below, and writes nothing. It also checks
/// that each shard index finds its tensors.
pub fn verify(source: impl AsRef<Path>, options: &Options) -> Result<Report> {
    let source = Location::new(source.as_ref())?;
    let (mut archives, mut indexes) = (vec![source.clone()], Vec::new());
    if source.is_folder()? {
        let files =
            Tree::new(source.clone())?.nodes()?.into_iter().filter(|(_, node)| !matches!(node, Node::Folder));
        (archives, indexes) =
            files.map(|(relative, _)| source.join(relative)).partition(|file| is_archive_name(&file.name));
        if archives.is_empty() {
            return Err(
                Error::new(ErrorKind::WrongFormat, "it holds no weightpack archive").in_file(&source.name)
            );
        }
    }
    let (unpacker, mut report) = (Unpacker::new(options)?, Report::default());
    for archive in &archives {
        options.progress.expect(unpacker.measure(&Store::open(archive)?)?);
    }
    for archive in &archives {
        report.add(unpacker.unpack(&Store::open(archive)?, |_, _| Ok(()))?);
    }
    for index in &indexes {
        let is_superseded =
            || Folder::at(index.parent())?.names().map(|names| names.contains(&"model.safetensors".into()));
        if is_index(&index.name)
            && index.name.to_string_lossy().contains(".safetensors.")
            && !is_superseded()?
        {
            let folder = Folder::at(index.parent())?;
            shards::ShardIndex::read(&folder, Path::new(split(&index.name).1))?.open(&folder)?;
        }
    }
    Ok(report)
}
