//! One thread of a load to the GPU. It reads into a pinned slot, which is then copied and decoded. With two slots,
//! it fills one while the GPU has the other.

use weightpack_cuda::rans::{self, Slot};
use weightpack_cuda::{DeviceBuffer, DeviceSlice, Event, Stream, filter, sparse};
use weightpack_rans::Chunk;
use weightpack_rans::filter::Filtered;
use weightpack_rans::sparse::Changes;

use super::lz::LzChunk;
use super::plan::{Batch, FILTER_SCRATCH, Item, SLOT_LEN, Span};
use crate::archive::{ChunkCodec, Entry};
use crate::checkpoint::base::base_refs;
use crate::error::InFile;
use crate::formats::store::Store;
use crate::workers::lock;
use crate::{Error, ErrorKind, GpuLoader, Result};

/// The readers' cores limit a load, so the GPU takes the checksum of a payload of at least this length.
const MIN_LEN_CHECKED_ON_GPU: usize = 16 << 10;

fn is_checked_on_gpu(entry: &Entry) -> bool {
    matches!(entry.codec, ChunkCodec::Rans | ChunkCodec::Stored | ChunkCodec::Filtered)
        && entry.padded_len() >= MIN_LEN_CHECKED_ON_GPU
}

/// What a loader keeps from one load to the next.
#[derive(Debug)]
pub(super) struct Buffers {
    slot: Slot,
    /// Where filtered chunks are decoded, once one has needed it.
    scratch: Option<DeviceBuffer>,
}

impl Buffers {
    pub(super) fn new(decoder: &rans::Decoder) -> Result<Self> {
        Ok(Self { slot: decoder.slot(SLOT_LEN)?, scratch: None })
    }
}

/// A chunk whose checksum the GPU takes.
struct Unchecked<'a> {
    entry: &'a Entry,
    /// Its payload's offset in the slot.
    at: usize,
    /// The first byte of the source that is wanted of it.
    position: u64,
}

/// A slot in use, and what is needed to report on the batch in it.
struct InFlight<'a> {
    buffers: Buffers,
    store: &'a Store<'a>,
    /// For each coded chunk, the first byte of the source that is wanted of it.
    positions: Vec<u64>,
    unchecked: Vec<Unchecked<'a>>,
}

impl InFlight<'_> {
    /// Waits for the GPU to finish the batch, and fails if it found a chunk damaged.
    fn wait_and_check(&mut self) -> Result<()> {
        self.confirm_checksums().in_file(&self.store.name)?;
        if let Some(&failed) = self.buffers.slot.finish().in_file(&self.store.name)?.first() {
            return Err(self
                .store
                .name_tensor_at(weightpack_rans::Error::BAD_STREAM.into(), self.positions[failed]));
        }
        self.positions.clear();
        Ok(())
    }

    /// The GPU says only that some checksum is wrong. The slot still has the bytes to find which.
    fn confirm_checksums(&mut self) -> Result<()> {
        let slot = &mut self.buffers.slot;
        let unchecked = self.unchecked.drain(..);
        if unchecked.len() == 0 || slot.has_right_checksums()? {
            return Ok(());
        }
        for Unchecked { entry, at, position } in unchecked {
            entry.check(&slot.input()?[at..]).map_err(|error| self.store.name_tensor_at(error, position))?;
        }
        Err(Error::new(ErrorKind::Gpu, "a chunk was damaged on its way to the GPU"))
    }
}

pub(super) struct Worker<'a> {
    loader: &'a GpuLoader,
    after: Option<&'a Event>,
    most_slots: usize,
    /// The older first.
    in_flight: Vec<InFlight<'a>>,
}

/// The work of one launch, and of one more each for filtered and for sparse chunks.
struct Tasks<'a> {
    inner: rans::Batch<'a>,
    filters: filter::Batch,
    sparse: sparse::Batch<'a>,
    scratch_used: usize,
}

impl<'a> Worker<'a> {
    pub(super) fn new(loader: &'a GpuLoader, after: Option<&'a Event>, most_slots: usize) -> Self {
        Self { loader, after, most_slots, in_flight: Vec::new() }
    }

    /// Makes the last of `in_flight` a slot that is free to fill: a new one, or the oldest once the GPU is done with it.
    fn acquire_slot(&mut self, store: &'a Store<'a>) -> Result<()> {
        if self.in_flight.len() == self.most_slots {
            self.in_flight[0].wait_and_check()?;
            self.in_flight[0].store = store;
            self.in_flight.rotate_left(1);
        } else {
            let idle = lock(&self.loader.idle).pop();
            let buffers = idle.map_or_else(|| Buffers::new(&self.loader.decoder), Ok)?;
            if let Some(event) = self.after {
                buffers.slot.stream().wait(event)?;
            }
            self.in_flight.push(InFlight { buffers, store, positions: Vec::new(), unchecked: Vec::new() });
        }
        Ok(())
    }

    pub(super) fn send(&mut self, batch: &Batch<'a, DeviceSlice<'a>>) -> Result<()> {
        self.acquire_slot(batch.store)?;
        self.fill_slot(batch)
    }

    /// Sends a batch that the GPU starts on only after this thread's earlier ones, and after what `first` queues.
    pub(super) fn send_after(
        &mut self,
        batch: &Batch<'a, DeviceSlice<'a>>,
        first: impl FnOnce(&Stream) -> Result<()>,
    ) -> Result<()> {
        self.acquire_slot(batch.store)?;
        let (own, earlier) = self.in_flight.split_last().expect("a slot was acquired");
        let stream = own.buffers.slot.stream();
        for other in earlier {
            stream.wait(&other.buffers.slot.stream().record()?)?;
        }
        first(stream)?;
        self.fill_slot(batch)
    }

    fn fill_slot(&mut self, batch: &Batch<'a, DeviceSlice<'a>>) -> Result<()> {
        let mut items = &batch.items[..];
        let mut read = 0;
        loop {
            self.launch(batch, &mut items, &mut read)?;
            if items.is_empty() {
                return Ok(());
            }
            self.in_flight.last_mut().expect("a slot was acquired").wait_and_check()?;
        }
    }

    /// Takes as many of the items as the scratch has room for, which is nearly always all. `read` is how much of the
    /// batch is in the slot.
    fn launch(
        &mut self,
        batch: &Batch<'a, DeviceSlice<'a>>,
        items: &mut &[Item<'a, DeviceSlice<'a>>],
        read: &mut usize,
    ) -> Result<()> {
        let store = batch.store;
        let gpu = self.loader.gpu();
        let InFlight { buffers: Buffers { slot, scratch }, positions, unchecked, .. } =
            self.in_flight.last_mut().expect("a slot was acquired");
        if scratch.is_none() && items.iter().any(|item| item.span.codec() == ChunkCodec::Filtered) {
            *scratch = Some(gpu.allocate(FILTER_SCRATCH)?);
        }
        let mut tasks = Tasks {
            inner: rans::Batch::new(gpu),
            filters: filter::Batch::default(),
            sparse: sparse::Batch::new(gpu),
            scratch_used: 0,
        };
        let staging = slot.input()?;
        let mut lz_items = Vec::new();
        while let Some((item, rest)) = items.split_first() {
            *read = batch.read_more(staging, *read..item.staged.end)?;
            let added = match item.span {
                Span::Chunk(entry) if is_checked_on_gpu(entry) => {
                    tasks.inner.add_check(item.staged.start, entry.padded_len(), entry.checksum);
                    unchecked.push(Unchecked { entry, at: item.staged.start, position: item.position() });
                    // Parsing is safe on any bytes. If it fails, a wrong checksum is the better explanation.
                    let added = tasks.add(store, item, item.unchecked_payload(staging), scratch.as_ref());
                    added.map_err(|error| item.payload(staging).err().unwrap_or(error))
                }
                _ => item
                    .payload(staging)
                    .and_then(|payload| tasks.add(store, item, payload, scratch.as_ref())),
            };
            let Some(chunks) = added.map_err(|error| store.name_tensor_at(error, item.position()))? else {
                break;
            };
            positions.extend(std::iter::repeat_n(item.position(), chunks));
            if matches!(item.span.codec(), ChunkCodec::Zstd | ChunkCodec::Lz4) {
                lz_items.push(item);
            }
            *items = rest;
        }
        let lz_chunks =
            lz_items.into_iter().map(|item| LzChunk { item, payload: item.unchecked_payload(staging) });
        self.loader.lz.decode(store, &lz_chunks.collect::<Vec<_>>(), self.after)?;
        tasks.submit(self.loader, slot, batch.staged)
    }

    pub(super) fn finish(mut self) -> Result<()> {
        self.in_flight.iter_mut().try_for_each(InFlight::wait_and_check)
    }
}

impl<'a> Tasks<'a> {
    /// Queues the work. The payloads take the first `used` bytes of the slot.
    fn submit(mut self, loader: &GpuLoader, slot: &mut Slot, mut used: usize) -> Result<()> {
        let mut changes = None;
        if !self.sparse.is_empty() {
            let staged = loader.sparse()?.stage(&self.sparse, slot, &mut self.inner, used)?;
            used = changes.insert(staged).used();
        }
        if self.filters.is_empty() {
            slot.submit(&self.inner)?;
        } else {
            loader.filters()?.submit(slot, &mut self.inner, &self.filters, used)?;
        }
        Ok(changes.map_or(Ok(()), |changes| changes.apply(slot))?)
    }

    /// Returns the number of coded chunks that the item has, or `None` if the scratch is full.
    fn add(
        &mut self,
        store: &Store<'_>,
        item: &Item<'a, DeviceSlice<'a>>,
        payload: &[u8],
        scratch: Option<&'a DeviceBuffer>,
    ) -> Result<Option<usize>> {
        let len = item.span.len();
        let at = item.staged.start;
        Ok(Some(match item.span.codec() {
            // These have kernels of their own.
            ChunkCodec::Zstd | ChunkCodec::Lz4 => 0,
            ChunkCodec::Sparse => {
                let changes = Changes::parse(payload, len)?;
                // Each target is the whole chunk, and holds its base: `gpu_base` has seen to both.
                for &(offset, target) in &item.pieces {
                    assert!(offset == 0 && target.len() == len, "a sparse chunk is applied whole");
                    self.sparse.add(&changes, at, target)?;
                }
                0
            }
            ChunkCodec::Stored => {
                for &(offset, target) in &item.pieces {
                    self.inner.add_copy(at + offset, target)?;
                }
                0
            }
            ChunkCodec::Rans => {
                self.inner.add_chunk(&Chunk::parse(payload, len)?, at, item.pieces.iter().copied())?;
                1
            }
            ChunkCodec::Filtered => {
                let chunk = Filtered::parse(payload, len)?;
                chunk.expect_base(base_refs(store, item.span.range()).next().is_some())?;
                let place = match filter::Batch::in_place(&chunk, &item.pieces) {
                    Some(target) => target,
                    None if self.scratch_used + len > FILTER_SCRATCH => return Ok(None),
                    None => {
                        let free = scratch.expect("filtered items get one").slice(self.scratch_used..);
                        self.scratch_used += len.next_multiple_of(16);
                        free.slice(..len)
                    }
                };
                self.filters.add(&mut self.inner, (&chunk, at), place, &item.pieces)?;
                chunk.inner().len()
            }
        }))
    }
}

impl Drop for Worker<'_> {
    /// Even after an error, nothing may write to the targets once the load has returned.
    fn drop(&mut self) {
        for InFlight { mut buffers, .. } in self.in_flight.drain(..) {
            if buffers.slot.finish().is_ok() {
                self.loader.keep(buffers);
            }
        }
    }
}
