//! Laying tensors out as the safetensors file that would hold them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::io;

use serde_json::json;
use weightpack_cuda::Gpu;

use super::{Bytes, TensorData};
use crate::formats::safetensors::MAX_HEADER_LEN;
use crate::{Error, ErrorKind, Result, Source};

pub(super) struct Layout<'a> {
    header: Vec<u8>,
    /// Each tensor's bytes and where they start, counted from the end of the header.
    tensors: Vec<(u64, Bytes<'a>)>,
}

impl<'a> Layout<'a> {
    pub(super) fn new(
        mut list: Vec<TensorData<'a>>,
        metadata: Option<&BTreeMap<String, String>>,
    ) -> Result<Self> {
        // With the widest first, every tensor is aligned.
        list.sort_by_key(|tensor| (Reverse(tensor.dtype.bits()), tensor.dtype.name(), tensor.name));
        let mut entries: Vec<_> =
            metadata.map(|map| format!("\"__metadata__\":{}", json!(map))).into_iter().collect();
        let (mut names, mut tensors, mut end) = (HashSet::from(["__metadata__"]), Vec::new(), 0);
        for tensor in &list {
            let (TensorData { name, dtype, shape, bytes }, len) = (tensor, tensor.bytes.len());
            if !names.insert(name) {
                return Err(tensor.misuse("the name is taken"));
            }
            if dtype.byte_len(shape) != Some(len) {
                return Err(tensor.misuse(format_args!("{len} bytes do not make {shape:?} of {dtype}")));
            }
            let (name, shape, offsets) = (json!(name), json!(shape), json!([end, end + len]));
            entries.push(format!(r#"{name}:{{"dtype":"{dtype}","shape":{shape},"data_offsets":{offsets}}}"#));
            tensors.push((end, *bytes));
            end += len;
        }
        let mut json = format!("{{{}}}", entries.join(",")).into_bytes();
        json.resize(json.len().next_multiple_of(8), b' ');
        if json.len() as u64 > MAX_HEADER_LEN {
            return Err(Error::new(
                ErrorKind::OverLimit,
                format_args!("the header would pass {MAX_HEADER_LEN} bytes"),
            ));
        }
        Ok(Self { header: [&(json.len() as u64).to_le_bytes(), &json[..]].concat(), tensors })
    }

    /// The first GPU that holds any of the tensors.
    pub(super) fn gpu(&self) -> Option<&'a Gpu> {
        self.tensors
            .iter()
            .find_map(|(_, bytes)| if let Bytes::Gpu(slice) = bytes { Some(slice.gpu()) } else { None })
    }

    /// The header or tensor that holds this byte of the file, and the byte's position in it.
    pub(super) fn find(&self, position: u64) -> (Bytes<'_>, usize) {
        let Some(position) = position.checked_sub(self.header.len() as u64) else {
            return (Bytes::Host(&self.header), position as usize);
        };
        let index = self.tensors.partition_point(|(start, bytes)| start + bytes.len() <= position);
        self.tensors
            .get(index)
            .map_or((Bytes::Host(&[]), 0), |&(start, bytes)| (bytes, (position - start) as usize))
    }
}

impl Source for Layout<'_> {
    fn size(&self) -> io::Result<u64> {
        Ok(self.header.len() as u64 + self.tensors.last().map_or(0, |(start, bytes)| start + bytes.len()))
    }

    fn read_at(&self, mut offset: u64, mut buffer: &mut [u8]) -> io::Result<()> {
        while !buffer.is_empty() {
            let (bytes, start) = self.find(offset);
            let len = buffer.len().min(bytes.len() as usize - start);
            let piece =
                buffer.split_off_mut(..len).filter(|_| len > 0).ok_or(io::ErrorKind::UnexpectedEof)?;
            match bytes {
                Bytes::Host(bytes) => piece.copy_from_slice(&bytes[start..][..len]),
                Bytes::Gpu(slice) => slice
                    .slice(start..start + len)
                    .read(piece)
                    .map_err(|e| io::Error::other(Error::from(e)))?,
            }
            offset += len as u64;
        }
        Ok(())
    }
}
