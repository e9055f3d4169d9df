//! Packing and restoring a folder where it lies, one file at a time.
//!
//! Packing writes the manifests last. Restoring first sets them aside, so that the folder loads at every step, and a
//! later run still knows each file's mode and base.

mod listing;
mod manifests;
mod unlisting;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use listing::{Level, Listing};
pub(in crate::commands) use manifests::refuse_listed_file;
pub use unlisting::unlist;

use super::by_content::is_apple_double;
use super::inner_base;
use crate::archive::MAGIC;
use crate::checkpoint::folder::manifest::Entry;
use crate::checkpoint::folder::names::{has_extension, is_archive_name, original_name};
use crate::commands::convert::is_weights;
use crate::commands::onnx_data::{DataFiles, add_data_files};
use crate::commands::swap::{Direction, FileId, FolderDate, Swap, Swapper};
use crate::commands::warning;
use crate::formats::has_weight_extension;
use crate::formats::store::Store;
use crate::io::location::Location;
use crate::io::packed_name;
use crate::io::tree::resolve;
use crate::load::unpack::Unpacker;
use crate::{Error, ErrorKind, Options, Report, Result};

pub(in crate::commands) fn convert(source: &Path, direction: Direction, options: &Options) -> Result<Report> {
    let root = resolve(source);
    let mut dates = vec![FolderDate::keep(&root)];
    let mut swapper = Swapper::holding(&root, direction, &options.progress)?;
    let listing = Listing::of(&root)?;
    dates.extend(
        listing.levels.keys().filter(|&folder| *folder != root).map(|folder| FolderDate::keep(folder)),
    );
    let mut report =
        Report { warnings: manifests::check(&listing, direction, options)?, ..Report::default() };
    let swaps = find_swaps(&listing, direction, &mut report.warnings)?;
    let outcome = match direction {
        Direction::Pack => pack(&listing, &swaps, &mut swapper, options, &mut report),
        Direction::Unpack => unpack(&listing, &swaps, &mut swapper, options, &mut report),
    };
    for level in listing.levels.values() {
        swapper.tidy(&level.path);
    }
    match outcome {
        Ok(()) => Ok(report),
        Err(error) if report.files == 0 => Err(error),
        Err(error) => {
            Err(error.and("every file is whole, plain or packed, and running it again goes on from here"))
        }
    }
}

fn pack(
    listing: &Listing,
    swaps: &[Swap],
    swapper: &mut Swapper,
    options: &Options,
    report: &mut Report,
) -> Result<()> {
    let has_archive = listing.levels.values().flat_map(|level| &level.files).any(is_archive_name);
    if swaps.is_empty() && !has_archive {
        let cause = "it holds no weight file of its own";
        return Err(Error::new(ErrorKind::BadArgument, cause).in_file(&listing.root));
    }
    refuse_to_replace_base(swaps.iter().map(|swap| &*swap.files[0]), options)?;
    for swap in swaps {
        Swapper::expect(Store::open_plain(&Location::new(&swap.files[0])?)?.len(), &options.progress);
    }
    for swap in swaps {
        report.add(swapper.run(swap, options)?);
    }
    manifests::write(&Listing::of(&listing.root)?, swapper, options)
}

fn unpack(
    listing: &Listing,
    swaps: &[Swap],
    swapper: &mut Swapper,
    options: &Options,
    report: &mut Report,
) -> Result<()> {
    let mut bases = InnerBases { listing, options, opened: BTreeMap::new() };
    let mut jobs = Vec::new();
    for swap in swaps {
        let archive = Store::open(&Location::new(&swap.files[0])?)?;
        let is_difference = archive.index.as_ref().is_some_and(|index| index.base.is_some());
        let options = if is_difference { bases.options_for(&swap.files[0])? } else { options.clone() };
        Swapper::expect(Unpacker::new(&options)?.measure(&archive)?, &options.progress);
        jobs.push((is_difference, swap, options));
    }
    refuse_to_replace_base(swaps.iter().map(|swap| &*swap.files[0]), options)?;
    // A base is needed for as long as a difference from it is left.
    jobs.sort_by_key(|(is_difference, ..)| !is_difference);
    manifests::set_aside(listing)?;
    for (_, swap, options) in &jobs {
        match swapper.run(swap, options) {
            Ok(done) => report.add(done),
            Err(error) => {
                if report.files == 0 {
                    manifests::put_back(listing);
                }
                return Err(error);
            }
        }
    }
    manifests::remove_set_aside(listing)
}

/// The bases that manifests name inside the folder. Each is opened when a difference first needs it.
struct InnerBases<'a> {
    listing: &'a Listing,
    options: &'a Options,
    opened: BTreeMap<PathBuf, Options>,
}

impl InnerBases<'_> {
    fn options_for(&mut self, archive: &Path) -> Result<Options> {
        for folder in archive.ancestors() {
            let manifest = self.listing.levels.get(folder).and_then(|level| level.manifest.as_ref());
            let Some(manifest) = manifest.filter(|manifest| !manifest.base.is_empty()) else { continue };
            if !self.opened.contains_key(folder) {
                let base = inner_base::open(&Location::new(folder)?, &manifest.base)?;
                self.opened.insert(folder.to_owned(), self.options.with_base(Some(base)));
            }
            return Ok(self.opened[folder].clone());
        }
        Ok(self.options.clone())
    }
}

/// Fails for a file of the base that the caller gave, which a later run could then not find.
pub(in crate::commands) fn refuse_to_replace_base<'a>(
    files: impl IntoIterator<Item = &'a Path>,
    options: &Options,
) -> Result<()> {
    let base_files = options.base.iter().flat_map(|base| base.stores());
    let base_ids: BTreeSet<_> = base_files.filter_map(|base| FileId::of(&base.name).ok()).collect();
    for file in files {
        if base_ids.contains(&FileId::of(file)?) {
            let cause = "it is part of the base, which must lie outside what is converted in place";
            return Err(Error::new(ErrorKind::BadArgument, cause).in_file(file));
        }
    }
    Ok(())
}

/// The files that the folder's ONNX models keep their weights in. An earlier run may have packed a model already.
fn find_onnx_data(listing: &Listing) -> Result<DataFiles> {
    let mut found = DataFiles::new();
    for file in listing.levels.values().flat_map(|level| &level.files) {
        if has_extension(original_name(file.as_os_str()), "onnx")
            && let Ok(model) = Store::open(&Location::new(file)?)
        {
            add_data_files(&mut found, file, &model)?;
        }
    }
    Ok(found)
}

/// One swap for each file that changes its form, with all its names.
fn find_swaps(listing: &Listing, direction: Direction, warnings: &mut Vec<String>) -> Result<Vec<Swap>> {
    let mut swaps = Vec::<Swap>::new();
    let mut positions = BTreeMap::new();
    let mut onnx_data =
        if direction == Direction::Pack { find_onnx_data(listing)? } else { DataFiles::new() };
    // The first release wrote no manifest, and copied a source's own archive unless it was named as weights.
    let may_be_from_first_release = listing.levels.values().all(|level| level.manifest.is_none())
        && listing.levels.values().flat_map(|level| &level.files).any(is_archive_name);
    for level in listing.levels.values() {
        for file in &level.files {
            let regions = onnx_data.remove(file).filter(|_| !is_archive_name(file));
            if regions.is_none() && !is_to_convert(level, file, direction)? {
                continue;
            }
            if direction == Direction::Unpack && may_be_from_first_release && !has_weight_extension(file) {
                let cause = "it is an archive that the folder may have held before packing, so it is left; \
                             to restore it, name it alone";
                warnings.push(warning(file, cause));
                continue;
            }
            let position = *positions.entry(FileId::of(file)?).or_insert(swaps.len());
            if position == swaps.len() {
                swaps.push(Swap::default());
            }
            let swap = &mut swaps[position];
            swap.regions.extend(regions.unwrap_or_default());
            swap.files.push(file.clone());
            swap.outputs.push(direction.renamed(file));
            swap.add_links(listing.links.leading_to(file), direction);
            if let Some(Entry::Archive(listed)) = level.entry(file) {
                swap.mode = listed.mode;
            }
        }
    }
    for link in listing.levels.values().flat_map(|level| &level.links) {
        let target = resolve(&link.path);
        let swap =
            FileId::of(&target).ok().and_then(|id| positions.get(&id)).map(|&position| &swaps[position]);
        if let Some(swap) = swap.filter(|swap| swap.files.contains(&target)) {
            let keeps = |name: &Path| direction.renamed(name) == name;
            let still_leads = if keeps(&link.path) {
                keeps(&link.target) && keeps(&target)
            } else {
                swap.old_links.contains(&link.path)
            };
            if !still_leads {
                let cause =
                    format!("it is a link to {}, and would then lead nowhere; remove it", target.display());
                return Err(Error::new(ErrorKind::BadArgument, cause).in_file(&link.path));
            }
        } else if !target.starts_with(&listing.root) && target.is_file() {
            let is_wanted = is_archive_name(&link.path) == (direction == Direction::Unpack);
            if is_wanted && is_weights(&Location::new(&link.path)?)? {
                warnings.push(warning(
                    &link.path,
                    "it is a link to a file outside the folder, which is left as it is",
                ));
            }
        }
    }
    Ok(swaps)
}

fn is_to_convert(level: &Level, file: &Path, direction: Direction) -> Result<bool> {
    if direction == Direction::Pack {
        return Ok(!is_archive_name(file) && is_weights(&Location::new(file)?)?);
    }
    // An archive that the source held was packed once more, and stays an archive when it has been restored.
    let is_restored = matches!(level.entry(&packed_name(file)), Some(Entry::Archive(_)));
    if is_restored || matches!(level.entry(file), Some(Entry::Copy(_))) {
        return Ok(false);
    }
    if is_archive_name(file) {
        return Ok(!is_apple_double(&Location::new(file)?)?);
    }
    // With its own archive beside it, it is a source that a stopped job has packed.
    Ok(!packed_name(file).exists()
        && Store::open_plain(&Location::new(file)?)?.read_start(MAGIC.len() as u64)? == MAGIC)
}
