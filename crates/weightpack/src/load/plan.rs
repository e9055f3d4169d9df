//! Cutting requests into batches, each of which one thread handles with a few large reads.

use std::ops::Range;

use weightpack_cuda::rans::{Bounce, Slot};
use weightpack_cuda::sparse;

use super::route::{Request, Target};
use crate::archive::{ChunkCodec, Entry, PAYLOAD_ALIGNMENT};
use crate::formats::store::Store;
use crate::options::Parallelism;
use crate::{Options, Result, Stats};

/// Reading this much that is not wanted costs less than another read.
const MAX_GAP: u64 = 16 << 10;
/// A read of this size is still in the core's cache when its checksums are taken.
const CACHED_READ: usize = 512 << 10;
/// These bound a batch's bookkeeping where chunks are tiny or compress very well.
const MAX_ITEMS: usize = 1024;
const MAX_OUTPUT: usize = 8 << 20;

/// A thread parses all of a batch before the GPU starts on it, and eight batches of this many sparse chunks fill a GPU.
const MAX_SPARSE_ITEMS: usize = 512;

/// A GPU's staging buffer. Smaller ones spend more of their time in the driver, and larger ones gain nothing.
pub(super) const SLOT_LEN: usize = 4 << 20;
/// A smaller batch is not worth the launch that a piece takes.
const MIN_BOUNCED: usize = 128 << 10;
/// A GPU's smallest batches, at the start and the end of a load.
const MIN_GPU_OUTPUT: usize = 1 << 20;

/// What the GPU has for decoding a batch's deltas in.
pub(super) const FILTER_SCRATCH: usize = 4 << 20;
/// What a batch with filtered chunks leaves free for their side data.
const FILTER_PLAN: usize = 64 << 10;

/// The unit in which a store's content is read.
#[derive(Clone, Copy)]
pub(super) enum Span<'a> {
    Chunk(&'a Entry),
    /// A piece of a plain file, which has no checksum.
    Plain {
        start: u64,
        len: usize,
    },
}

impl Span<'_> {
    /// Its bytes in the store's content.
    pub(super) fn range(self) -> Range<u64> {
        match self {
            Self::Chunk(entry) => entry.start..entry.end(),
            Self::Plain { start, len } => start..start + len as u64,
        }
    }

    /// Its size once decoded.
    pub(super) fn len(self) -> usize {
        match self {
            Self::Chunk(entry) => entry.len as usize,
            Self::Plain { len, .. } => len,
        }
    }

    /// The bytes of the file to read for it.
    fn in_file(self) -> Range<u64> {
        match self {
            Self::Chunk(entry) => entry.offset..entry.offset + entry.padded_len() as u64,
            Self::Plain { .. } => self.range(),
        }
    }

    pub(super) fn codec(self) -> ChunkCodec {
        match self {
            Self::Chunk(entry) => entry.codec,
            Self::Plain { .. } => ChunkCodec::Stored,
        }
    }

    /// Its payload, from the bytes that were read for it. That is checked if it has a checksum.
    pub(super) fn payload(self, padded: &[u8]) -> Result<&[u8]> {
        match self {
            Self::Chunk(entry) => entry.check(padded),
            Self::Plain { .. } => Ok(padded),
        }
    }

    pub(super) fn unchecked_payload(self, padded: &[u8]) -> &[u8] {
        match self {
            Self::Chunk(entry) => &padded[..entry.payload_len as usize],
            Self::Plain { .. } => padded,
        }
    }
}

/// A span, and the targets of its bytes.
pub(super) struct Item<'a, T> {
    pub(super) span: Span<'a>,
    /// Where its payload lies in the staging buffer, with its padding.
    pub(super) staged: Range<usize>,
    /// Each is a position in the span and the target of the bytes from there on.
    pub(super) pieces: Vec<(usize, T)>,
}

impl<T> Item<'_, T> {
    /// The first byte of the content that is wanted of it.
    pub(super) fn position(&self) -> u64 {
        self.span.range().start + self.pieces[0].0 as u64
    }

    /// Its payload in the staging buffer, checked if it has a checksum.
    pub(super) fn payload<'s>(&self, staging: &'s [u8]) -> Result<&'s [u8]> {
        self.span.payload(&staging[self.staged.clone()])
    }

    /// Whether it has a kernel that takes its payload from the host.
    pub(super) fn is_lz(&self) -> bool {
        matches!(self.span.codec(), ChunkCodec::Zstd | ChunkCodec::Lz4)
    }
}

/// One read of the file into the staging buffer.
struct Read {
    offset: u64,
    staged: Range<usize>,
}

pub(super) struct Batch<'a, T> {
    pub(super) store: &'a Store<'a>,
    pub(super) items: Vec<Item<'a, T>>,
    reads: Vec<Read>,
    /// The bytes of the staging buffer in use.
    pub(super) staged: usize,
    /// The bytes of its targets.
    pub(super) output: usize,
    /// The batch is full once it has this many of those.
    most_output: usize,
    /// Of those, the bytes that a GPU changes in place by sparse chunks.
    sparse_output: usize,
    /// The room that those chunks' plans need in the staging buffer.
    sparse_plans: usize,
}

impl<'a, T> Batch<'a, T> {
    fn new(store: &'a Store<'a>, most_output: usize) -> Self {
        Self {
            store,
            items: Vec::new(),
            reads: Vec::new(),
            staged: 0,
            output: 0,
            most_output,
            sparse_output: 0,
            sparse_plans: 0,
        }
    }

    /// Makes room for a span, and returns false if the batch is full.
    fn add(&mut self, span: Span<'a>, capacity: usize, is_for_gpu: bool) -> bool {
        // One warp takes each sparse chunk, so a launch needs hundreds of them.
        let is_sparse_on_gpu = is_for_gpu && span.codec() == ChunkCodec::Sparse;
        let sparse_plans = self.sparse_plans + if is_sparse_on_gpu { sparse::Batch::PLAN_LEN } else { 0 };
        let capacity = capacity - sparse_plans.next_multiple_of(PAYLOAD_ALIGNMENT);
        let wanted = span.in_file();
        let last_read = self.reads.last().filter(|read| {
            (read.offset..=read.offset + read.staged.len() as u64 + MAX_GAP).contains(&wanted.start)
        });
        let start = match last_read {
            Some(read) => read.staged.start + (wanted.start - read.offset) as usize,
            None => self.staged.next_multiple_of(PAYLOAD_ALIGNMENT),
        };
        let end = start + (wanted.end - wanted.start) as usize;
        let is_full = end > capacity
            || self.items.len() >= if is_sparse_on_gpu { MAX_SPARSE_ITEMS } else { MAX_ITEMS }
            || self.output.saturating_sub(self.sparse_output) >= self.most_output;
        if is_full || self.crowds_filters(span, capacity - end) {
            return false;
        }
        self.sparse_plans = sparse_plans;
        self.sparse_output += if is_sparse_on_gpu { span.len() } else { 0 };
        if last_read.is_none() {
            self.reads.push(Read { offset: wanted.start, staged: start..start });
        }
        self.staged = self.staged.max(end);
        self.reads.last_mut().expect("one was found or added").staged.end = self.staged;
        self.items.push(Item { span, staged: start..end, pieces: Vec::new() });
        true
    }

    /// Whether a filtered chunk that leaves `free` bytes of the staging buffer would leave the GPU's filters too
    /// little room for their side data or their output.
    fn crowds_filters(&self, span: Span<'_>, free: usize) -> bool {
        if span.codec() != ChunkCodec::Filtered || self.items.is_empty() {
            return false;
        }
        let has_base = self.store.index.as_ref().is_some_and(|index| index.base.is_some());
        let overflows_scratch = has_base
            && !self.store.is_remote()
            && self.output.saturating_sub(self.sparse_output) + span.len() > FILTER_SCRATCH;
        free < FILTER_PLAN || overflows_scratch
    }

    /// Reads at least the staging buffer's bytes `wanted`, given that those before are read, and returns how far
    /// it got.
    pub(super) fn read_more(&self, staging: &mut [u8], wanted: Range<usize>) -> Result<usize> {
        if wanted.is_empty() {
            return Ok(wanted.start);
        }
        let end =
            if self.store.is_remote() { self.staged } else { wanted.end.max(wanted.start + CACHED_READ) };
        let end = end.min(self.staged);
        self.read_piece(wanted.start, &mut staging[wanted.start..end])?;
        Ok(end)
    }

    /// Reads what the staging buffer would have from `start` on.
    pub(super) fn read_piece(&self, start: usize, piece: &mut [u8]) -> Result<()> {
        for Read { offset, staged } in &self.reads {
            let share = staged.start.max(start)..staged.end.min(start + piece.len());
            if !share.is_empty() {
                let offset = offset + (share.start - staged.start) as u64;
                self.store.read_at(offset, &mut piece[share.start - start..share.end - start])?;
            }
        }
        Ok(())
    }

    /// Whether it can go to a GPU in pieces. A server is best asked for it all at once, and a duplicate may lead back
    /// to an earlier piece.
    pub(super) fn can_bounce(&self) -> bool {
        let fits = |item: &Item<'_, T>| match item.span {
            Span::Chunk(_) => !item.is_lz() && item.staged.len() <= Bounce::PIECE_LEN,
            Span::Plain { .. } => true,
        };
        self.staged >= MIN_BOUNCED
            && !self.store.is_remote()
            && self.items.iter().all(fits)
            && self.items.is_sorted_by_key(|item| item.staged.start)
    }

    /// The range of the staging buffer that follows `done` as a piece. It cuts no chunk of the items that are `left`.
    pub(super) fn next_piece(&self, left: &[Item<'_, T>], done: usize) -> Range<usize> {
        let start = match left[0].span {
            Span::Chunk(_) => left[0].staged.start,
            Span::Plain { .. } => return done..self.staged.min(done + Bounce::PIECE_LEN),
        };
        let ends = left.iter().map(|item| item.staged.end).take_while(|end| end - start <= Bounce::PIECE_LEN);
        start..ends.max().expect("a piece holds any one chunk")
    }

    pub(super) fn stats(&self) -> Stats {
        let bytes_in = self.reads.iter().map(|read| read.staged.len() as u64).sum();
        Stats { bytes_in, bytes_out: self.output as u64, ..Stats::default() }
    }
}

fn is_remote<T>(requests: &[Request<'_, T>]) -> bool {
    requests.iter().any(|request| request.store.is_remote())
}

/// Makes batches as they are asked for, so that a plan takes no memory.
pub(super) struct Plan<'a, T> {
    /// What remains, last first.
    requests: Vec<Request<'a, T>>,
    capacity: usize,
    is_for_gpu: bool,
    /// Whether its batches start small and end small.
    has_ramps: bool,
    /// The bytes of targets that batches have had, and that remain.
    done: usize,
    pub(super) left: usize,
    pub(super) parallelism: Parallelism,
}

impl<'a, T: Target> Plan<'a, T> {
    /// `batch_len` is the staging buffer's size for a source that is close by. It must hold the largest chunk.
    pub(super) fn new(mut requests: Vec<Request<'a, T>>, options: &Options, batch_len: usize) -> Self {
        requests.retain(|request| request.target.len() > 0);
        let is_remote = is_remote(&requests);
        Self::with(requests, |len| options.parallelism(is_remote, batch_len, len as u64))
    }

    /// No request is empty. `parallelism` is given the length of them all.
    fn with(mut requests: Vec<Request<'a, T>>, parallelism: impl FnOnce(usize) -> Parallelism) -> Self {
        requests
            .sort_by(|a, b| (b.store.name.as_os_str(), b.start).cmp(&(a.store.name.as_os_str(), a.start)));
        let left = requests.iter().map(|request| request.target.len()).sum();
        let parallelism = parallelism(left);
        Self {
            requests,
            capacity: parallelism.batch_len,
            is_for_gpu: false,
            has_ramps: false,
            done: 0,
            left,
            parallelism,
        }
    }

    /// The same for a GPU, whose staging buffers are slots. Only a remote source gets more than `most_threads`.
    pub(super) fn for_gpu(requests: Vec<Request<'a, T>>, options: &Options, most_threads: usize) -> Self {
        let mut plan = Self::new(requests, options, 2 * MIN_GPU_OUTPUT);
        if !is_remote(&plan.requests) {
            plan.parallelism.threads = plan.parallelism.threads.min(most_threads);
        }
        Self { capacity: SLOT_LEN - Slot::RESERVED, is_for_gpu: true, has_ramps: true, ..plan }
    }

    /// Full batches, for one thread in the middle of a load to a GPU.
    pub(super) fn within_gpu_load(requests: Vec<Request<'a, T>>) -> Self {
        let parallelism = Parallelism { threads: 1, batch_len: SLOT_LEN - Slot::RESERVED };
        Self { is_for_gpu: true, ..Self::with(requests, |_| parallelism) }
    }

    /// The bus is idle until the first batch has been read, and the cores are while the last one is. So a GPU's
    /// batches start small and end small, unless each is a request to a server.
    fn most_output(&self, store: &Store<'_>) -> usize {
        if !self.has_ramps || store.is_remote() {
            return MAX_OUTPUT;
        }
        (self.done.min(self.left) / self.parallelism.threads).clamp(MIN_GPU_OUTPUT, MAX_OUTPUT)
    }
}

impl<'a, T: Target> Iterator for Plan<'a, T> {
    type Item = Batch<'a, T>;

    fn next(&mut self) -> Option<Batch<'a, T>> {
        let store = self.requests.last()?.store;
        let mut batch = Batch::new(store, self.most_output(store));
        while let Some(Request { store, start, target }) =
            self.requests.pop_if(|next| std::ptr::eq(next.store, batch.store))
        {
            let is_open = batch.items.last().is_some_and(|last| last.span.range().contains(&start));
            if !is_open
                && !batch.add(self.span_at(store, start, target.len()), self.capacity, self.is_for_gpu)
            {
                assert!(!batch.items.is_empty(), "the staging buffer holds any one chunk");
                self.requests.push(Request { store, start, target });
                break;
            }
            let item = batch.items.last_mut().expect("one was open or added");
            let range = item.span.range();
            let len = target.len().min((range.end - start) as usize);
            let (piece, target) = target.split(len);
            item.pieces.push(((start - range.start) as usize, piece));
            batch.output += len;
            if target.len() > 0 {
                self.requests.push(Request { store, start: start + len as u64, target });
            }
        }
        self.done += batch.output;
        self.left -= batch.output;
        Some(batch)
    }
}

impl<'a, T: Target> Plan<'a, T> {
    /// The chunk that holds `start`. A plain file has none, so there it is as much as fits in a batch of the
    /// `wanted` bytes and of the requests that follow closely.
    fn span_at(&self, store: &'a Store<'a>, start: u64, wanted: usize) -> Span<'a> {
        if let Some(index) = &store.index {
            return Span::Chunk(&index.entries[index.find(start)]);
        }
        let limit = start + self.capacity.min(self.most_output(store)) as u64;
        let mut end = start + wanted as u64;
        for next in self.requests.iter().rev() {
            if !std::ptr::addr_eq(next.store, store) || end >= limit || next.start > end + MAX_GAP {
                break;
            }
            end = end.max(next.start + next.target.len() as u64);
        }
        Span::Plain { start, len: (end.min(limit) - start) as usize }
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    const CAPACITY: usize = 1 << 20;

    /// The reads of each batch, as ranges of the file, for requests of these ranges of a plain file.
    fn reads_for(ranges: &[Range<u64>]) -> Vec<Vec<Range<u64>>> {
        let store = Store::plain(Path::new("plain"), vec![0; 4 * CAPACITY]).unwrap();
        let request = |range: &Range<u64>| Request {
            store: &store,
            start: range.start,
            target: (range.end - range.start) as usize,
        };
        let batches =
            Vec::from_iter(Plan::new(ranges.iter().map(request).collect(), &Options::new(), CAPACITY));
        let wanted: u64 = ranges.iter().map(|range| range.end - range.start).sum();
        assert_eq!(batches.iter().map(|batch| batch.output as u64).sum::<u64>(), wanted);
        assert!(batches.iter().all(|batch| batch.staged <= CAPACITY));
        let in_file = |read: &Read| read.offset..read.offset + read.staged.len() as u64;
        batches.iter().map(|batch| batch.reads.iter().map(in_file).collect()).collect()
    }

    #[test]
    fn requests_are_sorted_and_share_a_read_across_a_short_gap_only() {
        let far = 300 + MAX_GAP + 1;
        assert_eq!(reads_for(&[far..far + 10, 200..300, 0..100, 50..60, 7..7]), [[0..300, far..far + 10]]);
    }

    #[test]
    fn a_gpu_has_small_batches_at_both_ends_and_full_ones_between() {
        const LEN: usize = 64 << 20;
        let store = Store::plain(Path::new("plain"), vec![0; LEN]).unwrap();
        let requests = vec![Request { store: &store, start: 0, target: LEN }];
        let plan = Plan::for_gpu(requests, &Options::new().threads(9), 4);
        assert_eq!(plan.parallelism.threads, 4);
        let lens = Vec::from_iter(plan.map(|batch| batch.output));
        assert_eq!(lens.iter().sum::<usize>(), LEN);
        assert!([&lens[..4], &lens[lens.len() - 3..]].concat().iter().all(|&len| len <= MIN_GPU_OUTPUT));
        assert_eq!(lens[lens.len() / 2], SLOT_LEN - Slot::RESERVED);
    }

    #[test]
    fn a_long_request_fills_whole_batches() {
        let full = CAPACITY as u64;
        let reads = reads_for(&[5..full, full..2 * full + 100]);
        assert_eq!(reads.len(), 3);
        assert_eq!(reads.concat(), [5..full + 5, full + 5..2 * full + 5, 2 * full + 5..2 * full + 100]);
    }
}
