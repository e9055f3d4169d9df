//! Loading into GPU memory.

use std::sync::{Mutex, OnceLock};
use std::time::Instant;

use weightpack_cuda::filter::Filters;
use weightpack_cuda::rans::{Decoder, Slot};
use weightpack_cuda::{DeviceBuffer, DeviceSlice, Event, Gpu, Stream};

use super::frames;
use super::gpu_base;
use super::gpu_worker::{Buffers, Worker};
use super::plan::{Plan, Request};
use super::standard::StandardChunks;
use crate::checkpoint::base::Base;
use crate::error::InFile;
use crate::formats::frames::GpuFrames;
use crate::formats::store::Store;
use crate::options::Pace;
use crate::workers::{self, lock};
use crate::{Options, Result, Stats, Tensor};

/// One huge page. Smaller slots spend too much of their time in the driver.
pub(super) const SLOT_LEN: usize = 2 << 20;
/// More readers than this only contend for the bus.
pub(super) const MOST_THREADS: usize = 16;

/// Loads tensors into one GPU's memory. It keeps its pinned buffers, which are slow to make, from one load
/// to the next: at most 64 MiB on the host and as much on the device, with up to 64 MiB more there once it has met
/// filtered chunks, and 128 MiB for Zstandard or LZ4 chunks. HCT adds 4 MiB on the host for each thread.
/// Threads may share it.
#[derive(Debug)]
pub struct GpuLoader {
    pub(super) decoder: Decoder,
    filters: OnceLock<Filters>,
    pub(super) idle: Mutex<Vec<Buffers>>,
    pub(super) standard: StandardChunks,
    hct: super::hct::KeptDecoder,
}

impl GpuLoader {
    /// Opens the CUDA device of this number.
    pub fn new(ordinal: usize) -> Result<Self> {
        let gpu = Gpu::open(ordinal)?;
        Ok(Self {
            decoder: Decoder::new(&gpu)?,
            filters: OnceLock::new(),
            idle: Mutex::default(),
            standard: StandardChunks::new(&gpu),
            hct: Mutex::default(),
        })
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
    pub fn load_into<'a, 'b>(
        &self,
        pairs: impl IntoIterator<Item = (&'a Tensor, DeviceSlice<'b>)>,
        stream: &Stream,
        options: &Options,
    ) -> Result<Stats> {
        self.fill(Request::for_tensors(pairs)?, Base::InOptions, stream, options)
    }

    /// As [`GpuLoader::load_into`], where each target already holds the tensor's [base](Tensor::base), if it has
    /// one. Only the differences are read. A wrong base is refused before anything is written.
    pub fn apply<'a, 'b>(
        &self,
        pairs: impl IntoIterator<Item = (&'a Tensor, DeviceSlice<'b>)>,
        stream: &Stream,
        options: &Options,
    ) -> Result<Stats> {
        self.fill(Request::for_tensors(pairs)?, Base::InTargets, stream, options)
    }

    fn fill(
        &self,
        requests: Vec<Request<'_, DeviceSlice<'_>>>,
        base: Base,
        stream: &Stream,
        options: &Options,
    ) -> Result<Stats> {
        options.progress.expect(requests.iter().map(|request| request.target.len() as u64).sum());
        self.run_over(requests, base, Some(&stream.record()?), options)
    }

    /// The filters' kernels, which most loads never need.
    pub(crate) fn filters(&self) -> Result<&Filters> {
        match self.filters.get() {
            Some(filters) => Ok(filters),
            None => Filters::new(self.gpu())
                .map(|filters| self.filters.get_or_init(|| filters))
                .map_err(Into::into),
        }
    }

    /// A decoder for files of frames. What was kept for chunks is freed to make room.
    pub(crate) fn for_frames<'a>(&self, options: &'a Options) -> Result<GpuFrames<'a>> {
        self.standard.release();
        GpuFrames::new(&self.standard.codec, options)
    }

    pub(crate) fn run(
        &self,
        requests: Vec<Request<'_, DeviceSlice<'_>>>,
        after: Option<&Event>,
        options: &Options,
    ) -> Result<Stats> {
        self.run_over(requests, Base::InOptions, after, options)
    }

    fn run_over(
        &self,
        mut requests: Vec<Request<'_, DeviceSlice<'_>>>,
        base: Base,
        after: Option<&Event>,
        options: &Options,
    ) -> Result<Stats> {
        let (started, stores) = (Instant::now(), Request::stores(&requests));
        let prepared = gpu_base::prepare(self, &mut requests, base, after, options)?;
        let total =
            Mutex::new(super::hct::load_on_gpu(self.gpu(), &self.hct, &mut requests, after, options)?);
        lock(&total).add_bytes(&prepared);
        lock(&total).add_bytes(&frames::load_on_gpu(self, &mut requests, after, options)?);
        lock(&total).add_bytes(&super::views::load_on_gpu(self.gpu(), &mut requests, after, options)?);
        let plan = Plan::new(requests, options, SLOT_LEN, Slot::RESERVED);
        let Pace { threads, batch_len } = plan.pace;
        workers::run(
            if batch_len == SLOT_LEN { threads.min(MOST_THREADS) } else { threads },
            plan,
            |batches| {
                self.gpu().enter(|| {
                    let mut worker = Worker::new(self, after, batch_len);
                    for batch in batches {
                        worker.send(&batch).in_file(&batch.store.name)?;
                        lock(&total).add_bytes(&batch.stats());
                        options.progress.advance(batch.output)?;
                    }
                    worker.finish()
                })?
            },
        )?;
        stores.into_iter().try_for_each(Store::check_unchanged)?;
        Ok(Stats { elapsed: started.elapsed(), ..*lock(&total) })
    }
}
