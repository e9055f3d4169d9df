//! Choosing which of a container's headers its archive keeps a copy of, so that it opens with no request for each.

use std::cmp::Reverse;
use std::io;
use std::ops::Range;
use std::sync::Mutex;

use super::listing::Purpose;
use super::sniff::Container;
use super::store::Store;
use crate::archive::{HeaderCopies, HeaderCopy};
use crate::workers::lock;
use crate::{Result, Source};

/// Headers with less than this between them come in one reply, and so are copied together or not at all.
const MIN_GAP: u64 = 64 << 10;
/// Fewer groups of headers than this cost a few requests in any case.
pub(super) const MIN_GROUPS: usize = 8;
/// The copies take at most one part in this many of the file's length.
const SHARE: u64 = 1024;
const MAX_LEN: u64 = 16 << 20;

/// Notes what is read from a file. It never says that it is remote, so a parser reads the same wherever the file is.
struct Watched<'a> {
    file: &'a Store<'a>,
    reads: &'a Mutex<Vec<Range<u64>>>,
}

impl Source for Watched<'_> {
    fn size(&self) -> io::Result<u64> {
        Ok(self.file.len())
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        lock(self.reads).push(offset..offset + buffer.len() as u64);
        self.file.read_at(offset, buffer).map_err(io::Error::other)
    }
}

/// The ranges that a parser reads, in order and joined where they touch.
fn read_by(container: &Container, file: &Store<'_>) -> Result<Vec<Range<u64>>> {
    let reads = &Mutex::default();
    let mut watched = Store::plain(&file.name, Watched { file, reads })?;
    watched.remote_offset = file.remote_offset;
    container.list(&watched, Purpose::Loading)?;
    let mut ranges = std::mem::take(&mut *lock(reads));
    ranges.sort_by_key(|range| range.start);
    ranges.dedup_by(|next, kept| {
        let touches = next.start <= kept.end;
        if touches {
            kept.end = kept.end.max(next.end);
        }
        touches
    });
    Ok(ranges)
}

/// Those that spare the longest stretches for their size come first. The file must be plain.
pub(super) fn choose(container: &Container, file: &Store<'_>) -> Result<HeaderCopies> {
    let ranges = read_by(container, file)?;
    let groups: Vec<_> = ranges.chunk_by(|first, second| second.start - first.end < MIN_GAP).collect();
    if groups.len() < MIN_GROUPS {
        return Ok(HeaderCopies::default());
    }
    let len_of = |group: &[Range<u64>]| group.iter().map(|range| range.end - range.start).sum::<u64>();
    // The first group starts the file, and opening fetches that.
    let mut candidates = Vec::new();
    for (before, &group) in groups.iter().zip(&groups[1..]) {
        let gap = group[0].start - before[before.len() - 1].end;
        candidates.push((gap / len_of(group), group));
    }
    candidates.sort_by_key(|&(gain, _)| Reverse(gain));
    let mut room = (file.len() / SHARE).min(MAX_LEN);
    let mut chosen = Vec::new();
    for (_, group) in candidates {
        if let Some(left) = room.checked_sub(len_of(group)) {
            room = left;
            chosen.extend_from_slice(group);
        }
    }
    chosen.sort_by_key(|range| range.start);
    file.expect_reads(chosen.iter().cloned());
    let copy = |range: Range<u64>| Ok(HeaderCopy { start: range.start, bytes: file.read(range)? });
    chosen.into_iter().map(copy).collect::<Result<_>>().map(HeaderCopies)
}
