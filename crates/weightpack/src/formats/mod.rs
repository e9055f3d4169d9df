//! Finding the tensors in a file of any known format, without reading their values.

pub(crate) mod frames;
mod gguf;
pub(crate) mod hct;
mod kept_values;
mod listing;
mod npy;
mod npz;
mod onnx;
mod pickle;
mod reader;
pub(crate) mod safetensors;
mod sniff;
mod storage;
pub(crate) mod store;
mod torch;
mod view;
mod zip;

use std::ops::Range;

pub(crate) use kept_values::Fetch;
pub(crate) use sniff::{Format, sniff};
pub(crate) use storage::{FileListing, LOSSY_KEY, Metadata, Storage, TensorEntry};
use store::Store;
pub(crate) use view::{Backing, External, View};
use weightpack_dct::hct::ReadOptions;

use crate::error::InFile;
use crate::{Dtype, Error, ErrorKind, Result};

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

/// Where a file's values lie, which is what the packer cuts along.
#[derive(Default)]
pub(crate) struct Layout {
    /// Sorted, not empty and not overlapping, with gaps.
    pub(crate) regions: Vec<Region>,
    pub(crate) is_safetensors: bool,
    /// What the file's metadata says was lost, if it is marked as lossy.
    pub(crate) lossy_mark: Option<String>,
}

/// Lists the tensors of a file of any format.
pub(crate) fn list(store: &Store<'_>) -> Result<FileListing> {
    match sniff(store)? {
        Format::Safetensors(header) => {
            let header = header.check(store.len()).in_file(&store.name)?;
            Ok(FileListing { format: None, tensors: header.tensors, metadata: header.metadata, frames: None })
        }
        Format::HctModel(header) => hct::list_model(store, header, &ReadOptions::new()),
        Format::HctTensor => hct::list_tensor(store, &ReadOptions::new()),
        Format::Container(container) => {
            crate::io::scanning(|| container.list(store))?.into_file_listing(store.len()).in_file(&store.name)
        }
        Format::Frames(frames) => frames.list(store),
        Format::Unknown(refusal) => Err(refusal),
    }
}

/// Finds a file's regions. It fails if the file is damaged, compressed already, or of no known format.
pub(crate) fn regions(store: &Store<'_>) -> Result<Layout> {
    match sniff(store)? {
        Format::Safetensors(header) => {
            let header = header.check(store.len()).in_file(&store.name)?;
            let tensors = header.tensors.into_iter().filter(|tensor| !tensor.range.is_empty());
            Ok(Layout {
                regions: tensors.map(Region::from).collect(),
                is_safetensors: true,
                lossy_mark: header.metadata.and_then(|mut metadata| metadata.remove(LOSSY_KEY)),
            })
        }
        Format::Container(container) => Ok(Layout {
            regions: crate::io::scanning(|| container.list(store))?.into_regions(),
            ..Layout::default()
        }),
        Format::HctModel(_) | Format::HctTensor | Format::Frames(_) => Err(safetensors::refusal(store)),
        Format::Unknown(refusal) => Err(refusal),
    }
}

fn invalid(format: &str, cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::WrongFormat, format_args!("not a valid {format} file: {cause}"))
}

/// Fails if there are more than `limit` of something.
fn at_most(count: u64, limit: usize, what: &str) -> Result<usize> {
    if count > limit as u64 {
        return Err(Error::new(ErrorKind::OverLimit, format_args!("it is over the limit of {limit} {what}")));
    }
    Ok(count as usize)
}

/// Fails if tensors would take far more memory than their file could fill, as when thousands name the same bytes.
/// `inflated_len` is what the file's deflated or otherwise compressed values may come to.
pub(crate) fn check_total_len<'a>(
    tensors: impl IntoIterator<Item = &'a TensorEntry>,
    file_len: u64,
    inflated_len: u64,
) -> Result<()> {
    // A model may use one layer many times over, and list its weights under each name.
    const MAX_TIMES_LISTED: u128 = 64;
    const ALLOWANCE: u128 = 512 << 20;
    let loadable = tensors.into_iter().filter(|tensor| !matches!(tensor.storage, Storage::Unloadable(_)));
    let total: u128 = loadable.map(|tensor| u128::from(tensor.range.end - tensor.range.start)).sum();
    let limit = MAX_TIMES_LISTED * u128::from(file_len) + u128::from(inflated_len) + ALLOWANCE;
    if total <= limit {
        return Ok(());
    }
    let cause = format_args!(
        "its tensors would take {total} bytes, which is over the limit of {limit} for a file of its size"
    );
    Err(Error::new(ErrorKind::OverLimit, cause))
}
