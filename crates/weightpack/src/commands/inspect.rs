//! Describing files without decoding their weights.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::hct::{self, TensorInfo};
use super::pipes;
use crate::archive::VERSION;
use crate::checkpoint::external::has_external_data;
use crate::checkpoint::{codec_uses, shards};
use crate::formats::frames::Frames;
use crate::formats::store::Store;
use crate::formats::{self, FileListing, Storage, has_extension, has_weight_extension};
use crate::io::location::Location;
use crate::io::tree::{Node, Tree, resolve};
use crate::{Chain, Checkpoint, CodecUse, Error, ErrorKind, Loss, Options, Result};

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
    /// The files of that base and of its own, as far as they are found by the paths that were recorded.
    pub chain: Chain,
    /// What was lost, if it is a lossy archive. [`Checkpoint::lossy`] covers other lossy files too.
    pub loss: Option<Loss>,
    /// Where its bytes go.
    pub codecs: Vec<CodecUse>,
    /// Its tensors, or why none can be listed.
    pub checkpoint: Result<Checkpoint>,
    /// If it is an HCT file, how each of the checkpoint's tensors is stored. Otherwise it is empty.
    pub tensors: Vec<TensorInfo>,
    /// Whether it is a layer blob, which is restored as a safetensors file.
    pub is_layer_blob: bool,
}

/// Describes a checkpoint file or an archive, or each of those in a folder and below, or in a shard index. The files of an
/// ONNX model's external data come last, and their tensors are listed with the model.
pub fn inspect(path: impl AsRef<Path>) -> Result<Vec<FileInfo>> {
    inspect_with(path, &Options::new())
}

/// Like [`inspect`], with options for HCT files, whose every stream is read and checked.
pub fn inspect_with(path: impl AsRef<Path>, options: &Options) -> Result<Vec<FileInfo>> {
    options.progress.scope(|| {
        let Some(location) = super::locate(path.as_ref(), options)? else {
            return Ok(vec![inspect_alone(pipes::open_stdin(options)?, options)?]);
        };
        let mut files = Vec::new();
        // Those of the files that may be ONNX models, by position.
        let mut locations = BTreeMap::new();
        if location.is_folder()? {
            let tree = Tree::new(location.clone())?;
            for (relative, _) in tree.nodes()?.into_iter().filter(|(_, node)| *node == Node::File) {
                let store = Store::open(&tree.location(&relative));
                if store.as_ref().is_ok_and(|store| hct::is_bare_hct(store).unwrap_or(false)) {
                    files.push(inspect_hct(store?, options));
                } else if has_weight_extension(&relative)
                    || store.as_ref().is_ok_and(|store| {
                        store.index.is_some() || formats::holds_weights(store).unwrap_or(false)
                    })
                {
                    files.push(inspect_file(store?)?);
                    locations.insert(files.len() - 1, tree.location(&relative));
                }
            }
        } else {
            match inspect_alone(Store::open(&location)?, options) {
                Err(error)
                    if error.kind() == ErrorKind::WrongFormat && has_extension(&location.name, "json") =>
                {
                    files = inspect_shards(&location)?;
                }
                file => {
                    files.push(file?);
                    locations.insert(0, location.clone());
                }
            }
        }

        let is_hct = |file: &FileInfo| file.version.is_none() && file.format == Some(hct::FORMAT);
        if files.is_empty() {
            return Err(
                Error::new(ErrorKind::BadArgument, "it holds no weight files").in_file(&location.name)
            );
        }
        if options.hct_reading.is_some() && !files.iter().any(is_hct) {
            return Err(Error::new(ErrorKind::WrongFormat, "it holds no HCT file").in_file(&location.name));
        }
        // A file that does not list is only noted if it is one among a folder's other weights.
        if files.iter().all(is_hct) {
            for file in files.iter().filter(|file| file.version.is_none()) {
                file.checkpoint.as_ref().map_err(Clone::clone)?;
            }
        }
        add_external_data(&mut files, locations)?;
        Ok(files)
    })
}

/// A file that is named alone must list, unless it is an archive.
fn inspect_alone(store: Store<'static>, options: &Options) -> Result<FileInfo> {
    let is_hct = options.hct_reading.is_some() || hct::is_bare_hct(&store)?;
    let file = if is_hct { inspect_hct(store, options) } else { inspect_file(store)? };
    match &file.checkpoint {
        Err(error) if file.version.is_none() => Err(error.clone()),
        _ => Ok(file),
    }
}

fn inspect_shards(index: &Location) -> Result<Vec<FileInfo>> {
    let folder = index.parent();
    let mut files = Vec::new();
    for shard in shards::open(index)?.stores() {
        // A local folder that is a link has been resolved.
        let location = match shard.name.strip_prefix(&folder.name) {
            Ok(relative) => folder.join(relative),
            Err(_) => Location::new(&shard.name)?,
        };
        files.push(inspect_file(Store::open(&location)?)?);
    }
    Ok(files)
}

/// Gives each ONNX model all its tensors, and describes the files of its data after the others.
fn add_external_data(files: &mut Vec<FileInfo>, locations: BTreeMap<usize, Location>) -> Result<()> {
    let is_alone = files.len() == 1;
    let mut data_files = BTreeMap::new();
    for (position, location) in locations {
        let model = &mut files[position];
        if !model.checkpoint.as_ref().is_ok_and(has_external_data) {
            continue;
        }
        let whole = match shards::open(&location) {
            Err(error) if error.is_about_content() && !is_alone => {
                model.checkpoint = Err(error);
                continue;
            }
            whole => whole?,
        };
        for store in whole.stores().filter(|store| store.name != whole.name()) {
            let cause = format!("its tensors are listed with {}", model.path.display());
            let note = Error::new(ErrorKind::WrongFormat, cause).in_file(&store.name);
            data_files.insert(resolve(&store.name), describe(store, Some("ONNX data"), None, Err(note)));
        }
        model.checkpoint = Ok(whole);
    }
    if !data_files.is_empty() {
        files.retain(|file| !data_files.contains_key(&resolve(&file.path)));
        files.extend(data_files.into_values());
    }
    Ok(())
}

fn describe(
    store: &Store<'_>,
    format: Option<&'static str>,
    frames: Option<Frames>,
    checkpoint: Result<Checkpoint>,
) -> FileInfo {
    let bytes = frames.and_then(|frames| frames.content_len).unwrap_or(store.len());
    FileInfo {
        path: store.name.clone(),
        version: store.index.as_ref().map(|_| VERSION),
        format,
        bytes,
        stored_bytes: store.file_len,
        base: store.index.as_ref().and_then(|index| Some(index.base.as_ref()?.name.clone())),
        chain: Chain::of(store),
        loss: store.loss(),
        codecs: codec_uses(store, &frames.map_or(Storage::Content, Storage::Frames), &(0..bytes)),
        checkpoint,
        tensors: Vec::new(),
        is_layer_blob: frames.is_some_and(|frames| frames.is_blob()),
    }
}

fn inspect_file(store: Store<'static>) -> Result<FileInfo> {
    let info = match formats::list(&store) {
        Err(error) => describe(&store, None, None, Err(error)),
        Ok(listing) => {
            let store = Arc::new(store);
            let FileListing { format, frames, .. } = listing;
            describe(&store, format, frames, Checkpoint::listed(store.clone(), listing))
        }
    };
    match info.checkpoint {
        Err(error) if error.kind() == ErrorKind::Corrupt || !error.is_about_content() => Err(error),
        _ => Ok(info),
    }
}

fn inspect_hct(store: Store<'static>, options: &Options) -> FileInfo {
    let path = store.name.clone();
    let stored_bytes = store.file_len;
    let mut tensors = Vec::new();
    let checkpoint = hct::open(store, options).and_then(|checkpoint| {
        tensors = hct::describe(&checkpoint, options)?;
        Ok(checkpoint)
    });
    let bytes = match checkpoint {
        Ok(_) => tensors.iter().map(|info| info.tensor.byte_len() as u64).sum(),
        Err(_) => stored_bytes,
    };
    FileInfo {
        path,
        version: None,
        format: Some(hct::FORMAT),
        bytes,
        stored_bytes,
        base: None,
        chain: Chain::default(),
        loss: None,
        codecs: vec![CodecUse { codec: "hct", bytes, stored_bytes }],
        checkpoint,
        tensors,
        is_layer_blob: false,
    }
}
