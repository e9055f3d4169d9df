//! Loading into GPU memory. Each thread reads into one pinned slot while its other slot is copied and decoded.

use std::sync::Mutex;
use std::time::Instant;

use weightpack_cuda::rans::{self, Decoder, Slot};
use weightpack_cuda::{DeviceBuffer, DeviceSlice, Event, Gpu, Stream};
use weightpack_rans::Chunk;

use super::plan::{Batch, Item, Plan, Request, payload};
use crate::error::InFile;
use crate::format::ChunkCodec;
use crate::options::Pace;
use crate::store::Store;
use crate::workers::{self, lock};
use crate::{Isa, Options, Result, Stats, Tensor};

/// One huge page. Smaller slots spend too much of their time in the driver.
const SLOT_LEN: usize = 2 << 20;
/// More readers than this only contend for the bus.
const MOST_THREADS: usize = 16;

/// Loads tensors into one GPU's memory. It keeps its pinned buffers, which are slow to make, from one load
/// to the next: at most 64 MiB on the host and as much on the device. Threads may share it.
#[derive(Debug)]
pub struct GpuLoader {
    decoder: Decoder,
    idle: Mutex<Vec<Slot>>,
}

impl GpuLoader {
    /// Opens the CUDA device of this number.
    pub fn new(ordinal: usize) -> Result<Self> {
        Ok(Self { decoder: Decoder::new(&Gpu::open(ordinal)?)?, idle: Mutex::default() })
    }

    /// The GPU, from which buffers and streams can be made or borrowed.
    pub fn gpu(&self) -> &Gpu {
        self.decoder.gpu()
    }

    /// Loads tensors into new buffers, in the order given. They are complete when the call returns.
    pub fn load<'a>(
        &self,
        tensors: impl IntoIterator<Item = &'a Tensor>,
        options: &Options,
    ) -> Result<(Vec<DeviceBuffer>, Stats)> {
        let started = Instant::now();
        let tensors: Vec<_> = tensors.into_iter().collect();
        let lens: Vec<_> = tensors.iter().map(|tensor| tensor.byte_len()).collect();
        let buffers =
            self.gpu().allocate_many(&lens).or_else(|error| Err(error).in_file(tensors[0].file()))?;
        let requests =
            Request::for_tensors(tensors.into_iter().zip(buffers.iter().map(|buffer| buffer.slice(..))))?;
        options.progress.expect(lens.iter().sum::<usize>() as u64);
        let stats = self.run(requests, None, options)?;
        Ok((buffers, Stats { elapsed: started.elapsed(), ..stats }))
    }

    /// Loads each tensor into device memory of its size, at any alignment. Nothing is written until the work
    /// already queued on `stream` has finished, and all is written when the call returns. After an error, the
    /// targets hold nothing of use.
    pub fn load_into<'a>(
        &self,
        pairs: impl IntoIterator<Item = (&'a Tensor, DeviceSlice<'a>)>,
        stream: &Stream,
        options: &Options,
    ) -> Result<Stats> {
        let requests = Request::for_tensors(pairs)?;
        options.progress.expect(requests.iter().map(|request| request.target.len() as u64).sum());
        self.run(requests, Some(&stream.record()?), options)
    }

    pub(crate) fn run(
        &self,
        mut requests: Vec<Request<'_, DeviceSlice<'_>>>,
        after: Option<&Event>,
        options: &Options,
    ) -> Result<Stats> {
        let started = Instant::now();
        let total = Mutex::new(crate::hct::load_on_gpu(self.gpu(), &mut requests, after, options)?);
        let plan = Plan::new(requests, options, SLOT_LEN, Slot::RESERVED);
        let Pace { threads, batch_len } = plan.pace;
        workers::run(
            if batch_len == SLOT_LEN { threads.min(MOST_THREADS) } else { threads },
            plan,
            |batches| {
                self.gpu().enter(|| {
                    let mut worker = Worker::new(self, after, options.isa, batch_len);
                    for batch in batches {
                        let stats = worker.send(&batch).in_file(&batch.store.name)?;
                        lock(&total).add_bytes(&stats);
                        options.progress.advance(batch.output)?;
                    }
                    worker.flights.iter_mut().try_for_each(Flight::land)
                })?
            },
        )?;
        Ok(Stats { elapsed: started.elapsed(), ..*lock(&total) })
    }
}

/// A slot, and what is needed to report on the batch in it.
struct Flight<'a> {
    slot: Slot,
    store: &'a Store<'a>,
    /// For each coded chunk, the first byte of the source that is wanted of it.
    positions: Vec<u64>,
}

impl Flight<'_> {
    fn land(&mut self) -> Result<()> {
        match self.slot.finish().in_file(&self.store.name)?.first() {
            Some(&chunk) => {
                Err(self.store.blame(weightpack_rans::Error::BAD_STREAM.into(), self.positions[chunk]))
            }
            None => Ok(()),
        }
    }
}

struct Worker<'a> {
    loader: &'a GpuLoader,
    after: Option<&'a Event>,
    isa: Isa,
    /// Slots of any but the usual size are for a distant source. One hides the GPU's time, and none is kept.
    slot_len: usize,
    /// At most two, the older first.
    flights: Vec<Flight<'a>>,
    tasks: rans::Batch<'a>,
}

impl<'a> Worker<'a> {
    fn new(loader: &'a GpuLoader, after: Option<&'a Event>, isa: Isa, slot_len: usize) -> Self {
        Self { loader, after, isa, slot_len, flights: Vec::new(), tasks: rans::Batch::new(loader.gpu()) }
    }

    /// Makes an idle slot the last of the flights.
    fn board(&mut self, store: &'a Store<'a>) -> Result<()> {
        let is_usual = self.slot_len == SLOT_LEN;
        if self.flights.len() == if is_usual { 2 } else { 1 } {
            let oldest = &mut self.flights[0];
            oldest.land()?;
            oldest.store = store;
            oldest.positions.clear();
            self.flights.rotate_left(1);
        } else {
            let idle = lock(&self.loader.idle).pop_if(|_| is_usual);
            let slot = idle.map_or_else(|| self.loader.decoder.slot(self.slot_len), Ok)?;
            self.after.map_or(Ok(()), |event| slot.stream().wait(event))?;
            self.flights.push(Flight { slot, store, positions: Vec::new() });
        }
        self.tasks.clear();
        Ok(())
    }

    fn send(&mut self, batch: &Batch<'a, DeviceSlice<'a>>) -> Result<Stats> {
        let (store, mut stats) = (batch.store, batch.stats());
        self.board(store)?;
        let Flight { slot, positions, .. } = self.flights.last_mut().expect("one has boarded");
        let staging = slot.input()?;
        let mut read = 0;
        let mut for_cpu = Vec::new();
        for item in &batch.items {
            read = batch.read_more(staging, read..item.end)?;
            let mut add = || -> Result<()> {
                let payload = payload(store, item, staging)?;
                match item.entry.codec {
                    ChunkCodec::Stored => add_copies(&mut self.tasks, item, item.at)?,
                    ChunkCodec::Rans => {
                        let chunk = Chunk::parse(payload, item.entry.len as usize)?;
                        self.tasks.add_chunk(&chunk, item.at, item.pieces.iter().copied())?;
                        positions.push(item.position());
                    }
                    ChunkCodec::Zstd | ChunkCodec::Lz4 | ChunkCodec::Filtered => {
                        for_cpu.push((item, payload.to_vec()))
                    }
                }
                Ok(())
            };
            add().map_err(|error| store.blame(error, item.position()))?;
        }
        let mut used = batch.staged;
        for (item, payload) in for_cpu {
            let len = item.entry.len as usize;
            if used + len > self.slot_len - Slot::RESERVED {
                self.submit()?;
                self.board(store)?;
                used = 0;
            }
            let chunk = &mut self.flights.last_mut().expect("one has boarded").slot.input()?[used..][..len];
            item.entry
                .codec
                .decode(self.isa, &payload, chunk)
                .map_err(|error| store.blame(error, item.position()))?;
            add_copies(&mut self.tasks, item, used)?;
            stats.bytes_decoded_on_cpu +=
                item.pieces.iter().map(|(_, target)| target.len() as u64).sum::<u64>();
            used += len;
        }
        self.submit()?;
        Ok(stats)
    }

    fn submit(&mut self) -> Result<()> {
        Ok(self.flights.last_mut().expect("one has boarded").slot.submit(&self.tasks)?)
    }
}

/// Adds an item whose decoded bytes are at `offset` in the slot.
fn add_copies<'a>(tasks: &mut rans::Batch<'a>, item: &Item<DeviceSlice<'a>>, offset: usize) -> Result<()> {
    Ok(item.pieces.iter().try_for_each(|&(at, target)| tasks.add_copy(offset + at, target))?)
}

impl Drop for Worker<'_> {
    /// Even after an error, nothing may write to the targets once the load has returned.
    fn drop(&mut self) {
        for mut flight in self.flights.drain(..) {
            let is_sound = flight.slot.finish().is_ok();
            let mut idle = lock(&self.loader.idle);
            if is_sound && self.slot_len == SLOT_LEN && idle.len() < 2 * MOST_THREADS {
                idle.push(flight.slot);
            }
        }
    }
}
