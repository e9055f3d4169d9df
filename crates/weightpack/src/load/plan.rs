//! Cutting requests into batches, each of which one thread handles with a few large reads.

use std::ops::Range;

use weightpack_cuda::DeviceSlice;

use crate::archive::{ChunkCodec, Entry, PAYLOAD_ALIGNMENT};
use crate::formats::store::Store;
use crate::options::Pace;
use crate::{Options, Result, Stats, Tensor};

/// Reading this much that is not wanted costs less than another read.
const MAX_GAP: u64 = 16 << 10;
/// A read of this size is still in the core's cache when its checksums are taken.
const CACHED_READ: usize = 512 << 10;
/// These bound a batch's bookkeeping where chunks are tiny or compress very well.
const MAX_ITEMS: usize = 1024;
const MAX_OUTPUT: usize = 8 << 20;

/// What the GPU has for decoding a batch's differences in.
pub(super) const FILTER_SCRATCH: usize = 2 << 20;
/// What a batch with filtered chunks leaves free for their side data.
const FILTER_PLAN: usize = 64 << 10;

/// Where loaded bytes go.
pub(crate) trait Target: Sized + Send {
    fn len(&self) -> usize;
    fn split(self, at: usize) -> (Self, Self);
}

impl Target for &mut [u8] {
    fn len(&self) -> usize {
        <[u8]>::len(self)
    }

    fn split(self, at: usize) -> (Self, Self) {
        self.split_at_mut(at)
    }
}

impl Target for DeviceSlice<'_> {
    fn len(&self) -> usize {
        DeviceSlice::len(*self)
    }

    fn split(self, at: usize) -> (Self, Self) {
        (self.slice(..at), self.slice(at..))
    }
}

/// A bare length, for bytes that are decoded and not kept.
impl Target for usize {
    fn len(&self) -> usize {
        *self
    }

    fn split(self, at: usize) -> (Self, Self) {
        (at, self - at)
    }
}

/// A target to fill with a store's bytes from `start` on.
pub(crate) struct Request<'a, T> {
    pub(crate) store: &'a Store<'a>,
    pub(crate) start: u64,
    pub(crate) target: T,
}

impl<'a, T: Target> Request<'a, T> {
    pub(super) fn for_tensors(pairs: impl IntoIterator<Item = (&'a Tensor, T)>) -> Result<Vec<Self>> {
        let request = |(tensor, target): (&'a Tensor, T)| {
            tensor.view().map_or(Ok(()), |view| view.check(&tensor.store))?;
            if target.len() != tensor.byte_len() {
                return Err(tensor.misuse(format_args!(
                    "it has {} bytes, and its target {}",
                    tensor.byte_len(),
                    target.len()
                )));
            }
            Ok(Self { store: &tensor.store, start: tensor.entry.range.start, target })
        };
        pairs.into_iter().map(request).collect()
    }

    /// The stores that the requests read, without repeats in a row.
    pub(super) fn stores(requests: &[Self]) -> Vec<&'a Store<'a>> {
        requests.chunk_by(|a, b| std::ptr::eq(a.store, b.store)).map(|run| run[0].store).collect()
    }
}

/// A chunk, or a piece of a plain file, and the targets of its bytes.
pub(super) struct Item<T> {
    pub(super) entry: Entry,
    /// Its payload's offset in the staging buffer.
    pub(super) at: usize,
    /// Where the payload ends there, with its padding.
    pub(super) end: usize,
    /// Each is a position in the chunk and the target of the bytes from there on.
    pub(super) pieces: Vec<(usize, T)>,
}

impl<T> Item<T> {
    /// The first byte of the source that is wanted of it.
    pub(super) fn position(&self) -> u64 {
        self.entry.start + self.pieces[0].0 as u64
    }
}

pub(super) struct Batch<'a, T> {
    pub(super) store: &'a Store<'a>,
    pub(super) items: Vec<Item<T>>,
    /// Each is an offset in the file, and the range of the staging buffer to read into from there.
    reads: Vec<(u64, Range<usize>)>,
    /// The bytes of the staging buffer in use.
    pub(super) staged: usize,
    pub(super) output: usize,
}

impl<'a, T> Batch<'a, T> {
    fn new(store: &'a Store<'a>) -> Self {
        Self { store, items: Vec::new(), reads: Vec::new(), staged: 0, output: 0 }
    }

    /// Makes room for a chunk, unless the batch is full.
    fn add(&mut self, entry: Entry, capacity: usize) -> bool {
        let len = if self.store.index.is_some() { entry.padded_len() } else { entry.len as usize };
        let joins = |(offset, range): &(u64, Range<usize>)| {
            (*offset..=offset + range.len() as u64 + MAX_GAP).contains(&entry.offset)
        };
        let joined = self.reads.last().filter(|read| joins(read));
        let at = joined.map_or(self.staged.next_multiple_of(PAYLOAD_ALIGNMENT), |(offset, range)| {
            range.start + (entry.offset - offset) as usize
        });
        let has_base = self.store.index.as_ref().is_some_and(|index| index.base.is_some());
        let crowds_filters = entry.codec == ChunkCodec::Filtered
            && !self.items.is_empty()
            && (at + len + FILTER_PLAN > capacity
                || has_base && !self.store.is_distant() && self.output + entry.len as usize > FILTER_SCRATCH);
        if crowds_filters || at + len > capacity || self.items.len() == MAX_ITEMS || self.output >= MAX_OUTPUT
        {
            return false;
        }
        if joined.is_none() {
            self.reads.push((entry.offset, at..at));
        }
        self.staged = self.staged.max(at + len);
        self.reads.last_mut().expect("one was found or added").1.end = self.staged;
        self.items.push(Item { entry, at, end: at + len, pieces: Vec::new() });
        true
    }

    /// Reads at least the staging buffer's bytes `wanted`, given that those before are read, and returns how far
    /// it got.
    pub(super) fn read_more(&self, staging: &mut [u8], wanted: Range<usize>) -> Result<usize> {
        if wanted.is_empty() {
            return Ok(wanted.start);
        }
        let end =
            if self.store.is_distant() { self.staged } else { wanted.end.max(wanted.start + CACHED_READ) };
        for (offset, range) in &self.reads {
            let share = range.start.max(wanted.start)..range.end.min(end);
            if !share.is_empty() {
                self.store.read_at(offset + (share.start - range.start) as u64, &mut staging[share])?;
            }
        }
        Ok(end)
    }

    pub(super) fn stats(&self) -> Stats {
        let bytes_in = self.reads.iter().map(|(_, range)| range.len() as u64).sum();
        Stats { bytes_in, bytes_out: self.output as u64, ..Stats::default() }
    }
}

/// An item's payload in the staging buffer, checked if it has a checksum.
pub(super) fn payload<'s, T>(store: &Store<'_>, item: &Item<T>, staging: &'s [u8]) -> Result<&'s [u8]> {
    let bytes = &staging[item.at..];
    if store.index.is_some() { item.entry.check(bytes) } else { Ok(&bytes[..item.entry.len as usize]) }
}

/// Makes batches as they are asked for, so that a plan takes no memory.
pub(super) struct Plan<'a, T> {
    /// What remains, last first.
    requests: Vec<Request<'a, T>>,
    capacity: usize,
    pub(super) pace: Pace,
    /// The bytes of all the targets.
    pub(super) output: u64,
}

impl<'a, T: Target> Plan<'a, T> {
    /// `batch_len` is the staging buffer's size for a source that is close by. It must hold the largest chunk.
    /// `reserved` bytes of the buffer are kept free.
    pub(super) fn new(
        mut requests: Vec<Request<'a, T>>,
        options: &Options,
        batch_len: usize,
        reserved: usize,
    ) -> Self {
        requests.retain(|request| request.target.len() > 0);
        requests
            .sort_by(|a, b| (b.store.name.as_os_str(), b.start).cmp(&(a.store.name.as_os_str(), a.start)));
        let output = requests.iter().map(|request| request.target.len() as u64).sum();
        let pace = options.pace(requests.iter().any(|request| request.store.is_distant()), batch_len, output);
        Self { requests, capacity: pace.batch_len - reserved, pace, output }
    }
}

impl<'a, T: Target> Iterator for Plan<'a, T> {
    type Item = Batch<'a, T>;

    fn next(&mut self) -> Option<Batch<'a, T>> {
        let mut batch = Batch::new(self.requests.last()?.store);
        while let Some(Request { store, start, target }) =
            self.requests.pop_if(|next| std::ptr::eq(next.store, batch.store))
        {
            let is_open =
                batch.items.last().is_some_and(|last| (last.entry.start..last.entry.end()).contains(&start));
            if !is_open && !batch.add(self.entry_at(store, start, target.len()), self.capacity) {
                assert!(!batch.items.is_empty(), "the staging buffer holds any one chunk");
                self.requests.push(Request { store, start, target });
                break;
            }
            let item = batch.items.last_mut().expect("one was open or added");
            let len = target.len().min((item.entry.end() - start) as usize);
            let (piece, target) = target.split(len);
            item.pieces.push(((start - item.entry.start) as usize, piece));
            batch.output += len;
            if target.len() > 0 {
                self.requests.push(Request { store, start: start + len as u64, target });
            }
        }
        Some(batch)
    }
}

impl<T: Target> Plan<'_, T> {
    /// The chunk that holds `start`. A plain file has none, so there it is as much as fits in a batch of the
    /// `wanted` bytes and of the requests that follow closely.
    fn entry_at(&self, store: &Store<'_>, start: u64, wanted: usize) -> Entry {
        if let Some(index) = &store.index {
            return index.entries[index.find(start)];
        }
        let (mut end, limit) = (start + wanted as u64, start + self.capacity as u64);
        for next in self.requests.iter().rev() {
            if !std::ptr::addr_eq(next.store, store) || end >= limit || next.start > end + MAX_GAP {
                break;
            }
            end = end.max(next.start + next.target.len() as u64);
        }
        let len = (end.min(limit) - start) as u32;
        Entry {
            codec: ChunkCodec::Stored,
            is_duplicate: false,
            start,
            len,
            offset: start,
            payload_len: len,
            checksum: 0,
        }
    }
}
