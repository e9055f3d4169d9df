//! Notes of the differences that lie too far from their base for a search to find them.
//!
//! A base may be read-only, or in a folder whose content is checked, so they are kept in the user's state folder. It has
//! a subfolder for each base, with a file for each difference that holds the path from the one to the other. A note only
//! says where to look, so one that is out of date does no harm.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, io};

use twox_hash::XxHash3_128;

use super::relative_path;
use crate::checkpoint::folder::names::is_archive_name;
use crate::io::tree::{resolve, resolve_parent};

/// A note is made before its archive has a name. No write takes longer than this.
const LONGEST_WRITE: Duration = Duration::from_secs(7 * 24 * 3600);

fn hashed(path: &Path) -> String {
    format!("{:032x}", XxHash3_128::oneshot(path.as_os_str().as_encoded_bytes()))
}

/// A base has the same notes whether it is packed or plain.
fn notes_of(base: &Path) -> Option<PathBuf> {
    let chosen = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|state| state.is_absolute());
    let state = chosen.or_else(|| Some(env::home_dir()?.join(".local/state")))?;
    let plain = if is_archive_name(base) { base.with_extension("") } else { base.to_owned() };
    Some(state.join("weightpack/differences").join(hashed(&plain)))
}

/// Whether the search from a base's folder reaches another: the same one, those in it, above it and beside it, and those
/// of its name in the folders beside that.
fn is_near(base: &Path, other: &Path) -> bool {
    let above = |folder| Path::parent(folder);
    other == base
        || above(other) == Some(base)
        || above(base) == Some(other)
        || above(base) == above(other)
        || (base.file_name() == other.file_name()
            && above(base).and_then(above) == above(other).and_then(above))
}

/// Notes that an archive is a difference from a file, unless a search finds it. Both paths have their folders resolved.
pub(crate) fn note_difference(archive: &Path, base: &Path) -> io::Result<()> {
    // If the base is a link, either may be replaced.
    for base in [base, &resolve(base)] {
        if let (Some(own), Some(other)) = (base.parent(), archive.parent())
            && !(is_near(own, other) && is_archive_name(archive))
            && let (Some(notes), Some(path)) = (notes_of(base), relative_path(base, archive))
        {
            fs::create_dir_all(&notes)?;
            fs::write(notes.join(hashed(archive)), path)?;
        }
    }
    Ok(())
}

/// The files that were noted as differences from this one, whose folder is resolved. It forgets those that have gone.
pub(crate) fn noted_differences(base: &Path) -> Vec<PathBuf> {
    let mut archives = Vec::new();
    for note in notes_of(base).into_iter().flat_map(fs::read_dir).flatten().flatten() {
        let Ok(path) = fs::read_to_string(note.path()) else { continue };
        let archive = resolve_parent(&base.with_file_name(path));
        let found = if archive.is_file() { vec![archive] } else { in_renamed_folder(&archive) };
        if !found.is_empty() {
            archives.extend(found);
        } else if let Ok(written) = note.metadata().and_then(|metadata| metadata.modified())
            && written.elapsed().is_ok_and(|age| age > LONGEST_WRITE)
        {
            // One that stays is only looked at again.
            let _ = fs::remove_file(note.path());
        }
    }
    archives
}

/// The files of an archive's name in the folders beside its own. A checkpoint's folder gets its name only when it is
/// complete, and its archives still find their base.
fn in_renamed_folder(archive: &Path) -> Vec<PathBuf> {
    let (Some(name), Some(above)) = (archive.file_name(), archive.ancestors().nth(2)) else {
        return Vec::new();
    };
    let folders = fs::read_dir(above).into_iter().flatten().flatten();
    folders.map(|folder| folder.path().join(name)).filter(|path| path.is_file()).collect()
}
