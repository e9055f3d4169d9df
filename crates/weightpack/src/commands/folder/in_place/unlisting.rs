//! Keeping a packed folder's manifests true when a program saves over some of its files, or removes them.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use super::manifests;
use crate::checkpoint::folder::manifest::{Entry, MANIFEST, Manifest, Sealed};
use crate::checkpoint::folder::names::{ModelName, original_name};
use crate::checkpoint::folder::split;
use crate::commands::swap::{Direction, FolderDate, Swapper, remove};
use crate::formats::store::Store;
use crate::io::access::Access;
use crate::io::location::Location;
use crate::io::tree::resolve_parent;
use crate::{Options, Result};

/// Takes archives that are about to be removed out of their folders' manifests, so that they do not count as lost.
#[doc(hidden)] // For weightpack's own crates: outside the promise of compatibility.
pub fn unlist(archives: &[PathBuf], options: &Options) -> Result<()> {
    let mut by_folder = BTreeMap::<PathBuf, BTreeSet<OsString>>::new();
    for archive in archives.iter().map(|archive| resolve_parent(archive)) {
        let (folder, name) = split(&archive);
        by_folder.entry(folder.to_owned()).or_default().insert(name.to_owned());
    }
    for (folder, names) in by_folder.iter().filter(|(folder, _)| folder.join(MANIFEST).exists()) {
        edit(folder, options, |manifest| {
            drop_entries(manifest, names);
            Ok(())
        })?;
        // A program may write in its own folder and not in those around it.
        let _ = update_outer_manifests(folder, options);
    }
    Ok(())
}

/// A save also replaces the model's other shards and its settings, of which no word comes, so those go too.
fn drop_entries(manifest: &mut Manifest, names: &BTreeSet<OsString>) {
    let stem = |stored: &OsStr| ModelName::of(original_name(stored)).map(|model| model.stem);
    let stems: HashSet<_> = names.iter().filter_map(|name| stem(name)).collect();
    manifest.entries.retain(|stored, entry| match entry {
        Entry::Folder { .. } => true,
        Entry::Link { .. } => false,
        // This entry is what tells a source's own archive from one of ours.
        Entry::Copy(_) => original_name(stored) != stored && !names.contains(stored),
        Entry::Archive(_) | Entry::Hct(_) => {
            !names.contains(stored) && stem(stored).is_none_or(|stem| !stems.contains(&stem))
        }
    });
    manifest.base.retain(|archive| !names.contains(archive.as_os_str()));
}

/// Gives each packed folder around this one the hash that its subfolder's manifest now has.
fn update_outer_manifests(mut folder: &Path, options: &Options) -> Result<()> {
    while let (Some(outer), Some(name)) = (folder.parent(), folder.file_name())
        && read(outer)?.is_some_and(|manifest| manifest.content.entries.contains_key(name))
    {
        edit(outer, options, |manifest| {
            match read(folder)? {
                Some(inner) => manifest.entries.insert(name.to_owned(), Entry::Folder { hash: inner.hash }),
                None => manifest.entries.remove(name),
            };
            Ok(())
        })?;
        folder = outer;
    }
    Ok(())
}

fn read(folder: &Path) -> Result<Option<Sealed<Manifest>>> {
    let path = folder.join(MANIFEST);
    path.exists().then(|| Manifest::read(&Store::open_plain(&Location::new(&path)?)?)).transpose()
}

/// The folder is held meanwhile, since each rank of a job may do the same. A manifest that ends empty is removed.
fn edit(folder: &Path, options: &Options, change: impl FnOnce(&mut Manifest) -> Result<()>) -> Result<()> {
    let _date = FolderDate::keep(folder);
    let mut swapper = Swapper::holding(folder, Direction::Pack, &options.progress)?;
    let Some(Sealed { content: mut manifest, hash }) = read(folder)? else { return Ok(()) };
    change(&mut manifest)?;
    let (path, text) = (folder.join(MANIFEST), manifest.to_text());
    if manifest.entries.is_empty() {
        remove(&path)
    } else if text.hash != hash {
        manifests::replace(&path, &text.content, Access::of(&path), &mut swapper, options)
    } else {
        Ok(())
    }
}
