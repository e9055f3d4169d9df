//! Carrying out a plan whose output is a prefix in an object store.
//!
//! A store cannot rename. So each file is uploaded but not completed, which no reader can see, and all are completed
//! at the end, while the folder is marked as being replaced.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;
use std::{env, io};

use super::{Job, Plan, digest};
use crate::archive::Index;
use crate::checkpoint::base::refuse_to_overwrite_base;
use crate::checkpoint::folder::manifest::{Digest, Entry, FileEntry, Hash, MANIFEST};
use crate::checkpoint::folder::names::has_extension;
use crate::commands::convert::{Conversion, Converter};
use crate::commands::output::{refuse_to_lose_exact_object, would_touch_source};
use crate::error::InFile;
use crate::io::Sink;
use crate::io::location::Location;
use crate::io::output::exists_already;
use crate::io::remote::grace::{TIDYING, with_grace};
use crate::io::remote::{MAX_REQUESTS, Staged, Upload, send_file};
use crate::io::tree::{REPLACING, Tree, WORK_FILE_PREFIX, WORK_FILE_SUFFIX};
use crate::workers::{self, lock};
use crate::{Error, ErrorKind, Options, Report, Result};

/// Small files wait in memory for the end, up to this much in all. It is sent while the folder cannot be read.
const MAX_HELD: u64 = 4 << 20;
/// How long Ctrl-C waits for a folder whose files have begun to appear, since to stop leaves neither model.
const FINISHING: Duration = Duration::from_secs(10);

struct Pending {
    relative: PathBuf,
    staged: Staged,
}

/// The files that have been uploaded. Those that are dropped with it have their parts removed.
#[derive(Default)]
struct Staging {
    files: Vec<Pending>,
    held: u64,
}

impl Staging {
    fn add(&mut self, relative: PathBuf, upload: Upload) -> Result<&Staged> {
        let (len, room) = (upload.len(), MAX_HELD - self.held);
        let staged = upload.close(room)?;
        self.held += if staged.is_held() { len } else { 0 };
        self.files.push(Pending { relative, staged });
        Ok(&self.files[self.files.len() - 1].staged)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let _ = in_parallel(std::mem::take(&mut self.files), |_| Ok(()));
    }
}

fn in_parallel<T: Send>(items: Vec<T>, work: impl Fn(T) -> Result<()> + Sync) -> Result<()> {
    workers::run(items.len().min(MAX_REQUESTS), items.into_iter(), |mut items| items.try_for_each(&work))
}

impl Plan {
    pub(super) fn upload(mut self, output: &Path, options: &Options) -> Result<Report> {
        let output = Location::new(output)?;
        if output.name.starts_with(self.root()) {
            return Err(would_touch_source(&output.name, "is the source or lies inside it"));
        }
        refuse_to_overwrite_base(&output.name, options.base.as_deref())?;
        let converters: Vec<_> = self.settings.iter().map(Converter::new).collect();
        Self::measure(&mut self.jobs, &converters)?;
        self.check_targets(&output.name, options)?;
        // A refusal should come before the long work, but the output is looked at again after it.
        self.look_at(&output, options)?;
        check_may_delete(&output)?;

        let mut report = Report::default();
        let mut staging = Staging::default();
        let mut entries = Vec::new();
        for job in &self.jobs {
            let target = output.join(job.target());
            entries.extend(job.stage(&converters[job.settings], &target, &mut staging, &mut report)?);
        }
        if self.is_packing {
            for (folder, text) in self.manifests(entries) {
                let target = output.join(folder.join(MANIFEST));
                let upload = Upload::new(target.object()?);
                upload.write_at(0, text.as_bytes()).in_file(&target.name)?;
                staging.add(folder.join(MANIFEST), upload).in_file(&target.name)?;
            }
        } else if let Some(link) = self.links.keys().next() {
            let cause = format_args!(
                "a store has no links, so this one and {} more are left out",
                self.links.len() - 1
            );
            self.warnings.push(crate::commands::warning(&output.name.join(link), cause));
        }
        for Pending { relative, staged } in &mut staging.files {
            staged.wait().in_file(output.name.join(relative))?;
        }
        self.check_source_unchanged()?;
        let earlier = self.look_at(&output, options)?;
        options.progress.advance(0)?;
        self.commit(&output, staging, earlier)?;
        report.warnings.append(&mut self.warnings);
        Ok(report)
    }

    /// Fails unless the plan may write over what the output holds.
    fn look_at(&self, output: &Location, options: &Options) -> Result<Earlier> {
        if !output.is_root() && output.object()?.size().in_file(&output.name)?.is_some_and(|size| size > 0) {
            let cause = "a file and a folder cannot replace each other";
            return Err(Error::new(ErrorKind::BadArgument, cause).in_file(&output.name));
        }
        let tree = Tree::new(output.clone())?;
        if !options.force && tree.children(Path::new(""))?.keys().any(|name| name != REPLACING) {
            return Err(exists_already().in_file(&output.name));
        }
        let stale = self.stale_among(|folder| tree.children(folder).ok(), &output.name, options)?;
        let mut files = BTreeSet::new();
        for folder in self.folders.keys() {
            files.extend(tree.children(folder)?.into_keys().map(|name| folder.join(name)));
        }
        let targets: Vec<_> = self.jobs.iter().map(Job::target).collect();
        for relative in targets.iter().chain(&stale).filter(|&relative| files.contains(relative)) {
            refuse_to_lose_exact_object(&output.name.join(relative), options)?;
        }
        // An archive's digest is of its source, which is not known until it is packed.
        self.check_keeps_earlier_base(|_| None, &stale, &output.name)?;
        Ok(Earlier { files, stale })
    }

    /// Makes all the files appear. It takes a request or two for each.
    fn commit(&self, output: &Location, mut staging: Staging, earlier: Earlier) -> Result<()> {
        let is_list = |relative: &Path| has_extension(relative, "json") || relative.ends_with(MANIFEST);
        let (lists, others): (Vec<_>, Vec<_>) =
            std::mem::take(&mut staging.files).into_iter().partition(|file| is_list(&file.relative));
        let delete = |relative: &Path| {
            let file = output.join(relative);
            file.object()?.delete().in_file(&file.name)
        };
        let complete = |file: Pending| file.staged.commit(true).in_file(output.name.join(file.relative));
        with_grace(FINISHING, Duration::MAX, || {
            let marks = Marks::set(self.folders.keys().map(|folder| output.join(folder)).collect())?;
            let replace = || {
                // Other programs know nothing of the marks. With no configuration and no shard index, they find a model
                // that lacks files, and never a mixture of two.
                let old_lists =
                    lists.iter().map(|file| &*file.relative).filter(|&list| earlier.files.contains(list));
                in_parallel(old_lists.collect(), delete)?;
                in_parallel(others, complete)?;
                in_parallel(earlier.stale.iter().map(PathBuf::as_path).collect(), delete)?;
                in_parallel(lists, complete)?;
                marks.remove()
            };
            replace()
                .map_err(|error| error.and("the folder is marked as unfinished, until this is run again"))
        })
    }
}

/// What the output held, by relative path.
struct Earlier {
    files: BTreeSet<PathBuf>,
    /// Those that must go, and that no new file replaces.
    stale: Vec<PathBuf>,
}

impl Job {
    /// Uploads the job's output, and returns its entry if it is one that a manifest could list.
    fn stage(
        &self,
        converter: &Converter<'_>,
        target: &Location,
        staging: &mut Staging,
        total: &mut Report,
    ) -> Result<Option<Entry>> {
        let name = &target.name;
        let source = self.open()?;
        self.check_hct_digest(&source, converter.options)?;
        let upload = Upload::new(target.object()?);
        let mut digest = None;
        let mut report = match self.conversion {
            Conversion::Copy => {
                let (report, copied) =
                    digest::of_copy(&source, Sink::upload(&upload), name, converter.options)?;
                self.check_digest(copied)?;
                digest = Some(copied);
                report
            }
            // Its header is written last, and its digest must be taken in order.
            Conversion::EncodeHct => {
                let spool = tempfile::NamedTempFile::new().in_file(env::temp_dir())?;
                let report = converter.convert(self.conversion, source, spool.as_file().into(), name)?;
                digest = Some(digest::of_local_file(spool.path())?);
                send_file(spool.as_file(), Sink::upload(&upload)).in_file(name)?;
                report
            }
            _ => converter.convert(self.conversion, source, Sink::upload(&upload), name)?,
        };
        let staged = staging.add(self.target(), upload).in_file(name)?;
        if self.relative.ends_with(MANIFEST) {
            // That it holds no tensors is no news.
            report.warnings.clear();
        }
        let is_hct = !report.tensor_losses.is_empty();
        total.add(report);
        let entry = |digest| FileEntry { digest, mode: self.access.map(|access| access.mode) };
        Ok(match (self.conversion, digest) {
            (Conversion::Pack, _) => {
                let (size, hash) = Index::source_in_header(staged.start()).in_file(name)?;
                Some(Entry::Archive(entry(Digest { size, hash: Hash(hash) })))
            }
            (_, Some(digest)) if is_hct => Some(Entry::Hct(entry(digest))),
            (_, digest) => digest.map(|digest| Entry::Copy(entry(digest))),
        })
    }
}

fn random_text() -> String {
    let random = || RandomState::new().hash_one(std::process::id());
    format!("{:016x}{:016x}", random(), random())
}

/// Whoever may write but not delete could never take the marks away again.
fn check_may_delete(output: &Location) -> Result<()> {
    let probe = output.join(format!("{WORK_FILE_PREFIX}{}{WORK_FILE_SUFFIX}", random_text())).object()?;
    probe.put(Default::default(), true).in_file(&output.name)?;
    let deleted = with_grace(TIDYING, Duration::MAX, || probe.delete());
    deleted
        .map_err(|error| error.and("writing a folder needs the right to delete in it"))
        .in_file(&output.name)
}

/// The marks that make readers refuse the output's folders. Their text is this writer's own.
struct Marks {
    folders: Vec<Location>,
    text: String,
}

impl Marks {
    fn set(folders: Vec<Location>) -> Result<Self> {
        let marks = Self { folders, text: random_text() };
        marks.write()?;
        Ok(marks)
    }

    fn write(&self) -> Result<()> {
        in_parallel(self.folders.iter().collect(), |folder| {
            folder.join(REPLACING).object()?.put(self.text.clone().into(), true).in_file(&folder.name)
        })
    }

    /// A store has no locks. If another writer has touched a mark, its files may be mixed with ours, so the marks stay.
    fn remove(self) -> Result<()> {
        let contested = Mutex::new(None);
        in_parallel(self.folders.iter().collect(), |folder| {
            match folder.join(REPLACING).object()?.read() {
                Ok(text) if text == self.text.as_bytes() => {}
                Err(error) if error.kind() != ErrorKind::Io(io::ErrorKind::NotFound) => {
                    return Err(error.in_file(&folder.name));
                }
                _ => *lock(&contested) = Some(folder),
            }
            Ok(())
        })?;
        if let Some(folder) = *lock(&contested) {
            self.write()?;
            let cause = "another process wrote it at the same time";
            return Err(Error::new(ErrorKind::Io(io::ErrorKind::ResourceBusy), cause).in_file(&folder.name));
        }
        in_parallel(self.folders.iter().collect(), |folder| {
            folder.join(REPLACING).object()?.delete().in_file(&folder.name)
        })
    }
}
