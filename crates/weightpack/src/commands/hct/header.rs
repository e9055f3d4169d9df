//! Writing the header that a model file shares with safetensors.

use std::collections::BTreeMap;

use serde_json::json;

use crate::formats::safetensors::MAX_HEADER_LEN;
use crate::{Error, ErrorKind, Result, Tensor};

/// The header for tensors that follow it in this order, each with a dtype and a stored length. Spaces pad it to
/// at least `least_len` bytes, and to a multiple of eight.
pub(super) fn header<'a>(
    tensors: impl Iterator<Item = (&'a Tensor, &'a str, u64)>,
    metadata: Option<&BTreeMap<String, String>>,
    least_len: usize,
) -> Result<Vec<u8>> {
    let mut members = Vec::from_iter(metadata.map(|map| format!(r#""__metadata__":{}"#, json!(map))));
    let mut end = 0;
    for (tensor, dtype, len) in tensors {
        let fields = json!({ "dtype": dtype, "shape": tensor.shape(), "data_offsets": [end, end + len] });
        members.push(format!("{}:{fields}", json!(tensor.name())));
        end += len;
    }
    let mut json = format!("{{{}}}", members.join(",")).into_bytes();
    json.resize(json.len().max(least_len.saturating_sub(8)).next_multiple_of(8), b' ');
    if json.len() as u64 > MAX_HEADER_LEN {
        return Err(Error::new(
            ErrorKind::OverLimit,
            format_args!("the header would pass {MAX_HEADER_LEN} bytes"),
        ));
    }
    Ok([&(json.len() as u64).to_le_bytes(), &json[..]].concat())
}
