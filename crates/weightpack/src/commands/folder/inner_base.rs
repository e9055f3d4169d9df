//! A base that lies inside the folder that is packed, as the first checkpoint of a run does.
//!
//! Its files are packed with no base, and the manifest names them. The packed folder then restores by itself.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Plan;
use crate::checkpoint::folder::inner_file;
use crate::checkpoint::folder::manifest::{Digest, MANIFEST, Manifest};
use crate::checkpoint::folder::names::is_archive_name;
use crate::commands::convert::Conversion;
use crate::commands::warning;
use crate::formats::store::Store;
use crate::io::location::Location;
use crate::io::tree::{Node, Tree, resolve};
use crate::{Checkpoint, Error, ErrorKind, Options, Result};

impl Plan {
    /// If some of the base's files are in the source, makes those the whole base of the other jobs.
    pub(super) fn find_inner_base(&mut self, options: &Options) -> Result<()> {
        let Some(base) = &options.base else { return Ok(()) };
        let root = resolve(self.root());
        // A file that is only linked to from the source outlives it, as a hub cache's blobs outlive a snapshot.
        let is_inside = |file: &Path| {
            let file = std::path::absolute(file).unwrap_or_else(|_| file.to_owned());
            let stays_below = |folder: &Path| {
                file.strip_prefix(folder).is_ok_and(|rest| rest.iter().all(|part| part != ".."))
            };
            file.ancestors().any(|path| stays_below(path) && resolve(path).starts_with(&root))
        };
        let inside: BTreeSet<PathBuf> =
            base.stores().filter(|file| is_inside(&file.name)).map(|file| resolve(&file.name)).collect();

        let mut files = Vec::new();
        let mut unseen = inside.clone();
        // A base may have any name, such as `best.pth.tar`, for which a file would otherwise be copied.
        for job in self.jobs.iter_mut().filter(|job| inside.contains(&job.origin)) {
            job.conversion = Conversion::Pack;
            if unseen.remove(&job.origin) {
                files.push(Store::open(&job.source)?);
                self.inner_base.push(job.target());
            }
        }
        if files.is_empty() {
            return Ok(());
        }
        self.settings = vec![options.with_base(Some(join(base.name(), files)?)), options.with_base(None)];
        for job in &mut self.jobs {
            job.settings = usize::from(inside.contains(&job.origin));
        }
        if !self.jobs.iter().any(|job| job.settings == 0 && job.conversion == Conversion::Pack) {
            self.warnings.push(warning(self.root(), "it is the base itself, so it is packed with no base"));
        }
        Ok(())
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

/// Opens the base from the archives that the manifest of this folder names.
pub(super) fn open(folder: &Location, archives: &[PathBuf]) -> Result<Arc<Checkpoint>> {
    let mut files = Vec::new();
    for archive in archives {
        // The source's base may have been packed already, and is then an archive within an archive.
        files.push(inner_file(Store::open(&folder.join(archive))?)?);
    }
    join(&folder.name, files)
}

/// The tensors whose name is in only one of the files. Choosing between two would need the base's shard index.
fn join(name: &Path, files: Vec<Store<'static>>) -> Result<Arc<Checkpoint>> {
    let mut tensors = Vec::new();
    for file in files {
        tensors.extend_from_slice(Checkpoint::from_store(file)?.tensors());
    }
    let mut counts = HashMap::<String, usize>::new();
    for tensor in &tensors {
        *counts.entry(tensor.name().to_owned()).or_default() += 1;
    }
    tensors.retain(|tensor| counts[tensor.name()] == 1);
    Ok(Checkpoint::new(name, tensors, None)?.into())
}
