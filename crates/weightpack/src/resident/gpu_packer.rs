//! Compressing tensors that are in GPU memory.

use std::sync::Mutex;

use weightpack_cuda::rans::{EncodeSlot, Encoder, Form, Run};
use weightpack_cuda::{DeviceSlice, Gpu, PinnedBuffer, Stream};

use super::packed::{self, CHUNK_LEN, Packed, RUN_LEN};
use crate::workers::lock;
use crate::{Isa, Options, Result};

const MOST_THREADS: usize = 16;

/// Compresses on one GPU, so that only payloads cross the bus. Until it is dropped it keeps up to 32 MiB of pinned
/// memory and 96 MiB on the device.
#[derive(Debug)]
pub struct GpuPacker {
    encoder: Encoder,
    idle: Mutex<Vec<Worker>>,
}

#[derive(Debug)]
struct Worker {
    slot: EncodeSlot,
    host: PinnedBuffer,
    decoded: Vec<u8>,
}

impl GpuPacker {
    /// Loads the kernel.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        Ok(Self { encoder: Encoder::new(gpu)?, idle: Mutex::default() })
    }

    /// Compresses values of `width` bytes each, once the work queued on `stream` has finished. The CPU takes the
    /// chunks that the kernel declines.
    pub fn pack(
        &self,
        source: DeviceSlice<'_>,
        width: usize,
        stream: &Stream,
        options: &Options,
    ) -> Result<Packed> {
        packed::check_width(source.len(), width)?;
        stream.synchronize()?;
        let threads = packed::threads(options, source.len()).min(MOST_THREADS);
        Packed::build(parts(source, RUN_LEN), threads, |part| {
            let idle = lock(&self.idle).pop();
            let mut worker = idle.map_or_else(|| self.worker(), Ok)?;
            let run = self.encoder.gpu().enter(|| worker.encode(part, width, options.isa))??;
            lock(&self.idle).push(worker);
            options.progress.advance(part.len())?;
            Ok(run)
        })
    }

    fn worker(&self) -> Result<Worker> {
        let slot = self.encoder.slot(RUN_LEN / CHUNK_LEN, RUN_LEN)?;
        Ok(Worker { slot, host: self.encoder.gpu().allocate_pinned(RUN_LEN)?, decoded: vec![0; CHUNK_LEN] })
    }
}

fn parts(whole: DeviceSlice<'_>, len: usize) -> impl Iterator<Item = DeviceSlice<'_>> {
    (0..whole.len()).step_by(len).map(move |start| whole.slice(start..whole.len().min(start + len)))
}

impl Worker {
    fn encode(&mut self, source: DeviceSlice<'_>, width: usize, isa: Isa) -> Result<Run> {
        self.slot.submit(parts(source, CHUNK_LEN).map(|chunk| (chunk, width)))?;
        let mut fetched = Vec::new();
        for (chunk, payload) in parts(source, CHUNK_LEN).zip(self.slot.finish()?) {
            let payload = payload.filter(|payload| payload.bytes.len() < chunk.len());
            let bytes = payload.map_or(chunk, |payload| payload.bytes);
            self.host.receive(fetched.len() * CHUNK_LEN, bytes)?;
            fetched.push((bytes.len(), chunk.len(), payload.map(|payload| payload.witness)));
        }
        let mut run = Run::default();
        run.bytes.reserve_exact(fetched.iter().map(|(len, ..)| len.next_multiple_of(32)).sum());
        for (place, (fetched_len, len, witness)) in self.host.bytes()?.chunks(CHUNK_LEN).zip(fetched) {
            let (bytes, decoded) = (&place[..fetched_len], &mut self.decoded[..len]);
            match witness {
                None => packed::encode(&mut run, &mut weightpack_rans::Encoder::new(isa), bytes, width, isa)?,
                Some(witness)
                    if packed::decode(isa, Form::Coded, bytes, decoded).is_ok()
                        && witness.confirms(decoded) =>
                {
                    packed::append(&mut run, Form::Coded, bytes, len);
                }
                Some(_) => return Err(packed::mismatch()),
            }
        }
        Ok(run)
    }
}
