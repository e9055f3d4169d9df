//! What a file lists: its tensors, and how each is stored.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::frames::Frames;
use super::hct::HctTensor;
use super::view::{UnloadableTensor, View};
use crate::Dtype;

pub(crate) type Metadata = BTreeMap<String, String>;

/// The key of the metadata that marks a checkpoint as lossy. Its value says what was lost.
pub(crate) const LOSSY_KEY: &str = "weightpack.lossy";

/// Where a tensor's bytes come from.
#[derive(Clone, Debug)]
pub(crate) enum Storage {
    /// The file's content has them as they are, whether it is plain or an archive.
    Content,
    /// The same, for the bytes of quantised blocks.
    Blocks(Arc<Blocks>),
    /// They are part of what a whole-file Zstandard or LZ4 stream decodes to.
    Frames(Frames),
    /// The CPU makes them from strided, deflated or varint values.
    View(Arc<View>),
    /// They are decoded from HCT.
    Hct(Arc<HctTensor>),
    /// The tensor is listed, and cannot be loaded. Its bytes are those that it takes in the file.
    Unloadable(Arc<UnloadableTensor>),
}

/// What a GGUF tensor's blocks stand for.
#[derive(Debug)]
pub(crate) struct Blocks {
    /// Such as `Q4_0`.
    pub(crate) kind: &'static str,
    /// In values.
    pub(crate) shape: Vec<u64>,
}

/// A tensor, or some of its rows.
#[derive(Clone, Debug)]
pub(crate) struct TensorEntry {
    pub(crate) name: String,
    pub(crate) dtype: Dtype,
    pub(crate) shape: Vec<u64>,
    pub(crate) storage: Storage,
    /// Its bytes, among all those that the storage gives.
    pub(crate) range: Range<u64>,
}

/// What a file of any format holds.
#[derive(Debug)]
pub(crate) struct FileListing {
    /// The format's name, unless that is safetensors.
    pub(crate) format: Option<&'static str>,
    /// In the order of their bytes.
    pub(crate) tensors: Vec<TensorEntry>,
    pub(crate) metadata: Option<Metadata>,
    /// The stream that the whole file is, if it is one.
    pub(crate) frames: Option<Frames>,
}
