//! Listing folders, local or remote, without weightpack's own work files.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::location::Location;
use crate::error::InFile;
use crate::{Address, Error, ErrorKind, Result};

/// A work folder has this added to its output's name or, inside an output that exists, starts with it.
pub(crate) const WORK_FOLDER: &str = ".weightpack-partial";
/// An unfinished file's name starts and ends with these.
pub(crate) const WORK_FILE_PREFIX: &str = ".weightpack-";
pub(crate) const WORK_FILE_SUFFIX: &str = ".partial";
/// A file that lies in a folder for as long as only some of its files have been replaced.
pub(crate) const REPLACING: &str = ".weightpack-replacing";
/// The file that lists a packed folder.
pub(crate) const MANIFEST: &str = ".weightpack-manifest";

pub(crate) fn is_work_name(name: &OsStr) -> bool {
    let name = name.to_string_lossy();
    name.starts_with(WORK_FOLDER)
        || name.ends_with(WORK_FOLDER)
        || (name.starts_with(WORK_FILE_PREFIX) && name.ends_with(WORK_FILE_SUFFIX))
}

/// What a name in a folder leads to, with links followed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Node {
    Folder,
    File,
    /// A link that leads nowhere, or round in a circle, and what it says.
    BrokenLink(PathBuf),
}

/// What is directly in a folder.
pub(crate) type Children = BTreeMap<OsString, Node>;

/// A folder and all below it. A local one is listed anew each time, and a remote one only once.
pub(crate) struct Tree {
    pub(crate) root: Location,
    listing: Listing,
}

enum Listing {
    Local,
    /// By the relative path of each folder.
    Remote(BTreeMap<PathBuf, Children>),
    /// Files can only be asked for by name.
    Unavailable,
}

impl Tree {
    /// In a store, a folder whose files are being replaced is first waited for, or finished if its writer has stopped.
    pub(crate) fn new(root: Location) -> Result<Self> {
        let tree = Self::as_found(root)?;
        #[cfg(feature = "remote")]
        if let Listing::Remote(folders) = &tree.listing
            && Address::new(&tree.root.name).is_in_store()
        {
            let marked = folders.iter().filter(|(_, children)| children.contains_key(OsStr::new(REPLACING)));
            if super::remote::commit::settle_all(&tree.root, marked.map(|(folder, _)| &**folder))? {
                return Self::as_found(tree.root);
            }
        }
        Ok(tree)
    }

    pub(crate) fn as_found(root: Location) -> Result<Self> {
        if root.is_local() {
            return Ok(Self { root, listing: Listing::Local });
        }
        if root.is_web() {
            return Ok(Self::unlisted(root));
        }
        let mut folders = BTreeMap::<PathBuf, Children>::new();
        for file in root.remote_files()? {
            if file.iter().any(is_work_name) {
                continue;
            }
            for path in file.ancestors() {
                if let (Some(parent), Some(name)) = (path.parent(), path.file_name()) {
                    let node = if path == file { Node::File } else { Node::Folder };
                    folders.entry(parent.to_owned()).or_default().insert(name.to_owned(), node);
                }
            }
        }
        Ok(Self { root, listing: Listing::Remote(folders) })
    }

    /// A tree that is never listed.
    pub(crate) fn unlisted(root: Location) -> Self {
        Self { root, listing: Listing::Unavailable }
    }

    /// The file or folder at a relative path, which may be empty.
    pub(crate) fn location(&self, relative: &Path) -> Location {
        if relative.as_os_str().is_empty() { self.root.clone() } else { self.root.join(relative) }
    }

    /// What is directly in a folder, unless that cannot be listed. It fails for a folder that is half replaced.
    pub(crate) fn list(&self, relative: &Path) -> Result<Option<Children>> {
        let path = self.location(relative).name;
        if matches!(self.listing, Listing::Unavailable) {
            return Ok(None);
        }
        let children = self.children(relative)?;
        // A listing is not atomic, and can miss a name that appears while it is made.
        let is_marked_now = self.root.is_local() && path.join(REPLACING).exists();
        if is_marked_now || children.contains_key(OsStr::new(REPLACING)) {
            return Err(being_replaced(&path));
        }
        Ok(Some(children))
    }

    /// What is known to be directly in a folder, even one that is half replaced.
    pub(crate) fn children(&self, relative: &Path) -> Result<Children> {
        let path = self.location(relative).name;
        match &self.listing {
            Listing::Local => list_local(&path).in_file(&path),
            Listing::Remote(folders) => Ok(folders.get(relative).cloned().unwrap_or_default()),
            Listing::Unavailable => Ok(Children::new()),
        }
    }

    /// Fails if a store's folder has been marked as half replaced since it was listed.
    pub(crate) fn check_not_being_replaced(&self) -> Result<()> {
        if Address::new(&self.root.name).is_in_store() && self.root.join(REPLACING).exists()? {
            return Err(being_replaced(&self.root.name));
        }
        Ok(())
    }

    /// Shows `visit` each folder's relative path and contents, in order, and a folder before those in it. The walk
    /// goes on into the folders that `visit` leaves among the contents.
    pub(crate) fn walk(&self, mut visit: impl FnMut(&Path, &mut Children) -> Result<()>) -> Result<()> {
        self.walk_from(Path::new(""), &mut Vec::new(), &mut visit)
    }

    /// `ancestors` are the resolved paths of the folders above this one in the walk.
    fn walk_from(
        &self,
        folder: &Path,
        ancestors: &mut Vec<PathBuf>,
        visit: &mut dyn FnMut(&Path, &mut Children) -> Result<()>,
    ) -> Result<()> {
        let path = self.location(folder).name;
        let Some(mut children) = self.list(folder)? else {
            let cause = "a web folder cannot be listed; name a file in it";
            return Err(Error::new(ErrorKind::BadArgument, cause).in_file(path));
        };
        ancestors.push(resolve(&path));
        for (name, node) in &mut children {
            let child = path.join(name);
            if *node == Node::Folder && ancestors.contains(&resolve(&child)) {
                *node = Node::BrokenLink(fs::read_link(&child).in_file(&child)?);
            }
        }
        visit(folder, &mut children)?;
        for (name, node) in children {
            if node == Node::Folder {
                self.walk_from(&folder.join(name), ancestors, visit)?;
            }
        }
        ancestors.pop();
        Ok(())
    }

    /// All that is in the tree, by relative path.
    pub(crate) fn nodes(&self) -> Result<BTreeMap<PathBuf, Node>> {
        let mut nodes = BTreeMap::new();
        self.walk(|folder, children| {
            nodes.extend(children.iter().map(|(name, node)| (folder.join(name), node.clone())));
            Ok(())
        })?;
        Ok(nodes)
    }
}

fn being_replaced(folder: &Path) -> Error {
    let cause = "its files are being replaced; if that write was stopped, run it again";
    Error::new(ErrorKind::Io(io::ErrorKind::ResourceBusy), cause).in_file(folder)
}

/// What is directly in a local folder, even one that is half replaced. An empty path is the current folder.
pub(crate) fn list_local(folder: &Path) -> io::Result<Children> {
    let mut children = Children::new();
    for entry in fs::read_dir(Path::new(".").join(folder))? {
        let entry = entry?;
        if is_work_name(&entry.file_name()) {
            continue;
        }
        let mut kind = entry.file_type()?;
        if kind.is_symlink()
            && let Ok(target) = fs::metadata(entry.path())
        {
            kind = target.file_type();
        }
        let node = if kind.is_symlink() {
            Node::BrokenLink(fs::read_link(entry.path())?)
        } else if kind.is_dir() {
            Node::Folder
        } else {
            Node::File
        };
        children.insert(entry.file_name(), node);
    }
    Ok(children)
}

/// The absolute path with its links resolved, as far as it exists.
pub(crate) fn resolve(path: &Path) -> PathBuf {
    Path::new(".").join(path).canonicalize().unwrap_or_else(|_| resolve_parent(path))
}

/// Where the name itself is: [`resolve`], except that a last link is not followed.
pub(crate) fn resolve_parent(path: &Path) -> PathBuf {
    match (path.parent(), path.file_name()) {
        (Some(parent), Some(name)) => resolve(parent).join(name),
        _ => path.to_owned(),
    }
}
