//! The symbolic links that must follow a file when its name changes.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::FileId;
use crate::error::InFile;
use crate::io::output::folder_of;
use crate::io::tree::resolve_parent;
use crate::{Error, ErrorKind, Result};

#[derive(Clone, PartialEq, Eq)]
pub(in crate::commands) struct Link {
    pub(in crate::commands) path: PathBuf,
    /// What the link says.
    pub(in crate::commands) target: PathBuf,
}

impl Link {
    /// The link at this path, if there is one.
    pub(in crate::commands) fn at(path: &Path) -> Option<Self> {
        Some(Self { path: path.to_owned(), target: fs::read_link(path).ok()? })
    }

    /// The name that it leads to first, which may be another link.
    pub(in crate::commands) fn next_name(&self) -> PathBuf {
        resolve_parent(&folder_of(&self.path).join(&self.target))
    }

    /// Makes the link, unless its name leads to the same file already.
    pub(super) fn make(&self) -> Result<()> {
        #[cfg(unix)]
        let made = std::os::unix::fs::symlink(&self.target, &self.path);
        #[cfg(windows)]
        let made = std::os::windows::fs::symlink_file(&self.target, &self.path);
        match made {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                if FileId::of(&self.path).ok() == Some(FileId::of(&self.next_name())?) {
                    return Ok(());
                }
                let cause = format!("it is in the way of a link to {}", self.target.display());
                Err(Error::new(ErrorKind::Io(error.kind()), cause).in_file(&self.path))
            }
            made => made.in_file(&self.path),
        }
    }
}

/// Links, by the name that each leads to first. Paths have the links in their folders resolved.
#[derive(Default)]
pub(in crate::commands) struct Links(BTreeMap<PathBuf, Vec<Link>>);

impl Links {
    pub(in crate::commands) fn add(&mut self, link: Link) {
        self.0.entry(link.next_name()).or_default().push(link);
    }

    /// The names that links lead to first.
    pub(in crate::commands) fn next_names(&self) -> impl Iterator<Item = &PathBuf> {
        self.0.keys()
    }

    /// All the links that lead to a name, each after any link that it leads through.
    pub(in crate::commands) fn leading_to(&self, name: &Path) -> Vec<Link> {
        let mut found = self.0.get(name).cloned().unwrap_or_default();
        let mut followed = 0;
        while followed < found.len() {
            // A circle can only come back to where it began.
            if found[followed].path != name {
                found.extend(self.0.get(&found[followed].path).into_iter().flatten().cloned());
            }
            followed += 1;
        }
        found
    }
}
