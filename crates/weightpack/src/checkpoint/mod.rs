//! The tensors of a file or of a folder of shards.

pub(crate) mod base;
mod codec_use;
pub(crate) mod folder;
pub(crate) mod shards;
mod tensor;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use codec_use::CodecUse;
pub(crate) use codec_use::codec_uses;
pub use folder::Folder;
pub use tensor::Tensor;

use crate::formats;
use crate::formats::frames;
use crate::formats::safetensors::Header;
use crate::formats::store::Store;
use crate::io::place::Place;
use crate::{Error, ErrorKind, Loss, Result, Source};

/// An open checkpoint, packed or plain. Opening reads and checks the headers of all its files, and no weights.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    name: PathBuf,
    tensors: Vec<Tensor>,
    /// Positions in `tensors`, sorted by name.
    by_name: Vec<usize>,
    metadata: Option<BTreeMap<String, String>>,
}

fn stores(tensors: &[Tensor]) -> impl Iterator<Item = &Store<'static>> {
    tensors.chunk_by(|a, b| Arc::ptr_eq(&a.store, &b.store)).map(|file| &*file[0].store)
}

impl Checkpoint {
    /// Opens a safetensors file, an archive of one, a shard index, or a folder that holds one model. The file
    /// may also be a layer blob, or compressed by `zstd` or `lz4`; each load then decodes all of it. PyTorch, GGUF,
    /// NumPy and ONNX files open too, packed or plain.
    ///
    /// With the `remote` feature, the path may be an `https://`, `s3://` or `hf://` address.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        shards::open(&Place::new(path.as_ref())?)
    }

    /// Opens one file of any of those formats from any source. Errors use the name.
    pub fn from_source(name: impl AsRef<Path>, source: impl Source + 'static) -> Result<Self> {
        let checkpoint = Self::from_store(Store::new(name.as_ref(), source)?)?;
        shards::check_is_whole(&checkpoint)?;
        Ok(checkpoint)
    }

    pub(crate) fn from_store(mut store: Store<'static>) -> Result<Self> {
        let header = Self::list(&mut store)?;
        Self::listed(store, header)
    }

    /// Reads the header of a file of any format, and tells the store what its tensors' ranges mean.
    pub(crate) fn list(store: &mut Store<'_>) -> Result<Header> {
        let header = Header::read(store).or_else(|failure| formats::open(store, failure));
        let header = header.or_else(|failure| formats::hct::open(store, failure));
        header.or_else(|failure| frames::open(store, failure))
    }

    pub(crate) fn listed(store: Store<'static>, header: Header) -> Result<Self> {
        let name = store.name.clone();
        Self::new(&name, Tensor::all(store, header.tensors), header.metadata)
    }

    pub(crate) fn new(
        name: &Path,
        tensors: Vec<Tensor>,
        mut metadata: Option<BTreeMap<String, String>>,
    ) -> Result<Self> {
        if let Some(loss) = stores(&tensors).map(Store::loss).fold(None, Loss::join) {
            metadata.get_or_insert_default().insert("weightpack.lossy".into(), loss.to_string());
        }
        let mut by_name: Vec<_> = (0..tensors.len()).collect();
        by_name.sort_by_key(|&index| tensors[index].name());
        for pair in by_name.windows(2) {
            let (first, second) = (&tensors[pair[0]], &tensors[pair[1]]);
            if first.name() == second.name() {
                return Err(first.misuse(format_args!(
                    "it is also in {}; open one of the files",
                    second.file().display()
                )));
            }
        }
        Ok(Self { name: name.to_owned(), tensors, by_name, metadata })
    }

    pub(crate) fn name(&self) -> &Path {
        &self.name
    }

    pub(crate) fn stores(&self) -> impl Iterator<Item = &Store<'static>> {
        stores(&self.tensors)
    }

    /// All its tensors, in the order of their bytes.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// The tensor of this name.
    pub fn tensor(&self, name: &str) -> Result<&Tensor> {
        match self.by_name.binary_search_by_key(&name, |&index| self.tensors[index].name()) {
            Ok(place) => Ok(&self.tensors[self.by_name[place]]),
            Err(_) => Err(Error::new(ErrorKind::NoSuchTensor, "there is no such tensor")
                .in_tensor(name)
                .in_file(&self.name)),
        }
    }

    /// The header's `__metadata__`, or that of the first shard. A lossy checkpoint's also has the key
    /// `weightpack.lossy`, which says what was lost.
    pub fn metadata(&self) -> Option<&BTreeMap<String, String>> {
        self.metadata.as_ref()
    }
}
