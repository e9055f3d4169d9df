//! Compressing, decompressing and verifying files and folders.

mod convert;
mod output;
mod tree;

use std::path::Path;

pub(crate) use convert::copy;
use convert::{Action, convert};
pub use output::Output;
use tree::{is_archive_name, is_weights};
pub(crate) use tree::{packed_name, weight_files};

use crate::store::Store;
use crate::unpack::Unpacker;
use crate::{Error, ErrorKind, Options, Result};

/// What was done.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// The number of files.
    pub files: usize,
    /// Their size unpacked.
    pub bytes: u64,
    /// Their size packed.
    pub stored_bytes: u64,
    /// The share of `bytes` that was meant for the GPU and decoded on the CPU.
    pub bytes_decoded_on_cpu: u64,
    /// What the user should hear of, a line each.
    pub warnings: Vec<String>,
}

impl Report {
    fn add(&mut self, other: Self) {
        self.files += other.files;
        self.bytes += other.bytes;
        self.stored_bytes += other.stored_bytes;
        self.bytes_decoded_on_cpu += other.bytes_decoded_on_cpu;
        self.warnings.extend(other.warnings);
    }

    fn unpacked(store: &Store<'_>, bytes_decoded_on_cpu: u64) -> Self {
        Self {
            files: 1,
            bytes: store.len(),
            stored_bytes: store.file_len,
            bytes_decoded_on_cpu,
            warnings: Vec::new(),
        }
    }
}

/// Packs a file, or makes a folder in which weight files are packed and the others copied. A file that is not
/// valid safetensors is archived exactly, with a warning.
///
/// The output appears only when it is complete, and the source is never changed.
pub fn compress(source: impl AsRef<Path>, output: impl AsRef<Path>, options: &Options) -> Result<Report> {
    let in_folder = |path: &Path| Ok(if is_weights(path)? { Action::Pack } else { Action::Copy });
    convert(source.as_ref(), output.as_ref(), Action::Pack, in_folder, options)
}

/// Undoes [`compress`], and checks the result against the hash of the source.
pub fn decompress(source: impl AsRef<Path>, output: impl AsRef<Path>, options: &Options) -> Result<Report> {
    let unpacker = Unpacker::new(options)?;
    let unpack = Action::Unpack(&unpacker);
    let in_folder = |path: &Path| Ok(if is_archive_name(path) { unpack } else { Action::Copy });
    convert(source.as_ref(), output.as_ref(), unpack, in_folder, options)
}

/// Decodes and checks an archive, or all those in a folder and below, and writes nothing. It also checks
/// that each shard index finds its tensors.
pub fn verify(source: impl AsRef<Path>, options: &Options) -> Result<Report> {
    let source = source.as_ref();
    let (mut archives, mut indexes) = (vec![source.to_owned()], Vec::new());
    if source.is_dir() {
        let paths = tree::walk(source)?.into_iter().filter(|(_, node)| !matches!(node, tree::Node::Folder));
        (archives, indexes) =
            paths.map(|(relative, _)| source.join(relative)).partition(|path| is_archive_name(path));
        indexes.retain(|path| crate::shards::is_index(path));
        if archives.is_empty() {
            return Err(Error::new(ErrorKind::WrongFormat, "it holds no weightpack archive").in_file(source));
        }
    }
    for path in &archives {
        options.progress.expect(Store::open(path)?.len());
    }
    let (unpacker, mut report) = (Unpacker::new(options)?, Report::default());
    for path in &archives {
        let store = Store::open(path)?;
        report.add(Report::unpacked(&store, unpacker.unpack(&store, |_, _| Ok(()))?));
    }
    for index in indexes.iter().filter(|index| !crate::shards::is_superseded(index)) {
        crate::shards::open_index(index)?;
    }
    Ok(report)
}
