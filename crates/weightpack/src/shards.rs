//! Finding a model's files in a folder, and following its shard index.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;

use crate::error::InFile;
use crate::files::packed_name;
use crate::store::Store;
use crate::{Checkpoint, Error, ErrorKind, Result};

const USUAL_NAME: &str = "model.safetensors";
const USUAL_INDEX: &str = "model.safetensors.index.json";
const MAX_INDEX_LEN: u64 = 256 << 20;

/// Variants put their own name in, as in `model.safetensors.index.fp16.json`.
pub(crate) fn is_index(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.contains(".safetensors.index.") && name.ends_with(".json")
}

/// The file of this name or, if there is none, its archive.
fn plain_or_packed(plain: PathBuf) -> PathBuf {
    let packed = packed_name(&plain);
    if plain.symlink_metadata().is_err() && packed.symlink_metadata().is_ok() { packed } else { plain }
}

/// An index outlives its shards when a model is saved again as one file.
pub(crate) fn is_superseded(index: &Path) -> bool {
    index.ends_with(USUAL_INDEX) && plain_or_packed(index.with_file_name(USUAL_NAME)).exists()
}

fn open_shard(plain: PathBuf) -> Result<Checkpoint> {
    Checkpoint::from_store(Store::open(&plain_or_packed(plain))?)
}

pub(crate) fn open_folder(folder: &Path) -> Result<Checkpoint> {
    let mut names = BTreeSet::new();
    for entry in fs::read_dir(folder).in_file(folder)? {
        let name = entry.in_file(folder)?.file_name().to_string_lossy().into_owned();
        names.insert(name.strip_suffix(".wpk").unwrap_or(&name).to_owned());
    }
    names.retain(|name| !name.starts_with('.'));
    let indexes: Vec<_> = names.iter().filter(|name| is_index(Path::new(name))).collect();
    let files: Vec<_> = names.iter().filter(|name| name.ends_with(".safetensors")).collect();
    let refuse = |cause: String| Err(Error::new(ErrorKind::BadArgument, cause).in_file(folder));
    match indexes[..] {
        _ if names.contains(USUAL_NAME) => open_shard(folder.join(USUAL_NAME)),
        _ if names.contains(USUAL_INDEX) => open_index(&folder.join(USUAL_INDEX)),
        [index] => open_index(&folder.join(index)),
        [_, _, ..] => refuse(format!("it has several shard indexes; open one of {indexes:?}")),
        [] if files.is_empty() => refuse("it holds no safetensors file or archive of one".into()),
        [] => {
            if let Some(missing) = files.iter().find_map(|name| missing_sibling(name, &names)) {
                let kind = ErrorKind::Io(std::io::ErrorKind::NotFound);
                return Err(Error::new(kind, "the shard is missing").in_file(folder.join(missing)));
            }
            let shards: Vec<_> =
                files.iter().map(|name| open_shard(folder.join(name))).collect::<Result<_>>()?;
            let tensors = shards.iter().flat_map(Checkpoint::tensors).cloned().collect();
            Checkpoint::new(folder, tensors, shards[0].metadata().cloned())
        }
    }
}

/// An absent one of the shards that a name such as `model-00002-of-00003.safetensors` implies.
fn missing_sibling(name: &str, names: &BTreeSet<String>) -> Option<String> {
    let (before, after) = name.rsplit_once("-of-")?;
    let (stem, digits) = before.rsplit_once('-')?;
    let (number, count): (u64, u64) = (digits.parse().ok()?, after.split('.').next()?.parse().ok()?);
    let shard = |number: u64| format!("{stem}-{number:0width$}-of-{after}", width = digits.len());
    // Some writers count from zero. Each shard answers for the first and for the one after it.
    let last = if names.contains(&shard(0)) { count.saturating_sub(1) } else { count };
    [1, number.saturating_add(1)]
        .into_iter()
        .filter(|&n| n <= last)
        .map(shard)
        .find(|name| !names.contains(name))
}

#[derive(Deserialize)]
struct ShardIndex {
    weight_map: BTreeMap<String, String>,
}

/// The index decides which file each tensor comes from. Tensors that it does not list are left out.
pub(crate) fn open_index(path: &Path) -> Result<Checkpoint> {
    let invalid = |cause: String| Error::new(ErrorKind::WrongFormat, cause).in_file(path);
    let store = Store::open(path)?;
    if store.len() > MAX_INDEX_LEN {
        return Err(Error::new(ErrorKind::OverLimit, "a shard index may have at most 256 MiB").in_file(path));
    }
    let json = store.read(0..store.len())?;
    let index: ShardIndex = serde_json::from_slice(json.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&json))
        .map_err(|error| invalid(format!("not a valid shard index: {error}")))?;
    let mut by_file: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for (tensor, file) in &index.weight_map {
        by_file.entry(file).or_default().push(tensor);
    }
    let (mut tensors, mut metadata) = (Vec::new(), None);
    for (file, names) in by_file {
        if !Path::new(file).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
        {
            return Err(invalid(format!("it names a shard outside its folder: {file}")));
        }
        let because = |error: Error| error.and(format_args!("{} lists it", path.display()));
        let shard = open_shard(path.with_file_name("").join(file)).map_err(because)?;
        let mut listed: Vec<_> =
            names.iter().map(|name| shard.tensor(name).cloned()).collect::<Result<_>>().map_err(because)?;
        listed.sort_by_key(|tensor| tensor.entry.range.start);
        tensors.extend(listed);
        metadata = metadata.or_else(|| shard.metadata().cloned());
    }
    Checkpoint::new(path, tensors, metadata)
}
