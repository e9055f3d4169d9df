//! Making all the files of a folder appear in a store, which cannot rename one.
//!
//! The files have been uploaded, and no reader can see them yet. The writer puts a journal of what is left to do, and
//! then a mark, for which readers refuse the folder. From then on the new folder counts: if the writer is killed, whoever
//! next opens the folder does the rest. A writer may only have lost its link for a while, so it deletes nothing
//! without seeing that the marks are still its own.

mod journal;
mod marks;
mod recovery;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

#[cfg(fuzzing)]
pub use self::journal::check_journal;
use self::journal::{Journal, WorkFiles};
use self::marks::Marks;
pub(crate) use self::recovery::settle_all;
use super::client::POLL;
use super::grace::{TIDYING, with_grace};
use super::{MAX_REQUESTS, Staged, random_text};
use crate::error::InFile;
use crate::io::location::Location;
use crate::io::tree::{MANIFEST, WORK_FILE_PREFIX, WORK_FILE_SUFFIX};
use crate::{Progress, Result, workers};

/// How long Ctrl-C waits for a folder whose files have begun to appear, since to stop leaves neither model.
const FINISHING: Duration = Duration::from_secs(10);
/// How long another process is waited for while it is at work on a commit.
const MAX_WAIT: Duration = Duration::from_secs(60);

pub(crate) struct NewFile {
    pub(crate) relative: PathBuf,
    /// Whether other programs go by it to find the model, as they do by a configuration or a shard index.
    pub(crate) is_list: bool,
    pub(crate) staged: Staged,
}

/// All that changes in a folder, by relative path.
pub(crate) struct Replacement {
    /// The folders that get files. The top one's path is empty.
    pub(crate) folders: Vec<PathBuf>,
    /// Each has been waited for.
    pub(crate) files: Vec<NewFile>,
    /// The files that go, and that no new one replaces.
    pub(crate) stale: Vec<PathBuf>,
}

/// For each object below a folder, text that changes when it is written again.
type Versions = BTreeMap<PathBuf, String>;

fn versions(folder: &Location, is_recursive: bool) -> Result<Versions> {
    let children = folder.object()?.children(is_recursive).in_file(&folder.name)?.into_iter();
    Ok(children
        .map(|(name, meta)| (name.into(), format!("{:?} {}", meta.e_tag, meta.last_modified)))
        .collect())
}

pub(crate) fn in_parallel<T: Send>(items: Vec<T>, work: impl Fn(T) -> Result<()> + Sync) -> Result<()> {
    workers::run(items.len().min(MAX_REQUESTS), items.into_iter(), |mut items| items.try_for_each(&work))
}

/// Waits between two looks at what another process is doing.
fn pause() -> Result<()> {
    const POLLS: u32 = 10;
    (0..POLLS).try_for_each(|_| Progress::check_current().map(|()| thread::sleep(POLL)))
}

fn delete(file: &Location) -> Result<()> {
    file.object()?.delete().in_file(&file.name)
}

/// Whoever may write but not delete could never take the marks away again.
pub(crate) fn check_may_delete(output: &Location) -> Result<()> {
    let probe = output.join(format!("{WORK_FILE_PREFIX}{}{WORK_FILE_SUFFIX}", random_text())).object()?;
    probe.put(Default::default(), true).in_file(&output.name)?;
    let deleted = with_grace(TIDYING, Duration::MAX, || probe.delete());
    deleted
        .map_err(|error| error.and("writing a folder needs the right to delete in it"))
        .in_file(&output.name)
}

impl Replacement {
    /// Makes all the files appear. It takes a request or two for each.
    pub(crate) fn commit(self, output: &Location) -> Result<()> {
        let earlier = versions(output, true)?;
        let work = WorkFiles::new(output, random_text());
        let journal = Journal::of(&self, &earlier);
        let committed = work.write_journal(&journal).and_then(|()| {
            with_grace(FINISHING, Duration::MAX, || {
                work.showing_life(|| {
                    let marks = Marks::set(output, &self.folders, &work.id)?;
                    let applied = self.apply(output, &marks, |relative| earlier.contains_key(relative));
                    marks.remove(applied, || journal.is_fulfilled(output, &earlier)).map_err(|error| {
                        error.and("the folder is marked as unfinished, until it is written again")
                    })
                })
            })
        });
        // A failure has removed the parts, so its journal is of no more use. Nor is one that this write has overtaken.
        let overtaken = earlier.keys().filter(|name| committed.is_ok() && WorkFiles::is_name_of_one(name));
        work.remove(overtaken.map(|name| output.join(name)).collect());
        committed
    }

    /// `is_old` says whether a file of the earlier folder is still there under this name.
    fn apply(self, output: &Location, marks: &Marks<'_>, is_old: impl Fn(&Path) -> bool) -> Result<()> {
        let is_manifest = |relative: &Path| relative.ends_with(MANIFEST);
        let (lists, others): (Vec<_>, Vec<_>) = self.files.into_iter().partition(|file| file.is_list);
        let (manifests, others): (Vec<_>, Vec<_>) =
            others.into_iter().partition(|file| is_manifest(&file.relative));
        let stale = self.stale.iter().filter(|file| is_old(file));
        let (stale_manifests, stale): (Vec<_>, Vec<_>) = stale.partition(|file| is_manifest(file));
        let remove = |relative: &PathBuf| {
            let file = output.join(relative);
            file.object()?.delete_if(|| marks.are_held()).in_file(&file.name)
        };
        let complete = |file: NewFile| file.staged.commit(true).in_file(output.name.join(file.relative));
        // Other programs know nothing of the marks. With no configuration and no shard index, they find a model that
        // lacks files, and never a mixture of two.
        in_parallel(lists.iter().map(|file| &file.relative).filter(|list| is_old(list)).collect(), remove)?;
        in_parallel(others, complete)?;
        in_parallel(stale, remove)?;
        // If this stops, the next write goes by the old manifests to find the files that are still to go.
        in_parallel(stale_manifests, remove)?;
        in_parallel(manifests, complete)?;
        in_parallel(lists, complete)
    }
}
