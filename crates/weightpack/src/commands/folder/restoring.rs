//! Planning the restoring of a folder, and holding its list of files to its manifests.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use super::by_content::is_apple_double;
use super::selection::Selection;
use super::{Job, Plan, Subfolder, can_be_accepted, completeness, inner_base, is_accepted, links};
use crate::checkpoint::folder::manifest::{self, Entry, Hash, MANIFEST, Manifest};
use crate::checkpoint::folder::names::{has_extension, is_archive_name, is_weights_name, original_name};
use crate::checkpoint::folder::{Directory, check_same_content};
use crate::commands::convert::Conversion;
use crate::commands::{hct, warning};
use crate::formats::store::Store;
use crate::io::access::Access;
use crate::io::location::Location;
use crate::io::packed_name;
use crate::io::tree::{Children, Node, Tree, resolve};
use crate::{Error, ErrorKind, Options, Result};

/// What a folder is told by the manifest of the one that it is in.
#[derive(Clone, Copy, Default)]
struct FromParent {
    manifest_hash: Option<Hash>,
    /// A position in [`Plan::settings`], which has the base that its archives need.
    settings: usize,
}

impl Plan {
    pub(in crate::commands) fn for_restoring(source: Location, options: &Options) -> Result<Self> {
        let selection = Selection::new(&source, options)?;
        let mut plan = Self::new(source, options)?;
        let tree = plan.source.tree();
        let root = resolve(&tree.root.name);
        let mut from_parents = BTreeMap::<PathBuf, FromParent>::new();
        tree.walk(|folder, children| {
            options.progress.advance(0)?;
            let from_parent = from_parents.remove(folder).unwrap_or_default();
            let mut subfolder = Subfolder::new(&tree.location(folder), children);
            let manifest = read_manifest(tree, folder, children, from_parent, options)?;
            let mut settings = from_parent.settings;
            if let Some(manifest) = &manifest {
                check_all_present(tree, folder, manifest, children, options)?;
                subfolder.has_manifest = true;
                subfolder.access = Access::restored(manifest.mode, subfolder.access);
                let is_base_intact =
                    !manifest.base.iter().any(|archive| is_accepted(&folder.join(archive), options));
                if !manifest.base.is_empty() && is_base_intact {
                    settings = plan.settings.len();
                    plan.settings.push(
                        options.with_base(Some(inner_base::open(&tree.location(folder), &manifest.base)?)),
                    );
                }
            }
            plan.folders.insert(folder.to_owned(), subfolder);

            let directory =
                Directory { location: tree.location(folder), children: Some(children.clone()), manifest };
            for (name, node) in &*children {
                let relative = folder.join(name);
                let is_checked = !is_accepted(&relative, options);
                let entry = directory.entry(name);
                if *node == Node::File && entry.is_none() && is_spare_twin(&directory, name, children)? {
                    continue;
                }
                if directory.manifest.is_some() && entry.is_none() && is_checked {
                    directory
                        .check_is_no_rival(original_name(name))
                        .map_err(|error| can_be_accepted(error, &relative))?;
                    let cause =
                        "it was added after the folder was packed, so the manifest does not vouch for it";
                    plan.warnings.push(warning(&tree.location(&relative).name, cause));
                }
                match node {
                    Node::Folder => {
                        let manifest_hash = match entry {
                            Some(Entry::Folder { hash }) if is_checked => Some(*hash),
                            _ => None,
                        };
                        from_parents.insert(relative, FromParent { manifest_hash, settings });
                    }
                    Node::BrokenLink(target) => {
                        if !matches!(entry, Some(Entry::Link { .. })) {
                            plan.warnings
                                .push(links::keep_broken(tree, &relative, target, children, options)?);
                        }
                        plan.links.insert(relative, target.clone());
                    }
                    Node::File => {
                        let job = Job { settings, ..plan_file(tree, relative, entry, is_checked)? };
                        links::check_may_follow(&job, &root, options)?;
                        plan.jobs.push(job);
                    }
                }
            }
            Ok(())
        })?;
        selection.apply(&mut plan)?;
        plan.find_renamed_archives(options)?;
        plan.find_hct_files(options)?;
        for (folder, _) in plan.folders.iter().filter(|(_, subfolder)| !subfolder.has_manifest) {
            plan.check_has_all_shards(folder, options)?;
        }
        // The copied files are the ones that people edit, and a refusal should come before the long work.
        plan.jobs.sort_by_key(|job| job.conversion != Conversion::Copy);
        Ok(plan)
    }

    pub(super) fn check_has_all_shards(&self, folder: &Path, options: &Options) -> Result<()> {
        if is_accepted(&folder.join(MANIFEST), options) {
            return Ok(());
        }
        let missing = completeness::missing_shards(&self.source, folder)?;
        match missing.into_iter().find(|shard| !is_accepted(&shard.relative, options)) {
            Some(shard) => Err(can_be_accepted(shard.error, &shard.relative)),
            None => Ok(()),
        }
    }

    /// Decides whether HCT files that no manifest marks for decoding are decoded, or copied like any other file. They
    /// are decoded if the caller asks, or if they are what the folder's weights are, and not strays beside those.
    fn find_hct_files(&mut self, options: &Options) -> Result<()> {
        let is_asked_for = options.hct_reading.is_some();
        let is_packed = |job: &Job| job.conversion != Conversion::Copy || job.expected.is_some();
        if !is_asked_for && self.jobs.iter().any(is_packed) {
            return Ok(());
        }
        let mut hct_jobs = Vec::new();
        let mut has_other_weights = false;
        for job in self.jobs.iter_mut().filter(|job| job.conversion == Conversion::Copy) {
            if hct::is_bare_hct(&Store::open_plain(&job.source)?)? {
                hct_jobs.push(job);
            } else {
                has_other_weights |= is_weights_name(&job.relative);
            }
        }
        let is_the_model = |job: &&mut Job| has_extension(&job.relative, "safetensors");
        if is_asked_for || !has_other_weights || hct_jobs.iter().any(is_the_model) {
            for job in hct_jobs {
                job.conversion = Conversion::DecodeHct;
            }
        }
        if is_asked_for && !self.jobs.iter().any(|job| job.conversion == Conversion::DecodeHct) {
            return Err(Error::new(ErrorKind::WrongFormat, "it holds no HCT file").in_file(self.root()));
        }
        Ok(())
    }
}

/// Reads a folder's manifest if it has one, and takes it out of the folder's contents.
fn read_manifest(
    tree: &Tree,
    folder: &Path,
    children: &mut Children,
    from_parent: FromParent,
    options: &Options,
) -> Result<Option<Manifest>> {
    let relative = folder.join(MANIFEST);
    let file = tree.location(&relative);
    let is_present = children.remove(OsStr::new(MANIFEST)).is_some();
    if is_accepted(&relative, options) || (!is_present && from_parent.manifest_hash.is_none()) {
        return Ok(None);
    }
    if !is_present {
        let error = Error::new(ErrorKind::Io(std::io::ErrorKind::NotFound), "the manifest is missing");
        return Err(can_be_accepted(error.in_file(&file.name), &relative));
    }
    let manifest =
        Manifest::read(&Store::open_plain(&file)?).map_err(|error| can_be_accepted(error, &relative))?;
    if from_parent.manifest_hash.is_some_and(|listed| listed != manifest.hash) {
        return Err(can_be_accepted(manifest::changed(&tree.location(folder).name), folder));
    }
    Ok(Some(manifest.content))
}

/// Fails unless each entry is there, as the kind of thing that it was. A listed link is never followed, even if it now
/// leads somewhere.
fn check_all_present(
    tree: &Tree,
    folder: &Path,
    manifest: &Manifest,
    children: &mut Children,
    options: &Options,
) -> Result<()> {
    for (name, entry) in &manifest.entries {
        let relative = folder.join(name);
        let path = tree.location(&relative).name;
        let expected = match entry {
            Entry::Archive(_) | Entry::Copy(_) | Entry::Hct(_) => Node::File,
            Entry::Folder { .. } => Node::Folder,
            Entry::Link { target } => {
                // A server has no links, so there the manifest alone has them.
                let found = if tree.root.is_local() { path.read_link().ok() } else { Some(target.to_path()) };
                if let Some(found) = found {
                    children.insert(name.clone(), Node::BrokenLink(found));
                }
                Node::BrokenLink(target.to_path())
            }
        };
        let error = match children.get(name) {
            Some(node) if *node == expected => continue,
            _ if is_accepted(&relative, options) => continue,
            None => manifest::missing(&path),
            Some(Node::BrokenLink(_)) if expected == Node::File => manifest::missing(&path),
            Some(_) => manifest::changed(&path),
        };
        return Err(can_be_accepted(error, &relative));
    }
    Ok(())
}

/// Whether a file that no manifest lists is one of a plain file and its archive, and the other one will be used. It
/// fails if the two differ.
fn is_spare_twin(directory: &Directory, name: &OsStr, children: &Children) -> Result<bool> {
    let name = Path::new(name);
    let twin = if is_archive_name(name) { name.with_extension("") } else { packed_name(name) };
    let is_twin_used = match directory.entry(twin.as_os_str()) {
        Some(entry) => is_archive_name(name) != matches!(entry, Entry::Archive(_)),
        None => !is_archive_name(name),
    };
    if !is_twin_used
        || children.get(twin.as_os_str()) != Some(&Node::File)
        || is_apple_double(&directory.location.join(name))?
    {
        return Ok(false);
    }
    check_same_content(
        &Store::open(&directory.location.join(name))?,
        &Store::open(&directory.location.join(twin))?,
    )?;
    Ok(true)
}

fn plan_file(tree: &Tree, relative: PathBuf, entry: Option<&Entry>, is_checked: bool) -> Result<Job> {
    let (conversion, listed) = match entry {
        Some(Entry::Archive(listed)) => (Conversion::Unpack, Some(listed)),
        Some(Entry::Copy(listed)) => (Conversion::Copy, Some(listed)),
        Some(Entry::Hct(listed)) => (Conversion::DecodeHct, Some(listed)),
        _ if is_archive_name(&relative) && !is_apple_double(&tree.location(&relative))? => {
            (Conversion::Unpack, None)
        }
        _ => (Conversion::Copy, None),
    };
    let mut job = Job::new(tree, relative, conversion);
    if let Some(listed) = listed {
        job.access = Access::restored(listed.mode, job.access);
        job.expected = is_checked.then_some(listed.digest);
    }
    Ok(job)
}
