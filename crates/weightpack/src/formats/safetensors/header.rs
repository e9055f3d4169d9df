//! Parsing and checking a header. It accepts what the safetensors library accepts.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;

use serde::de::{IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::{MAX_HEADER_LEN, METADATA_NAME, diagnose};
use crate::error::{InFile, bytes_are};
use crate::formats::store::Store;
use crate::formats::{Metadata, Storage, TensorEntry};
use crate::{Dtype, Error, ErrorKind, Result};

/// How many of a file's first bytes are looked at to say what it is instead.
const DIAGNOSIS_LEN: usize = 256;

/// A valid header. Its tensors tile the rest of the file, in order.
#[derive(Debug)]
pub(crate) struct Header {
    /// With the eight bytes that state it.
    pub(crate) len: u64,
    pub(crate) tensors: Vec<TensorEntry>,
    pub(crate) metadata: Option<Metadata>,
}

/// A header that has parsed, and is yet to be checked. HCT's model files have one too, with dtypes of their own.
pub(crate) struct RawHeader {
    len: u64,
    /// In the order of their bytes.
    pub(crate) tensors: Vec<RawTensor>,
    /// An error if it is not a map of strings, which safetensors forbids and HCT allows.
    pub(crate) metadata: Result<Option<Metadata>>,
}

pub(crate) struct RawTensor {
    pub(crate) name: String,
    pub(crate) dtype: String,
    pub(crate) shape: Vec<u64>,
    /// Its bytes, counted from the start of the file.
    pub(crate) range: Range<u64>,
}

fn invalid(cause: impl fmt::Display) -> Error {
    Error::new(ErrorKind::WrongFormat, format_args!("not a valid safetensors file: {cause}"))
}

fn malformed(error: serde_json::Error) -> Error {
    invalid(format_args!("its header is malformed: {error}"))
}

fn wrong_offsets(name: &str) -> Error {
    invalid("its shape and dtype do not match its offsets").in_tensor(name)
}

/// Says what a file is instead, if its first bytes tell.
fn diagnosed(error: Error, start: &[u8]) -> Error {
    match diagnose(start) {
        Some(diagnosis) => invalid(diagnosis),
        None => error,
    }
}

/// Why a file that is known to be something else is not safetensors.
pub(crate) fn refusal(store: &Store<'_>) -> Error {
    match Header::read(store) {
        Err(error) => error,
        Ok(_) => invalid("it changed while being read").in_file(&store.name),
    }
}

impl Header {
    pub(crate) fn read(store: &Store<'_>) -> Result<Self> {
        RawHeader::read(store)?.check(store.len()).in_file(&store.name)
    }

    /// Reads the header of content whose length is not known. `read_start` gives up to so many of its first bytes.
    pub(crate) fn from_start(read_start: impl Fn(usize) -> Result<Vec<u8>>) -> Result<Self> {
        let start = read_start(DIAGNOSIS_LEN)?;
        let max_len = if start.len() < DIAGNOSIS_LEN { start.len() as u64 } else { u64::MAX };
        let len = header_len(&start, max_len).map_err(|error| diagnosed(error, &start))?;
        let bytes = read_start(len as usize)?;
        header_len(&bytes, bytes.len() as u64)?;
        let header = RawHeader::parse(&bytes[8..])?;
        let end = header.end();
        header.check(end)
    }

    /// Where the last tensor ends.
    pub(crate) fn end(&self) -> u64 {
        self.tensors.last().map_or(self.len, |tensor| tensor.range.end)
    }
}

impl RawHeader {
    pub(crate) fn read(store: &Store<'_>) -> Result<Self> {
        // Reading no more than this keeps to the header's own chunk.
        match header_len(&store.read_start(10)?, store.len()) {
            Ok(len) => Self::parse(&store.read(8..len)?),
            Err(error) => Err(diagnosed(error, &store.read_start(DIAGNOSIS_LEN as u64)?)),
        }
        .in_file(&store.name)
    }

    fn parse(json: &[u8]) -> Result<Self> {
        let len = 8 + json.len() as u64;
        let (listed, metadata) = match serde_json::from_slice::<Members<Metadata>>(json) {
            Ok(members) => (members.tensors, Ok(members.metadata)),
            Err(error) => match serde_json::from_slice::<Members<IgnoredAny>>(json) {
                Ok(members) => (members.tensors, Err(malformed(error))),
                Err(_) => return Err(malformed(error)),
            },
        };
        let mut tensors = Vec::with_capacity(listed.len());
        for (name, Fields { dtype, shape, data_offsets: (start, end) }) in listed {
            if start > end || len.checked_add(end).is_none() {
                return Err(wrong_offsets(&name));
            }
            tensors.push(RawTensor { name, dtype, shape, range: len + start..len + end });
        }
        tensors.sort_unstable_by(|a, b| {
            (a.range.start, a.range.end, &a.name).cmp(&(b.range.start, b.range.end, &b.name))
        });
        Ok(Self { len, tensors, metadata })
    }

    fn end(&self) -> u64 {
        self.tensors.last().map_or(self.len, |tensor| tensor.range.end)
    }

    /// Checks it as the header of a safetensors file of this length.
    pub(crate) fn check(self, file_len: u64) -> Result<Header> {
        // A tensor's own fault says more than the gap or overlap that follows from it, so it is reported first.
        let tiling = self.check_tiling(file_len);
        let metadata = self.metadata?;
        let tensors = self.tensors.into_iter().map(RawTensor::check).collect::<Result<_>>()?;
        tiling?;
        Ok(Header { len: self.len, tensors, metadata })
    }

    /// Fails unless the tensors fill the rest of a file of this length, with no gap or overlap.
    pub(crate) fn check_tiling(&self, file_len: u64) -> Result<()> {
        let mut end = self.len;
        for tensor in &self.tensors {
            if tensor.range.start < end {
                return Err(invalid("it shares bytes with another").in_tensor(&tensor.name));
            }
            if tensor.range.start > end {
                return Err(invalid("a gap precedes it").in_tensor(&tensor.name));
            }
            end = tensor.range.end;
        }
        if end > file_len {
            return Err(Error::truncated(bytes_are(end - file_len)));
        }
        if end < file_len {
            return Err(invalid(format_args!(
                "{} left over after the last tensor",
                bytes_are(file_len - end)
            )));
        }
        Ok(())
    }
}

impl RawTensor {
    /// Checks it as a tensor that is stored as it is.
    pub(crate) fn check(self) -> Result<TensorEntry> {
        let Self { name, dtype, shape, range } = self;
        let Some(dtype) = Dtype::from_name(&dtype) else {
            return Err(invalid(format_args!("dtype {dtype} is unknown to this version")).in_tensor(&name));
        };
        if dtype.byte_len(&shape) != Some(range.end - range.start) {
            return Err(wrong_offsets(&name));
        }
        Ok(TensorEntry { name, dtype, shape, storage: Storage::Content, range })
    }
}

/// Whether these bytes start as a header does, be it whole or cut short.
pub(crate) fn starts_with_header(start: &[u8]) -> bool {
    header_len(start, u64::MAX).is_ok()
}

/// The length of the header, with the eight bytes that state it.
fn header_len(start: &[u8], file_len: u64) -> Result<u64> {
    let Some((stated, json)) = start.split_first_chunk() else {
        return Err(Error::truncated(format_args!("at least {}", bytes_are(8 - start.len() as u64))));
    };
    let stated = u64::from_le_bytes(*stated);
    if stated == 0 || !matches!(json.trim_ascii_start().first(), None | Some(b'{')) {
        return Err(invalid("it does not start with a header"));
    }
    if stated > MAX_HEADER_LEN {
        return Err(Error::new(
            ErrorKind::OverLimit,
            format_args!("its header of {stated} bytes is over the limit of {MAX_HEADER_LEN}"),
        ));
    }
    if 8 + stated > file_len {
        return Err(Error::truncated(format_args!("at least {}", bytes_are(8 + stated - file_len))));
    }
    Ok(8 + stated)
}

#[derive(Deserialize)]
struct Fields {
    dtype: String,
    shape: Vec<u64>,
    data_offsets: (u64, u64),
}

/// The header's JSON object. Where a name is repeated, the last entry counts.
struct Members<M> {
    tensors: HashMap<String, Fields>,
    metadata: Option<M>,
}

impl<'de, M: Deserialize<'de>> Deserialize<'de> for Members<M> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        deserializer.deserialize_map(Self { tensors: HashMap::new(), metadata: None })
    }
}

impl<'de, M: Deserialize<'de>> Visitor<'de> for Members<M> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> std::result::Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            if name == METADATA_NAME {
                self.metadata = map.next_value()?;
            } else {
                self.tensors.insert(name, map.next_value()?);
            }
        }
        Ok(self)
    }
}
