//! Describing files without decoding their weights.

use std::path::{Path, PathBuf};

use crate::archive::VERSION;
use crate::checkpoint::codec_uses;
use crate::commands::weight_files;
use crate::formats::store::Store;
use crate::formats::{self, Storage};
use crate::io::location::Location;
use crate::{Checkpoint, CodecUse, ErrorKind, Loss, Result};

/// What a file holds.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FileInfo {
    /// The file.
    pub path: PathBuf,
    /// Its format version, if it is an archive.
    pub version: Option<u32>,
    /// The name of its content's format, unless that is plain safetensors or unknown.
    pub format: Option<&'static str>,
    /// The bytes that it stands for.
    pub bytes: u64,
    /// Its own size.
    pub stored_bytes: u64,
    /// The name of the base model that it needs, if it does.
    pub base: Option<String>,
    /// What was lost, if it is lossy.
    pub loss: Option<Loss>,
    /// Where its bytes go.
    pub codecs: Vec<CodecUse>,
    /// Its tensors, or why none can be listed.
    pub checkpoint: Result<Checkpoint>,
}

/// Describes a checkpoint file or an archive, or each of those in a folder and below.
pub fn inspect(path: impl AsRef<Path>) -> Result<Vec<FileInfo>> {
    let place = Location::new(path.as_ref())?;
    if place.is_folder()? {
        return weight_files(&place)?.iter().map(inspect_file).collect();
    }
    match inspect_file(&place)? {
        FileInfo { version: None, checkpoint: Err(error), .. } => Err(error),
        info => Ok(vec![info]),
    }
}

fn inspect_file(file: &Location) -> Result<FileInfo> {
    let store = Store::open(file)?;
    let listing = formats::list(&store);
    let version = store.index.as_ref().map(|_| VERSION);
    let format = listing.as_ref().ok().and_then(|listing| listing.format);
    let frames = listing.as_ref().ok().and_then(|listing| listing.frames);
    let bytes = frames.and_then(|frames| frames.content_len).unwrap_or(store.len());
    let stored_bytes = store.file_len;
    let codecs = codec_uses(&store, &frames.map_or(Storage::Content, Storage::Frames), &(0..bytes));
    let base = store.index.as_ref().and_then(|index| index.base.as_ref()).map(|links| links.name.clone());
    let loss = store.loss();
    match listing.and_then(|listing| Checkpoint::listed(store, listing)) {
        Err(error) if error.kind() == ErrorKind::Corrupt || !error.is_about_content() => Err(error),
        checkpoint => Ok(FileInfo {
            path: file.name.clone(),
            version,
            format,
            bytes,
            stored_bytes,
            base,
            loss,
            codecs,
            checkpoint,
        }),
    }
}
