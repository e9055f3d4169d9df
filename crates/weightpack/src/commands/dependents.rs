//! Keeping the links of chains: a file that another archive is a difference from is not replaced or removed.
//!
//! A base does not know what depends on it, so the archives near it are asked, and those that were noted for it.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use super::nearby::{Difference, difference, differences_near};
use crate::checkpoint::base::{base_refs, noted_differences, open_link, places_of, spellings};
use crate::formats::store::Store;
use crate::formats::{Format, sniff};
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
            && may_be_base(path)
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
        // Most lead straight to files that stay, which is quicker to see than all the places where they might lead.
        let is_safe = |recorded: &str| {
            let stamps = spellings(&path.with_file_name(recorded)).filter_map(|file| stamp_of_file(&file));
            let stamps = Vec::from_iter(stamps);
            !is_link && !stamps.is_empty() && stamps.iter().all(|stamp| !lost.contains(stamp))
        };
        for recorded in recorded.iter().filter(|recorded| !changes.contains_key(&path) && !is_safe(recorded))
        {
            check_keeps_base(&path, recorded, &changes, options)?;
        }
    }
    Ok(())
}

/// Fails if the changes take from an archive what it needs of the file that it recorded.
fn check_keeps_base(
    archive: &Path,
    recorded: &str,
    changes: &HashMap<PathBuf, Option<&Path>>,
    options: &Options,
) -> Result<()> {
    let places = places_of(archive, recorded);
    let change_at = |place: &PathBuf| changes.get(place).or_else(|| changes.get(&resolve(place)));
    for (number, old) in places.iter().filter(|place| place.is_file()).enumerate() {
        if change_at(old).is_none() {
            continue;
        }
        let afterwards = places.iter().filter_map(|place| match change_at(place) {
            Some(new_file) => new_file.map(|file| open_link(file, place)),
            None => place.is_file().then(|| open_link(place, place)),
        });
        // A reader takes the first that exists. Where that is another model, a later one may be the only copy of the base.
        let candidates = if number == 0 { 1 } else { places.len() };
        let new = Vec::from_iter(afterwards.take(candidates).flatten());
        if let Ok(old) = open_link(old, old)
            && let Ok(store) = open(archive)
            && !serves_as_well(&new, &old, &store, options)?
        {
            let cause = format!(
                "{} is a difference from it, and could not be read after this write; \
                 remove or decompress that first, or write elsewhere",
                archive.display()
            );
            return Err(Error::new(ErrorKind::BadArgument, cause).in_file(old.name()));
        }
    }
    Ok(())
}

/// Only a model whose tensors can be read in parts can be a base. This spares all other files the search.
fn may_be_base(path: &Path) -> bool {
    let is_ruled_out = |file: Store<'_>| {
        file.index.is_none() && matches!(sniff(&file), Ok(Format::Frames(_) | Format::Unknown(_)))
    };
    !open(path).is_ok_and(is_ruled_out)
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

/// Whether the new files have all that an archive takes from an old one.
fn serves_as_well(
    new: &[Checkpoint],
    old: &Checkpoint,
    archive: &Store<'_>,
    options: &Options,
) -> Result<bool> {
    let source_hash = |file: &Checkpoint| Some(file.stores().next()?.index.as_ref()?.source_hash);
    if source_hash(old).is_some() && new.iter().any(|new| source_hash(new) == source_hash(old)) {
        return Ok(true);
    }
    for base_ref in base_refs(archive, 0..archive.len()) {
        options.progress.advance(0)?;
        let serves = |file: &Checkpoint| base_ref.is_served_by(file, options.isa);
        if !new.iter().any(serves) && serves(old) {
            return Ok(false);
        }
    }
    Ok(true)
}
