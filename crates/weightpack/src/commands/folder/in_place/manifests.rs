//! Checking, writing and removing the manifests of a folder that is converted where it lies.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use super::listing::{Level, Listing, SET_ASIDE};
use crate::checkpoint::folder::manifest::{self, Digest, Entry, FileEntry, Hash, MANIFEST, Manifest, Name};
use crate::checkpoint::folder::names::is_archive_name;
use crate::checkpoint::folder::split;
use crate::commands::folder::{can_be_accepted, digest, is_accepted};
use crate::commands::swap::{Direction, Swapper, remove};
use crate::commands::warning;
use crate::error::InFile;
use crate::formats::store::Store;
use crate::io::access::Access;
use crate::io::location::Location;
use crate::io::output::{folder_of, sync_folder};
use crate::io::packed_name;
use crate::io::tree::resolve;
use crate::{Error, ErrorKind, Options, Result};

/// Fails for a file that its folder's manifest lists, which would then count as lost.
pub(in crate::commands) fn refuse_listed_file(file: &Path) -> Result<()> {
    if Level::new(folder_of(file))?.entry(file).is_some() {
        let cause = "it is part of a packed folder, which is converted in place as a whole";
        return Err(Error::new(ErrorKind::BadArgument, cause).in_file(file));
    }
    Ok(())
}

/// Fails if packed weights are lost or changed, since no manifest would show that afterwards. Other files are not
/// touched, and so a change to one is only a warning.
pub(super) fn check(listing: &Listing, direction: Direction, options: &Options) -> Result<Vec<String>> {
    let mut warnings = Vec::from_iter(check_outer_manifests(listing, direction)?);
    for level in listing.levels.values() {
        for (name, entry) in level.manifest.iter().flat_map(|manifest| &manifest.entries) {
            let path = level.path.join(name);
            let relative = listing.relative(&path);
            match entry {
                Entry::Hct(_) => return Err(needs_output(&path, "it is HCT")),
                Entry::Archive(_) if matches!(level.entry(&packed_name(&path)), Some(Entry::Archive(_))) => {
                    return Err(needs_output(&path, "its name is that of another archive's source"));
                }
                _ if is_accepted(relative, options) => {}
                Entry::Archive(listed) => {
                    let may_be_replaced = direction == Direction::Pack && options.force;
                    check_archive(&path, listed, may_be_replaced)
                        .map_err(|error| can_be_accepted(error, relative))?;
                }
                Entry::Copy(_) if packed_name(&path).exists() => {}
                Entry::Copy(_) if !path.exists() => warnings.push(manifest::missing(&path).to_string()),
                Entry::Copy(listed) if digest::of_local_file(&path)? != listed.digest => {
                    warnings.push(manifest::changed(&path).to_string());
                }
                Entry::Folder { .. } if !path.is_dir() => warnings.push(manifest::missing(&path).to_string()),
                Entry::Copy(_) | Entry::Folder { .. } | Entry::Link { .. } => {}
            }
        }
    }
    Ok(warnings)
}

fn needs_output(file: &Path, reason: &str) -> Error {
    let cause = format_args!("{reason}, so its folder can only be restored into another");
    Error::new(ErrorKind::BadArgument, cause).in_file(file)
}

fn check_archive(path: &Path, listed: &FileEntry, may_be_replaced: bool) -> Result<()> {
    let has_plain_form = path.with_extension("").is_file();
    if has_plain_form && (may_be_replaced || !path.exists()) {
        return Ok(());
    }
    if !path.exists() {
        return Err(manifest::missing(path));
    }
    let archive = Store::open(&Location::new(path)?)?;
    if Digest::of_archive(&archive) != Some(listed.digest) {
        return Err(manifest::other_archive(&archive));
    }
    Ok(())
}

/// The folder may be part of a larger packed one. It fails if that has its base in it, or it has its base there.
fn check_outer_manifests(listing: &Listing, direction: Direction) -> Result<Option<String>> {
    let mut outermost = None;
    for inner in listing.root.ancestors() {
        let Some(outer) = inner.parent().and_then(|outer| Level::new(outer).ok()) else { break };
        let Some(manifest) = outer.manifest.as_ref().filter(|_| outer.entry(inner).is_some()) else { break };
        let holds_base =
            manifest.base.iter().any(|archive| outer.path.join(archive).starts_with(&listing.root));
        if holds_base && direction == Direction::Unpack {
            let cause =
                format!("it holds the base of other archives in {}; name that folder", outer.path.display());
            return Err(Error::new(ErrorKind::BadArgument, cause).in_file(&listing.root));
        }
        outermost = Some(outer.path);
    }
    let cause = "its manifest lists this part of it as it was, until it is compressed in place again";
    Ok(outermost.map(|folder| warning(&folder, cause)))
}

/// Lists what each folder holds now. A folder's entry has the hash of its manifest, so the deepest come first.
pub(super) fn write(listing: &Listing, swapper: &mut Swapper, options: &Options) -> Result<()> {
    let mut subfolders = BTreeMap::<&Path, Vec<(&Path, Hash)>>::new();
    for level in listing.levels.values().rev() {
        let mut manifest = list_level(level, &listing.root, options)?;
        for (subfolder, hash) in subfolders.remove(&*level.path).unwrap_or_default() {
            manifest.entries.insert(split(subfolder).1.to_owned(), Entry::Folder { hash });
        }
        let text = manifest.to_text();
        subfolders.entry(folder_of(&level.path)).or_default().push((&level.path, text.hash));

        let access = Access::to_read_all(level.files.iter().filter_map(|file| Access::of(file)));
        replace(&level.path.join(MANIFEST), &text.content, access, swapper, options)?;
        remove(&level.path.join(SET_ASIDE))?;
        sync_folder(&level.path);
    }
    Ok(())
}

/// Puts a manifest in place, whole.
pub(super) fn replace(
    path: &Path,
    text: &str,
    access: Option<Access>,
    swapper: &mut Swapper,
    options: &Options,
) -> Result<()> {
    let scratch = swapper.scratch(&[path], &options.progress)?;
    let write = || {
        let mut file = File::create_new(&scratch)?;
        if let Some(access) = access {
            access.apply(&file);
        }
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        fs::rename(&scratch, path)
    };
    write().in_file(path)
}

/// A folder's manifest, without its subfolders.
fn list_level(level: &Level, root: &Path, options: &Options) -> Result<Manifest> {
    let mut manifest =
        Manifest { mode: Access::of(&level.path).map(|access| access.mode), ..Manifest::default() };
    if let Some(earlier) = &level.manifest {
        manifest.base =
            Vec::from_iter(earlier.base.iter().filter(|base| level.path.join(base).exists()).cloned());
    }
    let mut add = |path: &PathBuf, entry| manifest.entries.insert(split(path).1.to_owned(), entry);
    for file in &level.files {
        options.progress.advance(0)?;
        add(file, file_entry(level, file)?);
    }
    for link in &level.links {
        // A link that a manifest lists as one is never followed, and so could not be restored under its old name.
        let target = resolve(&link.path);
        if is_archive_name(&link.path) && target.starts_with(root) && target.is_file() {
            add(&link.path, file_entry(level, &link.path)?);
        } else {
            add(&link.path, Entry::Link { target: Name::new(&link.target) });
        }
    }
    Ok(manifest)
}

fn file_entry(level: &Level, file: &Path) -> Result<Entry> {
    let mode = Access::of(file).map(|access| access.mode);
    if is_archive_name(file)
        && let Some(digest) = Digest::of_archive(&Store::open(&Location::new(file)?)?)
    {
        return Ok(match level.entry(file) {
            Some(Entry::Archive(listed)) if listed.digest == digest => Entry::Archive(*listed),
            _ => Entry::Archive(FileEntry { digest, mode }),
        });
    }
    Ok(Entry::Copy(FileEntry { digest: digest::of_local_file(file)?, mode }))
}

fn with_manifest_in_force(listing: &Listing) -> impl DoubleEndedIterator<Item = &Path> {
    let levels =
        listing.levels.values().filter(|level| level.manifest.is_some() && !level.is_manifest_set_aside);
    levels.map(|level| &*level.path)
}

/// The outermost goes first, since it requires those below it.
pub(super) fn set_aside(listing: &Listing) -> Result<()> {
    for folder in with_manifest_in_force(listing) {
        if let Err(error) = fs::rename(folder.join(MANIFEST), folder.join(SET_ASIDE)) {
            put_back(listing);
            return Err(error).in_file(folder.join(MANIFEST));
        }
        sync_folder(folder);
    }
    Ok(())
}

/// Undoes [`set_aside`], for a run that has restored nothing. One that stays aside is still found by the next run.
pub(super) fn put_back(listing: &Listing) {
    for folder in with_manifest_in_force(listing).rev() {
        let _ = fs::rename(folder.join(SET_ASIDE), folder.join(MANIFEST));
    }
}

pub(super) fn remove_set_aside(listing: &Listing) -> Result<()> {
    for level in listing.levels.values().rev().filter(|level| level.manifest.is_some()) {
        remove(&level.path.join(SET_ASIDE))?;
        sync_folder(&level.path);
    }
    Ok(())
}
