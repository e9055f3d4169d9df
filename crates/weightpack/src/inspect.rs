//! Describing files without decoding their weights.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::containers::View;
use crate::files::weight_files;
use crate::format::VERSION;
use crate::frames::Frames;
use crate::place::Place;
use crate::store::Store;
use crate::{Checkpoint, ErrorKind, Loss, Result, base};

/// How much one codec holds.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CodecUse {
    /// `rans`, `filtered`, `difference`, `zstd`, `lz4`, `stored` or `duplicate`; or `plain` outside an archive.
    pub codec: &'static str,
    /// The bytes that it stands for.
    pub bytes: u64,
    /// The bytes that it takes in the file.
    pub stored_bytes: u64,
}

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
    let place = Place::new(path.as_ref())?;
    if place.is_folder()? {
        return weight_files(&place)?.iter().map(inspect_file).collect();
    }
    match inspect_file(&place)? {
        FileInfo { version: None, checkpoint: Err(error), .. } => Err(error),
        info => Ok(vec![info]),
    }
}

fn inspect_file(file: &Place) -> Result<FileInfo> {
    let mut store = Store::open(file)?;
    let header = Checkpoint::list(&mut store);
    let (version, format) = (store.index.as_ref().map(|_| VERSION), store.frames.map(Frames::format));
    let format = format.or(store.container.as_ref().map(|container| container.format));
    let bytes = store.frames.and_then(|frames| frames.content_len).unwrap_or(store.len());
    let (stored_bytes, codecs) = (store.file_len, codec_uses(&store, &(0..bytes)));
    let base = store.index.as_ref().and_then(|index| index.base.as_ref()).map(|links| links.name.clone());
    let loss = store.loss();
    match header.and_then(|header| Checkpoint::listed(store, header)) {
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

pub(crate) fn codec_uses(store: &Store<'_>, range: &Range<u64>) -> Vec<CodecUse> {
    if let Some(uses) = crate::hct::codec_uses(store, range) {
        return uses;
    }
    let range = View::at(store, range.start).map_or(range, |view| &view.stored);
    if let Some(frames) = store.frames {
        return vec![frames.codec_use(store, range.end - range.start)];
    }
    let Some(index) = &store.index else {
        let bytes = range.end - range.start;
        return vec![CodecUse { codec: "plain", bytes, stored_bytes: bytes }];
    };
    let mut uses = BTreeMap::new();
    for entry in index.covering(range) {
        let codec = match entry.codec {
            _ if entry.is_duplicate => "duplicate",
            _ if base::needs(store, entry.start..entry.end()).next().is_some() => "difference",
            codec => codec.name(),
        };
        let bytes = entry.end().min(range.end) - entry.start.max(range.start);
        let sum = uses.entry(codec).or_insert(CodecUse { codec, bytes: 0, stored_bytes: 0 });
        sum.bytes += bytes;
        sum.stored_bytes += entry.footprint() * bytes / u64::from(entry.len);
    }
    uses.into_values().collect()
}
