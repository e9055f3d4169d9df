//! Carrying out a plan: making its files in a work folder, and committing them together.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::compressing::{archive_digest, file_entry};
use super::{Job, Plan, digest};
use crate::checkpoint::base::{base_refs, refuse_to_overwrite_base};
use crate::checkpoint::folder::manifest::MANIFEST;
use crate::checkpoint::lossy::MarkedHeader;
use crate::commands::convert::{Conversion, Converter};
use crate::commands::output::would_touch_source;
use crate::error::InFile;
use crate::formats::store::Store;
use crate::io::access::Access;
use crate::io::location::Location;
use crate::io::tree::resolve;
use crate::io::work_folder::WorkFolder;
use crate::{Options, Report, Result};

/// A finished file of at least this size is kept for a later run. A smaller one is quick to make again.
const MIN_KEPT_LEN: u64 = 1 << 20;

/// A job's output, in the work folder.
#[derive(Clone)]
pub(super) struct Made {
    pub(super) path: PathBuf,
    /// Whether any tensor in it was encoded as HCT.
    pub(super) is_hct: bool,
}

impl Plan {
    pub(in crate::commands) fn write(mut self, output: &Path, options: &Options) -> Result<Report> {
        #[cfg(feature = "remote")]
        if crate::Address::new(output).is_in_store() {
            return self.upload(output, options);
        }
        if resolve(output).starts_with(resolve(self.root())) {
            return Err(would_touch_source(output, "is the source or lies inside it"));
        }
        refuse_to_overwrite_base(output, options.base.as_deref())?;
        let converters: Vec<_> = self.settings.iter().map(Converter::new).collect();
        Self::measure(&mut self.jobs, &converters)?;
        self.check_targets(output, options)?;
        let work = WorkFolder::open(output, options.force)?;
        // A refusal should come before the long work, but the output is looked at again after it.
        self.stale_files(output, options)?;

        let mut report = Report::default();
        let mut prepare = || {
            let made = self.make_files(&converters, &work, output, &mut report)?;
            self.check_source_unchanged()?;
            let stale = self.stale_files(output, options)?;
            self.check_keeps_exact(&made, &stale, output, options)?;
            self.check_keeps_earlier_base(|job| archive_digest(&made[job].path).ok(), &stale, output)?;
            self.check_keeps_chains(&made, &stale, output, options)?;
            self.build_tree(&made, &work.tree(), output)?;
            Ok(stale)
        };
        let stale = prepare().map_err(|error| work.explain(error))?;
        work.commit(&stale, &options.progress)?;
        self.restrict_existing_folders(output);
        report.warnings.append(&mut self.warnings);
        Ok(report)
    }

    fn make_files(
        &self,
        converters: &[Converter<'_>],
        work: &WorkFolder,
        output: &Path,
        report: &mut Report,
    ) -> Result<Vec<Made>> {
        let mut all = Vec::<Made>::new();
        // A hub cache links to each blob from several snapshots. Their outputs are hard links to one file.
        let mut first_outputs = HashMap::<_, usize>::new();
        for (number, job) in self.jobs.iter().enumerate() {
            let converter = &converters[job.settings];
            let scratch = work.scratch(number);
            // A difference records the way from its own folder to its base.
            let folder = converter.options.base.as_ref().and(job.relative.parent());
            let first =
                *first_outputs.entry((&job.origin, job.conversion, job.access, folder)).or_insert(number);
            let made = if first < number && fs::hard_link(&all[first].path, &scratch).is_ok() {
                report.files += 1;
                converter.options.progress.advance(job.len as usize)?;
                Made { path: scratch, ..all[first] }
            } else {
                job.make(converter, work, scratch, &output.join(job.target()), report)?
            };
            if job.conversion == Conversion::Copy && job.expected.is_some() {
                job.check_digest(digest::of_local_file(&made.path)?)?;
            }
            all.push(made);
        }
        Ok(all)
    }

    /// Puts the finished files in the tree under their names, with the folders, links and manifests.
    fn build_tree(&self, made: &[Made], tree: &Path, output: &Path) -> Result<()> {
        let entries =
            || self.jobs.iter().zip(made).map(|(job, made)| file_entry(job, made)).collect::<Result<_>>();
        let manifests = if self.is_packing { self.manifests(entries()?) } else { Default::default() };
        for (relative, folder) in &self.folders {
            let path = tree.join(relative);
            if path != tree {
                fs::create_dir(&path).in_file(output.join(relative))?;
            }
            if let Some(access) = folder.access {
                access.apply_to_folder(&path);
            }
        }
        let mut accesses = HashMap::<&Path, Vec<Access>>::new();
        for job in &self.jobs {
            accesses.entry(job.relative.parent().unwrap_or(Path::new(""))).or_default().extend(job.access);
        }
        for (folder, text) in manifests {
            let relative = folder.join(MANIFEST);
            let access = Access::to_read_all(accesses.remove(folder).into_iter().flatten());
            let write = || {
                let mut file = create(&tree.join(&relative), access)?;
                file.write_all(text.as_bytes())?;
                file.sync_all()
            };
            write().in_file(output.join(&relative))?;
        }
        for (relative, target) in &self.links {
            link(target, &tree.join(relative)).in_file(output.join(relative))?;
        }
        for (job, made) in self.jobs.iter().zip(made) {
            let target = job.target();
            // Where case does not count, two names may prove to be one.
            File::create_new(tree.join(&target)).in_file(output.join(&target))?;
            fs::rename(&made.path, tree.join(&target)).in_file(output.join(&target))?;
        }
        Ok(())
    }
}

impl Job {
    /// Makes the file at `scratch`, unless an earlier run has finished it. `name` is what it will be called.
    fn make(
        &self,
        converter: &Converter<'_>,
        work: &WorkFolder,
        scratch: PathBuf,
        name: &Path,
        total: &mut Report,
    ) -> Result<Made> {
        let source = self.open()?;
        let kept = self.recipe(converter).and_then(|recipe| work.finished(&recipe));
        if let Some(kept) = &kept
            && let Some(report) = self.resumed(&source, kept)
        {
            converter.options.progress.advance(self.len as usize)?;
            total.add(report);
            return Ok(Made { path: kept.clone(), is_hct: false });
        }
        self.check_hct_digest(&source, converter.options)?;
        let file = create(&scratch, self.access.or_else(|| Access::of(name))).in_file(name)?;
        let mut report = converter.convert(self.conversion, source, (&file).into(), name)?;
        file.sync_all().in_file(name)?;
        if self.relative.ends_with(MANIFEST) {
            // That it holds no tensors is no news.
            report.warnings.clear();
        }
        let mut made = Made { path: scratch, is_hct: !report.tensor_losses.is_empty() };
        // A file with warnings is made again by a later run, so that they are heard.
        if let Some(kept) = kept.filter(|_| report.warnings.is_empty()) {
            fs::rename(&made.path, &kept).in_file(name)?;
            made.path = kept;
        }
        total.add(report);
        Ok(made)
    }

    /// All that decides the output's content, if that is known and the output is worth keeping.
    fn recipe(&self, converter: &Converter<'_>) -> Option<String> {
        if self.len < MIN_KEPT_LEN {
            return None;
        }
        let how = match self.conversion {
            Conversion::Copy | Conversion::Unpack => String::new(),
            Conversion::Pack => {
                let Options { codec, best, bits, .. } = converter.options;
                format!(
                    "{codec:?} {best} {bits:?} {} {}",
                    converter.base_stamp()?,
                    self.counterpart_stamps(converter.options)?
                )
            }
            Conversion::EncodeHct | Conversion::DecodeHct => return None,
        };
        let Self { relative, origin, conversion, access, .. } = self;
        let version = env!("CARGO_PKG_VERSION");
        Some(format!(
            "{version} {relative:?} {origin:?} {} {access:?} {conversion:?} {how}",
            self.stamp.as_ref()?
        ))
    }

    /// The report of a file that an earlier run finished, unless there is none or it has been cut short since.
    fn resumed(&self, source: &Store<'_>, kept: &Path) -> Option<Report> {
        let kept = Location::new(kept).ok()?;
        let report = if self.conversion == Conversion::Pack {
            let archive = Store::open(&kept).ok().filter(|archive| archive.index.is_some())?;
            let bytes_from_base = base_refs(&archive, 0..archive.len()).map(|part| part.len() as u64).sum();
            Report { bytes_from_base, ..Report::of(&archive) }
        } else {
            Report { bytes: Store::open_plain(&kept).ok()?.len(), ..Report::of(source) }
        };
        let is_whole = match MarkedHeader::of(source).ok()? {
            // A lossy archive is restored with a longer header than its source had.
            Some(header) => report.bytes + header.replaced_len == source.len() + header.bytes.len() as u64,
            None => report.bytes == source.len(),
        };
        is_whole.then_some(Report { files_resumed: 1, ..report })
    }
}

fn create(path: &Path, access: Option<Access>) -> io::Result<File> {
    let file = File::create_new(path)?;
    if let Some(access) = access {
        access.apply(&file);
    }
    Ok(file)
}

fn link(target: &Path, path: &Path) -> io::Result<()> {
    #[cfg(unix)]
    return std::os::unix::fs::symlink(target, path);
    #[cfg(windows)]
    return std::os::windows::fs::symlink_file(target, path);
}
