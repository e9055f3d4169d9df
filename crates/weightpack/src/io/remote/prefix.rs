//! Small objects under a store's prefix, for the Python package's checkpoints and updates.

use std::fs;
use std::path::Path;
use std::time::SystemTime;

use super::MAX_REQUESTS;
use super::commit::settle_all;
use crate::error::InFile;
use crate::io::location::Location;
use crate::io::output::folder_of;
use crate::io::tree::{REPLACING, is_work_name};
use crate::{Address, Result, workers};

/// Names are relative to the prefix.
pub struct Prefix(Location);

/// An object in a folder.
pub struct Listed {
    /// Its path within the folder.
    pub name: String,
    /// Its length in bytes.
    pub size: u64,
    /// By the store's clock.
    pub modified: SystemTime,
    /// It changes with the content.
    pub entity_tag: Option<String>,
}

impl Prefix {
    /// Finds the credentials. It fails unless the address is in a store.
    pub fn open(address: &Path) -> Result<Self> {
        Address::new(address).check_output()?;
        Ok(Self(Location::new(address)?))
    }

    /// The object appears whole or not at all. Without `overwrite`, only one of several writers succeeds.
    pub fn write(&self, name: &str, bytes: Vec<u8>, overwrite: bool) -> Result<()> {
        let file = self.0.join(name);
        file.object()?.put(bytes.into(), overwrite).in_file(&file.name)
    }

    /// All of one version of the object.
    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        let file = self.0.join(name);
        file.object()?.read().in_file(&file.name)
    }

    /// Copies objects to the same paths in a local folder, several at a time.
    pub fn download(&self, names: &[String], folder: &Path) -> Result<()> {
        workers::run(names.len().min(MAX_REQUESTS), names.iter(), |names| {
            for name in names {
                let (bytes, path) = (self.read(name)?, folder.join(name));
                fs::create_dir_all(folder_of(&path)).and_then(|()| fs::write(&path, bytes)).in_file(&path)?;
            }
            Ok(())
        })
    }

    /// Whether there is such an object.
    pub fn exists(&self, name: &str) -> Result<bool> {
        let file = self.0.join(name);
        Ok(file.object()?.size().in_file(&file.name)?.is_some())
    }

    /// It is no error if there is no such object.
    pub fn delete(&self, name: &str) -> Result<()> {
        let file = self.0.join(name);
        file.object()?.delete().in_file(&file.name)
    }

    /// The objects directly in a folder, whose name may be empty, and with `is_recursive` those below it too.
    pub fn list(&self, folder: &str, is_recursive: bool) -> Result<Vec<Listed>> {
        let folder = self.0.join(folder);
        let list = || folder.object()?.children(is_recursive).in_file(&folder.name);
        let mut children = list()?;
        let marks = children.iter().map(|(name, _)| Path::new(name)).filter(|name| name.ends_with(REPLACING));
        if settle_all(&folder, marks.filter_map(Path::parent))? {
            children = list()?;
        }
        let mut listed = Vec::new();
        for (name, object) in children {
            if !Path::new(&name).iter().any(is_work_name) {
                let modified = object.last_modified.into();
                listed.push(Listed { name, size: object.size, modified, entity_tag: object.e_tag });
            }
        }
        Ok(listed)
    }
}
