//! Encoding a tensor into runs that stay on its GPU. Only the start of each payload crosses the bus.

use std::ops::Range;
use std::sync::Arc;

use weightpack_rans::Chunk;
use weightpack_rans::layout::ALIGNMENT;

use super::runs::{ChunkRef, DeviceRun, Form};
use crate::rans::{Decoder, EncodeSlot, Encoder, Launch, Plan, SourceChecksum};
use crate::{DeviceBuffer, DeviceSlice, Gpu, Result};

/// More than the header, the table and the directory of any payload that the encode kernel writes.
const HEAD_LEN: usize = 1024;
/// More than the tables and tasks that copy or decode one such payload.
const PLAN_LEN: usize = 8 << 10;

/// The kernels and the memory for encoding one batch of chunks at a time.
#[derive(Debug)]
pub struct RunEncoder {
    decoder: Decoder,
    slot: EncodeSlot,
    chunk_len: usize,
    /// For the heads of a batch's payloads, and then for what those decode to.
    scratch: DeviceBuffer,
    plan: DeviceBuffer,
    failed: DeviceBuffer,
}

/// Consecutive chunks of a batch.
#[derive(Debug)]
pub struct Stretch {
    /// Where they are in the batch.
    pub source: Range<usize>,
    /// Their payloads, unless the GPU could not shrink them or did not confirm them.
    pub run: Option<DeviceRun>,
}

/// One chunk that the kernel has encoded.
struct Encoded {
    source: Range<usize>,
    source_checksum: SourceChecksum,
    /// Where its payload is in the slot, and where it goes in the batch's own memory.
    address: u64,
    payload: Range<usize>,
    /// Decodes it from offset 0 to address 0.
    plan: Plan,
}

impl RunEncoder {
    /// Loads the kernels, and allocates for batches of up to this many chunks of this length.
    ///
    /// # Panics
    ///
    /// Unless the length is a multiple of 1 KiB.
    pub fn new(gpu: &Gpu, chunks: usize, chunk_len: usize) -> Result<Self> {
        assert!(chunk_len > 0 && chunk_len.is_multiple_of(HEAD_LEN), "a chunk must have room for a head");
        Ok(Self {
            decoder: Decoder::new(gpu)?,
            slot: Encoder::new(gpu)?.slot(chunks, chunks * chunk_len)?,
            chunk_len,
            scratch: gpu.allocate(chunks * chunk_len)?,
            plan: gpu.allocate(chunks * PLAN_LEN)?,
            failed: gpu.allocate(chunks)?,
        })
    }

    /// Encodes values of `width` bytes each, which no queued work may still write, and waits. Each payload is decoded
    /// once and checked against a sum over its source.
    ///
    /// # Panics
    ///
    /// If the batch is longer than the encoder was made for.
    pub fn encode(&mut self, source: DeviceSlice<'_>, width: usize) -> Result<Vec<Stretch>> {
        let mut chunks = self.encode_into_slot(source, width)?;
        let len = chunks.last().map_or(0, |chunk| chunk.payload.end.next_multiple_of(ALIGNMENT));
        let memory = Arc::new(self.decoder.gpu().allocate(len)?);
        let heads = self.gather(&chunks, &memory)?;
        let mut outline = vec![0; self.chunk_len];
        let mut heads = heads.chunks(HEAD_LEN);
        chunks.retain_mut(|chunk| {
            outline[..HEAD_LEN].copy_from_slice(heads.next().expect("each chunk has a head"));
            let Ok(parsed) = Chunk::outline(&outline[..chunk.payload.len()], chunk.source.len()) else {
                return false;
            };
            chunk.plan.add_chunk(&parsed, 0, [(0, 0, chunk.source.len())].into_iter());
            true
        });
        let chunks = self.confirmed(chunks, &memory, width)?;
        Ok(stretches(&chunks, &memory, source.len()))
    }

    /// Leaves out the chunks that do not shrink.
    fn encode_into_slot(&mut self, source: DeviceSlice<'_>, width: usize) -> Result<Vec<Encoded>> {
        let starts = (0..source.len()).step_by(self.chunk_len);
        let ranges: Vec<_> = starts.map(|start| start..source.len().min(start + self.chunk_len)).collect();
        self.slot.submit(ranges.iter().map(|range| (source.slice(range.clone()), width)))?;
        let mut chunks = Vec::new();
        let mut end = 0usize;
        for (source, payload) in ranges.into_iter().zip(self.slot.finish()?) {
            if let Some(payload) = payload
                && payload.bytes.len() < source.len()
            {
                let start = end.next_multiple_of(ALIGNMENT);
                end = start + payload.bytes.len();
                chunks.push(Encoded {
                    source,
                    source_checksum: payload.source_checksum,
                    address: payload.bytes.address(),
                    payload: start..end,
                    plan: Plan::default(),
                });
            }
        }
        Ok(chunks)
    }

    /// Moves the payloads from the slot to their own memory, and returns their heads.
    fn gather(&self, chunks: &[Encoded], memory: &DeviceBuffer) -> Result<Vec<u8>> {
        let Some(first) = chunks.first() else { return Ok(Vec::new()) };
        let mut plan = Plan::default();
        for (number, chunk) in chunks.iter().enumerate() {
            let (offset, len) = ((chunk.address - first.address) as usize, chunk.payload.len());
            plan.add_copy(offset, memory.address() + chunk.payload.start as u64, len);
            plan.add_copy(offset, self.scratch.address() + (number * HEAD_LEN) as u64, len.min(HEAD_LEN));
        }
        // SAFETY: the payloads are in the slot in order, and the memory and the scratch have room for the copies.
        unsafe { self.run(&plan, first.address) }?;
        self.scratch.slice(..chunks.len() * HEAD_LEN).to_vec()
    }

    /// The chunks that decode to bytes with their source's checksum. The encode kernel takes that again.
    fn confirmed(
        &mut self,
        chunks: Vec<Encoded>,
        memory: &DeviceBuffer,
        width: usize,
    ) -> Result<Vec<Encoded>> {
        if chunks.is_empty() {
            return Ok(chunks);
        }
        let mut plan = Plan::default();
        for chunk in &chunks {
            plan.append(&chunk.plan, chunk.payload.start, self.scratch.address() + chunk.source.start as u64);
        }
        // SAFETY: each payload has been parsed within its place, and the scratch is as long as any batch.
        let failed = unsafe { self.run(&plan, memory.address()) }?;
        self.slot.submit(chunks.iter().map(|chunk| (self.scratch.slice(chunk.source.clone()), width)))?;
        let mut confirmed = Vec::new();
        for ((chunk, again), failed) in chunks.into_iter().zip(self.slot.finish()?).zip(failed) {
            if failed == 0 && again.is_some_and(|again| again.source_checksum == chunk.source_checksum) {
                confirmed.push(chunk);
            }
        }
        Ok(confirmed)
    }

    /// Runs the decode kernel, waits, and returns its flag for each chunk.
    ///
    /// # Safety
    ///
    /// The plan's input must be at `input`, and its targets must be memory that may be written.
    unsafe fn run(&self, plan: &Plan, input: u64) -> Result<Vec<u8>> {
        let stream = self.decoder.gpu().default_stream();
        let bytes = plan.bytes().concat();
        self.plan.slice(..bytes.len()).write(&bytes)?;
        stream.fill(self.failed.slice(..), 0)?;
        let launch = Launch {
            input,
            tables: self.plan.address(),
            tasks: self.plan.address() + plan.bytes()[0].len() as u64,
            count: plan.tasks.len() as u32,
            failed: self.failed.address(),
            origin: 0,
        };
        // SAFETY: the caller's duty, and reading the flags waits for the kernel.
        unsafe { self.decoder.launch(&stream, &launch) }?;
        self.failed.to_vec()
    }
}

/// Joins neighbouring chunks into runs. What lies between those is left without one.
fn stretches(chunks: &[Encoded], memory: &Arc<DeviceBuffer>, len: usize) -> Vec<Stretch> {
    let mut stretches = Vec::new();
    let mut end = 0;
    for neighbours in chunks.chunk_by(|chunk, next| chunk.source.end == next.source.start) {
        let (first, last) = (&neighbours[0], &neighbours[neighbours.len() - 1]);
        if end < first.source.start {
            stretches.push(Stretch { source: end..first.source.start, run: None });
        }
        let range = first.payload.start..last.payload.end;
        let mut run = DeviceRun { memory: memory.clone(), range, chunks: Vec::new(), plan: Plan::default() };
        for chunk in neighbours {
            let payload = chunk.payload.start - first.payload.start..chunk.payload.end - first.payload.start;
            run.plan.append(&chunk.plan, payload.start, (chunk.source.start - first.source.start) as u64);
            run.chunks.push(ChunkRef { form: Form::Coded, payload, len: chunk.source.len() });
        }
        end = last.source.end;
        stretches.push(Stretch { source: first.source.start..end, run: Some(run) });
    }
    if end < len {
        stretches.push(Stretch { source: end..len, run: None });
    }
    stretches
}
