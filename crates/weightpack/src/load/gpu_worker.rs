//! One thread of a load to the GPU. It reads a batch into a slot, where that is then decoded. With two slots, it fills
//! one while the GPU has the other.

use weightpack_cuda::rans::{self, Bounce, Slot};
use weightpack_cuda::{DeviceBuffer, DeviceSlice, Event, Stream};

use super::gpu_tasks::{Chunks, Tasks};
use super::lz::LzChunk;
use super::plan::{Batch, FILTER_SCRATCH, Item, SLOT_LEN};
use crate::archive::ChunkCodec;
use crate::error::InFile;
use crate::formats::store::Store;
use crate::workers::lock;
use crate::{GpuLoader, Result};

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

/// A slot in use, and what is needed to report on the batch in it.
struct InFlight<'a> {
    buffers: Buffers,
    store: &'a Store<'a>,
    chunks: Chunks<'a>,
}

impl InFlight<'_> {
    /// Waits for the GPU to finish the batch, and fails if it found a chunk damaged.
    fn wait_and_check(&mut self) -> Result<()> {
        self.chunks.wait_and_check(self.store, &mut self.buffers.slot).in_file(&self.store.name)
    }
}

/// Queues work that a batch's decoding must wait for.
type First<'a> = &'a dyn Fn(&Stream) -> Result<()>;

pub(super) struct Worker<'a> {
    loader: &'a GpuLoader,
    after: Option<&'a Event>,
    most_slots: usize,
    /// Taken when a batch first needs it.
    bounce: Option<Bounce>,
    /// The older first.
    in_flight: Vec<InFlight<'a>>,
}

impl<'a> Worker<'a> {
    pub(super) fn new(loader: &'a GpuLoader, after: Option<&'a Event>, most_slots: usize) -> Self {
        Self { loader, after, most_slots, bounce: None, in_flight: Vec::new() }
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
            self.in_flight.push(InFlight { buffers, store, chunks: Chunks::default() });
        }
        Ok(())
    }

    pub(super) fn send(&mut self, batch: &Batch<'a, DeviceSlice<'a>>) -> Result<()> {
        self.fill_slot(batch, None)
    }

    /// Sends a batch that the GPU decodes only after this thread's earlier ones, and after what `first` queues.
    pub(super) fn send_after(&mut self, batch: &Batch<'a, DeviceSlice<'a>>, first: First<'_>) -> Result<()> {
        self.fill_slot(batch, Some(first))
    }

    fn fill_slot(&mut self, batch: &Batch<'a, DeviceSlice<'a>>, mut first: Option<First<'_>>) -> Result<()> {
        self.acquire_slot(batch.store)?;
        let mut items = &batch.items[..];
        let mut read = 0;
        loop {
            self.launch(batch, &mut items, &mut read, first.take())?;
            if items.is_empty() {
                return Ok(());
            }
            self.in_flight.last_mut().expect("a slot was acquired").wait_and_check()?;
        }
    }

    /// Takes as many of the items as the scratch has room for, which is nearly always all. `read` is how much of the
    /// batch is in the slot's pinned memory.
    fn launch(
        &mut self,
        batch: &Batch<'a, DeviceSlice<'a>>,
        items: &mut &[Item<'a, DeviceSlice<'a>>],
        read: &mut usize,
        first: Option<First<'_>>,
    ) -> Result<()> {
        let loader = self.loader;
        let (InFlight { buffers: Buffers { slot, scratch }, chunks, .. }, earlier) =
            self.in_flight.split_last_mut().expect("a slot was acquired");
        if scratch.is_none() && items.iter().any(|item| item.span.codec() == ChunkCodec::Filtered) {
            *scratch = Some(loader.gpu().allocate(FILTER_SCRATCH)?);
        }
        let mut tasks = Tasks::new(loader.gpu(), batch.store, scratch.as_ref());
        let mut add = |item, padded: &[u8]| tasks.add(item, padded, chunks);
        let used = if batch.can_bounce() {
            let bounce = match &mut self.bounce {
                Some(bounce) => bounce,
                none => none.insert(loader.take_bounce()?),
            };
            send_in_pieces(batch, items, slot, bounce, add)?
        } else {
            let staging = slot.input(0..batch.staged)?;
            let mut lz_items = Vec::new();
            while let Some((item, rest)) = items.split_first() {
                *read = batch.read_more(staging, *read..item.staged.end)?;
                if !add(item, &staging[item.staged.clone()])? {
                    break;
                }
                lz_items.extend(item.is_lz().then_some(item));
                *items = rest;
            }
            let payload = |item: &Item<'_, _>| item.span.unchecked_payload(&staging[item.staged.clone()]);
            let lz_chunks = lz_items.into_iter().map(|item| LzChunk { item, payload: payload(item) });
            loader.lz.decode(batch.store, &lz_chunks.collect::<Vec<_>>(), self.after)?;
            batch.staged
        };
        // This comes after the pieces, since the thread can refill none that waits.
        if let Some(first) = first {
            earlier.iter().try_for_each(|other| slot.follow(&other.buffers.slot))?;
            first(slot.stream())?;
        }
        tasks.submit(loader, slot, used)
    }

    pub(super) fn finish(mut self) -> Result<()> {
        self.in_flight.iter_mut().try_for_each(InFlight::wait_and_check)
    }
}

/// Sends items until `add` refuses one, and returns how much of the slot's input that has used.
fn send_in_pieces<'a, 'b, T>(
    batch: &Batch<'a, T>,
    items: &mut &'b [Item<'a, T>],
    slot: &mut Slot,
    bounce: &mut Bounce,
    mut add: impl FnMut(&'b Item<'a, T>, &[u8]) -> Result<bool>,
) -> Result<usize> {
    let (mut used, mut has_room) = (0, true);
    while has_room && !items.is_empty() {
        let range = batch.next_piece(items, used);
        let piece = &mut bounce.piece()?[..range.len()];
        batch.read_piece(range.start, piece)?;
        while let Some((item, rest)) = items.split_first()
            && item.staged.end <= range.end
        {
            // A plain span may begin in an earlier piece. The host has no use for its bytes.
            let start = item.staged.start.saturating_sub(range.start);
            has_room = add(item, &piece[start..item.staged.end.saturating_sub(range.start)])?;
            if !has_room {
                break;
            }
            *items = rest;
        }
        used = used.max(range.end);
        slot.send_piece(bounce, range)?;
    }
    Ok(used)
}

impl Drop for Worker<'_> {
    /// Even after an error, nothing may write to the targets once the load has returned.
    fn drop(&mut self) {
        for InFlight { mut buffers, .. } in self.in_flight.drain(..) {
            if buffers.slot.finish().is_ok() {
                self.loader.keep(buffers);
            }
        }
        if let Some(bounce) = self.bounce.take() {
            self.loader.keep_bounce(bounce);
        }
    }
}
