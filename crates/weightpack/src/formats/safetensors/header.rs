//! Parsing and checking a header. It accepts what the safetensors library accepts.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::ops::Range;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::recognise;
use crate::error::{InFile, bytes_are};
use crate::formats::store::Store;
use crate::{Dtype, Error, ErrorKind, Result};

/// The format's own limit.
pub(crate) const MAX_HEADER_LEN: u64 = 100_000_000;

#[derive(Debug)]
pub(crate) struct TensorEntry {
    pub(crate) name: String,
    pub(crate) dtype: Dtype,
    pub(crate) shape: Vec<u64>,
    /// Its bytes, counted from the start of the file.
    pub(crate) range: Range<u64>,
}

/// A valid header. Its tensors tile the rest of the file, in order.
#[derive(Debug)]
pub(crate) struct Header {
    pub(crate) len: u64,
    pub(crate) tensors: Vec<TensorEntry>,
    pub(crate) metadata: Option<BTreeMap<String, String>>,
}

fn invalid(cause: impl fmt::Display) -> Error {
    Error::new(ErrorKind::WrongFormat, format_args!("not a valid safetensors file: {cause}"))
}

impl Header {
    pub(crate) fn read(store: &Store<'_>) -> Result<Self> {
        // Reading no more than this keeps to the header's own chunk.
        let len = header_len(&store.read(0..store.len().min(10))?, store.len());
        let len =
            len.or_else(|error| Err(recognise(&store.read(0..store.len().min(256))?).map_or(error, invalid)));
        let len = len.in_file(&store.name)?;
        let header = Self::parse(&store.read(8..len)?).in_file(&store.name)?;
        header.check_len(store.len()).in_file(&store.name)?;
        Ok(header)
    }

    /// Reads the header of content whose length is not known. `start` gives up to so many of its first bytes.
    pub(crate) fn from_start(start: impl Fn(usize) -> Result<Vec<u8>>) -> Result<Self> {
        const GLANCE: usize = 256;
        let glance = start(GLANCE)?;
        let most = if glance.len() < GLANCE { glance.len() as u64 } else { u64::MAX };
        let len = header_len(&glance, most).map_err(|error| recognise(&glance).map_or(error, invalid))?;
        let bytes = start(len as usize)?;
        header_len(&bytes, bytes.len() as u64).and_then(|_| Self::parse(&bytes[8..]))
    }

    /// Where the last tensor ends.
    pub(crate) fn end(&self) -> u64 {
        self.tensors.last().map_or(self.len, |tensor| tensor.range.end)
    }

    fn parse(json: &[u8]) -> Result<Self> {
        let len = 8 + json.len() as u64;
        let Listing { tensors, metadata } = serde_json::from_slice(json)
            .map_err(|error| invalid(format_args!("its header is malformed: {error}")))?;
        let mut tensors: Vec<_> =
            tensors.into_iter().map(|(name, listed)| listed.check(name, len)).collect::<Result<_>>()?;
        tensors.sort_unstable_by(|a, b| {
            (a.range.start, a.range.end, &a.name).cmp(&(b.range.start, b.range.end, &b.name))
        });
        let mut end = len;
        for tensor in &tensors {
            if tensor.range.start != end {
                let fault = if tensor.range.start < end {
                    "it shares bytes with another"
                } else {
                    "a gap precedes it"
                };
                return Err(invalid(fault).in_tensor(&tensor.name));
            }
            end = tensor.range.end;
        }
        Ok(Self { len, tensors, metadata })
    }

    fn check_len(&self, file_len: u64) -> Result<()> {
        let end = self.end();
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

/// The length of the header, with the eight bytes that state it.
fn header_len(start: &[u8], file_len: u64) -> Result<u64> {
    let Some((stated, json)) = start.split_first_chunk() else {
        return Err(Error::truncated(format_args!("at least {}", bytes_are(8 - file_len))));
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
struct Listed {
    dtype: String,
    shape: Vec<u64>,
    data_offsets: (u64, u64),
}

impl Listed {
    fn check(self, name: String, header_len: u64) -> Result<TensorEntry> {
        let Self { dtype, shape, data_offsets: (start, end) } = self;
        let Some(dtype) = Dtype::from_name(&dtype) else {
            return Err(invalid(format_args!("dtype {dtype} is unknown to this version")).in_tensor(&name));
        };
        let fits = start <= end && dtype.byte_len(&shape) == Some(end - start);
        match header_len.checked_add(end) {
            Some(end) if fits => Ok(TensorEntry { name, dtype, shape, range: header_len + start..end }),
            _ => Err(invalid("its shape and dtype do not match its offsets").in_tensor(&name)),
        }
    }
}

/// The header's object. Where a name is repeated, the last entry counts.
#[derive(Default)]
struct Listing {
    tensors: HashMap<String, Listed>,
    metadata: Option<BTreeMap<String, String>>,
}

impl<'de> Deserialize<'de> for Listing {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Listing {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> std::result::Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            if name == "__metadata__" {
                self.metadata = map.next_value()?;
            } else {
                self.tensors.insert(name, map.next_value()?);
            }
        }
        Ok(self)
    }
}
