//! Laying tensors out as the safetensors file that would hold them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::io;
use std::ops::Range;

use weightpack_cuda::Gpu;

use super::{Bytes, TensorData};
use crate::formats::safetensors::{HeaderEntry, METADATA_NAME, write_header};
use crate::{Error, InMemory, Result, Source};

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
        let mut names = HashSet::from([METADATA_NAME]);
        let mut entries = Vec::new();
        let mut tensors = Vec::new();
        let mut end = 0;
        for tensor in &list {
            let &TensorData { name, dtype, shape, bytes } = tensor;
            let len = bytes.len();
            if !names.insert(name) {
                return Err(tensor.bad_argument("the name is taken"));
            }
            if dtype.byte_len(shape) != Some(len) {
                return Err(tensor.bad_argument(format_args!("{len} bytes do not make {shape:?} of {dtype}")));
            }
            entries.push(HeaderEntry { name, dtype: dtype.name(), shape, len });
            tensors.push((end, bytes));
            end += len;
        }
        Ok(Self { header: write_header(entries, metadata, 0)?, tensors })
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

    fn in_memory(&self, range: Range<u64>) -> Option<InMemory<'_>> {
        let (bytes, start) = self.find(range.start);
        let end = start + (range.end - range.start) as usize;
        match bytes {
            Bytes::Host(bytes) => bytes.get(start..end).map(InMemory::Host),
            Bytes::Gpu(slice) => (end <= slice.len()).then(|| InMemory::Gpu(slice.slice(start..end))),
        }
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
