//! Planning the packing of a folder, and listing the result in manifests.

use std::collections::BTreeMap;
use std::path::Path;

use super::selection::Selection;
use super::write::Made;
use super::{Job, Plan, Subfolder, completeness, digest, links};
use crate::checkpoint::folder::manifest::{Digest, Entry, FileEntry, MANIFEST, Manifest, Name};
use crate::checkpoint::folder::names::has_extension;
use crate::checkpoint::folder::split;
use crate::commands::convert::{Conversion, is_weights};
use crate::formats::store::Store;
use crate::io::location::Location;
use crate::io::tree::{Node, resolve};
use crate::{Error, Options, Result};

impl Plan {
    /// `for_weights` is what becomes of weight files. If they too are copied, the output is a plain copy.
    pub(in crate::commands) fn for_compressing(
        source: Location,
        for_weights: Conversion,
        options: &Options,
    ) -> Result<Self> {
        let mut selection = Selection::for_fetching(&source, options)?;
        let mut plan = Self::new(source, options)?;
        plan.is_packing = for_weights != Conversion::Copy;
        let tree = plan.source.tree();
        let root = resolve(&tree.root.name);
        tree.walk(|folder, children| {
            options.progress.advance(0)?;
            plan.folders.insert(folder.to_owned(), Subfolder::new(&tree.location(folder), children));
            selection.filter(folder, children);
            for (name, node) in &*children {
                let relative = folder.join(name);
                match node {
                    Node::Folder => {}
                    Node::BrokenLink(target) => {
                        plan.warnings.push(links::keep_broken(tree, &relative, target, children, options)?);
                        plan.links.insert(relative, target.clone());
                    }
                    Node::File => {
                        let mut job = Job::new(tree, relative, Conversion::Copy);
                        links::check_may_follow(&job, &root, options)?;
                        job.conversion = choose(&job.source, for_weights)?;
                        plan.jobs.push(job);
                    }
                }
            }
            Ok(())
        })?;
        selection.apply(&mut plan)?;
        for folder in plan.folders.keys() {
            // What is there is archived all the same. A source that fails to list as a model has no shards to miss.
            let missing = completeness::missing_shards(&plan.source, folder).unwrap_or_default();
            plan.warnings.extend(missing.iter().take(1).map(|shard| shard.error.to_string()));
        }
        plan.find_onnx_data()?;
        plan.find_inner_base(options)?;
        Ok(plan)
    }

    /// The text of each folder's manifest, by the folder's relative path. `entries` has one for each job.
    pub(super) fn manifests(&self, entries: Vec<Entry>) -> BTreeMap<&Path, String> {
        let mut manifests = BTreeMap::<&Path, Manifest>::new();
        for (folder, Subfolder { access, .. }) in &self.folders {
            let base = if folder.as_os_str().is_empty() { self.inner_base.clone() } else { Vec::new() };
            manifests.insert(
                folder,
                Manifest { mode: access.map(|access| access.mode), base, ..Manifest::default() },
            );
        }
        for (job, entry) in self.jobs.iter().zip(entries) {
            add(&mut manifests, &job.target(), entry);
        }
        for (relative, target) in &self.links {
            add(&mut manifests, relative, Entry::Link { target: Name::new(target) });
        }
        // A folder's entry has the hash of its manifest, so the deepest come first.
        let mut texts = BTreeMap::new();
        while let Some((folder, manifest)) = manifests.pop_last() {
            let text = manifest.to_text();
            add(&mut manifests, folder, Entry::Folder { hash: text.hash });
            texts.insert(folder, text.content);
        }
        texts
    }
}

fn choose(file: &Location, for_weights: Conversion) -> Result<Conversion> {
    Ok(match for_weights {
        Conversion::Copy => Conversion::Copy,
        // The source's own manifest must make way for the output's, and come back when that is restored.
        _ if file.name.ends_with(MANIFEST) => Conversion::Pack,
        Conversion::EncodeHct if has_extension(&file.name, "safetensors") => Conversion::EncodeHct,
        Conversion::Pack if is_weights(file)? => Conversion::Pack,
        _ => Conversion::Copy,
    })
}

/// Enters a file or folder in the manifest of the folder that it is in. The top folder is in none.
fn add(manifests: &mut BTreeMap<&Path, Manifest>, relative: &Path, entry: Entry) {
    let (folder, name) = split(relative);
    if let Some(manifest) = manifests.get_mut(folder) {
        manifest.entries.insert(name.to_owned(), entry);
    }
}

pub(super) fn file_entry(job: &Job, made: &Made) -> Result<Entry> {
    let entry = |digest| FileEntry { digest, mode: job.access.map(|access| access.mode) };
    Ok(match job.conversion {
        Conversion::Pack => Entry::Archive(entry(archive_digest(&made.path)?)),
        _ if made.is_hct => Entry::Hct(entry(digest::of_local_file(&made.path)?)),
        _ => Entry::Copy(entry(digest::of_local_file(&made.path)?)),
    })
}

pub(super) fn archive_digest(path: &Path) -> Result<Digest> {
    let archive = Store::open(&Location::new(path)?)?;
    Digest::of_archive(&archive)
        .ok_or_else(|| Error::corrupt("it is not the archive that was written").in_file(path))
}
