//! Opening a model that is in several files: a folder, a shard index, a split GGUF file, or ONNX with external data.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::external;
use super::folder::manifest::MANIFEST;
use super::folder::models::{self, Model, Models};
use super::folder::names::{ShardName, has_extension, is_index, original_name};
use super::folder::{Directory, Folder, split};
use crate::error::InFile;
use crate::formats::store::Store;
use crate::formats::{Format, sniff};
use crate::io::location::Location;
use crate::io::tree::Children;
use crate::io::{is_contained, without_dots};
use crate::{Checkpoint, Error, ErrorKind, Result, Tensor};

/// What is looked for in a folder that cannot be listed and has no manifest.
const USUAL_NAMES: [&str; 2] = ["model.safetensors", "model.safetensors.index.json"];
const MAX_INDEX_LEN: u64 = 256 << 20;
/// The search for numbered shards that an index leaves out ends after this many prove not to exist.
const MAX_ABSENT_SHARDS: usize = 16;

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
        let is_shard = |name: &&str| index.as_ref().is_ok_and(|index| index.tensors.contains_key(*name));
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

/// What each part of a split GGUF file says of the whole.
#[derive(Clone, Copy, PartialEq, Eq)]
struct GgufSplit {
    /// From zero, while the names count from one.
    number: u64,
    count: u64,
    tensors: Option<u64>,
}

impl GgufSplit {
    fn of(file: &Checkpoint) -> Option<Self> {
        let field = |key: &str| file.metadata()?.get(key)?.parse::<u64>().ok();
        let count = field("split.count").filter(|&count| count > 1)?;
        // A safetensors file that was converted from GGUF may have kept these keys.
        let is_gguf = file.stores().all(|store| matches!(sniff(store), Ok(Format::Container(_))));
        is_gguf.then_some(Self { number: field("split.no")?, count, tensors: field("split.tensors.count") })
    }

    fn refuse(self, file: &Checkpoint, why: &str) -> Error {
        let cause = format_args!(
            "it is part {} of {} of a split GGUF model, {why}",
            self.number.saturating_add(1),
            self.count
        );
        Error::new(ErrorKind::BadArgument, cause).in_file(file.name())
    }
}

/// Fails for a file that holds only part of its model, where there is no folder to find the rest in.
pub(super) fn check_is_whole(file: &Checkpoint) -> Result<()> {
    match GgufSplit::of(file) {
        Some(split) => Err(split.refuse(file, "and only a path leads to the other parts")),
        None => Ok(()),
    }
}

/// Opens all the parts of the model that `known`, of this original name, is one part of.
fn open_gguf_parts(folder: &Folder, name: &str, known: &Checkpoint) -> Result<Checkpoint> {
    let split = GgufSplit::of(known).expect("the caller has found it to be split");
    let Some(shard) = ShardName::parse(name).filter(|shard| shard.count == split.count) else {
        return Err(split
            .refuse(known, "and its name does not lead to the other parts, as m-00001-of-00002.gguf would"));
    };
    let mut parts = Vec::new();
    for number in 0..split.count {
        let because = |error: Error| error.and(format_args!("it is part of {}", known.name().display()));
        let part = folder.checkpoint(shard.sibling(number + 1)).map_err(because)?;
        if GgufSplit::of(&part) != Some(GgufSplit { number, ..split }) {
            let cause =
                format_args!("its header does not make it part {} of {}", number + 1, known.name().display());
            return Err(Error::new(ErrorKind::WrongFormat, cause).in_file(part.name()));
        }
        parts.push(part);
    }
    let whole = join(known.name(), parts)?;
    if split.tensors.is_some_and(|stated| stated != whole.tensors().len() as u64) {
        return Err(split.refuse(known, "and the parts do not have the number of tensors that it states"));
    }
    Ok(whole)
}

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
