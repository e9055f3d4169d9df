//! The files of a base, which no output of the same call may replace or remove.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use super::Chain;
use crate::formats::store::Store;
use crate::io::tree::resolve;
use crate::{Address, Checkpoint, Error, ErrorKind, Result};

/// Fails if an output is one of the base's files, or the folder that they are in.
pub(crate) fn refuse_to_overwrite_base(output: &Path, base: Option<&Checkpoint>) -> Result<()> {
    BaseFiles::of(base.filter(|_| BaseFiles::may_have(output))).refuse_to_overwrite(output)
}

/// A base's files and their folders, here or in a store, to hold many outputs against.
#[derive(Default)]
pub(crate) struct BaseFiles {
    files: HashSet<PathBuf>,
    folders: HashSet<PathBuf>,
    /// The files further down their chains, each with the name of a file that needs it.
    links: HashMap<PathBuf, PathBuf>,
}

/// One spelling for each file or folder.
fn identity(path: &Path) -> PathBuf {
    let address = Address::new(path);
    if address.is_remote() { address.name().to_owned() } else { resolve(path) }
}

impl BaseFiles {
    /// Of a folder's counterparts, it has those that packing has asked for so far.
    pub(crate) fn of(base: Option<&Checkpoint>) -> Self {
        let mut found = Self::default();
        for base in std::iter::successors(base, |base| base.base.as_deref()) {
            let counterparts = base.folder.iter().flat_map(|folder| folder.opened());
            for file in counterparts.chain([base]).flat_map(Checkpoint::stores) {
                found.add(file);
            }
            if base.folder.is_some() {
                found.folders.insert(identity(base.opened_by()));
            }
        }
        found
    }

    /// Whether an output could be among any base's files, which is quicker to see than whether it is.
    pub(crate) fn may_have(output: &Path) -> bool {
        output.exists() || Address::new(output).is_in_store()
    }

    pub(crate) fn add(&mut self, file: &Store<'_>) {
        let address = Address::new(&file.name).is_remote().then_some(&file.name);
        let Some(path) = file.place.as_ref().or(address) else { return };
        self.files.insert(identity(path));
        self.folders.extend(path.parent().map(identity));
        self.links.extend(Chain::of(file).files.iter().map(|link| (resolve(link), file.name.clone())));
    }

    pub(crate) fn refuse_to_overwrite(&self, output: &Path) -> Result<()> {
        let path = identity(output);
        let cause = if self.files.contains(&path) {
            "the output is the base, or part of it".to_owned()
        } else if self.folders.contains(&path) {
            "the output is the base's folder".to_owned()
        } else if let Some(needing) = self.links.get(&path) {
            format!("the output is a link that the base {} needs", needing.display())
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::BadArgument, cause).in_file(output))
    }
}
