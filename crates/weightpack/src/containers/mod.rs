//! Finding the tensors in a file of any known format, without reading their values.

use std::ops::Range;

use crate::safetensors::{Header, TensorEntry};
use crate::store::Store;
use crate::{Dtype, Result};

/// A run of a file's bytes that holds values of one type, in row order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Region {
    pub(crate) range: Range<u64>,
    pub(crate) name: String,
    pub(crate) dtype: Dtype,
    /// With `dtype`, it accounts for every byte of `range`.
    pub(crate) shape: Vec<u64>,
    /// The layout of its quantised blocks, if it has such. `dtype` is then U8.
    pub(crate) record: Option<Record>,
}

/// A quantised block of GGUF.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Record {
    /// The bytes in a block.
    pub(crate) len: usize,
    /// Where its f16 scales lie. It is empty if there are none.
    pub(crate) scales: Range<usize>,
}

impl From<TensorEntry> for Region {
    fn from(TensorEntry { name, dtype, shape, range, .. }: TensorEntry) -> Self {
        Self { range, name, dtype, shape, record: None }
    }
}

/// A file's regions: sorted, not empty and not overlapping, with gaps. It fails if the file is of no known format,
/// or damaged.
pub(crate) fn regions(store: &Store<'_>) -> Result<Vec<Region>> {
    let tensors = Header::read(store)?.tensors;
    Ok(tensors.into_iter().filter(|tensor| !tensor.range.is_empty()).map(Region::from).collect())
}
