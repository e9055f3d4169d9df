//! Finding the differences that lie near a file.
//!
//! Any program may put one there at any time, so each search lists the folders and takes each archive's change stamp.
//! But a process opens an archive only once, and reads its index only if it is a difference.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, DirEntry, File, Metadata};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use crate::archive::Index;
use crate::checkpoint::folder::names::is_archive_name;
use crate::formats::store::Store;
use crate::io::fingerprint::FileStamp;
use crate::io::location::Location;
use crate::{Progress, Result};

/// The search looks at no more names than this in each folder, and no more folders in all, which bounds its time.
const MAX_NAMES: usize = 4096;
/// Past this many, all are forgotten, since most will be of files that are gone.
const MAX_REMEMBERED: usize = 1 << 16;

/// The paths that each archive has recorded. No thread waits for it, so a forked child cannot find it locked for ever.
static REMEMBERED: Mutex<BTreeMap<FileStamp, Arc<[String]>>> = Mutex::new(BTreeMap::new());

pub(super) struct Difference {
    pub(super) path: PathBuf,
    pub(super) is_link: bool,
    /// The relative paths of its base's files.
    pub(super) recorded: Arc<[String]>,
}

/// The archives near any of these folders that have recorded a base. One that cannot be read is passed over.
pub(super) fn differences_near(folders: BTreeSet<&Path>, progress: &Progress) -> Result<Vec<Difference>> {
    let mut differences = Vec::new();
    for folder in folders.into_iter().flat_map(folders_near).collect::<BTreeSet<_>>() {
        progress.advance(0)?;
        for entry in entries_in(&folder).filter(|entry| is_archive_name(Path::new(&entry.file_name()))) {
            let Ok(metadata) = entry.metadata() else { continue };
            differences.extend(difference_at(|| entry.path(), metadata));
        }
    }
    Ok(differences)
}

/// The archive at a path, if it has recorded a base.
pub(super) fn difference(path: PathBuf) -> Option<Difference> {
    difference_at(|| path.clone(), fs::symlink_metadata(&path).ok()?)
}

/// `metadata` is that of the name, which may be a link. Most archives never need their path to be made.
fn difference_at(path: impl Fn() -> PathBuf, metadata: Metadata) -> Option<Difference> {
    let is_link = metadata.is_symlink();
    let metadata = if is_link { fs::metadata(path()).ok()? } else { metadata };
    // Opening anything else could block.
    let stamp = metadata.is_file().then(|| FileStamp::of(&metadata))?;
    let remembered = REMEMBERED.try_lock().ok().and_then(|all| all.get(&stamp).cloned());
    let recorded = match remembered {
        Some(recorded) => recorded,
        None => {
            let recorded: Arc<[String]> = match recorded_paths(&path()) {
                Ok(paths) => paths.into(),
                Err(error) if error.is_about_content() => Arc::default(),
                Err(_) => return None,
            };
            remember(stamp, recorded.clone());
            recorded
        }
    };
    (!recorded.is_empty()).then(|| Difference { path: path(), is_link, recorded })
}

fn remember(stamp: FileStamp, recorded: Arc<[String]>) {
    if let Ok(mut all) = REMEMBERED.try_lock() {
        if all.len() == MAX_REMEMBERED {
            all.clear();
        }
        all.insert(stamp, recorded);
    }
}

fn recorded_paths(archive: &Path) -> Result<Vec<String>> {
    let file = Store::plain(archive, File::open(archive)?)?;
    if !Index::may_have_paths(file.file_len, |range| file.read_file(range))? {
        return Ok(Vec::new());
    }
    Ok(Store::open(&Location::new(archive)?)?.links().map(|links| links.paths.clone()).unwrap_or_default())
}

fn entries_in(folder: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().take(MAX_NAMES)
}

fn folders_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let is_folder = |entry: &DirEntry| {
        entry.file_type().is_ok_and(|kind| kind.is_dir() || (kind.is_symlink() && entry.path().is_dir()))
    };
    entries_in(folder).filter(is_folder).map(|entry| entry.path())
}

/// A folder, those in it and beside it, the one above, and those of its name in the folders beside that: where the
/// later checkpoints of a run have their files.
fn folders_near(folder: &Path) -> Vec<PathBuf> {
    let mut near = vec![folder.to_owned()];
    near.extend(folder.parent().map(Path::to_owned));
    near.extend(folders_in(folder));
    if let (Some(parent), Some(name)) = (folder.parent(), folder.file_name()) {
        near.extend(folders_in(parent));
        let namesakes = parent.parent().into_iter().flat_map(folders_in).map(|other| other.join(name));
        near.extend(namesakes.filter(|path| path.is_dir()));
    }
    near.truncate(MAX_NAMES);
    near
}
