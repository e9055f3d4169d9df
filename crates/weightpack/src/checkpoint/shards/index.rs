//! A JSON file that says which shard holds each tensor.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::checkpoint::folder::names::{ShardName, original_name};
use crate::checkpoint::folder::{Folder, split};
use crate::io::{is_contained, without_dots};
use crate::{Checkpoint, Error, ErrorKind, Result, Tensor};

const MAX_INDEX_LEN: u64 = 256 << 20;
/// The search for numbered shards that an index leaves out ends after this many prove not to exist.
const MAX_ABSENT_SHARDS: usize = 16;

/// A file such as `model.safetensors.index.json`.
pub(crate) struct ShardIndex {
    /// Its path within the folder.
    relative: PathBuf,
    /// The tensors that it lists for each file, by the file's original name relative to the index.
    tensors: BTreeMap<String, Vec<String>>,
}

impl ShardIndex {
    pub(crate) fn read(folder: &Folder, relative: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Json {
            weight_map: BTreeMap<String, String>,
        }
        let file = folder.open_file(relative)?;
        let invalid = |cause: String| Error::new(ErrorKind::WrongFormat, cause).in_file(&file.name);
        if file.len() > MAX_INDEX_LEN {
            let cause = "a shard index may have at most 256 MiB";
            return Err(Error::new(ErrorKind::OverLimit, cause).in_file(&file.name));
        }
        let json = file.read(0..file.len())?;
        let Json { weight_map } = serde_json::from_slice(json.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&json))
            .map_err(|error| invalid(format!("not a valid shard index: {error}")))?;
        let mut by_file = BTreeMap::<String, Vec<String>>::new();
        for (tensor, file) in weight_map {
            by_file.entry(file).or_default().push(tensor);
        }
        let mut tensors = BTreeMap::<String, Vec<String>>::new();
        for (mut name, mut listed) in by_file {
            if !is_contained(&name) {
                return Err(invalid(format!("it names a shard outside its folder: {name}")));
            }
            // An index that was edited by hand may name the archives.
            let stored = split(Path::new(&name)).1;
            if name.ends_with(&*stored.to_string_lossy()) {
                name.truncate(name.len() - (stored.len() - original_name(stored).len()));
            }
            let name = without_dots(Path::new(&name)).to_string_lossy().into_owned();
            tensors.entry(name).or_default().append(&mut listed);
        }
        Ok(Self { relative: relative.to_owned(), tensors })
    }

    pub(crate) fn files(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// Takes every tensor of every shard. Where several shards have one of a name, the index decides.
    pub(crate) fn open(&self, folder: &Folder) -> Result<Checkpoint> {
        let path = folder.tree().root.name.join(&self.relative);
        let because = |error: Error| error.and(format_args!("{} lists it", path.display()));
        let mut shards = BTreeMap::new();
        let mut absent = Vec::new();
        let mut is_exact = true;
        for (name, listed) in &self.tensors {
            let shard = folder.checkpoint(self.relative.with_file_name(name)).map_err(because)?;
            absent.extend(listed.iter().filter_map(|tensor| Some((tensor, shard.tensor(tensor).err()?))));
            is_exact &= absent.is_empty() && listed.len() == shard.tensors().len();
            shards.insert(name.clone(), shard);
        }
        for name in self.unlisted_shards(folder)? {
            let shard = folder.checkpoint(self.relative.with_file_name(&name))?;
            is_exact = false;
            shards.insert(name, shard);
        }
        let tensors = if is_exact {
            shards.values().flat_map(Checkpoint::tensors).cloned().collect()
        } else {
            self.without_stale_copies(&shards)
        };
        let whole = Checkpoint::new(&path, tensors, shards.values().find_map(Checkpoint::metadata).cloned())?;
        match absent.into_iter().find(|(tensor, _)| whole.tensor(tensor).is_err()) {
            Some((_, error)) => Err(because(error)),
            None => Ok(whole),
        }
    }

    /// The shards' tensors, less each one that the index finds in another shard.
    fn without_stale_copies(&self, shards: &BTreeMap<String, Checkpoint>) -> Vec<Tensor> {
        let mut files = HashMap::new();
        for (file, listed) in &self.tensors {
            for tensor in listed.iter().filter(|tensor| shards[file].tensor(tensor).is_ok()) {
                files.insert(tensor.as_str(), file);
            }
        }
        let mut tensors = Vec::new();
        for (file, shard) in shards {
            let is_current = |tensor: &&Tensor| files.get(tensor.name()).is_none_or(|&listed| listed == file);
            tensors.extend(shard.tensors().iter().filter(is_current).cloned());
        }
        tensors
    }

    /// The shards in the folder that are numbered with the listed ones, and that no tensor is listed for.
    fn unlisted_shards(&self, folder: &Folder) -> Result<Vec<String>> {
        let mut unlisted = Vec::new();
        let Some(shard) = self.files().find_map(ShardName::parse) else { return Ok(unlisted) };
        let first = u64::from(!self.tensors.contains_key(&shard.sibling(0)));
        let mut absent = 0;
        for name in (0..shard.count).map(|offset| shard.sibling(first + offset)) {
            if self.tensors.contains_key(&name) {
                continue;
            }
            if folder.has(&self.relative.with_file_name(&name))? {
                unlisted.push(name);
            } else if absent == MAX_ABSENT_SHARDS {
                break;
            } else {
                absent += 1;
            }
        }
        Ok(unlisted)
    }
}
