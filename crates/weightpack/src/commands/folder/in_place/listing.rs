//! What a local folder holds, with no link followed.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::Result;
use crate::checkpoint::folder::manifest::{Entry, MANIFEST, Manifest};
use crate::commands::cache;
use crate::commands::swap::{Link, Links};
use crate::error::InFile;
use crate::formats::store::Store;
use crate::io::location::Location;
use crate::io::tree::Tree;

/// What a manifest is called while its folder is restored. No reader takes a work file's name for content.
pub(super) const SET_ASIDE: &str = ".weightpack-manifest.partial";

/// All paths in it are absolute.
pub(super) struct Listing {
    pub(super) root: PathBuf,
    /// By path, so each folder comes before those in it.
    pub(super) levels: BTreeMap<PathBuf, Level>,
    pub(super) links: Links,
}

/// What is directly in one folder, apart from its subfolders.
#[derive(Default)]
pub(super) struct Level {
    pub(super) path: PathBuf,
    pub(super) files: Vec<PathBuf>,
    pub(super) links: Vec<Link>,
    /// Its manifest, even if an earlier run has set that aside.
    pub(super) manifest: Option<Manifest>,
    pub(super) is_manifest_set_aside: bool,
}

impl Listing {
    pub(super) fn of(root: &Path) -> Result<Self> {
        let mut listing = Self { root: root.to_owned(), levels: BTreeMap::new(), links: Links::default() };
        let mut folders = vec![root.to_owned()];
        while let Some(folder) = folders.pop() {
            cache::refuse_part_of_cache(&folder)?;
            let mut level = Level::new(&folder)?;
            let children = Tree::new(Location::new(&folder)?)?.list(Path::new(""))?.unwrap_or_default();
            for name in children.keys().filter(|&name| name != MANIFEST) {
                let path = folder.join(name);
                let kind = path.symlink_metadata().in_file(&path)?.file_type();
                if kind.is_file() {
                    level.files.push(path);
                } else if kind.is_dir() {
                    // A hidden folder, such as `.git`, is another program's, which a changed file could break.
                    let is_hidden = name.as_encoded_bytes().starts_with(b".");
                    if !is_hidden || path.join(MANIFEST).exists() || path.join(SET_ASIDE).exists() {
                        folders.push(path);
                    }
                } else if let Some(link) = Link::at(&path) {
                    listing.links.add(link.clone());
                    level.links.push(link);
                }
            }
            listing.levels.insert(folder, level);
        }
        Ok(listing)
    }

    pub(super) fn relative<'a>(&self, path: &'a Path) -> &'a Path {
        path.strip_prefix(&self.root).unwrap_or(path)
    }
}

impl Level {
    /// It has the folder's manifest, and no files yet.
    pub(super) fn new(folder: &Path) -> Result<Self> {
        let is_manifest_set_aside = folder.join(SET_ASIDE).exists();
        let file = folder.join(if is_manifest_set_aside { SET_ASIDE } else { MANIFEST });
        let mut level = Self { path: folder.to_owned(), is_manifest_set_aside, ..Self::default() };
        if file.exists() {
            level.manifest = Some(Manifest::read(&Store::open_plain(&Location::new(&file)?)?)?.content);
        }
        Ok(level)
    }

    pub(super) fn entry(&self, stored: &Path) -> Option<&Entry> {
        self.manifest.as_ref()?.entries.get(stored.file_name()?)
    }
}
