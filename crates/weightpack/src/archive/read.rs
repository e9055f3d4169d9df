//! Reading a range of an archive's source on one thread. Headers are read so; weights go through the loaders.

use std::ops::Range;

use weightpack_rans::Isa;

use super::{Entry, Index};
use crate::Result;

/// The chunks within each stretch of the source of this length share one read of the file.
const READ_LEN: u64 = 4 << 20;

impl Index {
    /// Checks and decodes a range of the source. `read_at` fills a buffer from an offset in the archive's file.
    /// It fails if any of the range is a delta from a base.
    pub(crate) fn read(
        &self,
        range: Range<u64>,
        read_at: impl Fn(u64, &mut [u8]) -> Result<()>,
    ) -> Result<Vec<u8>> {
        if let Some(base) = &self.base
            && !base.within(&range).is_empty()
        {
            return Err(base.missing());
        }
        let isa = Isa::best();
        let mut bytes = vec![0; (range.end - range.start) as usize];
        let mut payloads = Vec::new();
        for run in self.covering(&range).chunk_by(share_a_read) {
            payloads.resize(run.iter().map(Entry::padded_len).sum(), 0);
            read_at(run[0].offset, &mut payloads)?;
            for entry in run {
                let payload = entry.check(&payloads[(entry.offset - run[0].offset) as usize..])?;
                let start = entry.start.max(range.start);
                let end = entry.end().min(range.end);
                let wanted = &mut bytes[(start - range.start) as usize..(end - range.start) as usize];
                if wanted.len() == entry.len as usize {
                    entry.codec.decode(isa, payload, wanted)?;
                } else {
                    let mut chunk = vec![0; entry.len as usize];
                    entry.codec.decode(isa, payload, &mut chunk)?;
                    wanted.copy_from_slice(&chunk[(start - entry.start) as usize..][..wanted.len()]);
                }
            }
        }
        Ok(bytes)
    }
}

/// A duplicate's payload lies elsewhere in the file, so neighbours in the source need not be neighbours there.
fn share_a_read(first: &Entry, second: &Entry) -> bool {
    first.offset + first.padded_len() as u64 == second.offset
        && first.start / READ_LEN == second.start / READ_LEN
}
