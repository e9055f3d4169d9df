//! A folder as it was before packing, of one moment.

mod directory;
pub(crate) mod manifest;
pub(crate) mod models;
pub(crate) mod names;
mod twins;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::{fmt, io};

pub(crate) use directory::Directory;
use manifest::{Digest, Entry, MANIFEST, Manifest};
use names::{has_extension, is_weights_name};
pub(crate) use twins::{check_same_content, inner_file};

use super::Checkpoint;
use crate::error::InFile;
use crate::formats::store::Store;
use crate::io::fingerprint::Fingerprint;
use crate::io::location::Location;
use crate::io::packed_name;
use crate::io::tree::{Children, Tree, resolve};
use crate::io::{is_contained, without_dots};
use crate::workers::{self, lock};
use crate::{Error, ErrorKind, Result};

/// How many remote files are looked at again at once.
const MAX_REQUESTS: usize = 24;

/// A plain or packed folder, by the names that its files had before packing. It is for programs that have their own
/// rules for which files are the model.
///
/// Ask for the files that you need, and then call [`Folder::check_unchanged`]. If that passes, they were all in the
/// folder at one moment.
pub struct Folder {
    tree: Tree,
    /// Those that have been looked into, by relative path.
    directories: Mutex<BTreeMap<PathBuf, Arc<Directory>>>,
    /// The change stamp that each file had when it was first opened, by its stored relative path.
    stamps: Mutex<BTreeMap<PathBuf, Option<String>>>,
}

/// Whether a change to a file of this name could change the model. A growing log cannot.
fn is_model_file(name: impl AsRef<Path>) -> bool {
    let name = name.as_ref();
    is_weights_name(name) || has_extension(name, "json") || name.ends_with(MANIFEST)
}

pub(crate) fn changed_while_read(path: &Path) -> Error {
    Error::from(io::Error::other("it changed while its folder was being read")).in_file(path)
}

impl Folder {
    /// Opens a local folder or, with the `remote` feature, one at an address.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let folder = Self::at(Location::new(path.as_ref())?)?;
        folder.directory(Path::new(""))?;
        Ok(folder)
    }

    pub(crate) fn at(mut location: Location) -> Result<Self> {
        // A link such as `latest` may be pointed at another folder, and back, between the opening of two shards.
        if location.is_local() && location.name.components().as_path().is_symlink() {
            location = Location::new(&resolve(&location.name))?;
        }
        Ok(Self::of(Tree::new(location)?))
    }

    /// The folder of a file that was named. The right to read a bucket's file does not bring the right to list it.
    pub(super) fn around(file: &Location) -> Result<Self> {
        let parent = file.parent();
        if parent.is_local() || parent.is_pinned() {
            Self::at(parent)
        } else {
            Ok(Self::of(Tree::unlisted(parent)))
        }
    }

    pub(crate) fn of(tree: Tree) -> Self {
        Self { tree, directories: Mutex::default(), stamps: Mutex::default() }
    }

    pub(crate) fn tree(&self) -> &Tree {
        &self.tree
    }

    /// The original names of the files directly in it. Weights that its manifest lists are among them even if they are
    /// missing; asking for one then fails.
    pub fn names(&self) -> Result<Vec<PathBuf>> {
        Ok(self.directory(Path::new(""))?.names().into_iter().map(PathBuf::from).collect())
    }

    /// The path of the file that serves an original name. If a plain file and an archive both do, the plain one is
    /// read whole, to check that they agree.
    pub fn stored(&self, name: impl AsRef<Path>) -> Result<PathBuf> {
        let file = self.open_file(name.as_ref())?;
        // The caller will open it again, so even an archive that the manifest vouches for must stay as it is.
        self.note_stamp(name.as_ref().with_file_name(split(&file.name).1), &file)?;
        Ok(file.name)
    }

    /// Opens the one file of this original name.
    pub fn checkpoint(&self, name: impl AsRef<Path>) -> Result<Checkpoint> {
        Checkpoint::from_store(self.open_file(name.as_ref())?)
    }

    /// The bytes of a file that is not weights, such as `config.json`.
    pub fn read(&self, name: impl AsRef<Path>) -> Result<Vec<u8>> {
        let file = self.open_file(name.as_ref())?;
        file.read(0..file.len())
    }

    /// Fails if any weights or JSON file that was asked for has changed since, or if such a file has come to or gone
    /// from a folder that one was in.
    pub fn check_unchanged(&self) -> Result<()> {
        let stamps = lock(&self.stamps).clone();
        if self.tree.root.is_local() {
            for (relative, directory) in lock(&self.directories).iter() {
                if relative.as_os_str().is_empty()
                    || stamps.keys().any(|file| file.parent() == Some(relative))
                {
                    check_same_names(directory, self.tree.list(relative)?)?;
                }
            }
        } else if self.tree.root.is_pinned() || stamps.len() == 1 {
            return Ok(());
        }
        self.tree.check_not_being_replaced()?;
        let threads = if self.tree.root.is_local() { 1 } else { stamps.len().min(MAX_REQUESTS) };
        workers::run(threads, stamps.into_iter(), |stamps| {
            for (relative, stamp) in stamps {
                let file = self.tree.location(&relative);
                if stamp_now(&file)? != stamp {
                    return Err(changed_while_read(&file.name));
                }
            }
            Ok(())
        })
    }

    /// One level of the folder, which is listed when it is first asked for.
    pub(crate) fn directory(&self, relative: &Path) -> Result<Arc<Directory>> {
        if let Some(directory) = lock(&self.directories).get(relative) {
            return Ok(directory.clone());
        }
        let children = self.tree.list(relative)?;
        let manifest = self.read_manifest(relative, children.as_ref())?;
        let directory = Directory::new(self.tree.location(relative), children, manifest);
        Ok(lock(&self.directories).entry(relative.to_owned()).or_insert(directory.into()).clone())
    }

    fn read_manifest(&self, folder: &Path, children: Option<&Children>) -> Result<Option<Manifest>> {
        if children.is_some_and(|children| !children.contains_key(OsStr::new(MANIFEST))) {
            return Ok(None);
        }
        let relative = folder.join(MANIFEST);
        let file = match Store::open_plain(&self.tree.location(&relative)) {
            // A manifest is as private as the most private file that it lists, and the weights may be less so.
            Err(error) if error.kind() == ErrorKind::Io(io::ErrorKind::PermissionDenied) => return Ok(None),
            Err(error) if error.kind() == ErrorKind::Io(io::ErrorKind::NotFound) && children.is_none() => {
                return Ok(None);
            }
            file => file?,
        };
        self.note_stamp(relative, &file)?;
        Ok(Some(Manifest::read(&file)?.content))
    }

    /// Whether a file stands for this original name.
    pub(crate) fn has(&self, name: &Path) -> Result<bool> {
        let (folder, name) = split(name);
        Ok(!self.directory(folder)?.forms(name)?.is_empty())
    }

    /// Opens the file that serves an original name, and checks it against the manifest and its other forms.
    pub(super) fn open_file(&self, name: &Path) -> Result<Store<'static>> {
        if !is_contained(&name.to_string_lossy()) {
            let cause = format!("{} is outside it", name.display());
            return Err(Error::new(ErrorKind::BadArgument, cause).in_file(&self.tree.root.name));
        }
        let name = without_dots(name);
        let (folder, name) = split(&name);
        let directory = self.directory(folder)?;
        let mut preferred: Option<Store<'static>> = None;
        for stored in directory.forms(name)? {
            let file = Store::open(&directory.location.join(&stored))?;
            match directory.entry(&stored) {
                // An archive that matches the manifest is of the manifest's moment, and needs no stamp of its own.
                Some(Entry::Archive(listed)) if Digest::of_archive(&file) == Some(listed.digest) => {}
                Some(Entry::Archive(_)) => return Err(manifest::other_archive(&file)),
                _ => self.note_stamp(folder.join(stored), &file)?,
            }
            if let Some(preferred) = &preferred {
                check_same_content(preferred, &file)?;
            }
            preferred.get_or_insert(file);
        }
        let file = preferred.ok_or_else(|| directory.no_such_file(name))?;
        directory.check_is_no_rival(name)?;
        // The source may have held the file's archive beside it, which packing has then wrapped once more.
        let wrapped = packed_name(&packed_name(Path::new(name)));
        if directory.children.as_ref().is_some_and(|children| children.contains_key(wrapped.as_os_str())) {
            check_same_content(&file, &inner_file(Store::open(&directory.location.join(wrapped))?)?)?;
        }
        Ok(file)
    }

    fn note_stamp(&self, relative: PathBuf, file: &Store<'_>) -> Result<()> {
        let stamp = file.fingerprint.stamp();
        if is_model_file(&relative) && *lock(&self.stamps).entry(relative).or_insert(stamp.clone()) != stamp {
            return Err(changed_while_read(&file.name));
        }
        Ok(())
    }
}

/// A file's change stamp. A local file need not be opened for that.
pub(crate) fn stamp_now(file: &Location) -> Result<Option<String>> {
    if file.is_local() {
        return Ok(Fingerprint::of_file(&file.name.metadata().in_file(&file.name)?).stamp());
    }
    Ok(Store::open_plain(file)?.fingerprint.stamp())
}

/// The folder of a relative path, which may be empty, and its last name.
pub(crate) fn split(relative: &Path) -> (&Path, &OsStr) {
    (relative.parent().unwrap_or(Path::new("")), relative.file_name().unwrap_or_default())
}

fn check_same_names(then: &Directory, now: Option<Children>) -> Result<()> {
    let (Some(earlier), Some(now)) = (&then.children, &now) else { return Ok(()) };
    if earlier == now {
        return Ok(());
    }
    let gone = earlier.keys().filter(|name| !now.contains_key(*name));
    let added = now.keys().filter(|name| !earlier.contains_key(*name));
    match gone.chain(added).find(|name| is_model_file(name)) {
        Some(name) => Err(changed_while_read(&then.location.name.join(name))),
        None => Ok(()),
    }
}

impl fmt::Debug for Folder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Folder({:?})", self.tree.root.name)
    }
}
