//! Opening a model that is in several files: a folder, a shard index, a split GGUF file, or ONNX with external data.

mod gguf;
mod index;

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::path::Path;

pub(super) use gguf::check_is_whole;
use gguf::{GgufSplit, open_gguf_parts};
pub(crate) use index::ShardIndex;

use super::external;
use super::folder::manifest::MANIFEST;
use super::folder::models::{self, Model, Models};
use super::folder::names::{ShardName, has_extension, is_index, original_name};
use super::folder::{Directory, Folder, split};
use crate::error::InFile;
use crate::formats::store::Store;
use crate::io::location::Location;
use crate::io::tree::Children;
use crate::{Checkpoint, Error, ErrorKind, Result};

/// What is looked for in a folder that cannot be listed and has no manifest.
const USUAL_NAMES: [&str; 2] = ["model.safetensors", "model.safetensors.index.json"];

/// Opens a file or folder, with all the other files that belong to its model.
pub(crate) fn open(location: &Location) -> Result<Checkpoint> {
    let folder;
    let name = split(&location.name).1;
    let checkpoint = if location.is_folder()? {
        folder = Folder::at(location.clone())?;
        open_folder(&folder)?
    } else if is_index(name) {
        folder = Folder::around(location)?;
        ShardIndex::read(&folder, Path::new(name))?.open(&folder)?
    } else {
        let file = match Checkpoint::from_store(Store::open(location)?) {
            // Libraries give their indexes all kinds of names.
            Err(error)
                if error.kind() == ErrorKind::WrongFormat && has_extension(original_name(name), "json") =>
            {
                let folder = Folder::around(location)?;
                let model = ShardIndex::read(&folder, Path::new(original_name(name)))?.open(&folder)?;
                return folder.check_unchanged().map(|()| model);
            }
            file => file?,
        };
        if GgufSplit::of(&file).is_some() {
            folder = Folder::around(location)?;
            open_gguf_parts(&folder, &original_name(name).to_string_lossy(), &file)?
        } else if external::has_external_data(&file) {
            folder = Folder::around(location)?;
            external::open(&folder, Path::new(original_name(name)))?
        } else {
            return Ok(file);
        }
    };
    folder.check_unchanged()?;
    Ok(checkpoint)
}

fn open_folder(folder: &Folder) -> Result<Checkpoint> {
    let directory = folder.directory(Path::new(""))?;
    let mut names = directory.names();
    if directory.children.is_none() {
        for name in USUAL_NAMES {
            if names.is_empty() && folder.has(Path::new(name))? {
                names.insert(OsStr::new(name));
            }
        }
    }
    let models = models::group(names.iter().copied());
    if !models.iter().any(|(name, model)| models::may_be_chosen(name, model)) {
        match models::last_resorts(&names)[..] {
            [] => {}
            [index] if has_extension(index, "json") => {
                return ShardIndex::read(folder, Path::new(index))?.open(folder);
            }
            [file] => return external::open(folder, Path::new(file)),
            ref several => return Err(models::several_models(several).in_file(&directory.location.name)),
        }
    }
    let chosen = models::choose(models).in_file(&directory.location.name)?;
    models::check_hides_none(&chosen, &names).in_file(&directory.location.name)?;
    check_was_packed(&directory, &chosen)?;
    let mut parts = Vec::new();
    for model in chosen.values() {
        parts.push(open_model(folder, model)?);
    }
    join(&directory.location.name, parts)
}

/// Fails if files that came into a packed folder later have changed which model it holds.
fn check_was_packed(directory: &Directory, chosen: &Models<'_>) -> Result<()> {
    let Some(manifest) = &directory.manifest else { return Ok(()) };
    let is_listed = |name: &OsString| name == MANIFEST || manifest.entries.contains_key(name);
    if directory.children.iter().flat_map(Children::keys).all(is_listed) {
        return Ok(());
    }
    let packed = models::choose(models::group(manifest.entries.keys().map(|name| original_name(name))));
    let Ok(packed) = packed else { return Ok(()) };
    for (name, model) in chosen {
        if let (false, Some(file)) = (packed.contains_key(name), model.files().next()) {
            let cause = format_args!(
                "{file} is not in its {MANIFEST}, and would change its model; remove it, or open it by name"
            );
            return Err(Error::new(ErrorKind::BadArgument, cause).in_file(&directory.location.name));
        }
    }
    Ok(())
}

fn open_model(folder: &Folder, model: &Model<'_>) -> Result<Checkpoint> {
    if let Some(index) = model.index {
        let index = ShardIndex::read(folder, Path::new(index));
        // An index outlives its shards when a model is saved again as one file.
        let is_shard =
            |name: &&str| index.as_ref().is_ok_and(|index| index.files().any(|file| file == *name));
        if model.whole.is_empty() || model.whole.iter().any(is_shard) {
            return index?.open(folder);
        }
    }
    let root = &folder.tree().root.name;
    let names: Vec<_> = match (&model.whole[..], model.shards.first()) {
        // As in transformers, the usual name wins over shards that an earlier save has left.
        ([whole], Some(shard)) if !USUAL_NAMES.contains(whole) => {
            let cause =
                format_args!("it holds a model both whole and in shards; open {whole} or remove {shard}");
            return Err(Error::new(ErrorKind::BadArgument, cause).in_file(root));
        }
        ([], _) => {
            if let Some(name) = model.missing_shards().first() {
                return Err(missing_shard(&root.join(name)));
            }
            model.shards.iter().copied().collect()
        }
        (whole, _) => whole.to_vec(),
    };
    let first = folder.checkpoint(names[0])?;
    let counts: BTreeSet<_> = names.iter().filter_map(|name| Some(ShardName::parse(name)?.count)).collect();
    if counts.len() > 1 {
        let cause =
            format_args!("it holds shards of several saves, which have {counts:?} shards, and no index");
        return Err(Error::new(ErrorKind::BadArgument, cause).in_file(root));
    }
    if GgufSplit::of(&first).is_some() {
        return open_gguf_parts(folder, names[0], &first);
    }
    let mut parts = vec![first];
    for name in &names[1..] {
        parts.push(folder.checkpoint(name)?);
    }
    join(root, parts)
}

pub(crate) fn missing_shard(path: &Path) -> Error {
    Error::new(ErrorKind::Io(std::io::ErrorKind::NotFound), "the shard is missing").in_file(path)
}

/// The tensors of all the parts, whose names must not clash, with the first one's metadata.
fn join(name: &Path, mut parts: Vec<Checkpoint>) -> Result<Checkpoint> {
    if parts.len() == 1 {
        return Ok(parts.remove(0));
    }
    let tensors = parts.iter().flat_map(Checkpoint::tensors).cloned().collect();
    Checkpoint::new(name, tensors, parts.iter().find_map(Checkpoint::metadata).cloned())
}
