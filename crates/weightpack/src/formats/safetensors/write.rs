//! Writing a header.

use serde_json::json;

use super::{MAX_HEADER_LEN, METADATA_NAME};
use crate::formats::{Metadata, TensorEntry};
use crate::{Error, ErrorKind, Result};

/// A tensor as a header lists it.
pub(crate) struct HeaderEntry<'a> {
    pub(crate) name: &'a str,
    /// A safetensors dtype, or one of HCT's.
    pub(crate) dtype: &'a str,
    pub(crate) shape: &'a [u64],
    /// The bytes that it takes in the file.
    pub(crate) len: u64,
}

impl<'a> From<&'a TensorEntry> for HeaderEntry<'a> {
    fn from(tensor: &'a TensorEntry) -> Self {
        let len = tensor.range.end - tensor.range.start;
        Self { name: &tensor.name, dtype: tensor.dtype.name(), shape: &tensor.shape, len }
    }
}

/// The header, with the eight bytes that state its length, for tensors that follow it in this order. Spaces pad it to
/// at least `min_len` bytes, and to a multiple of eight.
pub(crate) fn write_header<'a>(
    tensors: impl IntoIterator<Item = HeaderEntry<'a>>,
    metadata: Option<&Metadata>,
    min_len: usize,
) -> Result<Vec<u8>> {
    let mut members = Vec::new();
    if let Some(metadata) = metadata {
        members.push(format!(r#""{METADATA_NAME}":{}"#, json!(metadata)));
    }
    let mut start = 0;
    for HeaderEntry { name, dtype, shape, len } in tensors {
        // The fields have the order that the safetensors library gives them.
        members.push(format!(
            r#"{}:{{"dtype":"{dtype}","shape":{},"data_offsets":[{start},{}]}}"#,
            json!(name),
            json!(shape),
            start + len
        ));
        start += len;
    }
    let mut json = format!("{{{}}}", members.join(",")).into_bytes();
    json.resize(json.len().max(min_len.saturating_sub(8)).next_multiple_of(8), b' ');
    if json.len() as u64 > MAX_HEADER_LEN {
        let cause = format_args!("the header would pass {MAX_HEADER_LEN} bytes");
        return Err(Error::new(ErrorKind::OverLimit, cause));
    }
    Ok([&(json.len() as u64).to_le_bytes(), &json[..]].concat())
}
