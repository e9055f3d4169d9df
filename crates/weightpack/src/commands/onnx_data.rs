//! Packing the files in which ONNX models keep their weights. Only a model says what values such a file holds.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::checkpoint::folder::names::original_name;
use crate::checkpoint::folder::split;
use crate::formats::store::Store;
use crate::formats::{self, Format, Region, has_extension, has_weight_extension, sniff};
use crate::io::location::Location;
use crate::io::tree::list_local;
use crate::io::{is_contained, without_dots};
use crate::{Report, Result};

/// The values in files of data, by each file's path from the model's folder.
pub(super) type DataFiles = BTreeMap<PathBuf, Vec<Region>>;

/// Whether a file of weights is worth a look. One that is named as another format is not.
pub(super) fn may_be_model(name: &Path) -> bool {
    has_extension(name, "onnx") || !has_weight_extension(name)
}

/// The files that a model refers to within its folder. Any other file, a damaged model too, has none.
pub(super) fn data_files(model: &Store<'_>) -> Result<DataFiles> {
    let mut files = DataFiles::new();
    let external = match formats::external_regions(model) {
        Err(error) if error.is_about_content() => Vec::new(),
        external => external?,
    };
    for (file, region) in external.into_iter().filter(|(file, _)| is_contained(file)) {
        files.entry(without_dots(Path::new(&file))).or_default().push(region);
    }
    Ok(files)
}

/// Adds the files that a model refers to, by paths that start where the model's does.
pub(super) fn add_data_files(all: &mut DataFiles, path: &Path, model: &Store<'_>) -> Result<()> {
    for (file, regions) in data_files(model)? {
        all.entry(split(path).0.join(file)).or_default().extend(regions);
    }
    Ok(())
}

/// The values of a file that is packed alone, if it is of no known format and a local model beside it refers to it.
pub(super) fn regions_from_neighbours(source: &Location, file: &Store<'_>) -> Result<Vec<Region>> {
    let (folder, name) = split(&source.name);
    let mut regions = Vec::new();
    if !source.is_local() || !matches!(sniff(file)?, Format::Unknown(_)) {
        return Ok(regions);
    }
    // The neighbours only make the archive smaller, so one that cannot be read is passed over.
    for neighbour in list_local(folder)
        .unwrap_or_default()
        .keys()
        .filter(|name| has_extension(original_name(name), "onnx"))
    {
        let files = Store::open(&source.parent().join(neighbour)).and_then(|model| data_files(&model));
        regions.extend(files.unwrap_or_default().remove(Path::new(name)).unwrap_or_default());
    }
    Ok(regions)
}

/// Warns that a model which was packed alone has left its weights behind.
pub(super) fn warn_of_data_files(model: &Path, files: &DataFiles, report: &mut Report) {
    if let Some(first) = files.keys().next() {
        let more = if files.len() > 1 { format!(" and {} more", files.len() - 1) } else { String::new() };
        let cause = format_args!(
            "it has weights in {}{more}, which the archive lacks; compress its folder",
            first.display()
        );
        report.warnings.push(super::warning(model, cause));
    }
}
