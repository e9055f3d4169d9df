//! The one rule for which of a folder's files are its model. It goes by names alone.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::path::Path;

use super::names::{Format, ModelName, ShardName, has_extension, is_index};
use crate::{Error, ErrorKind, Result};

/// The files that share a [`ModelName`], by their original names.
#[derive(Debug, Default)]
pub(crate) struct Model<'a> {
    /// Files with no shard number. There is seldom more than one.
    pub(crate) whole: Vec<&'a str>,
    pub(crate) index: Option<&'a str>,
    pub(crate) shards: BTreeSet<&'a str>,
}

impl<'a> Model<'a> {
    pub(crate) fn files(&self) -> impl Iterator<Item = &'a str> {
        self.whole.iter().chain(&self.index).chain(&self.shards).copied()
    }

    pub(crate) fn has_weights(&self) -> bool {
        !(self.whole.is_empty() && self.shards.is_empty())
    }

    /// The absent shards that the numbers of those present imply. Of a run of them, only the first is given.
    pub(crate) fn missing_shards(&self) -> BTreeSet<String> {
        let mut missing = BTreeSet::new();
        for shard in self.shards.iter().filter_map(|name| ShardName::parse(name)) {
            // Some writers count from zero.
            let starts_at_zero = self.shards.contains(&*shard.sibling(0));
            let last = shard.count.saturating_sub(u64::from(starts_at_zero));
            for number in [1, shard.number.saturating_add(1)] {
                if number <= last && !self.shards.contains(&*shard.sibling(number)) {
                    missing.insert(shard.sibling(number));
                }
            }
        }
        missing
    }
}

pub(crate) type Models<'a> = BTreeMap<ModelName, Model<'a>>;

/// Groups original names by the model that each belongs to.
pub(crate) fn group<'a>(names: impl IntoIterator<Item = &'a OsStr>) -> Models<'a> {
    let mut models = Models::new();
    for name in names {
        let (Some(model), Some(name)) = (ModelName::of(name), name.to_str()) else { continue };
        let model = models.entry(model).or_default();
        if is_index(name) {
            model.index = Some(name);
        } else if ShardName::parse(name).is_some() {
            model.shards.insert(name);
        } else {
            model.whole.push(name);
        }
    }
    models
}

/// A `.bin` file may be anything, such as a trainer's arguments.
pub(crate) fn may_be_chosen(name: &ModelName, model: &Model<'_>) -> bool {
    name.format != Format::Torch || name.is_standard() || model.index.is_some()
}

/// The files that may each be the model of a folder in which [`choose`] has nothing to choose from: shard indexes of any
/// name, or else ONNX models and PyTorch files that are called a model.
pub(crate) fn last_resorts<'a>(names: &BTreeSet<&'a OsStr>) -> Vec<&'a str> {
    let visible = names.iter().filter_map(|name| name.to_str()).filter(|name| !name.starts_with('.'));
    let indexes: Vec<_> = visible.clone().filter(|name| name.ends_with(".index.json")).collect();
    if !indexes.is_empty() {
        return indexes;
    }
    let is_model = |name: &&str| {
        let is_torch = ["pt", "pth", "ckpt"].iter().any(|extension| has_extension(name, extension));
        let stem = Path::new(name).file_stem().unwrap_or_default();
        has_extension(name, "onnx") || (is_torch && (stem == "model" || stem == "pytorch_model"))
    };
    visible.filter(is_model).collect()
}

pub(crate) fn several_models(files: &[&str]) -> Error {
    Error::new(ErrorKind::BadArgument, format_args!("it holds several models; open one of {files:?}"))
}

/// The models whose tensors together are the folder's: one, or several sets of safetensors files with no index.
pub(crate) fn choose(mut models: Models<'_>) -> Result<Models<'_>> {
    models.retain(|name, model| may_be_chosen(name, model));
    if models.keys().any(|name| name.format != Format::Gguf) {
        models.retain(|name, _| name.format != Format::Gguf);
    }
    drop_other_forms(&mut models);

    let usual = ModelName { stem: "model".into(), format: Format::Safetensors };
    let is_indexed = |model: &Model<'_>| model.index.is_some();
    if models.get(&usual).is_some_and(|model| is_indexed(model) || !model.whole.is_empty()) {
        models.retain(|name, _| *name == usual);
    } else if models.iter().any(|(name, model)| name.format == Format::Safetensors && is_indexed(model)) {
        // An index may give its shards any names, so files of other names are no sign of a second model.
        let indexed: Vec<_> =
            models.iter().filter(|(_, model)| is_indexed(model)).map(|(name, _)| name.clone()).collect();
        models.retain(|name, model| {
            is_indexed(model) || name.is_standard() || indexed.iter().any(|other| other.is_variant_of(name))
        });
    }
    let can_be_joined =
        models.iter().all(|(name, model)| name.format == Format::Safetensors && !is_indexed(model));
    if models.is_empty() {
        let cause = "it holds no safetensors, PyTorch, GGUF or ONNX model, plain or packed";
        return Err(Error::new(ErrorKind::BadArgument, cause));
    }
    if models.len() > 1 && !can_be_joined {
        return Err(several_models(&Vec::from_iter(
            models.values().filter_map(|model| model.files().next()),
        )));
    }
    Ok(models)
}

/// Fails if the folder has a main model in a format that [`choose`] passes over, and what was chosen may be only a
/// part that goes with it, such as a head.
pub(crate) fn check_hides_none(chosen: &Models<'_>, names: &BTreeSet<&OsStr>) -> Result<()> {
    let is_main = |(name, model): (&ModelName, &Model<'_>)| name.is_standard() || model.index.is_some();
    if chosen.iter().any(is_main) {
        return Ok(());
    }
    let Some(file) = chosen.values().flat_map(Model::files).next() else { return Ok(()) };
    for stem in ["model", "pytorch_model"] {
        for extension in ["pt", "pth", "ckpt", "gguf", "onnx"] {
            let main = format!("{stem}.{extension}");
            if names.contains(OsStr::new(&main)) {
                return Err(several_models(&[&main, file]));
            }
        }
    }
    Ok(())
}

/// Drops each variant whose main model is there, and each pickle that is also there as safetensors.
fn drop_other_forms(models: &mut Models<'_>) {
    let standard: Vec<_> = models.keys().filter(|name| name.is_standard()).cloned().collect();
    models.retain(|name, _| {
        !standard
            .iter()
            .any(|main| name.is_variant_of(main) || (name.stem == main.stem && main.format < name.format))
    });
}
