//! The `head` section: copies of the headers that a container has between its tensors.

use std::ops::Range;

use super::fields::Fields;
use crate::{Error, Result};

pub(super) const HEADERS_TAG: [u8; 4] = *b"head";

/// Some bytes of the source.
#[derive(Clone, Debug)]
pub(crate) struct HeaderCopy {
    pub(crate) start: u64,
    pub(crate) bytes: Vec<u8>,
}

impl HeaderCopy {
    fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }
}

/// In rising order, and not overlapping.
#[derive(Clone, Debug, Default)]
pub(crate) struct HeaderCopies(pub(crate) Vec<HeaderCopy>);

impl HeaderCopies {
    pub(super) fn read(mut fields: Fields<'_>, source_len: u64) -> Result<Self> {
        let mut copies = Vec::<HeaderCopy>::new();
        while !fields.is_empty() {
            let start = fields.u64()?;
            let len = fields.u32()?;
            let allowed = copies.last().map_or(0, HeaderCopy::end)..source_len;
            if len == 0 || !allowed.contains(&start) || start + u64::from(len) > source_len {
                return Err(Error::corrupt("a header that its index has copied is out of place"));
            }
            copies.push(HeaderCopy { start, bytes: fields.bytes(len as usize)?.to_vec() });
        }
        Ok(Self(copies))
    }

    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let mut section = Vec::new();
        for HeaderCopy { start, bytes } in &self.0 {
            section.extend(start.to_le_bytes());
            section.extend((bytes.len() as u32).to_le_bytes());
            section.extend(bytes);
        }
        section
    }

    fn first_ending_after(&self, position: u64) -> Option<&HeaderCopy> {
        self.0.get(self.0.partition_point(|copy| copy.end() <= position))
    }

    /// The first end of a copy that is past this byte.
    pub(crate) fn next_end(&self, position: u64) -> Option<u64> {
        self.first_ending_after(position).map(HeaderCopy::end)
    }

    /// These bytes of the source, if one copy has them all.
    pub(crate) fn get(&self, range: &Range<u64>) -> Option<&[u8]> {
        let copy = self.first_ending_after(range.start)?;
        copy.bytes.get(range.start.checked_sub(copy.start)? as usize..(range.end - copy.start) as usize)
    }
}
