//! What a plan does to the files that are in its output already.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use super::Plan;
use super::write::Made;
use crate::checkpoint::base::BaseFiles;
use crate::checkpoint::folder::manifest::{MANIFEST, Manifest};
use crate::checkpoint::folder::models::{self, Models};
use crate::checkpoint::folder::names::{
    Format, ModelName, has_extension, is_index, is_weights_name, original_name,
};
use crate::checkpoint::folder::split;
use crate::commands::output::{is_lossy, refuse_to_lose_exact, would_touch_source};
use crate::formats::store::Store;
use crate::io::location::Location;
use crate::io::output::check_vacant;
use crate::io::tree::{Children, Node, list_local, resolve};
use crate::io::work_folder::WorkFolder;
use crate::{Error, ErrorKind, Options, Result};

/// Libraries apply files of these kinds to whatever weights they find beside them, as they do `adapter_config.json`,
/// `modules.json`, `generation_config.json` and a chat template.
const SETTINGS_EXTENSIONS: [&str; 3] = ["jinja", "json", "model"];

/// Llama's own layout has no index and no count in its names: all the files that are numbered like this one load.
const FIRST_NATIVE_SHARD: &str = "consolidated.00.pth";

type Names = BTreeSet<OsString>;

impl Plan {
    /// Fails if the output would harm the source, the base or itself, or put a dead link in place of a file.
    pub(super) fn check_targets(&self, output: &Path, options: &Options) -> Result<()> {
        let work = resolve(&WorkFolder::path_for(output));
        if self.jobs.iter().any(|job| job.origin.starts_with(&work)) {
            return Err(would_touch_source(output, "has a work folder that holds some of the source"));
        }
        let mut sources = HashMap::new();
        let files = self.jobs.iter().map(|job| (job.target(), &job.relative));
        for (target, relative) in files.chain(self.links.keys().map(|link| (link.clone(), link))) {
            if let Some(other) = sources.insert(target, relative) {
                let cause =
                    format!("it and {} would have the same output", self.root().join(other).display());
                return Err(Error::new(ErrorKind::BadArgument, cause).in_file(self.root().join(relative)));
            }
        }
        for job in &self.jobs {
            check_vacant(&output.join(job.target()), true)?;
        }
        for (relative, target) in &self.links {
            let path = output.join(relative);
            if path.exists() && path.read_link().ok().as_ref() != Some(target) {
                let cause =
                    format!("a link to {}, which cannot be followed, would replace it", target.display());
                return Err(Error::new(ErrorKind::BadArgument, cause).in_file(path));
            }
        }
        self.check_may_remove(sources.keys(), output, options)
    }

    /// Fails if one of these paths in the output is part of the source or of the base.
    fn check_may_remove<'a>(
        &self,
        paths: impl Iterator<Item = &'a PathBuf>,
        output: &Path,
        options: &Options,
    ) -> Result<()> {
        let origins: HashSet<_> = self.jobs.iter().map(|job| &job.origin).collect();
        let root = resolve(self.root());
        let base = BaseFiles::of(options.base.as_deref());
        for path in paths.map(|relative| output.join(relative)) {
            base.refuse_to_overwrite(&path)?;
            let found = resolve(&path);
            if origins.contains(&found) || found.starts_with(&root) {
                return Err(would_touch_source(&path, "is part of the source"));
            }
        }
        Ok(())
    }

    /// The names that the plan puts in each folder of the output.
    fn new_names(&self) -> BTreeMap<&Path, Names> {
        let mut names = BTreeMap::new();
        for folder in self.folders.keys() {
            names.insert(folder.as_path(), Names::from_iter(self.is_packing.then(|| MANIFEST.into())));
        }
        let subfolders = self.folders.keys().filter(|folder| folder.file_name().is_some());
        for target in
            self.jobs.iter().map(|job| job.target()).chain(self.links.keys().chain(subfolders).cloned())
        {
            let (folder, name) = split(&target);
            if let Some(names) = names.get_mut(folder) {
                names.insert(name.to_owned());
            }
        }
        names
    }

    /// The output's older files that must go with those that are replaced. It fails if any other would stay that could
    /// load in place of the new weights.
    pub(super) fn stale_files(&self, output: &Path, options: &Options) -> Result<Vec<PathBuf>> {
        self.stale_among(|folder| list_local(&output.join(folder)).ok(), output, options)
    }

    /// The same, given what each of the output's folders holds.
    pub(super) fn stale_among(
        &self,
        list: impl Fn(&Path) -> Option<Children>,
        output: &Path,
        options: &Options,
    ) -> Result<Vec<PathBuf>> {
        let new_names = self.new_names();
        let has_model = new_names.values().any(|names| !loaded_models(names).is_empty());
        let mut stale = Vec::new();
        for (folder, new) in &new_names {
            let path = output.join(folder);
            let Some(mut children) = list(folder) else { continue };
            children.retain(|_, node| *node != Node::Folder);
            let old: Names = children.into_keys().collect();
            let removed = replaced_with_model(&path, &old, new);
            if has_model {
                let left: Names =
                    old.into_iter().filter(|name| !new.contains(name) && !removed.contains(name)).collect();
                refuse_rivals(&path, &left, new)?;
            }
            stale.extend(removed.iter().map(|name| folder.join(name)));
        }
        // Packing opens more of the base, so the targets are checked again.
        let targets =
            Vec::from_iter(self.jobs.iter().map(|job| job.target()).filter(|_| options.base.is_some()));
        self.check_may_remove(stale.iter().chain(&targets), output, options)?;
        Ok(stale)
    }

    /// Fails if the options keep exact files, and lossy ones would take the place of one.
    pub(super) fn check_keeps_exact(
        &self,
        made: &[Made],
        stale: &[PathBuf],
        output: &Path,
        options: &Options,
    ) -> Result<()> {
        for (job, made) in self.jobs.iter().zip(made) {
            refuse_to_lose_exact(&made.path, &output.join(job.target()), options)?;
        }
        if options.keep_exact
            && !stale.is_empty()
            && let Some(lossy) = made.iter().find(|made| is_lossy(&made.path))
        {
            for relative in stale.iter().filter(|relative| is_weights_name(relative)) {
                refuse_to_lose_exact(&lossy.path, &output.join(relative), options)?;
            }
        }
        Ok(())
    }

    /// Makes each folder that existed before as private as its source, unless it also holds files of the user's own.
    pub(super) fn restrict_existing_folders(&self, output: &Path) {
        for (folder, new) in self.new_names() {
            let path = output.join(folder);
            if let Some(access) = self.folders[folder].access
                && list_local(&path).is_ok_and(|children| children.keys().all(|name| new.contains(name)))
            {
                access.restrict_folder(&path);
            }
        }
    }
}

fn models_of(stored: &Names) -> Models<'_> {
    models::group(stored.iter().map(|name| original_name(name)))
}

/// The models that opening a folder of these files would load.
fn loaded_models(stored: &Names) -> Models<'_> {
    models::choose(models_of(stored)).unwrap_or_default()
}

fn model_of(stored: &OsStr) -> Option<ModelName> {
    ModelName::of(original_name(stored))
}

/// The old files, of other names than the new ones, that are the earlier form of what is written: the same file packed
/// or plain, the same model in other shards, and all the weights and settings of a packed folder whose model is replaced.
fn replaced_with_model(folder: &Path, old: &Names, new: &Names) -> Names {
    let mut whole_models = models_of(new);
    whole_models.retain(|_, model| model.has_weights() && model.missing_shards().is_empty());
    // Files of other names, such as `step-1` and `step-2`, are each a model, and one does not replace the rest.
    let is_replaced =
        |old: &ModelName| old.is_standard() && whole_models.keys().any(|new| new.stem == old.stem);
    let is_model_replaced = models_of(old).keys().any(is_replaced)
        || [old, new].iter().all(|names| names.iter().any(|name| original_name(name) == FIRST_NATIVE_SHARD));
    let read_manifest = || Manifest::read(&Store::open_plain(&Location::new(&folder.join(MANIFEST))?)?);
    let listed = match read_manifest() {
        Ok(manifest) if is_model_replaced => manifest.content.entries,
        _ => BTreeMap::new(),
    };
    let new_originals: HashSet<_> = new.iter().map(|name| original_name(name)).collect();
    let mut replaced = Names::new();
    for name in old.difference(new) {
        let is_part_of_model = is_weights_name(name)
            || SETTINGS_EXTENSIONS.iter().any(|extension| has_extension(name, extension));
        if (new_originals.contains(original_name(name)) && name != MANIFEST)
            || model_of(name).is_some_and(|model| whole_models.contains_key(&model))
            || (is_part_of_model && listed.contains_key(name))
        {
            replaced.insert(name.clone());
        }
    }
    let manifest = OsStr::new(MANIFEST);
    if (is_model_replaced || !replaced.is_empty()) && old.contains(manifest) && !new.contains(manifest) {
        replaced.insert(manifest.to_owned());
    }
    replaced
}

/// Fails if weightpack's rule, or a framework's, could load one of the files that are `left` in place of the new ones.
/// They may be all that the user has of another model, so they are not removed.
fn refuse_rivals(folder: &Path, left: &Names, new: &Names) -> Result<()> {
    let after: Names = left.union(new).cloned().collect();
    let loaded = loaded_models(&after);
    let has_new_model = !loaded_models(new).is_empty();
    for name in left {
        let Some(model) = model_of(name) else { continue };
        let is_looked_for = model.is_standard() && model.format != Format::Gguf && !is_index(name);
        if loaded.contains_key(&model) || (has_new_model && is_looked_for) {
            let cause = "it could load in place of the new weights, which do not replace it; remove it, or write elsewhere";
            return Err(Error::new(ErrorKind::BadArgument, cause).in_file(folder.join(name)));
        }
    }
    Ok(())
}
