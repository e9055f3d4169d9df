//! One thread of a load to the GPU. It reads into one pinned slot while its other slot is copied and decoded.

use weightpack_cuda::rans::{self, Slot};
use weightpack_cuda::{DeviceBuffer, DeviceSlice, Event, filter};
use weightpack_rans::Chunk;
use weightpack_rans::filter::Filtered;

use super::gpu::{MOST_THREADS, SLOT_LEN};
use super::plan::{Batch, FILTER_SCRATCH, Item, payload};
use crate::archive::{ChunkCodec, Entry};
use crate::checkpoint::base;
use crate::error::InFile;
use crate::formats::store::Store;
use crate::workers::lock;
use crate::{Error, ErrorKind, GpuLoader, Result};

/// The readers' cores limit a load, so the GPU takes the checksum of a payload of at least this length.
const SHORTEST_SENT_UNCHECKED: usize = 16 << 10;

/// What a loader keeps from one load to the next.
#[derive(Debug)]
pub(super) struct Buffers {
    slot: Slot,
    /// Where filtered chunks are decoded, once one has needed it.
    scratch: Option<DeviceBuffer>,
}

/// Buffers, and what is needed to report on the batch in them.
struct Flight<'a> {
    buffers: Buffers,
    store: &'a Store<'a>,
    /// For each coded chunk, the first byte of the source that is wanted of it.
    positions: Vec<u64>,
    /// The chunks that the GPU checks: each one's entry, its place in the slot, and its position as above.
    unchecked: Vec<(Entry, usize, u64)>,
}

impl Flight<'_> {
    fn land(&mut self) -> Result<()> {
        self.confirm_checksums().in_file(&self.store.name)?;
        let failed =
            self.buffers.slot.finish().in_file(&self.store.name)?.first().map(|&chunk| self.positions[chunk]);
        self.positions.clear();
        failed.map_or(Ok(()), |position| {
            Err(self.store.blame(weightpack_rans::Error::BAD_STREAM.into(), position))
        })
    }

    /// The GPU says only that some checksum is wrong. The slot still has the bytes to find which.
    fn confirm_checksums(&mut self) -> Result<()> {
        let (slot, unchecked) = (&mut self.buffers.slot, self.unchecked.drain(..));
        if unchecked.len() == 0 || slot.has_right_checksums()? {
            return Ok(());
        }
        for (entry, at, position) in unchecked {
            entry.check(&slot.input()?[at..]).map_err(|error| self.store.blame(error, position))?;
        }
        Err(Error::new(ErrorKind::Gpu, "a chunk was damaged on its way to the GPU"))
    }
}

pub(super) struct Worker<'a> {
    loader: &'a GpuLoader,
    after: Option<&'a Event>,
    /// Slots of any but the usual size are for a distant source. One hides the GPU's time, and none is kept.
    slot_len: usize,
    /// At most two, the older first.
    flights: Vec<Flight<'a>>,
}

/// The work of one launch, or of two where chunks are filtered.
struct Tasks<'a> {
    inner: rans::Batch<'a>,
    filters: filter::Batch,
    scratch_used: usize,
}

impl<'a> Worker<'a> {
    pub(super) fn new(loader: &'a GpuLoader, after: Option<&'a Event>, slot_len: usize) -> Self {
        Self { loader, after, slot_len, flights: Vec::new() }
    }

    /// Makes idle buffers the last of the flights.
    fn board(&mut self, store: &'a Store<'a>) -> Result<()> {
        let is_usual = self.slot_len == SLOT_LEN;
        if self.flights.len() == if is_usual { 2 } else { 1 } {
            self.flights[0].land()?;
            self.flights[0].store = store;
            self.flights.rotate_left(1);
        } else {
            let idle = lock(&self.loader.idle).pop_if(|_| is_usual);
            let buffers = match idle {
                Some(buffers) => buffers,
                None => Buffers { slot: self.loader.decoder.slot(self.slot_len)?, scratch: None },
            };
            self.after.map_or(Ok(()), |event| buffers.slot.stream().wait(event))?;
            self.flights.push(Flight { buffers, store, positions: Vec::new(), unchecked: Vec::new() });
        }
        Ok(())
    }

    pub(super) fn send(&mut self, batch: &Batch<'a, DeviceSlice<'a>>) -> Result<()> {
        self.board(batch.store)?;
        let (mut items, mut read) = (&batch.items[..], 0);
        loop {
            self.launch(batch, &mut items, &mut read)?;
            if items.is_empty() {
                return Ok(());
            }
            self.flights.last_mut().expect("one has boarded").land()?;
        }
    }

    /// Takes as many of the items as the scratch has room for, which is nearly always all. `read` is how much of the
    /// batch is in the slot.
    fn launch(
        &mut self,
        batch: &Batch<'a, DeviceSlice<'a>>,
        items: &mut &[Item<DeviceSlice<'a>>],
        read: &mut usize,
    ) -> Result<()> {
        let (store, gpu) = (batch.store, self.loader.gpu());
        let Flight { buffers: Buffers { slot, scratch }, positions, unchecked, .. } =
            self.flights.last_mut().expect("one has boarded");
        if scratch.is_none() && items.iter().any(|item| item.entry.codec == ChunkCodec::Filtered) {
            *scratch = Some(gpu.allocate(FILTER_SCRATCH)?);
        }
        let mut tasks =
            Tasks { inner: rans::Batch::new(gpu), filters: filter::Batch::default(), scratch_used: 0 };
        let (staging, mut standard) = (slot.input()?, Vec::new());
        while let Some((item, rest)) = items.split_first() {
            *read = batch.read_more(staging, *read..item.end)?;
            let Item { entry, at, .. } = *item;
            let is_plain = matches!(entry.codec, ChunkCodec::Rans | ChunkCodec::Stored);
            let added = if is_plain && store.index.is_some() && entry.padded_len() >= SHORTEST_SENT_UNCHECKED
            {
                tasks.inner.add_check(at, entry.padded_len(), entry.checksum);
                unchecked.push((entry, at, item.position()));
                // Parsing is safe on any bytes. If it fails, a wrong checksum is the better explanation.
                let added = tasks.add(store, item, &staging[at..][..entry.payload_len as usize], None);
                added.or_else(|error| payload(store, item, staging).and(Err(error)))
            } else {
                payload(store, item, staging)
                    .and_then(|payload| tasks.add(store, item, payload, scratch.as_ref()))
            };
            let Some(chunks) = added.map_err(|error| store.blame(error, item.position()))? else { break };
            positions.extend(std::iter::repeat_n(item.position(), chunks));
            standard.extend(matches!(item.entry.codec, ChunkCodec::Zstd | ChunkCodec::Lz4).then_some(item));
            *items = rest;
        }
        let with_payload = |item: &'_ Item<_>| &staging[item.at..][..item.entry.payload_len as usize];
        let standard: Vec<_> = standard.into_iter().map(|item| (item, with_payload(item))).collect();
        self.loader.standard.decode(store, &standard, self.after)?;
        if tasks.filters.is_empty() {
            return Ok(slot.submit(&tasks.inner)?);
        }
        Ok(self.loader.filters()?.submit(slot, &mut tasks.inner, &tasks.filters, batch.staged)?)
    }

    pub(super) fn finish(mut self) -> Result<()> {
        self.flights.iter_mut().try_for_each(Flight::land)
    }
}

impl<'a> Tasks<'a> {
    /// Returns the number of coded chunks that the item has, or `None` if the scratch is full.
    fn add(
        &mut self,
        store: &Store<'_>,
        item: &Item<DeviceSlice<'a>>,
        payload: &[u8],
        scratch: Option<&'a DeviceBuffer>,
    ) -> Result<Option<usize>> {
        let (len, mut pieces) = (item.entry.len as usize, item.pieces.iter().copied());
        Ok(Some(match item.entry.codec {
            ChunkCodec::Zstd | ChunkCodec::Lz4 => 0,
            ChunkCodec::Stored => {
                pieces.try_for_each(|(at, to)| self.inner.add_copy(item.at + at, to)).map(|()| 0)?
            }
            ChunkCodec::Rans => {
                self.inner.add_chunk(&Chunk::parse(payload, len)?, item.at, pieces).map(|()| 1)?
            }
            ChunkCodec::Filtered => {
                let chunk = Filtered::parse(payload, len)?;
                chunk.expect_base(base::needs(store, item.entry.start..item.entry.end()).next().is_some())?;
                let place = match filter::Batch::in_place(&chunk, &item.pieces) {
                    Some(target) => target,
                    None if self.scratch_used + len > FILTER_SCRATCH => return Ok(None),
                    None => {
                        let free = scratch.expect("filtered items get one").slice(self.scratch_used..);
                        self.scratch_used += len.next_multiple_of(16);
                        free.slice(..len)
                    }
                };
                self.filters.add(&mut self.inner, (&chunk, item.at), place, &item.pieces)?;
                chunk.inner().len()
            }
        }))
    }
}

impl Drop for Worker<'_> {
    /// Even after an error, nothing may write to the targets once the load has returned.
    fn drop(&mut self) {
        for Flight { mut buffers, .. } in self.flights.drain(..) {
            let is_sound = buffers.slot.finish().is_ok();
            let mut idle = lock(&self.loader.idle);
            if is_sound && self.slot_len == SLOT_LEN && idle.len() < 2 * MOST_THREADS {
                idle.push(buffers);
            }
        }
    }
}
