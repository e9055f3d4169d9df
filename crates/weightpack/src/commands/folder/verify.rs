//! Checking a folder without writing anything.

use std::path::Path;

use super::{Job, Plan, completeness, digest, is_accepted};
use crate::checkpoint::folder::manifest::MANIFEST;
use crate::checkpoint::folder::names::{is_index, is_weights_name};
use crate::commands::convert::{Conversion, Converter};
use crate::commands::warning;
use crate::formats::store::Store;
use crate::{Error, ErrorKind, Options, Report, Result};

impl Plan {
    pub(in crate::commands) fn verify(mut self, options: &Options) -> Result<Report> {
        let has_any_manifest = self.folders.values().any(|folder| folder.has_manifest);
        let checkpoints = self.check_training_checkpoints()?;
        // Nothing is known of a copied file that no manifest lists.
        let is_checkable = |job: &Job| job.conversion != Conversion::Copy || job.expected.is_some();
        if !has_any_manifest && checkpoints.is_empty() && !self.jobs.iter().any(is_checkable) {
            return Err(
                Error::new(ErrorKind::WrongFormat, "it holds no weightpack archive").in_file(self.root())
            );
        }
        let is_indexed = |job: &Job| job.relative.parent().is_some_and(|folder| checkpoints.contains(folder));
        let has_manifest = self.folders.values().next().is_some_and(|top| top.has_manifest);
        if !has_manifest && (checkpoints.is_empty() || !self.jobs.iter().all(is_indexed)) {
            let cause =
                "it has no manifest, so a missing or changed file can go unnoticed unless it is a shard";
            self.warnings.push(warning(self.root(), cause));
        }
        for (folder, _) in self.folders.iter().filter(|(_, subfolder)| subfolder.has_manifest) {
            self.check_has_all_shards(folder, options)?;
        }
        self.jobs.retain(is_checkable);

        let converters: Vec<_> = self.settings.iter().map(Converter::new).collect();
        Self::measure(&mut self.jobs, &converters)?;
        let mut report = Report::default();
        for job in &self.jobs {
            let file = job.open()?;
            if job.conversion == Conversion::Copy {
                job.check_digest(digest::of_source(&file, options)?)?;
                report.add(Report::of(&file));
            } else {
                job.check_hct_digest(&file, options)?;
                report.add(converters[job.settings].verify(job.conversion, file)?);
            }
        }
        for folder in self.folders.keys() {
            // Opening the shards holds them to the manifest again, which a change that was accepted would fail.
            if !self.has_accepted_weights(folder, options) {
                completeness::check_indexes(&self.source, folder)?;
            }
        }
        self.check_source_unchanged()?;
        report.warnings.append(&mut self.warnings);
        Ok(report)
    }

    fn has_accepted_weights(&self, folder: &Path, options: &Options) -> bool {
        let names = options.accepted.iter().filter_map(|accepted| accepted.file_name());
        names
            .filter(|name| is_accepted(&folder.join(name), options))
            .any(|name| is_weights_name(name) || is_index(name) || name == MANIFEST)
    }
}

impl Job {
    /// HCT has no hash of its own, so a file that a manifest lists is read once more to check it.
    pub(super) fn check_hct_digest(&self, file: &Store<'_>, options: &Options) -> Result<()> {
        if self.conversion == Conversion::DecodeHct && self.expected.is_some() {
            options.progress.expect(file.len());
            self.check_digest(digest::of_source(file, options)?)?;
        }
        Ok(())
    }
}
