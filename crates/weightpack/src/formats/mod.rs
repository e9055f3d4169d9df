//! Finding the tensors in a file of any known format, without reading their values.

pub(crate) mod frames;
mod gguf;
pub(crate) mod hct;
mod listing;
mod npy;
mod npz;
mod onnx;
mod pickle;
mod reader;
pub(crate) mod safetensors;
pub(crate) mod store;
mod torch;
mod view;
mod zip;

use std::ops::Range;

pub(crate) use view::View;

use crate::error::InFile;
use crate::formats::safetensors::{Header, TensorEntry};
use crate::formats::store::Store;
use crate::{Dtype, Error, ErrorKind, Result};
use listing::Listing;

/// What a store is told of a container, once a checkpoint has listed it.
#[derive(Debug)]
pub(crate) struct Container {
    pub(crate) format: &'static str,
    /// In the order of their ranges.
    views: Vec<View>,
}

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
    match Header::read(store) {
        Ok(Header { tensors, .. }) => {
            Ok(tensors.into_iter().filter(|tensor| !tensor.range.is_empty()).map(Region::from).collect())
        }
        Err(failure) => list(store, failure).map(Listing::regions),
    }
}

/// Lists a file that failed to open as safetensors, if it is another container, and tells the store of its views.
pub(crate) fn open(store: &mut Store<'_>, failure: Error) -> Result<Header> {
    let (header, container) = list(store, failure)?.open().in_file(&store.name)?;
    store.container = Some(container);
    Ok(header)
}

fn list(store: &Store<'_>, failure: Error) -> Result<Listing> {
    // Telling what a file is in place of safetensors may have reached into weights that need a base.
    let may_be_other = failure.is_about_content() || failure.kind() == ErrorKind::WrongBase;
    // Other readers would refuse a file of this name, so its owner should hear that it is something else.
    if !may_be_other || store.name.extension().is_some_and(|extension| extension == "safetensors") {
        return Err(failure);
    }
    let start = store.read(0..store.len().min(8))?;
    let listing = match () {
        () if start.starts_with(&zip::MAGIC) => list_zip(store),
        () if start.starts_with(&gguf::MAGIC) => gguf::list(store).map(Some),
        () if start.starts_with(npy::MAGIC) => npy::list(store).map(Some),
        () if onnx::recognise(&start) => onnx::list(store).map(Some),
        () => Ok(None),
    };
    let mut listing = listing.in_file(&store.name)?.ok_or(failure)?;
    listing.settle();
    Ok(listing)
}

fn list_zip(store: &Store<'_>) -> Result<Option<Listing>> {
    let members = zip::members(store)?;
    torch::list(store, &members)?.map_or_else(|| npz::list(store, &members), |listing| Ok(Some(listing)))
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
