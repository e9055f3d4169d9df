//! Replacing a file by its archive, or an archive by its file, so that at every moment each name is whole in one form.
//!
//! The new form is written in a work folder, synced, read back and compared. It then gets its names and links, and only
//! when those are on the disk do the old ones go. A run that finds both forms compares them, and goes on from there.

mod content;
mod dates;
mod links;
mod writers;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io, thread};

pub(super) use dates::FolderDate;
pub(super) use links::{Link, Links};

use super::dependents::{Change, refuse_to_break_chains};
use crate::checkpoint::folder::stamp_now;
use crate::error::InFile;
use crate::formats::{Region, has_extension};
use crate::io::location::Location;
use crate::io::output::{folder_of, sync_folder};
use crate::io::packed_name;
use crate::io::tree::WORK_FOLDER;
use crate::io::work_folder::WorkFolder;
use crate::{EXTENSION, Error, ErrorKind, Hint, Options, Progress, Report, Result};

/// How often a lock that another process holds is asked for again.
pub(super) const POLL: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Direction {
    Pack,
    Unpack,
}

impl Direction {
    /// What a file of this name is called afterwards. An archive that is not named as one keeps its name.
    pub(super) fn renamed(self, old: &Path) -> PathBuf {
        match self {
            Self::Pack => packed_name(old),
            Self::Unpack if has_extension(old, EXTENSION) => old.with_extension(""),
            Self::Unpack => old.to_owned(),
        }
    }
}

/// What the names of one file have in common, be they hard links or symbolic ones.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct FileId(#[cfg(unix)] (u64, u64), #[cfg(not(unix))] PathBuf);

impl FileId {
    pub(super) fn of(path: &Path) -> Result<Self> {
        #[cfg(unix)]
        {
            use std::os::unix::fs::MetadataExt;
            let metadata = path.metadata().in_file(path)?;
            Ok(Self((metadata.dev(), metadata.ino())))
        }
        #[cfg(not(unix))]
        Ok(Self(path.canonicalize().in_file(path)?))
    }
}

/// The names that come and go when one file changes its form.
#[derive(Default)]
pub(super) struct Swap {
    /// The file's old names, which are hard links of each other.
    pub(super) files: Vec<PathBuf>,
    /// The names of its new form. One that is among the old names too is replaced in one step.
    pub(super) outputs: Vec<PathBuf>,
    /// The links to make, each after any link that it leads through.
    pub(super) new_links: Vec<Link>,
    /// The links to remove, in the same order.
    pub(super) old_links: Vec<PathBuf>,
    /// The mode that a manifest gives the file.
    pub(super) mode: Option<u32>,
    /// The values that an ONNX model says the file holds.
    pub(super) regions: Vec<Region>,
}

/// A new form that has been compared with the old.
pub(super) struct Prepared {
    /// The outputs that had the right content already.
    found: Vec<PathBuf>,
    /// Where it has been written, if none was found.
    written: Option<PathBuf>,
    /// A name in the work folder that is free once the written file has left it.
    scratch: PathBuf,
    may_replace: bool,
    /// The change stamp of each file that was compared.
    stamps: Vec<(PathBuf, Option<String>)>,
    report: Report,
}

/// Carries out swaps. It holds a work folder in each folder where a name changes, which keeps other jobs out of those.
pub(super) struct Swapper {
    direction: Direction,
    held: BTreeMap<PathBuf, WorkFolder>,
    /// A folder that is held from one swap to the next. All others lie below it.
    root: Option<PathBuf>,
}

impl Swapper {
    pub(super) fn new(direction: Direction) -> Self {
        Self { direction, held: BTreeMap::new(), root: None }
    }

    /// One for a whole folder, which no other job then changes while it is listed.
    pub(super) fn holding(root: &Path, direction: Direction, progress: &Progress) -> Result<Self> {
        let mut swapper = Self { root: Some(root.to_owned()), ..Self::new(direction) };
        swapper.hold(BTreeSet::from([root]), progress)?;
        Ok(swapper)
    }

    /// Waits for any other job to leave these folders. All jobs take folders in order, so none wait for each other.
    fn hold(&mut self, folders: BTreeSet<&Path>, progress: &Progress) -> Result<()> {
        let folders = BTreeSet::from_iter(folders.into_iter().chain(self.root.as_deref()));
        if !self.held.keys().eq(folders.iter()) {
            self.held.retain(|folder, _| Some(folder) == self.root.as_ref());
        }
        for folder in folders {
            if !self.held.contains_key(folder) {
                self.held.insert(folder.to_owned(), wait_for_work_folder(folder, progress)?);
            }
        }
        Ok(())
    }

    /// Counts a file of this original length in the progress. It is converted, and then compared.
    pub(super) fn expect(len: u64, progress: &Progress) {
        progress.expect(2 * len);
    }

    /// An empty path for a new file of the first of these names.
    pub(super) fn scratch(&mut self, names: &[&Path], progress: &Progress) -> Result<PathBuf> {
        self.hold(names.iter().map(|name| folder_of(name)).collect(), progress)?;
        let scratch = self.held[folder_of(names[0])].scratch(0);
        remove(&scratch)?;
        Ok(scratch)
    }

    /// Removes the unfinished file that a killed job may have left in this folder. It ends the holding of any.
    pub(super) fn tidy(&mut self, folder: &Path) {
        self.held.clear();
        if folder.join(WORK_FOLDER).exists() {
            drop(WorkFolder::open(folder, true));
        }
    }

    pub(super) fn run(&mut self, swap: &Swap, options: &Options) -> Result<Report> {
        let prepared = self.prepare(swap, options)?;
        swap.commit(prepared)
    }

    /// Does the long work, and changes no name. An output that exists with another content is an error, unless the
    /// options allow replacing it.
    pub(super) fn prepare(&mut self, swap: &Swap, options: &Options) -> Result<Prepared> {
        let old = &swap.files[0];
        let names = swap.outputs.iter().chain(&swap.files).chain(&swap.old_links);
        let scratch = self.scratch(&Vec::from_iter(names.map(PathBuf::as_path)), &options.progress)?;
        let mut prepared = Prepared {
            found: Vec::new(),
            written: None,
            scratch: scratch.clone(),
            may_replace: options.force,
            stamps: vec![(old.clone(), stamp(old)?)],
            report: Report::default(),
        };
        for output in swap.new_names().filter(|output| is_there(output)) {
            if output.is_file() {
                let output_stamp = stamp(output)?;
                if let Some(report) = content::compare(self.direction, old, output, output, options)? {
                    prepared.report = Report { files_resumed: 1, ..report };
                    prepared.found.push(output.clone());
                    prepared.stamps.push((output.clone(), output_stamp));
                    continue;
                }
            }
            if !options.force {
                return Err(in_the_way(output, old).with_hint(Hint::Overwrite));
            }
        }
        if prepared.found.is_empty() {
            let written = content::write(
                self.direction,
                swap,
                &scratch,
                &options.clone().destination(&swap.outputs[0]),
            );
            prepared.report = written.inspect_err(|_| drop(fs::remove_file(&scratch)))?;
            prepared.written = Some(scratch);
        } else {
            options.progress.advance(prepared.report.bytes as usize)?;
        }
        let new_file = prepared.written.as_deref().or(prepared.found.first().map(PathBuf::as_path));
        let replaced =
            swap.new_names().filter(|&output| is_there(output) && !prepared.found.contains(output));
        refuse_to_break_chains(replaced.map(|path| Change { path: path.clone(), new_file }), options)?;
        options.progress.advance(0)?;
        Ok(prepared)
    }
}

fn wait_for_work_folder(folder: &Path, progress: &Progress) -> Result<WorkFolder> {
    // The job that was waited for removes the work folder as it ends, which can fail an attempt in other ways.
    let mut spare_attempts = 2;
    loop {
        match WorkFolder::open(folder, true) {
            Ok(work) => return Ok(work),
            Err(error) if error.kind() == ErrorKind::Io(io::ErrorKind::ResourceBusy) => {}
            Err(error) if error.kind() == ErrorKind::Io(io::ErrorKind::NotFound) && spare_attempts > 0 => {
                spare_attempts -= 1;
            }
            Err(error) => return Err(error),
        }
        thread::sleep(POLL);
        progress.advance(0)?;
    }
}

impl Swap {
    /// The outputs that are not among the file's old names.
    fn new_names(&self) -> impl Iterator<Item = &PathBuf> {
        self.outputs.iter().filter(|output| !self.files.contains(output))
    }

    /// Adds the links that lead to a file, so that they lead to its new form.
    pub(super) fn add_links(&mut self, links: impl IntoIterator<Item = Link>, direction: Direction) {
        for Link { path, target } in links {
            let new = Link { path: direction.renamed(&path), target: direction.renamed(&target) };
            if new.path != path || new.target != target {
                self.new_links.push(new);
                self.old_links.push(path);
            }
        }
    }

    /// Gives the new form its names, and removes the old.
    pub(super) fn commit(&self, prepared: Prepared) -> Result<Report> {
        let Prepared { found, written, scratch, may_replace, stamps, mut report } = prepared;
        writers::refuse_open_for_writing(&self.files)?;
        check_unchanged(&stamps)?;
        let old_id = FileId::of(&self.files[0])?;
        let mut first = found.first();
        for output in self.new_names().filter(|output| !found.contains(output)) {
            if is_there(output) && !may_replace {
                return Err(in_the_way(output, &self.files[0]).with_hint(Hint::Overwrite));
            }
            if let Some(first) = first {
                remove(output)?;
                fs::hard_link(first.canonicalize().in_file(first)?, output).in_file(output)?;
            } else if let Some(written) = &written {
                fs::rename(written, output).in_file(output)?;
                first = Some(output);
            }
        }
        self.make_links()?;
        // A writer may have gone on, or put another file under one of the names, while the folders were synced.
        check_unchanged(&stamps[..1])?;
        for old in self.files.iter().chain(&self.old_links) {
            if FileId::of(old).is_ok_and(|id| id != old_id) {
                return Err(Error::changed().in_file(old));
            }
        }
        report.warnings.extend(self.other_names_warning());
        self.remove_old()?;
        for kept_name in self.files.iter().filter(|old| self.outputs.contains(old)) {
            if let Some(first) = first {
                fs::hard_link(first.canonicalize().in_file(first)?, &scratch).in_file(kept_name)?;
            }
            fs::rename(&scratch, kept_name).in_file(kept_name)?;
            sync_folder(folder_of(kept_name));
            first = Some(kept_name);
        }
        Ok(report)
    }

    /// Makes the new links, and waits for them and the outputs to reach the disk.
    pub(super) fn make_links(&self) -> Result<()> {
        for link in &self.new_links {
            link.make()?;
        }
        sync_folders_of(self.outputs.iter().chain(self.new_links.iter().map(|link| &link.path)));
        Ok(())
    }

    /// Removes the old names, in an order that leaves no link leading nowhere.
    pub(super) fn remove_old(&self) -> Result<()> {
        let files = self.files.iter().filter(|old| !self.outputs.contains(old));
        for old in self.old_links.iter().rev().chain(files) {
            remove(old)?;
        }
        sync_folders_of(self.old_links.iter().chain(&self.files));
        Ok(())
    }

    fn other_names_warning(&self) -> Option<String> {
        #[cfg(unix)]
        if let Ok(metadata) = self.files[0].symlink_metadata()
            && std::os::unix::fs::MetadataExt::nlink(&metadata) > self.files.len() as u64
        {
            let cause = "it has a hard link elsewhere, which keeps its old form on the disk";
            return Some(super::warning(&self.files[0], cause));
        }
        None
    }
}

pub(super) fn check_for_packing(options: &Options) -> Result<()> {
    if options.bits.is_some() || options.hct_retention.is_some() {
        let cause = "lossy weights cannot be written in place, since the exact ones would be gone";
        return Err(Error::new(ErrorKind::BadArgument, cause));
    }
    options.check_for_packing()
}

pub(super) fn refuse_patterns(options: &Options) -> Result<()> {
    if options.include.is_empty() && options.exclude.is_empty() {
        return Ok(());
    }
    Err(Error::new(ErrorKind::BadArgument, "patterns cannot choose what is converted in place"))
}

fn stamp(file: &Path) -> Result<Option<String>> {
    stamp_now(&Location::new(file)?)
}

fn check_unchanged(stamps: &[(PathBuf, Option<String>)]) -> Result<()> {
    for (file, earlier) in stamps {
        if stamp(file)? != *earlier {
            return Err(Error::changed().in_file(file));
        }
    }
    Ok(())
}

fn in_the_way(output: &Path, old: &Path) -> Error {
    let date = |file: &Path| file.metadata().and_then(|found| found.modified()).ok();
    let mut cause = format!("it exists already, and does not hold the same as {}", old.display());
    if date(output) > date(old) {
        cause += "; it is the newer of the two, so remove that one if you mean to keep it";
    }
    Error::new(ErrorKind::Io(io::ErrorKind::AlreadyExists), cause).in_file(output)
}

fn sync_folders_of<'a>(paths: impl Iterator<Item = &'a PathBuf>) {
    paths.map(|path| folder_of(path)).collect::<BTreeSet<_>>().into_iter().for_each(sync_folder);
}

/// Whether anything has this name, even a link that leads nowhere.
pub(super) fn is_there(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// Removes a file or a link, if it is there.
pub(super) fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error).in_file(path),
        _ => Ok(()),
    }
}

/// The path with an ending added to its name.
pub(super) fn with_ending(path: &Path, ending: &str) -> PathBuf {
    let mut name = OsString::from(path);
    name.push(ending);
    name.into()
}
