//! The V3 envelope: a count, then checksummed fragments.

use std::ops::Range;

use super::bytes::{self, Reader};
use crate::error::{Result, ensure, error};
use crate::parallel;

/// A fragment's index, flags, checksum and payload length.
pub(super) const RECORD_LEN: usize = 16;

const WHAT: &str = "HCT stream";

/// What the first bytes of a stream say.
pub(super) struct Head<'a> {
    pub(super) fragments: usize,
    pub(super) first: Record,
    /// As much of the first payload as is at hand.
    pub(super) payload: &'a [u8],
}

pub(super) struct Record {
    pub(super) index: usize,
    pub(super) flags: usize,
    pub(super) checksum: u64,
    pub(super) len: usize,
}

impl Record {
    fn read(reader: &mut Reader<'_>) -> Result<Self> {
        Ok(Self { index: reader.u16()?, flags: reader.u16()?, checksum: reader.u64()?, len: reader.u32()? })
    }
}

impl<'a> Head<'a> {
    /// Enough bytes for the fixed fields of any first payload.
    pub(super) const LEN: usize = 2 + RECORD_LEN + 24;

    pub(super) fn parse(start: &'a [u8]) -> Result<Self> {
        let mut reader = Reader::new(start, WHAT);
        let fragments = reader.u16()?;
        let first = Record::read(&mut reader)?;
        let payload = &reader.rest()[..first.len.min(reader.rest().len())];
        Ok(Self { fragments, first, payload })
    }
}

/// Returns where the fragments' payloads lie, or only the first `limit`, once `verify` has passed each one's
/// number, bytes and checksum.
pub(super) fn payloads(
    stream: &[u8],
    limit: Option<usize>,
    verify: impl Fn(usize, &[u8], u64) -> Result<()> + Sync,
) -> Result<Vec<Range<usize>>> {
    let Fragments { fragments, end } = Fragments::find(stream, limit)?;
    let verified = parallel::scan(fragments.into_iter().enumerate(), stream.len(), |(number, fragment)| {
        fragment
            .and_then(|(payload, checksum)| {
                verify(number, &stream[payload.clone()], checksum).map(|()| payload)
            })
            .map_err(|error| error.within(format_args!("fragment {number}")))
    });
    let payloads = verified.into_iter().collect::<Result<_>>()?;
    end.map(|()| payloads)
}

/// A stream's fragments, unverified.
pub(super) struct Fragments {
    /// Each one's payload and checksum, up to the first that is cut short.
    pub(super) fragments: Vec<Result<(Range<usize>, u64)>>,
    /// Whether the stream ends where it should.
    pub(super) end: Result<()>,
}

impl Fragments {
    pub(super) fn find(stream: &[u8], limit: Option<usize>) -> Result<Self> {
        let mut reader = Reader::new(stream, WHAT);
        let count = reader.u16()?;
        ensure!(count > 0, Corrupt, "the HCT stream has no fragments");
        let wanted = limit.map_or(count, |limit| limit.min(count));
        let mut fragments = Vec::new();
        while fragments.len() < wanted && fragments.last().is_none_or(Result::is_ok) {
            let record = Record::read(&mut reader);
            fragments.push(record.and_then(|record| Ok((reader.range(record.len)?, record.checksum))));
        }
        let end = match reader.rest().len() {
            left @ 1.. if wanted == count => {
                Err(error!(Corrupt, "{left} bytes follow the last of {count} fragments"))
            }
            _ => Ok(()),
        };
        Ok(Self { fragments, end })
    }
}

/// Appends a fragment whose payload is `parts`, joined.
pub(super) fn write_fragment(stream: &mut Vec<u8>, index: u16, parts: &[&[u8]]) -> Result<()> {
    let len: usize = parts.iter().map(|part| part.len()).sum();
    let stored_len = u32::try_from(len)
        .map_err(|_| error!(TooLarge, "fragment {index} would be over 4 GiB: use more fragments"))?;
    stream.extend(index.to_le_bytes());
    stream.extend([0; 10]);
    stream.extend(stored_len.to_le_bytes());
    let start = stream.len();
    parts.iter().for_each(|part| stream.extend_from_slice(part));
    let checksum = bytes::checksum(&stream[start..]);
    stream[start - 12..start - 4].copy_from_slice(&checksum.to_le_bytes());
    Ok(())
}
