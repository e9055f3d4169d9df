//! Where an output folder is made. A run that stops early leaves its finished files there for the next.
//!
//! | Entry | Holds |
//! |---|---|
//! | `lock` | Nothing. The running writer has it locked |
//! | `finished/` | Complete files, each named by a hash of all that decides its content |
//! | `scratch/` | The file being written, small files that are not kept, and at the end the new tree |
//! | `earlier/` | The output's old files, from the time that they make room until all the new ones are in |

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};

use twox_hash::XxHash3_128;
use walkdir::WalkDir;

use super::output::{cannot_write, exists_already, folder_of, sync_folder, temporary};
use super::tree::{REPLACING, WORK_FOLDER, list_local};
use crate::error::InFile;
use crate::{Error, ErrorKind, Progress, Result};

/// Only its owner may look into a work folder, whatever the files in it allow.
const MODE: u32 = 0o700;

pub(crate) struct WorkFolder {
    root: PathBuf,
    output: PathBuf,
    overwrite: bool,
    lock: Option<File>,
}

/// Whether the output exists. Unless it may be overwritten, it must then be empty.
fn check_output(output: &Path, overwrite: bool) -> Result<bool> {
    match list_local(output) {
        Ok(children) if overwrite || children.keys().all(|name| name == REPLACING) => Ok(true),
        Ok(_) => Err(exists_already().in_file(output)),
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
            let is_still_named = same_file::Handle::from_path(path).is_ok_and(|named| named == held);
            if is_still_named { Ok(Some(file)) } else { Err(busy()) }
        }
        Err(TryLockError::WouldBlock) => Err(busy()),
        Err(TryLockError::Error(_)) => {
            fs::remove_file(path)?;
            Ok(None)
        }
    }
}

impl WorkFolder {
    /// Where the work folder of this output goes: beside it or, since an output that exists may be on another file
    /// system than its parent, inside it.
    pub(crate) fn path_for(output: &Path) -> PathBuf {
        if output.is_dir() {
            return output.join(WORK_FOLDER);
        }
        let mut name = output.file_name().unwrap_or_default().to_owned();
        name.push(WORK_FOLDER);
        output.with_file_name(name)
    }

    pub(crate) fn open(output: &Path, overwrite: bool) -> Result<Self> {
        check_output(output, overwrite)?;
        let mut root = Self::path_for(output);
        let holder = folder_of(&root).to_owned();
        let cannot_write = |error| cannot_write(error, &holder, output);
        let builder = &mut fs::DirBuilder::new();
        #[cfg(unix)]
        std::os::unix::fs::DirBuilderExt::mode(builder, MODE);
        if let Err(error) = builder.create(&root)
            && !root.is_dir()
        {
            return Err(cannot_write(error));
        }
        let lock = lock(&root).in_file(output)?;
        if lock.is_none() {
            // With no lock, only a folder of its own keeps a writer safe from another. Nothing resumes from that.
            let _ = fs::remove_dir(&root);
            root = temporary(MODE).prefix(WORK_FOLDER).tempdir_in(&holder).map_err(cannot_write)?.keep();
        }
        let folder = Self { root, output: output.to_owned(), overwrite, lock };
        let _ = fs::remove_dir_all(folder.root.join("scratch"));
        fs::create_dir_all(folder.tree()).map_err(cannot_write)?;
        fs::create_dir_all(folder.root.join("finished")).map_err(cannot_write)?;
        Ok(folder)
    }

    /// Where the file of this number is written.
    pub(crate) fn scratch(&self, number: usize) -> PathBuf {
        self.root.join("scratch").join(number.to_string())
    }

    /// Where a complete file is kept, given a description of all that decides its content.
    pub(crate) fn finished(&self, recipe: &str) -> Option<PathBuf> {
        let name = format!("{:032x}", XxHash3_128::oneshot(recipe.as_bytes()));
        self.lock.is_some().then(|| self.root.join("finished").join(name))
    }

    /// The folder that becomes the output.
    pub(crate) fn tree(&self) -> PathBuf {
        self.root.join("scratch/tree")
    }

    /// Tells the user what a failure leaves.
    pub(crate) fn explain(&self, error: Error) -> Error {
        match fs::read_dir(self.root.join("finished")).map_or(0, Iterator::count) {
            0 => error,
            _ => error.and(format_args!(
                "the finished files are kept in {}, and running it again resumes from them",
                self.root.display()
            )),
        }
    }

    /// Gives the tree its name, unless the job is cancelled by then. If the output exists, its files of the same names
    /// are replaced, the `stale` ones are removed, and the others stay.
    pub(crate) fn commit(self, stale: &[PathBuf], progress: &Progress) -> Result<()> {
        let tree = self.tree();
        for entry in WalkDir::new(&tree).into_iter().flatten().filter(|entry| entry.file_type().is_dir()) {
            sync_folder(entry.path());
        }
        let stages = if check_output(&self.output, self.overwrite)? {
            let mut merge = Merge::default();
            for relative in stale {
                self.plan_removal(relative, &mut merge)?;
            }
            self.plan_merge(Path::new(""), &mut merge)?;
            vec![merge.mark, merge.old_out, merge.new_in, merge.unmark]
        } else {
            vec![vec![Move { from: tree, to: self.output.clone() }]]
        };
        progress.advance(0)?;
        self.move_all(&stages)?;
        for name in ["earlier", "finished"] {
            let _ = fs::remove_dir_all(self.root.join(name));
        }
        Ok(())
    }

    /// Lists the moves that merge an entry of the tree into the output.
    fn plan_merge(&self, relative: &Path, merge: &mut Merge) -> Result<()> {
        let from = self.tree().join(relative);
        let to = self.output.join(relative);
        let is_folder = from.symlink_metadata().in_file(&to)?.is_dir();
        if is_folder && to.is_dir() {
            let spare = self.root.join(format!("scratch/mark-{}", merge.unmark.len()));
            let mark = to.join(REPLACING);
            // A mark from a run that was killed must stay if this run fails too.
            if !mark.exists() {
                File::create(&spare).in_file(&to)?;
                merge.mark.push(Move { from: spare.clone(), to: mark.clone() });
            }
            merge.unmark.push(Move { from: mark, to: spare });
            for name in list_local(&from).in_file(&to)?.keys() {
                self.plan_merge(&relative.join(name), merge)?;
            }
            return Ok(());
        }
        if let Ok(found) = to.symlink_metadata() {
            if is_folder || found.is_dir() {
                let cause = "a file and a folder cannot replace each other";
                return Err(Error::new(ErrorKind::BadArgument, cause).in_file(to));
            }
            self.plan_removal(relative, merge)?;
        }
        merge.new_in.push(Move { from, to });
        Ok(())
    }

    fn plan_removal(&self, relative: &Path, merge: &mut Merge) -> Result<()> {
        let from = self.output.join(relative);
        let to = self.root.join("earlier").join(relative);
        fs::create_dir_all(folder_of(&to)).in_file(&from)?;
        merge.old_out.push(Move { from, to });
        Ok(())
    }

    /// Makes all the moves, or takes back those that it has made. Each stage is on the disk before the next begins.
    fn move_all(&self, stages: &[Vec<Move>]) -> Result<()> {
        let mut done: Vec<&Move> = Vec::new();
        for stage in stages {
            let mut changed = BTreeSet::new();
            for step in stage {
                let in_output = if step.to.starts_with(&self.root) { &step.from } else { &step.to };
                if let Err(error) = fs::rename(&step.from, &step.to) {
                    for step in done.iter().rev() {
                        let _ = fs::rename(&step.to, &step.from);
                    }
                    return Err(error).in_file(in_output);
                }
                done.push(step);
                changed.insert(folder_of(in_output));
            }
            changed.into_iter().for_each(sync_folder);
        }
        Ok(())
    }
}

struct Move {
    from: PathBuf,
    to: PathBuf,
}

/// The stages of a merge. Readers refuse a folder while it is marked, and all the old files go before any new one
/// comes, so that even for other programs a kill leaves a model that lacks files, and never a mixture of two.
#[derive(Default)]
struct Merge {
    mark: Vec<Move>,
    old_out: Vec<Move>,
    new_in: Vec<Move>,
    unmark: Vec<Move>,
}

impl Drop for WorkFolder {
    /// Removes all but finished and earlier files.
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(self.root.join("scratch"));
        for entry in WalkDir::new(&self.root).min_depth(1).contents_first(true).into_iter().flatten() {
            let _ = fs::remove_dir(entry.path());
        }
        let _ = fs::remove_file(self.root.join("lock"));
        // NFS keeps a removed file in its folder for as long as it is open.
        self.lock = None;
        let _ = fs::remove_dir(&self.root);
    }
}
