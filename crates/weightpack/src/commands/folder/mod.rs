//! Jobs on folders. Each first makes a [`Plan`] of all that its output will hold, and then carries it out.

mod by_content;
mod chains;
mod completeness;
mod compressing;
mod digest;
pub(super) mod in_place;
mod inner_base;
mod links;
#[cfg(all(feature = "mount", target_os = "linux"))]
pub(super) mod originals;
mod replacing;
mod restoring;
mod selection;
mod training;
#[cfg(feature = "remote")]
mod upload;
mod verify;
mod write;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::convert::{Conversion, Converter};
use crate::checkpoint::folder::manifest::{self, Digest};
use crate::checkpoint::folder::names::original_name;
use crate::checkpoint::folder::{Folder, changed_while_read, split, stamp_now};
use crate::formats::Region;
use crate::formats::store::Store;
use crate::io::access::Access;
use crate::io::location::Location;
use crate::io::tree::{Children, Tree, resolve};
use crate::{Error, Hint, Options, Result};

pub(super) struct Plan {
    source: Folder,
    /// By relative path, so each comes before those in it. The top one's path is empty.
    folders: BTreeMap<PathBuf, Subfolder>,
    /// What each link that cannot be followed says, by its relative path.
    links: BTreeMap<PathBuf, PathBuf>,
    jobs: Vec<Job>,
    /// The caller's options, and then the same with each other base that some job needs.
    settings: Vec<Options>,
    /// Whether the output is a packed folder, which gets manifests.
    is_packing: bool,
    /// The outputs that the other outputs are differences from.
    inner_base: Vec<PathBuf>,
    warnings: Vec<String>,
}

struct Subfolder {
    /// What it held when the plan was made.
    names: Vec<OsString>,
    access: Option<Access>,
    has_manifest: bool,
}

/// The making of one file.
struct Job {
    source: Location,
    /// The source's path within its folder.
    relative: PathBuf,
    /// The source with its links resolved.
    origin: PathBuf,
    conversion: Conversion,
    /// A position in [`Plan::settings`].
    settings: usize,
    access: Option<Access>,
    /// What the source must be, if a manifest says.
    expected: Option<Digest>,
    /// The values that an ONNX model says the source holds.
    regions: Vec<Region>,
    /// The source's change stamp, and the bytes that it counts for in the progress. [`Plan::measure`] sets them.
    stamp: Option<String>,
    len: u64,
}

impl Job {
    fn new(tree: &Tree, relative: PathBuf, conversion: Conversion) -> Self {
        let source = tree.location(&relative);
        Self {
            origin: resolve(&source.name),
            access: Access::of(&source.name),
            source,
            relative,
            conversion,
            settings: 0,
            expected: None,
            regions: Vec::new(),
            stamp: None,
            len: 0,
        }
    }

    /// The output's path within its folder.
    fn target(&self) -> PathBuf {
        self.conversion.output_name(&self.relative)
    }

    /// Opens the source, which must be as it was when it was measured.
    fn open(&self) -> Result<Store<'static>> {
        let mut file = self.conversion.open(&self.source)?;
        file.described_regions = self.regions.clone();
        if file.fingerprint.stamp() != self.stamp {
            return Err(changed_while_read(&file.name));
        }
        Ok(file)
    }

    fn check_archive(&self, file: &Store<'_>) -> Result<()> {
        if self.expected.is_some() && Digest::of_archive(file) != self.expected {
            return Err(can_be_accepted(manifest::other_archive(file), &self.relative));
        }
        Ok(())
    }

    fn check_digest(&self, found: Digest) -> Result<()> {
        if self.expected.is_some_and(|expected| found != expected) {
            return Err(can_be_accepted(manifest::changed(&self.source.name), &self.relative));
        }
        Ok(())
    }
}

impl Plan {
    fn new(source: Location, options: &Options) -> Result<Self> {
        Ok(Self {
            source: Folder::of(Tree::new(source)?),
            folders: BTreeMap::new(),
            links: BTreeMap::new(),
            jobs: Vec::new(),
            settings: vec![options.clone()],
            is_packing: false,
            inner_base: Vec::new(),
            warnings: Vec::new(),
        })
    }

    fn root(&self) -> &Path {
        &self.source.tree().root.name
    }

    /// Opens each source, so that one which cannot be converted fails before any work is done.
    fn measure(jobs: &mut [Job], converters: &[Converter<'_>]) -> Result<()> {
        for job in jobs {
            let converter = &converters[job.settings];
            let file = job.conversion.open(&job.source)?;
            if job.conversion == Conversion::Unpack {
                job.check_archive(&file)?;
            }
            job.stamp = file.fingerprint.stamp();
            job.len = converter.measure(job.conversion, &file)?;
            converter.options.progress.expect(job.len);
            converter.options.progress.advance(0)?;
        }
        Ok(())
    }

    /// Fails if any file has come, gone or changed since the plan was made. The output is then of one moment.
    fn check_source_unchanged(&self) -> Result<()> {
        let root = &self.source.tree().root;
        if root.is_pinned() {
            return Ok(());
        }
        let tree = Tree::new(root.clone())?;
        for (relative, Subfolder { names, .. }) in &self.folders {
            let now = tree.list(relative)?.unwrap_or_default();
            let gone = names.iter().find(|name| !now.contains_key(*name));
            if let Some(name) = gone.or_else(|| now.keys().find(|name| names.binary_search(name).is_err())) {
                return Err(changed_while_read(&root.name.join(relative).join(name)));
            }
        }
        for job in &self.jobs {
            if stamp_now(&job.source)? != job.stamp {
                return Err(changed_while_read(&job.source.name));
            }
        }
        Ok(())
    }
}

impl Subfolder {
    fn new(location: &Location, children: &Children) -> Self {
        Self {
            names: children.keys().cloned().collect(),
            access: Access::of(&location.name),
            has_manifest: false,
        }
    }
}

/// Whether the caller has accepted a change to this file, by its stored or its original relative path.
fn is_accepted(relative: &Path, options: &Options) -> bool {
    let original = |path: &Path| {
        let (folder, name) = split(path.strip_prefix(".").unwrap_or(path));
        folder.join(original_name(name))
    };
    options.accepted.iter().any(|accepted| original(accepted) == original(relative))
}

fn can_be_accepted(error: Error, relative: &Path) -> Error {
    error.with_hint(Hint::Accept(relative.to_string_lossy().into_owned()))
}
