//! Keeping a write to a folder from taking its base from a difference that stays.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use super::Plan;
use super::write::Made;
use crate::checkpoint::folder::manifest::{Digest, MANIFEST, Manifest};
use crate::checkpoint::folder::names::is_archive_name;
use crate::commands::dependents::{Change, refuse_to_break_chains};
use crate::formats::store::Store;
use crate::io::location::Location;
use crate::io::tree::{Node, Tree};
use crate::{Error, ErrorKind, Options, Result};

impl Plan {
    /// Fails if this write would take its base from any archive near the output.
    pub(super) fn check_keeps_chains(
        &self,
        made: &[Made],
        stale: &[PathBuf],
        output: &Path,
        options: &Options,
    ) -> Result<()> {
        let written = self.jobs.iter().zip(made);
        let written =
            written.map(|(job, made)| Change { path: output.join(job.target()), new_file: Some(&made.path) });
        let removed = stale.iter().map(|relative| Change { path: output.join(relative), new_file: None });
        refuse_to_break_chains(written.chain(removed), options)
    }

    /// Fails if the output has a base inside it that this write changes or ceases to name, and keeps a difference.
    /// `digest_of_job` gives that of the archive that the job of a number has made, if it is known.
    pub(super) fn check_keeps_earlier_base(
        &self,
        digest_of_job: impl Fn(usize) -> Option<Digest>,
        stale: &[PathBuf],
        output: &Path,
    ) -> Result<()> {
        let open = |path: &Path| Store::open(&Location::new(path)?);
        let Ok(manifest) = open(&output.join(MANIFEST)).and_then(|file| Manifest::read(&file)) else {
            return Ok(());
        };
        let written: HashMap<_, _> = self.jobs.iter().map(|job| job.target()).zip(0..).collect();
        let digest = |path: &Path| Digest::of_archive(&open(path).ok()?);
        let is_rewritten_alike = |archive: &PathBuf| {
            self.inner_base.contains(archive)
                && digest_of_job(written[archive]) == digest(&output.join(archive))
        };
        if manifest.content.base.iter().all(is_rewritten_alike) {
            return Ok(());
        }
        // A folder that an earlier write left half replaced cannot be listed, and that write has passed this check.
        let nodes = Tree::new(Location::new(output)?)?.nodes().unwrap_or_default();
        for (relative, node) in nodes {
            let stays = !written.contains_key(&relative) && !stale.contains(&relative);
            let path = output.join(&relative);
            let is_difference =
                |file: Store<'_>| file.index.as_ref().is_some_and(|index| index.base.is_some());
            if stays
                && node == Node::File
                && is_archive_name(&relative)
                && open(&path).is_ok_and(is_difference)
            {
                let cause = "it is a difference from a base in its folder, which this write would take from it; \
                             remove it, or write elsewhere";
                return Err(Error::new(ErrorKind::BadArgument, cause).in_file(path));
            }
        }
        Ok(())
    }
}
