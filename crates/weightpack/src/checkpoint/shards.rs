//! Finding a model's files in a folder, and following its shard index.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Deserialize;

use crate::formats::store::Store;
use crate::io::place::{Place, is_contained};
use crate::{Checkpoint, Error, ErrorKind, Result};

const USUAL_NAME: &str = "model.safetensors";
const USUAL_INDEX: &str = "model.safetensors.index.json";
const TORCH_NAME: &str = "pytorch_model.bin";
const TORCH_INDEX: &str = "pytorch_model.bin.index.json";
const MAX_INDEX_LEN: u64 = 256 << 20;

/// Variants put their own name in, as in `model.safetensors.index.fp16.json`.
pub(crate) fn is_index(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.contains(".safetensors.index.") && name.ends_with(".json")
}

/// What the name of a packed or compressed file ends with, the most preferred first.
const SUFFIXES: [&str; 3] = [".wpk", ".zst", ".lz4"];

/// The file of this name or, if there is none, its archive or a compressed copy.
fn plain_or_packed(folder: &Place, name: &str) -> Result<Place> {
    for suffix in [""].into_iter().chain(SUFFIXES) {
        let file = folder.join(format!("{name}{suffix}"));
        if file.exists()? {
            return Ok(file);
        }
    }
    Ok(folder.join(name))
}

fn plain_name(name: &str) -> &str {
    SUFFIXES.iter().find_map(|suffix| name.strip_suffix(suffix)).unwrap_or(name)
}

/// An index outlives its shards when a model is saved again as one file.
pub(crate) fn is_superseded(index: &Place) -> Result<bool> {
    Ok(index.name.ends_with(USUAL_INDEX) && plain_or_packed(&index.parent(), USUAL_NAME)?.exists()?)
}

fn open_shard(folder: &Place, name: &str) -> Result<Checkpoint> {
    Checkpoint::from_store(Store::open(&plain_or_packed(folder, name)?)?)
}

pub(crate) fn open_folder(folder: &Place) -> Result<Checkpoint> {
    let names = folder.names(&[USUAL_NAME, USUAL_INDEX])?;
    let names = names.iter().filter(|name| !name.starts_with('.'));
    let names: BTreeSet<_> = names.map(|name| plain_name(name)).collect();
    let indexes: Vec<_> = names.iter().filter(|name| is_index(Path::new(name))).collect();
    let files: Vec<_> = names.iter().filter(|name| name.ends_with(".safetensors")).collect();
    let refuse = |cause: String| Err(Error::new(ErrorKind::BadArgument, cause).in_file(&folder.name));
    match indexes[..] {
        _ if names.contains(USUAL_NAME) => open_shard(folder, USUAL_NAME),
        _ if names.contains(USUAL_INDEX) => open_index(&folder.join(USUAL_INDEX)),
        [index] => open_index(&folder.join(index)),
        [_, _, ..] => refuse(format!("it has several shard indexes; open one of {indexes:?}")),
        [] if files.is_empty() && names.contains(TORCH_NAME) => open_shard(folder, TORCH_NAME),
        [] if files.is_empty() && names.contains(TORCH_INDEX) => open_index(&folder.join(TORCH_INDEX)),
        [] if files.is_empty() => refuse("it holds no safetensors file or archive of one".into()),
        [] => {
            if let Some(missing) = files.iter().find_map(|name| missing_sibling(name, &names)) {
                let kind = ErrorKind::Io(std::io::ErrorKind::NotFound);
                return Err(Error::new(kind, "the shard is missing").in_file(folder.name.join(missing)));
            }
            let shards: Vec<_> = files.iter().map(|name| open_shard(folder, name)).collect::<Result<_>>()?;
            let tensors = shards.iter().flat_map(Checkpoint::tensors).cloned().collect();
            Checkpoint::new(&folder.name, tensors, shards[0].metadata().cloned())
        }
    }
}

/// An absent one of the shards that a name such as `model-00002-of-00003.safetensors` implies.
fn missing_sibling(name: &str, names: &BTreeSet<&str>) -> Option<String> {
    let (before, after) = name.rsplit_once("-of-")?;
    let (stem, digits) = before.rsplit_once('-')?;
    let (number, count): (u64, u64) = (digits.parse().ok()?, after.split('.').next()?.parse().ok()?);
    let shard = |number: u64| format!("{stem}-{number:0width$}-of-{after}", width = digits.len());
    // Some writers count from zero. Each shard answers for the first and for the one after it.
    let last = if names.contains(&*shard(0)) { count.saturating_sub(1) } else { count };
    [1, number.saturating_add(1)]
        .into_iter()
        .filter(|&n| n <= last)
        .map(shard)
        .find(|name| !names.contains(&**name))
}

#[derive(Deserialize)]
struct ShardIndex {
    weight_map: BTreeMap<String, String>,
}

/// The index decides which file each tensor comes from. Tensors that it does not list are left out.
pub(crate) fn open_index(place: &Place) -> Result<Checkpoint> {
    let path = &place.name;
    let invalid = |cause: String| Error::new(ErrorKind::WrongFormat, cause).in_file(path);
    let store = Store::open(place)?;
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
        if !is_contained(file) {
            return Err(invalid(format!("it names a shard outside its folder: {file}")));
        }
        let because = |error: Error| error.and(format_args!("{} lists it", path.display()));
        let shard = open_shard(&place.parent(), file).map_err(because)?;
        let listed = names.iter().map(|name| shard.tensor(name).cloned());
        let mut listed = listed.collect::<Result<Vec<_>>>().map_err(because)?;
        listed.sort_by_key(|tensor| tensor.entry.range.start);
        tensors.extend(listed);
        metadata = metadata.or_else(|| shard.metadata().cloned());
    }
    Checkpoint::new(path, tensors, metadata)
}
