//! The work folder of an output folder. A run that stops early leaves its finished files there for the next.
//!
//! | Entry | Holds |
//! |---|---|
//! | `lock` | Nothing. The running writer has it locked |
//! | `finished/` | Complete files, each named by a hash of all that decides its content |
//! | `scratch/` | The file being written, others that are not worth keeping, and at the end the new tree |
//! | `earlier/` | Replaced files, from the time that they make room until all the new ones are in |

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use twox_hash::XxHash3_128;
use walkdir::WalkDir;

use super::output::{exists_error, folder_of, inherit_permissions, sync_folder, temporary, without_name};
use crate::error::InFile;
use crate::{Error, ErrorKind, Result};

/// The work folder is beside the output and has this added to its name. In an output that exists, which may be on
/// another file system than its parent, this is its whole name.
const SUFFIX: &str = ".weightpack-partial";

pub(super) struct PartialFolder {
    root: PathBuf,
    output: PathBuf,
    force: bool,
    lock: Option<File>,
}

/// Whether the output exists. Without `force` it must then be empty.
fn check_output(output: &Path, force: bool) -> Result<bool> {
    let is_ours = |entry: io::Result<fs::DirEntry>| {
        entry.is_ok_and(|entry| entry.file_name().as_encoded_bytes().starts_with(SUFFIX.as_bytes()))
    };
    match fs::read_dir(output) {
        Ok(mut entries) => {
            (force || entries.all(is_ours)).then_some(true).ok_or_else(|| exists_error(output))
        }
        Err(error) if output.symlink_metadata().is_ok() => Err(error).in_file(output),
        Err(_) => Ok(false),
    }
}

/// Takes a work folder's lock, unless its file system has no locks.
fn lock(root: &Path) -> io::Result<Option<File>> {
    let busy = || io::Error::new(io::ErrorKind::ResourceBusy, "another process is writing it");
    let path = root.join("lock");
    // What someone else left under this name cannot be trusted.
    #[cfg(unix)]
    {
        use std::os::unix::fs::MetadataExt;
        let found = root.symlink_metadata()?;
        if !found.is_dir() || found.uid() != tempfile::tempfile_in(root)?.metadata()?.uid() {
            return Err(io::Error::other(format!("{} is a link or another user's", root.display())));
        }
    }
    let file = File::options().append(true).create(true).open(&path)?;
    match file.try_lock() {
        Ok(()) => {
            // The last holder removes the file before it lets go.
            let held = same_file::Handle::from_file(file.try_clone()?)?;
            same_file::Handle::from_path(path)
                .is_ok_and(|named| named == held)
                .then_some(Some(file))
                .ok_or_else(busy)
        }
        Err(TryLockError::WouldBlock) => Err(busy()),
        Err(TryLockError::Error(_)) => fs::remove_file(path).map(|()| None),
    }
}

impl PartialFolder {
    /// Where the work folder of this output goes.
    pub(super) fn root_of(output: &Path) -> PathBuf {
        let mut name = output.file_name().unwrap_or_default().to_owned();
        name.push(SUFFIX);
        if output.is_dir() { output.join(SUFFIX) } else { output.with_file_name(name) }
    }

    pub(super) fn open(output: &Path, force: bool) -> Result<Self> {
        check_output(output, force)?;
        let mut root = Self::root_of(output);
        let cannot_write = |error| without_name(error, output);
        fs::create_dir(&root)
            .or_else(|error| if root.is_dir() { Ok(()) } else { Err(cannot_write(error)) })?;
        let lock = lock(&root).in_file(output)?;
        if lock.is_none() {
            // With no lock, only a folder of its own keeps a writer safe from another. Nothing resumes from that.
            let _ = fs::remove_dir(&root);
            root = temporary(0o777).prefix(SUFFIX).tempdir_in(folder_of(&root)).map_err(cannot_write)?.keep();
        }
        let folder = Self { root, output: output.to_owned(), force, lock };
        let _ = fs::remove_dir_all(folder.root.join("scratch"));
        fs::create_dir(folder.root.join("scratch"))
            .and_then(|()| fs::create_dir(folder.tree()))
            .and_then(|()| fs::create_dir_all(folder.root.join("finished")))
            .map_err(cannot_write)?;
        Ok(folder)
    }

    /// Where the file of this number is written.
    pub(super) fn scratch(&self, number: usize) -> PathBuf {
        self.root.join("scratch").join(number.to_string())
    }

    /// Where a complete file is kept, given a description of all that decides its content.
    pub(super) fn finished(&self, recipe: &str) -> Option<PathBuf> {
        let name = format!("{:032x}", XxHash3_128::oneshot(recipe.as_bytes()));
        self.lock.is_some().then(|| self.root.join("finished").join(name))
    }

    /// The folder that becomes the output.
    pub(super) fn tree(&self) -> PathBuf {
        self.root.join("scratch/tree")
    }

    /// Tells the user what a failure leaves.
    pub(super) fn explain(&self, error: Error) -> Error {
        match fs::read_dir(self.root.join("finished")).map_or(0, Iterator::count) {
            0 => error,
            _ => error.and(format_args!(
                "the finished files are kept in {}, and running it again resumes from them",
                self.root.display()
            )),
        }
    }

    /// Gives the tree its name. If the output exists, its files of the same names are replaced and the others stay.
    pub(super) fn commit(self) -> Result<()> {
        let tree = self.tree();
        let folders = WalkDir::new(&tree).into_iter().flatten().filter(|entry| entry.file_type().is_dir());
        folders.for_each(|folder| sync_folder(folder.path()));
        if check_output(&self.output, self.force)? {
            let (mut aside, mut new) = (Vec::new(), Vec::new());
            self.plan(Path::new(""), &mut aside, &mut new)?;
            // All the old files go first, so that a kill leaves a model that lacks shards, and never one of mixed ones.
            move_all(&[aside, new].concat())?;
        } else {
            move_all(&[(tree, self.output.clone())])?;
        }
        for name in ["earlier", "finished"] {
            let _ = fs::remove_dir_all(self.root.join(name));
        }
        Ok(())
    }

    /// Lists the moves that merge an entry of the tree into the output.
    fn plan(&self, relative: &Path, aside: &mut Vec<Move>, new: &mut Vec<Move>) -> Result<()> {
        let (from, to) = (self.tree().join(relative), self.output.join(relative));
        let kind = from.symlink_metadata().in_file(&to)?;
        if kind.is_dir() && to.is_dir() {
            let entries: Vec<_> = fs::read_dir(from).and_then(Iterator::collect).in_file(&to)?;
            return entries
                .iter()
                .try_for_each(|entry| self.plan(&relative.join(entry.file_name()), aside, new));
        }
        if let Ok(found) = to.symlink_metadata() {
            if kind.is_dir() || found.is_dir() {
                return Err(Error::new(
                    ErrorKind::BadArgument,
                    "a file and a folder cannot replace each other",
                )
                .in_file(to));
            }
            if kind.is_file() {
                inherit_permissions(&to, &from)?;
            }
            let kept = self.root.join("earlier").join(relative);
            fs::create_dir_all(folder_of(&kept)).in_file(&to)?;
            aside.push((to.clone(), kept));
        }
        new.push((from, to));
        Ok(())
    }
}

/// From where, and to where.
type Move = (PathBuf, PathBuf);

/// Makes all the moves, or takes back those that it has made.
fn move_all(moves: &[Move]) -> Result<()> {
    for (done, (from, to)) in moves.iter().enumerate() {
        if let Err(error) = fs::rename(from, to) {
            moves[..done].iter().rev().for_each(|(from, to)| _ = fs::rename(to, from));
            let is_ours = |path: &Path| path.to_string_lossy().contains(SUFFIX);
            return Err(error).in_file(if is_ours(to) { from } else { to });
        }
    }
    let folders: std::collections::BTreeSet<_> = moves.iter().map(|(_, to)| folder_of(to)).collect();
    folders.into_iter().for_each(sync_folder);
    Ok(())
}

impl Drop for PartialFolder {
    /// Removes all but finished and earlier files.
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(self.root.join("scratch"));
        let below = WalkDir::new(&self.root).min_depth(1).contents_first(true).into_iter().flatten();
        below.for_each(|entry| _ = fs::remove_dir(entry.path()));
        let _ = fs::remove_file(self.root.join("lock"));
        // NFS keeps a removed file in its folder for as long as it is open.
        self.lock = None;
        let _ = fs::remove_dir(&self.root);
    }
}
