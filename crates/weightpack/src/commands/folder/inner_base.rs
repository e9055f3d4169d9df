//! A base that lies inside the folder that is packed, as the first checkpoint of a run does.
//!
//! Its files are packed with no base, and the manifest names them. The packed folder then restores by itself.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Job, Plan};
use crate::checkpoint::folder::inner_file;
use crate::commands::convert::Conversion;
use crate::commands::warning;
use crate::formats::store::Store;
use crate::io::location::Location;
use crate::io::tree::{resolve, resolve_parent};
use crate::options::Destination;
use crate::{Checkpoint, ErrorKind, Options, Result};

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
        let mut inside: BTreeSet<PathBuf> =
            base.stores().filter(|file| is_inside(&file.name)).map(|file| resolve(&file.name)).collect();
        // All the weights of a subfolder are the base, since they are the counterparts of the others.
        let folder = resolve(base.opened_by()).strip_prefix(&root).map(Path::to_owned).unwrap_or_default();
        let is_subfolder = folder.file_name().is_some() && base.opened_by().is_dir();
        if is_subfolder {
            let packed = self.jobs.iter().filter(|job| job.conversion == Conversion::Pack);
            inside
                .extend(packed.filter(|job| job.relative.starts_with(&folder)).map(|job| job.origin.clone()));
        }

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
            if resolve(base.opened_by()) == root {
                self.settings = vec![options.with_base(None)];
                self.warnings
                    .push(warning(self.root(), "it is the base itself, so it is packed with no base"));
            }
            return Ok(());
        }
        let mut base = join(base.name(), files)?;
        if is_subfolder {
            base = base.with_folder(self.source.tree().location(&folder));
        }
        let over_base = Options { destination: Some(Destination::AsSource), ..options.clone().base(base) };
        self.settings = vec![over_base, options.with_base(None)];
        for job in &mut self.jobs {
            job.settings = usize::from(inside.contains(&job.origin));
        }
        if !self.jobs.iter().any(|job| job.settings == 0 && job.conversion == Conversion::Pack) {
            self.warnings.push(warning(self.root(), "it is the base itself, so it is packed with no base"));
        }
        Ok(())
    }
}

impl Job {
    /// What shows that the source's counterparts in the base have not changed, if that is known.
    pub(super) fn counterpart_stamps(&self, options: &Options) -> Option<String> {
        let Some(base) = options.base.as_deref() else { return Some(String::new()) };
        let place =
            if self.source.is_local() { resolve_parent(&self.source.name) } else { self.source.name.clone() };
        let mut stamps = String::new();
        for part in base.parts_for_writing(&place).ok()?.into_iter().filter(|&part| !std::ptr::eq(part, base))
        {
            for file in part.stores() {
                stamps += &format!(" {:?} {}", file.path(), file.fingerprint.stamp()?);
            }
        }
        Some(stamps)
    }
}

/// Opens the base from the archives that the manifest of this folder names.
pub(super) fn open(folder: &Location, archives: &[PathBuf]) -> Result<Arc<Checkpoint>> {
    let mut files = Vec::new();
    for archive in archives {
        // The source's base may have been packed already, and is then an archive within an archive.
        files.push(inner_file(Store::open(&folder.join(archive))?)?);
    }
    let mut shared = archives.first().and_then(|first| first.parent()).unwrap_or(Path::new(""));
    while !archives.iter().all(|archive| archive.starts_with(shared)) {
        shared = shared.parent().unwrap_or(Path::new(""));
    }
    Ok(join(&folder.name, files)?.with_folder(folder.join(shared)).into())
}

/// The tensors whose name is in only one of the files. Choosing between two would need the base's shard index.
fn join(name: &Path, files: Vec<Store<'static>>) -> Result<Checkpoint> {
    let mut tensors = Vec::new();
    for file in files {
        match Checkpoint::from_store(file) {
            Ok(file) => tensors.extend_from_slice(file.tensors()),
            // Not all that is packed has tensors, as a trainer's pickled arguments do not.
            Err(error) if error.is_about_content() && error.kind() != ErrorKind::Corrupt => {}
            Err(error) => return Err(error),
        }
    }
    let mut counts = HashMap::<String, usize>::new();
    for tensor in &tensors {
        *counts.entry(tensor.name().to_owned()).or_default() += 1;
    }
    tensors.retain(|tensor| counts[tensor.name()] == 1);
    Checkpoint::new(name, tensors, None)
}
