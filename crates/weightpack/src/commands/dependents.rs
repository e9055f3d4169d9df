//! Keeping the links of chains: a file that another archive is a difference from is not replaced or removed.
//!
//! A base does not know what depends on it, so the archives near it are asked.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use crate::checkpoint::base::{base_refs, open_link, places_of};
use crate::checkpoint::folder::names::is_archive_name;
use crate::formats::store::Store;
use crate::io::location::Location;
use crate::io::tree::{resolve, resolve_parent};
use crate::{Checkpoint, Error, ErrorKind, Options, Result};

/// The search looks at no more names than this in each folder, and no more folders in all, which bounds its time.
const MAX_NAMES: usize = 4096;

/// A name that a write is about to give to a finished file, or to remove.
pub(super) struct Change<'a> {
    pub(super) path: PathBuf,
    pub(super) new_file: Option<&'a Path>,
}

/// Fails if an archive nearby, which stays, can be decoded now and could not be after the changes.
pub(super) fn refuse_to_break_chains<'a>(
    changes: impl IntoIterator<Item = Change<'a>>,
    options: &Options,
) -> Result<()> {
    let changes: HashMap<_, _> =
        changes.into_iter().map(|change| (resolve_parent(&change.path), change.new_file)).collect();
    let folders: BTreeSet<_> =
        changes.keys().filter(|path| path.is_file()).filter_map(|path| path.parent()).collect();
    let nearby: BTreeSet<_> = folders.into_iter().flat_map(folders_near).collect();
    for path in nearby.iter().flat_map(|folder| names_in(folder)) {
        options.progress.advance(0)?;
        if !is_archive_name(&path) || changes.contains_key(&path) {
            continue;
        }
        let Ok(archive) = Location::new(&path).and_then(|location| Store::open(&location)) else { continue };
        for recorded in archive.links().iter().flat_map(|links| &links.paths) {
            let places = places_of(&path, recorded);
            let Some(old) = places.iter().find(|place| place.is_file()) else { continue };
            if !changes.contains_key(old) && !changes.contains_key(&resolve(old)) {
                continue;
            }
            let new = places.iter().find_map(|place| {
                match changes.get(place).or_else(|| changes.get(&resolve(place))) {
                    Some(new_file) => new_file.map(|file| open_link(file, place)),
                    None => place.is_file().then(|| open_link(place, place)),
                }
            });
            if let Ok(old) = open_link(old, old)
                && !serves_as_well(new.and_then(Result::ok).as_ref(), &old, &archive, options)?
            {
                let cause = format_args!(
                    "{} is a difference from it, and could not be read after this write; \
                     remove or decompress that first, or write elsewhere",
                    path.display()
                );
                return Err(Error::new(ErrorKind::BadArgument, cause).in_file(old.name()));
            }
        }
    }
    Ok(())
}

/// Whether a new file has all that an archive takes from an old one.
fn serves_as_well(
    new: Option<&Checkpoint>,
    old: &Checkpoint,
    archive: &Store<'_>,
    options: &Options,
) -> Result<bool> {
    let source_hash = |file: &Checkpoint| Some(file.stores().next()?.index.as_ref()?.source_hash);
    if source_hash(old).is_some() && new.and_then(source_hash) == source_hash(old) {
        return Ok(true);
    }
    for base_ref in base_refs(archive, 0..archive.len()) {
        options.progress.advance(0)?;
        let serves = |file: &Checkpoint| base_ref.is_served_by(file, options.isa);
        if !new.is_some_and(serves) && serves(old) {
            return Ok(false);
        }
    }
    Ok(true)
}

fn names_in(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().take(MAX_NAMES).map(|entry| entry.path())
}

/// A folder, those in it and beside it, the one above, and those of its name in the folders beside that: where the
/// later checkpoints of a run have their files.
fn folders_near(folder: &Path) -> Vec<PathBuf> {
    let mut near = vec![folder.to_owned()];
    near.extend(folder.parent().map(Path::to_owned));
    near.extend(names_in(folder));
    if let (Some(parent), Some(name)) = (folder.parent(), folder.file_name()) {
        near.extend(names_in(parent));
        near.extend(parent.parent().into_iter().flat_map(names_in).map(|other| other.join(name)));
    }
    near.retain(|path| path.is_dir());
    near.truncate(MAX_NAMES);
    near
}
