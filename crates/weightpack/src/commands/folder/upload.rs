//! Carrying out a plan whose output is a prefix in an object store.
//!
//! A store cannot rename. So each file is uploaded but not completed, which no reader can see, and all are completed
//! at the end, while the folder is marked as being replaced.

use std::collections::BTreeSet;
use std::env;
use std::path::{Path, PathBuf};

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
use crate::io::remote::commit::{NewFile, Replacement, check_may_delete, in_parallel};
use crate::io::remote::{Staged, Upload, send_file};
use crate::io::tree::{REPLACING, Tree};
use crate::{Error, ErrorKind, Options, Report, Result};

/// Small files wait in memory for the end, up to this much in all. It is sent while the folder cannot be read.
const MAX_HELD: u64 = 4 << 20;

/// The files that have been uploaded. Those that are dropped with it have their parts removed.
#[derive(Default)]
struct Staging {
    files: Vec<NewFile>,
    held: u64,
}

impl Staging {
    fn add(&mut self, relative: PathBuf, upload: Upload) -> Result<&Staged> {
        let (len, room) = (upload.len(), MAX_HELD - self.held);
        let staged = upload.close(room)?;
        self.held += if staged.is_held() { len } else { 0 };
        let is_list = has_extension(&relative, "json");
        self.files.push(NewFile { relative, is_list, staged });
        Ok(&self.files[self.files.len() - 1].staged)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        let _ = in_parallel(std::mem::take(&mut self.files), |_| Ok(()));
    }
}

impl Plan {
    pub(super) fn upload(mut self, output: &Path, options: &Options) -> Result<Report> {
        let output = Location::new(output)?;
        if output.name.starts_with(self.root()) {
            return Err(would_touch_source(&output.name, "is the source or lies inside it"));
        }
        refuse_to_overwrite_base(&output.name, options.base.as_deref())?;
        let mut names = self.jobs.iter().map(|job| &job.relative).chain(self.folders.keys());
        if let Some(name) = names.find(|name| name.to_str().is_none()) {
            let cause = "its name is not UTF-8, as a store's keys must be";
            return Err(Error::new(ErrorKind::BadArgument, cause).in_file(self.root().join(name)));
        }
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
            let cause =
                format!("a store has no links, so this one and {} more are left out", self.links.len() - 1);
            self.warnings.push(crate::commands::warning(&output.name.join(link), cause));
        }
        for NewFile { relative, staged, .. } in &mut staging.files {
            staged.wait().in_file(output.name.join(relative))?;
        }
        self.check_source_unchanged()?;
        let stale = self.look_at(&output, options)?;
        options.progress.advance(0)?;
        let folders = self.folders.keys().cloned().collect();
        Replacement { folders, files: std::mem::take(&mut staging.files), stale }.commit(&output)?;
        report.warnings.append(&mut self.warnings);
        Ok(report)
    }

    /// Fails unless the plan may write over what the output holds. Gives the files that must go, and that none replaces.
    fn look_at(&self, output: &Location, options: &Options) -> Result<Vec<PathBuf>> {
        if !output.is_root() && output.object()?.size().in_file(&output.name)?.is_some_and(|size| size > 0) {
            let cause = "a file and a folder cannot replace each other";
            return Err(Error::new(ErrorKind::BadArgument, cause).in_file(&output.name));
        }
        let tree = if options.force { Tree::as_found(output.clone())? } else { Tree::new(output.clone())? };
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
        Ok(stale)
    }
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
