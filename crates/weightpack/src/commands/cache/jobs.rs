//! Changing the form of a cache's blobs, while programs may download into it.
//!
//! The long work is done with no lock of the client's. Those are taken only to change names.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use walkdir::WalkDir;

use super::layout::{Blob, Layout, entries, preference};
use super::lock::Lock;
use super::shared::{self, Payload};
use super::{HubCache, Outcome};
use crate::checkpoint::folder::names::{is_archive_name, original_name};
use crate::checkpoint::folder::split;
use crate::commands::swap::{Direction, Link, Prepared, Swap, Swapper, is_there, refuse_patterns};
use crate::commands::warning;
use crate::error::InFile;
use crate::formats::store::Store;
use crate::io::location::Location;
use crate::io::output::{folder_of, sync_folder};
use crate::io::packed_name;
use crate::{Error, ErrorKind, Hint, Options, Report, Result};

pub(super) fn run(cache: &HubCache, direction: Direction, options: &Options) -> Result<Outcome> {
    refuse_patterns(options)?;
    let options = &options.clone().force(false);
    let mut outcome = Outcome::default();
    let mut job = Job { layout: cache.layout()?, direction, swapper: Swapper::new(direction), options };
    let files = job.layout.blobs(direction, &mut outcome.report.warnings)?;
    for blobs in &files {
        if let Ok(file) = Store::open(&Location::new(&blobs[0].path)?) {
            Swapper::expect(file.len(), &options.progress);
        }
    }
    let mut failed = BTreeMap::new();
    for mut blobs in files {
        // Going on to a model's next kind of file would leave a library its second choice, and not its first.
        let preference = preference(&blobs);
        blobs.retain(|blob| failed.get(&blob.repository).is_none_or(|&failed| failed == preference));
        blobs.retain(|blob| blob.path.exists());
        if blobs.is_empty() {
            continue;
        }
        match job.convert(&blobs) {
            Ok(report) => outcome.report.add(report),
            Err(error) if error.kind() == ErrorKind::Cancelled => return Err(error),
            Err(error) => {
                failed.extend(blobs.iter().map(|blob| (blob.repository, preference)));
                outcome.failures.push(match blobs[0].links.first() {
                    Some(link) => error.and(format_args!("the model has it as {}", link.path.display())),
                    None => error,
                });
            }
        }
    }
    job.layout = cache.layout()?;
    outcome.failures.extend(job.mend_links().err());
    outcome.failures.extend(job.tidy().err());
    Ok(outcome)
}

struct Job<'a> {
    layout: Layout,
    direction: Direction,
    swapper: Swapper,
    options: &'a Options,
}

impl Job<'_> {
    /// `blobs` are all one file.
    fn convert(&mut self, blobs: &[Blob]) -> Result<Report> {
        let mut swap = self.plan(blobs);
        let prepared = self.prepare(&swap, blobs)?;

        // The order of the locks is the client's.
        let progress = &self.options.progress;
        let payloads = BTreeSet::from_iter(blobs.iter().filter_map(|blob| blob.payload.clone()));
        let mut locks = Vec::new();
        for blob in blobs {
            locks.extend(self.lock(blob.repository, &blob.path)?);
        }
        for payload in
            BTreeSet::from_iter(payloads.iter().flat_map(|payload| [payload.clone(), payload.other_form()]))
        {
            locks.push(payload.lock(progress)?);
        }
        for blob in blobs {
            swap.add_links(self.links_now(blob)?, self.direction);
            self.announce(blob, &swap)?;
        }
        let mut report = match prepared {
            Some(prepared) => swap.commit(prepared)?,
            None => {
                swap.make_links()?;
                swap.remove_old()?;
                let cause = "it differed from the file that was downloaded since, and has been removed";
                Report { warnings: vec![warning(&blobs[0].path, cause)], ..Report::default() }
            }
        };
        for payload in payloads {
            if !payload.remove_if_unused(&self.layout.root)? {
                let cause = "another repository shares it, which keeps its old form on the disk";
                report.warnings.push(warning(&payload.path, cause));
            }
        }
        Ok(report)
    }

    /// The swap of the blobs themselves, without the snapshots' links.
    fn plan(&self, blobs: &[Blob]) -> Swap {
        let mut swap = Swap::default();
        for blob in blobs {
            let new = self.direction.renamed(&blob.path);
            let output = match (&blob.payload, Link::at(&blob.path)) {
                (Some(payload), Some(link)) if !is_there(&new) => {
                    let output = payload.other_form().path;
                    swap.new_links
                        .push(Link { path: new, target: link.target.with_file_name(split(&output).1) });
                    output
                }
                _ => new,
            };
            if !swap.outputs.contains(&output) {
                swap.outputs.push(output);
            }
            swap.files.push(blob.path.clone());
        }
        swap
    }

    /// Where both forms are there and differ, a plain blob that has the hash in its name is the right one. There is
    /// nothing to prepare if its archive need only be removed.
    fn prepare(&mut self, swap: &Swap, blobs: &[Blob]) -> Result<Option<Prepared>> {
        let error = match self.swapper.prepare(swap, self.options) {
            Ok(prepared) => return Ok(Some(prepared)),
            Err(error) => error,
        };
        let is_mismatch = error.hint() == Some(&Hint::Overwrite);
        let plain_name = |blob: &Blob| blob.path.with_file_name(original_name(split(&blob.path).1));
        if (is_mismatch || error.is_about_content())
            && blobs.iter().all(|blob| has_hash_of_name(&plain_name(blob)))
        {
            return match self.direction {
                Direction::Pack => self.swapper.prepare(swap, &self.options.clone().force(true)).map(Some),
                Direction::Unpack => Ok(None),
            };
        }
        match error.file() {
            Some(file) if is_mismatch => {
                Err(Error::new(error.kind(), error.cause()).in_file(file).and("remove one of them"))
            }
            _ => Err(error),
        }
    }

    /// The lock that the client takes to download a blob or link to it. An unlinked file has none.
    fn lock(&self, repository: usize, blob: &Path) -> Result<Option<Lock>> {
        let repository = &self.layout.chosen[repository];
        if folder_of(blob) != repository.blobs {
            return Ok(None);
        }
        let mut name = original_name(split(blob).1).to_owned();
        name.push(".lock");
        let path = self.layout.root.join(".locks").join(&repository.name).join(name);
        Lock::take(&path, &self.options.progress).map(Some)
    }

    /// A blob's links, with those of the same names in revisions that have been downloaded since the cache was read.
    fn links_now(&self, blob: &Blob) -> Result<Vec<Link>> {
        let snapshots = &self.layout.chosen[blob.repository].snapshots;
        let mut names = BTreeSet::new();
        for relative in blob.links.iter().filter_map(|link| link.path.strip_prefix(snapshots).ok()) {
            names.insert(relative.iter().skip(1).collect::<PathBuf>());
        }
        let mut links = Vec::from_iter(blob.links.iter().filter(|link| is_there(&link.path)).cloned());
        for revision in entries(snapshots)? {
            for link in names.iter().filter_map(|name| Link::at(&revision.join(name))) {
                if !links.contains(&link) && link.next_name() == blob.path {
                    links.push(link);
                }
            }
        }
        Ok(links)
    }

    /// Writes what must be on the disk before a blob's new form is: its reference in the store, or its mark.
    fn announce(&self, blob: &Blob, swap: &Swap) -> Result<()> {
        let repository = &self.layout.chosen[blob.repository];
        let new = self.direction.renamed(&blob.path);
        if let Some(payload) = &blob.payload
            && swap.new_links.iter().any(|link| link.path == new)
        {
            let reference = format!("{}/blobs/{}", repository.name, split(&new).1.to_string_lossy());
            payload.other_form().add_reference(&reference)?;
        }
        if let Some(mark) = repository.mark(&blob.path) {
            fs::create_dir_all(folder_of(&mark)).and_then(|()| File::create(&mark)).in_file(&mark)?;
            mark.ancestors().skip(1).take_while(|&folder| folder != self.layout.root).for_each(sync_folder);
        }
        Ok(())
    }

    /// The client looks for a blob before it takes the lock, and so may link to one that has just changed its form.
    fn mend_links(&self) -> Result<()> {
        for old in self.layout.links.next_names() {
            let is_old_form = is_archive_name(old) == (self.direction == Direction::Unpack);
            if !is_old_form || is_there(old) || !self.direction.renamed(old).is_file() {
                continue;
            }
            let mut repositories = self.layout.chosen.iter();
            let Some(repository) = repositories.position(|repository| repository.blobs == folder_of(old))
            else {
                continue;
            };
            let _lock = self.lock(repository, old)?;
            if !is_there(old) {
                let mut swap = Swap::default();
                swap.add_links(self.layout.links.leading_to(old), self.direction);
                swap.make_links()?;
                swap.remove_old()?;
            }
        }
        Ok(())
    }

    /// Removes what a killed job may have left: unfinished files, payloads that no blob links to, and spent marks.
    fn tidy(&mut self) -> Result<()> {
        for repository in &self.layout.chosen {
            repository.work_places().for_each(|folder| self.swapper.tidy(folder));
            for mark in WalkDir::new(&repository.marks).contents_first(true).into_iter().flatten() {
                let relative = mark.path().strip_prefix(&repository.marks).unwrap_or(mark.path());
                if mark.file_type().is_dir() {
                    let _ = fs::remove_dir(mark.path());
                } else if !packed_name(&repository.snapshots.join(relative)).exists() {
                    fs::remove_file(mark.path()).in_file(mark.path())?;
                }
            }
        }
        for folder in shared::folders(&self.layout.root)? {
            self.swapper.tidy(&folder);
            for payload in Payload::all_in(&folder)? {
                if payload.other_form().path.exists() {
                    let _lock = payload.lock(&self.options.progress)?;
                    payload.remove_if_unused(&self.layout.root)?;
                }
            }
        }
        Ok(())
    }
}

/// The Hub names a large file's blob by its SHA-256.
fn has_hash_of_name(blob: &Path) -> bool {
    let mut hasher = Sha256::new();
    let is_read = File::open(blob)
        .and_then(|file| io::copy(&mut io::BufReader::with_capacity(1 << 20, file), &mut hasher))
        .is_ok();
    is_read && *split(blob).1 == *format!("{:x}", hasher.finalize())
}
