//! The tensors of a file or of a folder of shards.

pub(crate) mod base;
mod codec_use;
pub(crate) mod external;
pub(crate) mod folder;
pub(crate) mod lossy;
pub(crate) mod shards;
mod tensor;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use base::Chain;
pub use codec_use::CodecUse;
pub(crate) use codec_use::codec_uses;
pub use folder::Folder;
pub use tensor::Tensor;

pub(crate) use crate::formats::LOSSY_KEY;
use crate::formats::store::Store;
use crate::formats::{self, FileListing, Metadata};
use crate::io::location::Location;
use crate::{Error, ErrorKind, Result, Source};

/// An open checkpoint, packed or plain. Opening reads and checks the headers of all its files, and no weights.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    name: PathBuf,
    tensors: Vec<Tensor>,
    /// Positions in `tensors`, sorted by name.
    by_name: Vec<usize>,
    metadata: Option<BTreeMap<String, String>>,
    /// The rest is for when it serves as a base.
    search: Arc<base::Search>,
    endings: Arc<base::Endings>,
    /// Where it was opened from, if that may be a folder with more files than the model's.
    folder: Option<Arc<base::BaseFolder>>,
    /// Its own base, if one was given.
    pub(crate) base: Option<Arc<Checkpoint>>,
}

fn first_of_each_file(tensors: &[Tensor]) -> impl Iterator<Item = &Tensor> {
    tensors.chunk_by(|a, b| Arc::ptr_eq(&a.store, &b.store)).map(|file| &file[0])
}

impl Checkpoint {
    /// Opens a safetensors file, an archive of one, a shard index, or a folder that holds one model. The file
    /// may also be a layer blob, or compressed by `zstd` or `lz4`, and is then decoded whole. PyTorch, GGUF,
    /// NumPy and ONNX files open too, packed or plain.
    ///
    /// With the `remote` feature, the path may be an `https://`, `s3://` or `hf://` address.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let location = Location::new(path.as_ref())?;
        Ok(shards::open(&location)?.with_folder(location))
    }

    /// Opens one file of any of those formats from any source. Errors use the name.
    pub fn from_source(name: impl AsRef<Path>, source: impl Source + 'static) -> Result<Self> {
        let checkpoint = Self::from_store(Store::new(name.as_ref(), source)?)?;
        shards::check_is_whole(&checkpoint)?;
        Ok(checkpoint)
    }

    pub(crate) fn from_store(store: Store<'static>) -> Result<Self> {
        let listing = formats::list(&store)?;
        Self::listed(store, listing)
    }

    pub(crate) fn listed(store: impl Into<Arc<Store<'static>>>, listing: FileListing) -> Result<Self> {
        let store = store.into();
        let mark = listing.metadata.as_ref().and_then(|metadata| metadata.get(LOSSY_KEY));
        let lossy_mark: Option<Arc<str>> = mark.map(|mark| mark.as_str().into());
        let tensor =
            |entry| Tensor { store: store.clone(), entry: Arc::new(entry), lossy_mark: lossy_mark.clone() };
        Self::new(&store.name, listing.tensors.into_iter().map(tensor).collect(), listing.metadata)
    }

    pub(crate) fn new(name: &Path, tensors: Vec<Tensor>, mut metadata: Option<Metadata>) -> Result<Self> {
        if let Some(mark) = lossy::mark_of_files(first_of_each_file(&tensors)) {
            metadata.get_or_insert_default().insert(LOSSY_KEY.into(), mark);
        }
        let mut by_name: Vec<_> = (0..tensors.len()).collect();
        by_name.sort_by_key(|&index| tensors[index].name());
        for pair in by_name.windows(2) {
            let first = &tensors[pair[0]];
            let second = &tensors[pair[1]];
            if first.name() == second.name() {
                return Err(first.bad_argument(format_args!(
                    "it is also in {}; open one of the files",
                    second.file().display()
                )));
            }
        }
        Ok(Self {
            name: name.to_owned(),
            tensors,
            by_name,
            metadata,
            search: Arc::default(),
            endings: Arc::default(),
            folder: None,
            base: None,
        })
    }

    /// Gives a [base](crate::Options::base) that is a difference its own base, for where it cannot find that by itself.
    pub fn with_base(self, base: impl Into<Arc<Checkpoint>>) -> Self {
        Self { base: Some(base.into()), ..self }
    }

    pub(crate) fn name(&self) -> &Path {
        &self.name
    }

    pub(crate) fn stores(&self) -> impl Iterator<Item = &Store<'static>> {
        first_of_each_file(&self.tensors).map(|tensor| &*tensor.store)
    }

    /// All its tensors, in the order of their bytes.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// The tensor of this name.
    pub fn tensor(&self, name: &str) -> Result<&Tensor> {
        self.find(name).ok_or_else(|| {
            Error::new(ErrorKind::NoSuchTensor, "there is no such tensor").in_tensor(name).in_file(&self.name)
        })
    }

    pub(crate) fn find(&self, name: &str) -> Option<&Tensor> {
        let place = self.by_name.binary_search_by_key(&name, |&index| self.tensors[index].name()).ok()?;
        Some(&self.tensors[self.by_name[place]])
    }

    /// The header's `__metadata__`, or that of the first shard. If any shard is [lossy](Checkpoint::lossy), it has the
    /// key `weightpack.lossy`.
    pub fn metadata(&self) -> Option<&BTreeMap<String, String>> {
        self.metadata.as_ref()
    }

    /// What was lost, if the weights are rounded or from HCT. A file that was restored from such, or packed again,
    /// says so too.
    pub fn lossy(&self) -> Option<&str> {
        self.metadata.as_ref()?.get(LOSSY_KEY).map(String::as_str)
    }
}
