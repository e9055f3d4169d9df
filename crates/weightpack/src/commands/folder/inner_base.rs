//! A base that lies inside the folder that is packed, as the first checkpoint of a run does.
//!
//! Its files are packed with no base, and the manifest names them. The packed folder then restores by itself.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Plan;
use crate::checkpoint::folder::inner_file;
use crate::commands::convert::Conversion;
use crate::commands::warning;
use crate::formats::store::Store;
use crate::io::location::Location;
use crate::io::tree::resolve;
use crate::{Checkpoint, Options, Result};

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
        for job in self.jobs.iter().filter(|job| job.conversion == Conversion::Pack) {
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
