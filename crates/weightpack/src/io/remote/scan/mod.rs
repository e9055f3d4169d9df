//! Few requests for a parser whose headers lie between the tensors, as in `.npz`, ONNX and tar files.
//!
//! Headers whose places are known, or follow a pattern, are fetched together. Otherwise, while they are close to each
//! other, one reply is read on and the tensors in it are dropped. What the parser was given is kept, since some go over
//! the file twice.

mod allowance;
mod gather;
mod stops;
mod stream;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use self::allowance::Allowance;
use self::stops::Stops;
use self::stream::Stream;
use super::ranges::Ranges;
use crate::Result;

/// To pass over more than this takes longer than a new request. It is also what a load asks for at a time.
const MAX_GAP: u64 = 4 << 20;
/// Ranges with less than this between them are asked for as one.
const JOINED_GAP: u64 = 4 << 10;
/// The most that is fetched ahead at a time.
const MAX_AHEAD: u64 = 16 << 20;
/// After this many short steps in a row, more are expected.
const MIN_STEPS: u32 = 3;
/// What is taken at a header, from a request of its own and from the long reply.
const REQUESTED_LEN: usize = 32 << 10;
const STREAMED_LEN: usize = 4 << 10;
const MAX_KEPT: usize = 32 << 20;

thread_local! {
    /// `Some` within [`scanning`].
    static CURRENT: RefCell<Option<Scan>> = const { RefCell::new(None) };
}

/// Puts back the thread's earlier scan.
struct Restore(Option<Scan>);

impl Drop for Restore {
    fn drop(&mut self) {
        CURRENT.set(self.0.take());
    }
}

/// Runs a parser. A [`Source`](crate::Source) is not told what its reads are for, and learns that from here.
pub(crate) fn scanning<T>(parse: impl FnOnce() -> T) -> T {
    run(Allowance::default(), parse)
}

/// The same for one that opens the file, and so has only a few requests.
pub(crate) fn opening<T>(name: &Path, parse: impl FnOnce() -> T) -> T {
    run(Allowance::for_opening(name), parse)
}

fn run<T>(allowance: Allowance, parse: impl FnOnce() -> T) -> T {
    if CURRENT.with_borrow(Option::is_some) {
        return parse();
    }
    let _restore = Restore(CURRENT.replace(Some(Scan { allowance, ..Scan::default() })));
    parse()
}

/// Says that the parser will read these ranges of its file. The first read that misses in one fetches those after it too.
pub(crate) fn expect_reads(ranges: impl Iterator<Item = Range<u64>>) {
    CURRENT.with_borrow_mut(|scan| {
        if let Some(scan) = scan {
            scan.expect(ranges);
        }
    });
}

/// Fills the buffer, or gives `None` if this thread is not running a parser.
pub(super) fn read(file: &Ranges, offset: u64, buffer: &mut [u8]) -> Option<Result<()>> {
    CURRENT.with_borrow_mut(|scan| {
        let scan = scan.as_mut()?;
        if scan.file.replace(file.number).is_some_and(|earlier| earlier != file.number) {
            let allowance = std::mem::take(&mut scan.allowance);
            *scan = Scan { file: Some(file.number), allowance, ..Scan::default() };
        }
        Some(scan.read(file, offset, buffer))
    })
}

#[derive(Default)]
struct Scan {
    /// The [`Ranges::number`] of the file that the rest is about, once one has been read.
    file: Option<u64>,
    /// By their offsets.
    pieces: BTreeMap<u64, Vec<u8>>,
    kept: usize,
    /// The end of each range that is expected and has not been fetched, by its start.
    expected: BTreeMap<u64, u64>,
    stops: Stops,
    /// Where the last piece ended, and how many in a row have begun shortly after the one before.
    end: u64,
    steps: u32,
    stream: Stream,
    allowance: Allowance,
}

/// Bytes of the file.
pub(super) struct Piece {
    pub(super) start: u64,
    pub(super) bytes: Vec<u8>,
}

impl Scan {
    fn expect(&mut self, ranges: impl Iterator<Item = Range<u64>>) {
        for range in ranges {
            let end = self.expected.entry(range.start).or_default();
            *end = range.end.max(*end);
        }
    }

    /// The bytes from this one on that one piece has.
    fn known(&self, offset: u64) -> &[u8] {
        let earlier = self.pieces.range(..=offset).next_back();
        earlier.and_then(|(start, piece)| piece.get((offset - start) as usize..)).unwrap_or_default()
    }

    fn read(&mut self, file: &Ranges, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        let jump = self.stops.note(offset..offset + buffer.len() as u64);
        if jump > MAX_GAP && self.known(offset).is_empty() && self.expected_at(offset).is_none() {
            self.expect(self.stops.guess().into_iter());
        }
        while !buffer.is_empty() {
            if let Some(copy) = file.copy() {
                return Ok(copy.read_at(offset, buffer)?);
            }
            let known = self.known(offset);
            let len = known.len().min(buffer.len());
            if len > 0 {
                buffer[..len].copy_from_slice(&known[..len]);
                (offset, buffer) = (offset + len as u64, &mut buffer[len..]);
            } else if let Some(start) = self.expected_at(offset) {
                self.fetch_expected(file, start)?;
            } else {
                self.fetch(file, offset, buffer.len())?;
            }
        }
        Ok(())
    }

    /// The start of the expected range that has this byte.
    fn expected_at(&self, offset: u64) -> Option<u64> {
        let (&start, &end) = self.expected.range(..=offset).next_back()?;
        (offset < end).then_some(start)
    }

    /// Fetches the expected ranges from the one that starts here.
    fn fetch_expected(&mut self, file: &Ranges, first: u64) -> Result<()> {
        let mut ranges = Vec::<Range<u64>>::new();
        let mut total = 0;
        while total < MAX_AHEAD
            && let Some((&start, &end)) = self.expected.range(first..).next()
        {
            self.expected.remove(&start);
            let end = end.min(file.size);
            if start + self.known(start).len() as u64 >= end {
                continue;
            }
            match ranges.last_mut() {
                Some(last) if start <= last.end + JOINED_GAP => {
                    total += end.saturating_sub(last.end);
                    last.end = last.end.max(end);
                }
                _ => {
                    total += end - start;
                    ranges.push(start..end);
                }
            }
        }
        let pieces = gather::fetch(file, &ranges, &mut self.allowance)?;
        self.keep(pieces);
        Ok(())
    }

    fn fetch(&mut self, file: &Ranges, offset: u64, len: usize) -> Result<()> {
        let is_short_step = (self.end..=self.end + MAX_GAP).contains(&offset);
        self.steps = if is_short_step { self.steps.saturating_add(1) } else { 0 };
        let is_streamed = self.steps >= MIN_STEPS;
        let needs_request = !(is_streamed && self.stream.is_open());
        if needs_request && !self.allowance.grants(file, 1)? {
            return Ok(());
        }
        let len = len.max(if is_streamed { STREAMED_LEN } else { REQUESTED_LEN });
        let mut bytes = vec![0; len.min((file.size - offset) as usize)];
        if is_streamed {
            self.stream.read(file, offset..file.size, &mut bytes)?;
        } else {
            self.stream = Stream::default();
            file.request(offset, &mut bytes)?;
        }
        self.end = offset + bytes.len() as u64;
        self.keep(vec![Piece { start: offset, bytes }]);
        Ok(())
    }

    fn keep(&mut self, pieces: Vec<Piece>) {
        if self.kept > MAX_KEPT {
            (self.pieces, self.kept) = (BTreeMap::new(), 0);
        }
        for Piece { start, bytes } in pieces {
            // A shorter piece within the new one would hide the rest of that.
            let end = start + bytes.len() as u64;
            while let Some((&at, piece)) = self.pieces.range(start..end).next()
                && at + piece.len() as u64 <= end
            {
                self.pieces.remove(&at);
            }
            self.kept += bytes.len();
            self.pieces.insert(start, bytes);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use bytes::Bytes;
    use futures_util::stream;
    use weightpack_testkit::samples::Rng;

    use super::*;
    use crate::Source;
    use crate::io::remote::client::Client;
    use crate::io::remote::reply::{Body, Endpoint, Reply, Version};
    use crate::io::remote::retry::{Attempt, Timeouts};

    const VERSION: Version = Version { size: Some(1 << 20), entity_tag: None, modified: None };

    /// It sends pieces of odd lengths, and ends long ranges early.
    struct InMemory(Bytes, Arc<Client>);

    impl Endpoint for InMemory {
        fn client(&self) -> &Client {
            &self.1
        }

        fn get(&self, range: Option<Range<u64>>) -> Attempt<Reply> {
            let Range { start, end } = range.unwrap();
            let end = end.min(start + 200_001);
            let bytes = &self.0[start as usize..end as usize];
            let pieces: Vec<_> = bytes.chunks(7001).map(|piece| Ok(self.0.slice_ref(piece))).collect();
            let body = Body::new(stream::iter(pieces), Some(end - start));
            Ok(Reply { range: Some(start..end), version: VERSION, date: None, body })
        }
    }

    #[test]
    fn any_walk_over_two_files_reads_their_own_bytes() {
        let (client, mut rng) = (Client::new(Timeouts::default()).unwrap(), Rng(1));
        let files = [(); 2].map(|()| {
            let bytes = Bytes::from_iter((0..1 << 20).map(|_| rng.below(256) as u8));
            (
                Ranges::new(Arc::new(InMemory(bytes.clone(), client.clone())), VERSION, 1 << 20, Vec::new()),
                bytes,
            )
        });
        scanning(|| {
            let (mut file, mut position) = (0, 0);
            for _ in 0..5000 {
                file ^= usize::from(rng.below(40) == 0);
                position = if rng.below(30) == 0 {
                    rng.below(1 << 20)
                } else {
                    (position + rng.below(40_000)) % (1 << 20)
                };
                if rng.below(20) == 0 {
                    let starts = [position, rng.below(2 << 20), rng.below(1 << 20)].map(|start| start as u64);
                    expect_reads(starts.into_iter().map(|start| start..start + rng.below(20_000) as u64));
                }
                let (ranges, bytes) = &files[file];
                let mut found = vec![0; rng.below(10_000).min(bytes.len() - position)];
                ranges.read_at(position as u64, &mut found).unwrap();
                assert!(found == bytes[position..][..found.len()], "at {position}");
            }
        });
    }
}
