//! A folder as a base. Besides its model, it offers each file its *counterpart*: the file whose path within the base ends
//! as that file's path does, packed or plain, and the model of the subfolder that has it.

use std::collections::{BTreeMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use super::spellings;
use crate::checkpoint::folder::inner_file;
use crate::checkpoint::folder::names::{has_weight_extension, original_name};
use crate::checkpoint::shards;
use crate::formats::store::Store;
use crate::io::location::Location;
use crate::io::tree::{Node, Tree, resolve};
use crate::{Checkpoint, ErrorKind, Result};

/// A counterpart lies no deeper in the base than this.
const MAX_DEPTH: usize = 8;

/// Nothing is listed or opened until a file asks for it.
pub(crate) struct BaseFolder {
    location: Location,
    /// There is none if the location proves to be no folder.
    tree: OnceLock<Result<Option<Tree>>>,
    top: Entry,
    /// The files of the model that it was opened with.
    model_files: OnceLock<HashSet<PathBuf>>,
}

/// A file or subfolder of the base.
#[derive(Default)]
struct Entry {
    relative: PathBuf,
    is_folder: bool,
    children: OnceLock<Result<BTreeMap<OsString, Entry>>>,
    /// There is none if it holds no tensors, or no one model.
    opened: OnceLock<Result<Option<Checkpoint>>>,
}

impl std::fmt::Debug for BaseFolder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("BaseFolder").field(&self.location.name).finish()
    }
}

fn kept<T>(cell: &OnceLock<Result<T>>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    cell.get_or_init(make).as_ref().map_err(Clone::clone)
}

impl Entry {
    fn children(&self, tree: &Tree) -> Result<&BTreeMap<OsString, Entry>> {
        kept(&self.children, || {
            let mut children = BTreeMap::new();
            for (name, node) in tree.list(&self.relative)?.unwrap_or_default() {
                if matches!(node, Node::File | Node::Folder) {
                    let relative = self.relative.join(&name);
                    children.insert(
                        name,
                        Entry { relative, is_folder: node == Node::Folder, ..Entry::default() },
                    );
                }
            }
            Ok(children)
        })
    }

    fn descend(&self, tree: &Tree, folders: &[&OsStr]) -> Result<Option<&Entry>> {
        let Some((first, rest)) = folders.split_first() else { return Ok(Some(self)) };
        match self.children(tree)?.get(*first) {
            Some(child) if child.is_folder => child.descend(tree, rest),
            _ => Ok(None),
        }
    }

    fn open(&self, tree: &Tree) -> Result<Option<&Checkpoint>> {
        let opened = kept(&self.opened, || {
            let location = tree.location(&self.relative);
            if self.is_folder {
                return Ok(shards::open(&location).ok());
            }
            let file = Store::open(&location)?;
            let place = file.place.clone();
            let mut file = inner_file(file)?;
            file.place = place;
            match Checkpoint::from_store(file) {
                Err(error) if error.is_about_content() && error.kind() != ErrorKind::Corrupt => Ok(None),
                opened => opened.map(Some),
            }
        })?;
        Ok(opened.as_ref())
    }

    fn has_weights(&self, tree: &Tree, depth: usize) -> bool {
        let Ok(children) = self.children(tree) else { return false };
        children.values().any(|child| match child.is_folder {
            true => depth < MAX_DEPTH && child.has_weights(tree, depth + 1),
            false => has_weight_extension(&child.relative),
        })
    }
}

impl BaseFolder {
    pub(crate) fn new(location: Location) -> Arc<Self> {
        Arc::new(Self {
            location,
            tree: OnceLock::new(),
            top: Entry::default(),
            model_files: OnceLock::new(),
        })
    }

    fn tree(&self) -> Result<Option<&Tree>> {
        let make = || self.location.is_folder()?.then(|| Tree::new(self.location.clone())).transpose();
        Ok(kept(&self.tree, make)?.as_ref())
    }

    /// The counterparts that have been asked for.
    pub(super) fn opened(&self) -> Vec<&Checkpoint> {
        let (mut opened, mut waiting) = (Vec::new(), vec![&self.top]);
        while let Some(entry) = waiting.pop() {
            if let Some(Ok(Some(counterpart))) = entry.opened.get() {
                opened.push(counterpart);
            }
            if let Some(Ok(children)) = entry.children.get() {
                waiting.extend(children.values());
            }
        }
        opened
    }

    /// Adds the counterparts of a file of this path, those with the longest ending in common first. `model` has been
    /// opened already, and the folder `except` is passed over.
    fn add_counterparts<'a>(
        &'a self,
        path: &Path,
        model: &Checkpoint,
        except: Option<&Path>,
        parts: &mut Vec<&'a Checkpoint>,
    ) -> Result<()> {
        let names: Vec<_> = path.iter().collect();
        let (Some(tree), Some((name, folders))) = (self.tree()?, names.split_last()) else { return Ok(()) };
        for first in folders.len().saturating_sub(MAX_DEPTH)..=folders.len() {
            let Some(folder) = self.top.descend(tree, &folders[first..])? else { continue };
            if except.is_some_and(|except| resolve(&tree.location(&folder.relative).name) == except) {
                continue;
            }
            let children = folder.children(tree)?;
            let file =
                spellings(Path::new(original_name(name))).find_map(|name| children.get(name.as_os_str()));
            if let Some(file) = file.filter(|file| !file.is_folder) {
                let name = tree.location(&file.relative).name;
                let model_files =
                    self.model_files.get_or_init(|| model.stores().map(|store| store.name.clone()).collect());
                if !model_files.contains(&name) {
                    parts.extend(file.open(tree)?);
                }
            }
            if first < folders.len() {
                parts.extend(folder.open(tree)?);
            }
        }
        Ok(())
    }
}

impl Checkpoint {
    /// Opens a [base](crate::Options::base). Unlike [`Checkpoint::open`], it takes a folder that is not one model, such as
    /// a pipeline's. It then lists no tensors, and only its files' counterparts gain from it.
    pub fn open_base(path: impl AsRef<Path>) -> Result<Self> {
        let location = Location::new(path.as_ref())?;
        let error = match shards::open(&location) {
            Ok(model) => return Ok(model.with_folder(location)),
            Err(error) => error,
        };
        let folder = BaseFolder::new(location.clone());
        match folder.tree() {
            Ok(Some(tree)) if error.file() == Some(&location.name) && folder.top.has_weights(tree, 0) => {
                Ok(Self { folder: Some(folder), ..Self::new(&location.name, Vec::new(), None)? })
            }
            _ => Err(error),
        }
    }

    /// The same checkpoint, which as a base offers the counterparts at this location, unless that is its one file.
    pub(crate) fn with_folder(self, location: Location) -> Self {
        let is_file = self.stores().any(|store| store.name == location.name);
        Self { folder: (!is_file).then(|| BaseFolder::new(location)), ..self }
    }

    /// The path that it was opened by. Its name may be that of a folder's one file.
    pub(crate) fn opened_by(&self) -> &Path {
        self.folder.as_ref().map_or(self.name(), |folder| &folder.location.name)
    }

    /// What a file at this place may become a difference from, the likeliest first. That is never a file beside it,
    /// unless of the base's model: its user is about to take the archives for a whole copy of that folder.
    pub(crate) fn parts_for_writing(&self, file: &Path) -> Result<Vec<&Checkpoint>> {
        let mut parts = Vec::new();
        if let Some(folder) = &self.folder {
            folder.add_counterparts(file, self, file.parent(), &mut parts)?;
        }
        parts.push(self);
        Ok(parts)
    }

    /// What an archive may be a difference from. `called` is its name for its base, which serves if it has been renamed.
    pub(super) fn parts_for_reading(&self, archive: &Store<'_>, called: &str) -> Result<Vec<&Checkpoint>> {
        let mut parts = Vec::new();
        if let Some(folder) = &self.folder {
            for path in [archive.path(), Path::new(called)] {
                folder.add_counterparts(path, self, None, &mut parts)?;
            }
        }
        parts.push(self);
        Ok(parts)
    }
}
