//! The filter for quantised blocks, which sets their scales apart from their values.

use std::ops::Range;

use crate::Error;
use crate::chunk::Cursor;

/// Records of one length, each with its scales in one place. All the scales come first, and then all the rest.
#[derive(Clone, Debug)]
pub struct Records {
    /// The bytes in a record.
    pub len: usize,
    /// Which of them are scales.
    pub scales: Range<usize>,
}

impl Records {
    pub(super) fn fits(&self, len: usize) -> bool {
        !self.scales.is_empty()
            && self.scales.len() < self.len
            && self.scales.end <= self.len
            && self.len <= u16::MAX.into()
            && len.is_multiple_of(self.len)
    }

    /// How many of `len` bytes are scales.
    pub fn scale_bytes(&self, len: usize) -> usize {
        len / self.len * self.scales.len()
    }

    pub(super) fn write(&self, out: &mut Vec<u8>) {
        out.extend(
            [self.len, self.scales.start, self.scales.end].map(|n| (n as u16).to_le_bytes()).as_flattened(),
        );
    }

    pub(super) fn read(cursor: &mut Cursor<'_>, len: usize) -> Result<Self, Error> {
        let mut field = || cursor.array().map(|bytes| usize::from(u16::from_le_bytes(bytes)));
        Some(Self { len: field()?, scales: field()?..field()? })
            .filter(|records| records.fits(len))
            .ok_or(Error::Corrupt("the records do not fit the chunk"))
    }

    /// Calls `copy` with the place of each run of bytes in the chunk, and its start in the filtered bytes.
    #[inline(always)]
    fn for_each_run(&self, len: usize, mut copy: impl FnMut(Range<usize>, usize)) {
        #[inline(always)]
        fn walk(record: usize, scales: Range<usize>, len: usize, copy: &mut impl FnMut(Range<usize>, usize)) {
            let (count, others) = (len / record, record - scales.len());
            for index in 0..count {
                let (at, rest) = (index * record, count * scales.len() + index * others);
                copy(at..at + scales.start, rest);
                copy(at + scales.start..at + scales.end, index * scales.len());
                copy(at + scales.end..at + record, rest + scales.start);
            }
        }
        // With the lengths known, the copies of the short records are single moves.
        match (self.len, self.scales.start, self.scales.end) {
            (18, 0, 2) => walk(18, 0..2, len, &mut copy),
            (34, 0, 2) => walk(34, 0..2, len, &mut copy),
            _ => walk(self.len, self.scales.clone(), len, &mut copy),
        }
    }

    pub(super) fn apply(&self, data: &[u8], out: &mut [u8]) {
        self.for_each_run(
            data.len(),
            #[inline(always)]
            |run, at| out[at..][..run.len()].copy_from_slice(&data[run]),
        );
    }

    pub(super) fn undo(&self, data: &mut [u8]) {
        let filtered = data.to_vec();
        self.for_each_run(
            data.len(),
            #[inline(always)]
            |run, at| data[run.clone()].copy_from_slice(&filtered[at..][..run.len()]),
        );
    }
}
