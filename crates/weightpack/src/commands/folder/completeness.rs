//! Whether the models in a folder have all their shards. It needs no manifest.

use std::path::{Path, PathBuf};

use crate::checkpoint::folder::Folder;
use crate::checkpoint::folder::models::{self, Models};
use crate::checkpoint::folder::names::{Format, ModelName};
use crate::checkpoint::shards::{ShardIndex, missing_shard};
use crate::io::packed_name;
use crate::{Error, Result};

pub(super) struct MissingShard {
    /// Its original path within the source.
    pub(super) relative: PathBuf,
    pub(super) error: Error,
}

/// The shards that the indexes directly in this folder list, or that the numbers of other shards imply, and that it
/// lacks. An index that does not parse is passed over.
pub(super) fn missing_shards(source: &Folder, folder: &Path) -> Result<Vec<MissingShard>> {
    let directory = source.directory(folder)?;
    let models = models::group(directory.names());
    let root = &source.tree().root.name;
    let mut missing = Vec::new();
    for (name, model) in &models {
        let Some(index) = model.index else {
            for shard in model.missing_shards().into_iter().filter(|_| model.whole.is_empty()) {
                let relative = folder.join(shard);
                missing.push(MissingShard { error: missing_shard(&root.join(&relative)), relative });
            }
            continue;
        };
        let Ok(Some(listing)) = index_in_force(source, folder, name, &models) else { continue };
        for relative in listing.files().map(|shard| folder.join(shard)) {
            if !source.has(&relative).unwrap_or(false) {
                let note = format!("{} lists it", root.join(folder).join(index).display());
                missing
                    .push(MissingShard { error: missing_shard(&root.join(&relative)).and(note), relative });
            }
        }
    }
    Ok(missing)
}

/// Fails unless each safetensors index directly in this folder parses, and finds its tensors.
pub(super) fn check_indexes(source: &Folder, folder: &Path) -> Result<()> {
    let directory = source.directory(folder)?;
    let models = models::group(directory.names());
    for name in models.keys().filter(|name| name.format == Format::Safetensors) {
        if let Some(index) = index_in_force(source, folder, name, &models)? {
            index.open(source)?;
        }
    }
    Ok(())
}

/// A model's index, unless it has none or the index is a leftover. An index outlives its shards when the model is saved
/// again as one file, and a download often takes the indexes of all formats and variants but the weights of only one.
fn index_in_force(
    source: &Folder,
    folder: &Path,
    name: &ModelName,
    models: &Models<'_>,
) -> Result<Option<ShardIndex>> {
    let model = &models[name];
    let Some(index) = model.index.filter(|_| model.whole.is_empty()) else { return Ok(None) };
    let index = ShardIndex::read(source, &folder.join(index))?;
    // Shards that were archives already in the source are wrapped once more, and are no model until restored.
    if index.files().any(|shard| source.has(&packed_name(&folder.join(shard))).unwrap_or(false)) {
        return Ok(None);
    }
    let has_other_form = models
        .iter()
        .any(|(other, model)| other != name && other.family() == name.family() && model.has_weights());
    let has_a_shard = index.files().any(|shard| source.has(&folder.join(shard)).unwrap_or(false));
    Ok((has_a_shard || !has_other_form).then_some(index))
}
