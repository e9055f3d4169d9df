//! The model file: a safetensors header whose tensors are V3 streams.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::Deserialize;
use serde_json::Value;

use super::bytes::Reader;
use super::container::Container;
use super::{ReadOptions, Tensor};
use crate::error::{Result, ensure, error};

/// The dtype of a V3 stream in a model file.
pub const V3_DTYPE: &str = "hct_v3";

const METADATA: &str = "__metadata__";
const MAX_HEADER_LEN: usize = 100_000_000;

/// A tensor of a model file.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// Its name.
    pub name: String,
    /// [`V3_DTYPE`], or a safetensors dtype for a tensor that is stored as it is.
    pub dtype: String,
    /// Its decoded shape.
    pub shape: Vec<usize>,
    /// Where its bytes lie, from the start of the file.
    pub range: Range<usize>,
}

#[derive(Deserialize)]
struct Fields {
    dtype: String,
    shape: Vec<usize>,
    data_offsets: (usize, usize),
}

impl Entry {
    /// Checks and describes this tensor, given the bytes at [`range`](Self::range).
    ///
    /// # Errors
    /// As [`parse`](super::parse), with the tensor's name, or if the dtype is not [`V3_DTYPE`].
    pub fn parse<'a>(&self, bytes: &'a [u8], options: &ReadOptions) -> Result<Tensor<'a>> {
        let Self { name, dtype, shape, .. } = self;
        ensure!(dtype == V3_DTYPE, Unsupported, "tensor {name:?}: dtype {dtype:?} is not supported as HCT");
        super::parse(bytes, &options.clone().shape(shape))
            .map_err(|error| error.within(format_args!("tensor {name:?}")))
    }
}

/// Lists the tensors of a model file in the order of their bytes, or gives `None` for a file of another kind.
///
/// `start` must hold at least the header of a file of `file_len` bytes. No tensor is read.
///
/// # Errors
/// If the header is damaged, or its tensors do not fill the file exactly.
pub fn entries(start: &[u8], file_len: usize) -> Result<Option<Vec<Entry>>> {
    if Container::of(start) != Container::Model {
        return Ok(None);
    }
    let (header, data_start) = header(start)?;
    let mut entries = Vec::new();
    for (name, value) in header.into_iter().filter(|(name, _)| name != METADATA) {
        let Fields { dtype, shape, data_offsets: (begin, end) } =
            Fields::deserialize(value).map_err(|error| error!(Corrupt, "tensor {name:?}: {error}"))?;
        entries.push(Entry {
            name,
            dtype,
            shape,
            range: data_start.saturating_add(begin)..data_start.saturating_add(end),
        });
    }
    entries.sort_by_key(|entry| (entry.range.start, entry.range.end));

    let mut end = data_start;
    for Entry { name, range, .. } in &entries {
        let in_place = range.start == end && range.end >= end;
        ensure!(in_place, Corrupt, "tensor {name:?} does not start where the one before it ends");
        end = range.end;
    }
    ensure!(
        end <= file_len,
        Truncated,
        "the model file is cut short: it needs {end} bytes and has {file_len}"
    );
    ensure!(end == file_len, Corrupt, "{} bytes follow the last tensor", file_len - end);
    Ok(Some(entries))
}

/// Whether a safetensors header gives some tensor an HCT dtype.
pub(super) fn names_hct(start: &[u8]) -> bool {
    let is_hct = |(name, value): (&String, &Value)| {
        name != METADATA && value["dtype"].as_str().is_some_and(|dtype| dtype.starts_with("hct"))
    };
    header(start).is_ok_and(|(header, _)| header.iter().any(is_hct))
}

/// The header's members, and where the data starts.
fn header(start: &[u8]) -> Result<(BTreeMap<String, Value>, usize)> {
    let mut reader = Reader::new(start, "model file");
    let len = reader.size()?;
    ensure!(len <= MAX_HEADER_LEN, TooLarge, "the model file's header is over {MAX_HEADER_LEN} bytes");
    let header = serde_json::from_slice(reader.take(len)?)
        .map_err(|error| error!(Corrupt, "the model file's header is damaged: {error}"))?;
    Ok((header, reader.position()))
}
