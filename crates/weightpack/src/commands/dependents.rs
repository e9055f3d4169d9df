//! Keeping the links of chains: a file that another archive is a difference from is not replaced or removed.
//!
//! A base does not know what depends on it, so the archives near it are asked, and those that were noted for it.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use super::nearby::{Difference, difference, differences_near};
use crate::checkpoint::base::{base_refs, noted_differences, open_link, places_of};
use crate::formats::store::Store;
use crate::io::fingerprint::FileStamp;
use crate::io::location::Location;
use crate::io::tree::{resolve, resolve_parent};
use crate::{Checkpoint, Error, ErrorKind, Options, Result};

/// A name that a write is about to give to a finished file, or to remove.
pub(super) struct Change<'a> {
    pub(super) path: PathBuf,
    pub(super) new_file: Option<&'a Path>,
}

/// Fails if another archive is a difference from any of these files, and could not be read without them. It asks the
/// same archives as a write does before it replaces a file.
pub fn check_removable(files: impl IntoIterator<Item = impl AsRef<Path>>, options: &Options) -> Result<()> {
    let changes = files.into_iter().map(|file| Change { path: file.as_ref().to_owned(), new_file: None });
    refuse_to_break_chains(changes, options)
}

/// Fails if an archive that stays can be decoded now and could not be after the changes.
pub(super) fn refuse_to_break_chains<'a>(
    changes: impl IntoIterator<Item = Change<'a>>,
    options: &Options,
) -> Result<()> {
    let changes: HashMap<_, _> =
        changes.into_iter().map(|change| (resolve_parent(&change.path), change.new_file)).collect();
    let mut folders = BTreeSet::new();
    let mut lost = BTreeSet::new();
    let mut noted = BTreeSet::new();
    for (path, &new_file) in &changes {
        if let Some(stamp) = stamp_of_file(path)
            && !new_file.is_some_and(|new| have_same_source(path, new))
        {
            folders.extend(path.parent());
            lost.insert(stamp);
            noted.extend(noted_differences(path));
        }
    }
    let mut differences = differences_near(folders, &options.progress)?;
    differences.extend(noted.into_iter().filter_map(difference));
    for Difference { path, is_link, recorded } in differences {
        options.progress.advance(0)?;
        // Most lead straight to a file that stays, which is quicker to see than all the places where they might lead.
        let is_safe = |recorded: &str| {
            !is_link
                && stamp_of_file(&path.with_file_name(recorded)).is_some_and(|base| !lost.contains(&base))
        };
        for recorded in recorded.iter().filter(|recorded| !changes.contains_key(&path) && !is_safe(recorded))
        {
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
                && let Ok(archive) = open(&path)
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

fn stamp_of_file(path: &Path) -> Option<FileStamp> {
    fs::metadata(path).ok().filter(fs::Metadata::is_file).map(|metadata| FileStamp::of(&metadata))
}

fn open(path: &Path) -> Result<Store<'static>> {
    Store::open(&Location::new(path)?)
}

/// Whether both are archives of the same bytes.
fn have_same_source(old: &Path, new: &Path) -> bool {
    let source_hash = |path| Some(open(path).ok()?.index.as_ref()?.source_hash);
    source_hash(old).is_some_and(|hash| source_hash(new) == Some(hash))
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
