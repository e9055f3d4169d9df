//! Few requests for a parser whose headers lie between the tensors, as in `.npz`, ONNX and tar files.
//!
//! While the headers are close together, one reply is read on and the tensors in it are dropped. What the parser was
//! given is kept, since some go over the file twice.

use std::cell::RefCell;
use std::collections::BTreeMap;

use bytes::{Buf, Bytes};

use super::ranges::Ranges;
use super::reply::Body;
use super::retry::Attempt;
use crate::Result;

/// To pass over more than this takes longer than a new request. It is also what a load asks for at a time.
const MAX_GAP: u64 = 4 << 20;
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
    if CURRENT.with_borrow(Option::is_some) {
        return parse();
    }
    let _restore = Restore(CURRENT.replace(Some(Scan::default())));
    parse()
}

/// Fills the buffer, or gives `None` if this thread is not running a parser.
pub(super) fn read(file: &Ranges, offset: u64, buffer: &mut [u8]) -> Option<Result<()>> {
    CURRENT.with_borrow_mut(|scan| {
        let scan = scan.as_mut()?;
        if scan.file != file.number {
            *scan = Scan { file: file.number, ..Scan::default() };
        }
        Some(scan.read(file, offset, buffer))
    })
}

#[derive(Default)]
struct Scan {
    /// The [`Ranges::number`] of the file that the rest is about.
    file: u64,
    /// By their offsets.
    pieces: BTreeMap<u64, Vec<u8>>,
    kept: usize,
    /// Where the last piece ended, and how many in a row have begun shortly after the one before.
    end: u64,
    steps: u32,
    stream: Option<Stream>,
}

/// A reply with all the rest of the file.
struct Stream {
    body: Body,
    /// Bytes that have arrived and are not used yet, and where they are in the file.
    unused: Bytes,
    position: u64,
}

impl Scan {
    fn read(&mut self, file: &Ranges, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        while !buffer.is_empty() {
            let earlier = self.pieces.range(..=offset).next_back();
            match earlier.and_then(|(start, piece)| piece.get((offset - start) as usize..)) {
                None | Some([]) => self.fetch(file, offset, buffer.len())?,
                Some(known) => {
                    let len = known.len().min(buffer.len());
                    buffer[..len].copy_from_slice(&known[..len]);
                    (offset, buffer) = (offset + len as u64, &mut buffer[len..]);
                }
            }
        }
        Ok(())
    }

    fn fetch(&mut self, file: &Ranges, offset: u64, len: usize) -> Result<()> {
        let is_short_step = (self.end..=self.end + MAX_GAP).contains(&offset);
        self.steps = if is_short_step { self.steps.saturating_add(1) } else { 0 };
        let is_streamed = self.steps >= MIN_STEPS;
        let len = len.max(if is_streamed { STREAMED_LEN } else { REQUESTED_LEN });
        let mut piece = vec![0; len.min((file.size - offset) as usize)];
        // A request of its own has the retries, and reports any error that lasts.
        if !is_streamed || self.read_on(file, offset, &mut piece).is_err() {
            self.stream = None;
            file.request(offset, &mut piece)?;
        }
        if self.kept > MAX_KEPT {
            (self.pieces, self.kept) = (BTreeMap::new(), 0);
        }
        self.end = offset + piece.len() as u64;
        self.kept += piece.len();
        self.pieces.insert(offset, piece);
        Ok(())
    }

    fn read_on(&mut self, file: &Ranges, offset: u64, piece: &mut [u8]) -> Attempt<()> {
        let stream = match &mut self.stream {
            Some(stream) => stream,
            None => {
                let body = file.body(offset..file.size)?;
                self.stream.insert(Stream { body, unused: Bytes::new(), position: offset })
            }
        };
        let end = offset + piece.len() as u64;
        while stream.position < end {
            if stream.unused.is_empty() {
                let ended = || super::reply::bad_reply("the server sent a shorter range");
                stream.unused = stream.body.next(file.client())?.ok_or_else(ended)?;
            }
            let stop = if stream.position < offset { offset } else { end };
            let len = stream.unused.len().min((stop - stream.position) as usize);
            if let Some(at) = stream.position.checked_sub(offset) {
                piece[at as usize..][..len].copy_from_slice(&stream.unused[..len]);
            }
            stream.unused.advance(len);
            stream.position += len as u64;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;
    use std::sync::Arc;

    use futures_util::stream;
    use weightpack_testkit::samples::Rng;

    use super::*;
    use crate::Source;
    use crate::io::remote::client::Client;
    use crate::io::remote::reply::{Endpoint, Reply, Version};
    use crate::io::remote::retry::Timeouts;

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
                let (ranges, bytes) = &files[file];
                let mut found = vec![0; rng.below(10_000).min(bytes.len() - position)];
                ranges.read_at(position as u64, &mut found).unwrap();
                assert!(found == bytes[position..][..found.len()], "at {position}");
            }
        });
    }
}
