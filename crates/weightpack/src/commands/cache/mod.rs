//! Packing the models in the cache that `huggingface_hub` keeps, where they lie.
//!
//! A weight file's blob becomes `blobs/ETAG.wpk`, and each link to it gets `.wpk` too. To the Hub's client the cache is
//! then sound, and merely lacks that file. `docs/in-place.md` describes the layout.

mod estimate;
mod jobs;
mod layout;
mod lock;
mod shared;

use std::path::{Path, PathBuf};

pub(super) use layout::refuse_part_of_cache;
use layout::{Layout, Repository};

use super::swap::{Direction, check_for_packing};
use crate::error::InFile;
use crate::formats::store::Store;
use crate::io::location::Location;
use crate::{Address, Error, ErrorKind, Options, Report, Result};

/// A Hugging Face cache: the folder that holds one such as `models--openai--whisper-tiny` for each repository.
#[derive(Clone, Debug)]
pub struct HubCache {
    folder: PathBuf,
    only: Vec<String>,
}

/// The room that a model's weights take in the cache, in all its revisions.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ModelUsage {
    /// The repository's id, such as `openai/whisper-tiny`.
    pub model: String,
    /// The size of the weight files that can be packed, and are not.
    pub plain_bytes: u64,
    /// How much packing those would save, estimated from a sample of each.
    pub would_save: u64,
    /// The size of its archives.
    pub packed_bytes: u64,
    /// The size of what those hold.
    pub original_bytes: u64,
}

/// What a job on the cache did. One model's failure does not stop the others.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Outcome {
    /// The files that changed their form.
    pub report: Report,
    /// Why others did not. Each is whole in the form that it had.
    pub failures: Vec<Error>,
}

impl HubCache {
    /// The cache in this folder.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        Address::new(folder).local()?;
        Ok(Self { folder: folder.canonicalize().in_file(folder)?, only: Vec::new() })
    }

    /// The cache that `huggingface_hub` would use, going by `HF_HUB_CACHE`, `HF_HOME` and `XDG_CACHE_HOME`.
    #[cfg(feature = "remote")]
    pub fn from_environment() -> Result<Self> {
        match crate::io::remote::hub_cache_folder() {
            Some(folder) => Self::open(folder),
            None => {
                Err(Error::new(ErrorKind::BadArgument, "there is no home folder, and HF_HOME is not set"))
            }
        }
    }

    /// Where it is.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Limits the calls to the models of these ids. With none, they take every model.
    pub fn only(self, models: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { only: models.into_iter().map(Into::into).collect(), ..self }
    }

    /// Replaces each safetensors and PyTorch file by its archive, as [`compress_in_place`](crate::compress_in_place)
    /// does. Programs may download into the cache meanwhile.
    pub fn compress(&self, options: &Options) -> Result<Outcome> {
        check_for_packing(options)?;
        if options.base.is_some() {
            return Err(Error::new(ErrorKind::BadArgument, "a cache cannot be packed against a base"));
        }
        options.progress.scope(|| jobs::run(self, Direction::Pack, options))
    }

    /// Undoes [`compress`](Self::compress). Archives that are a repository's own files stay as they are.
    pub fn decompress(&self, options: &Options) -> Result<Outcome> {
        options.progress.scope(|| jobs::run(self, Direction::Unpack, options))
    }

    /// What each model takes, and what packing it would save. A file that models share counts for the first of them.
    /// Nothing is written.
    pub fn usage(&self, options: &Options) -> Result<Vec<ModelUsage>> {
        let layout = self.layout()?;
        let mut models = Vec::from_iter(
            layout
                .chosen
                .iter()
                .map(|Repository { id, .. }| ModelUsage { model: id.clone(), ..ModelUsage::default() }),
        );
        for blobs in layout.blobs(Direction::Pack, &mut Vec::new())? {
            let file = Store::open_plain(&Location::new(&blobs[0].path)?)?;
            let usage = &mut models[blobs[0].repository];
            usage.plain_bytes += file.len();
            // A file that was downloaded again has its archive already.
            let has_archive = Direction::Pack.renamed(&blobs[0].path).exists();
            let packed_len = if has_archive { 0 } else { estimate::packed_len(&file, options)? };
            usage.would_save += file.len().saturating_sub(packed_len);
        }
        for blobs in layout.blobs(Direction::Unpack, &mut Vec::new())? {
            let archive = Store::open(&Location::new(&blobs[0].path)?)?;
            let usage = &mut models[blobs[0].repository];
            usage.packed_bytes += archive.file_len;
            usage.original_bytes += archive.len();
        }
        Ok(models)
    }

    fn layout(&self) -> Result<Layout> {
        Layout::read(&self.folder, &self.only)
    }
}
