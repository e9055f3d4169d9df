//! Compressing tensors that are in GPU memory.

use std::sync::Mutex;

use weightpack_cuda::bundle::{ChunkRun, Run, RunEncoder};
use weightpack_cuda::rans::Encoder;
use weightpack_cuda::{DeviceSlice, Gpu, Stream};

use super::packed::{self, CHUNK_LEN, Packed, RUN_LEN};
use crate::pack::{ChunkEncoder, GpuEncoder};
use crate::workers::lock;
use crate::{Isa, Options, Result};

const MAX_THREADS: usize = 16;
/// The chunks that are encoded at once when their payloads stay on the GPU: about one for each multiprocessor.
const BATCH_CHUNKS: usize = 128;

/// Compresses on one GPU, so that at most the payloads cross the bus. Until it is dropped it keeps up to 32 MiB of
/// pinned memory and 96 MiB on the device, and 113 MiB more there for [`pack_on_gpu`](Self::pack_on_gpu).
#[derive(Debug)]
pub struct GpuPacker {
    encoder: Encoder,
    idle: Mutex<Vec<Worker>>,
    /// Made for the first tensor whose payloads stay on the GPU.
    run_encoder: Mutex<Option<RunEncoder>>,
}

#[derive(Debug)]
struct Worker {
    gpu: GpuEncoder,
    decoded: Vec<u8>,
}

impl GpuPacker {
    /// Loads the kernel.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        Ok(Self { encoder: Encoder::new(gpu)?, idle: Mutex::default(), run_encoder: Mutex::default() })
    }

    /// Compresses values of `width` bytes each, once the work queued on `stream` has finished. The CPU takes the
    /// chunks that the kernel declines. The result is a vector, as from [`Packed::from_bytes`].
    pub fn pack(
        &self,
        source: DeviceSlice<'_>,
        width: usize,
        stream: &Stream,
        options: &Options,
    ) -> Result<Packed> {
        let dtype = packed::unsigned_dtype(source.len(), width)?;
        stream.synchronize()?;
        let threads = packed::threads(options, source.len()).min(MAX_THREADS);
        Packed::build(dtype, parts(source, RUN_LEN), threads, |part| {
            let idle = lock(&self.idle).pop();
            let mut worker = idle.map_or_else(|| self.worker(), Ok)?;
            let run = self.encoder.gpu().enter(|| worker.encode(part, width, options.isa))??;
            lock(&self.idle).push(worker);
            options.progress.advance(part.len())?;
            Ok(run)
        })
    }

    /// As [`pack`](Self::pack), but the payloads stay in the GPU's memory, from where a [`Placer`](super::Placer) for
    /// the same GPU copies them. Only the chunks that the CPU takes are in ordinary memory.
    pub fn pack_on_gpu(
        &self,
        source: DeviceSlice<'_>,
        width: usize,
        stream: &Stream,
        options: &Options,
    ) -> Result<Packed> {
        let dtype = packed::unsigned_dtype(source.len(), width)?;
        stream.synchronize()?;
        let gpu = self.encoder.gpu();
        let mut run_encoder = lock(&self.run_encoder);
        let encoder = match &mut *run_encoder {
            Some(encoder) => encoder,
            none => none.insert(RunEncoder::new(gpu, BATCH_CHUNKS, CHUNK_LEN)?),
        };
        let mut runs = Vec::new();
        for batch in parts(source, BATCH_CHUNKS * CHUNK_LEN) {
            for stretch in gpu.enter(|| encoder.encode(batch, width))?? {
                if let Some(run) = stretch.run {
                    runs.push(Run::Device(run));
                    options.progress.advance(stretch.source.len())?;
                } else {
                    runs.extend(
                        Packed::from_bytes(&batch.slice(stretch.source).to_vec()?, width, options)?.runs,
                    );
                }
            }
        }
        Ok(Packed::vector(dtype, runs))
    }

    fn worker(&self) -> Result<Worker> {
        let gpu = GpuEncoder::new(&self.encoder, RUN_LEN / CHUNK_LEN, RUN_LEN)?;
        Ok(Worker { gpu, decoded: vec![0; CHUNK_LEN] })
    }
}

fn parts(whole: DeviceSlice<'_>, len: usize) -> impl Iterator<Item = DeviceSlice<'_>> {
    (0..whole.len()).step_by(len).map(move |start| whole.slice(start..whole.len().min(start + len)))
}

impl Worker {
    fn encode(&mut self, source: DeviceSlice<'_>, width: usize, isa: Isa) -> Result<ChunkRun> {
        let chunks: Vec<_> = parts(source, CHUNK_LEN).map(|chunk| (chunk, width)).collect();
        let mut encoder = ChunkEncoder::tensor_codec_only(isa);
        let mut run = ChunkRun::default();
        run.bytes.reserve_exact(source.len());
        for ((chunk, _), result) in chunks.iter().zip(self.gpu.encode(&chunks)?) {
            let decoded = &mut self.decoded[..chunk.len()];
            packed::append_encoded(&mut run, chunk.len(), |out| encoder.accept(result, width, decoded, out))?;
        }
        Ok(run)
    }
}
