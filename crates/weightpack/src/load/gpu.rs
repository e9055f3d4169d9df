//! Loading into GPU memory.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use once_cell::sync::OnceCell;
use weightpack_cuda::filter::Filters;
use weightpack_cuda::rans::{Bounce, Decoder};
use weightpack_cuda::sums::Sums;
use weightpack_cuda::{DeviceBuffer, DeviceSlice, Event, Gpu, Stream, sparse};

use super::check::check_update;
use super::gpu_base::Prepared;
use super::gpu_frames::GpuFrames;
use super::gpu_worker::{Buffers, Worker};
use super::hct::{self, IdleDecoder};
use super::lz::LzChunks;
use super::plan::{Plan, SLOT_LEN};
use super::route::{BaseLocation, Request, Routes};
use super::{frames, gpu_base, views};
use crate::error::InFile;
use crate::workers::{self, lock};
use crate::{Error, Options, Result, Stats, Tensor};

/// The most threads for a source that is close by. More only contend for the bus.
const MAX_THREADS: usize = 16;
/// The slots that those threads use, and that a loader keeps.
const SLOTS: usize = 2 * MAX_THREADS;

/// Loads tensors into one GPU's memory. It keeps its pinned buffers, which are slow to make, from one load
/// to the next: 40 MiB on the host, or up to 160 MiB after some files, such as remote ones.
/// On the device it keeps 128 MiB, with up to 128 MiB more once it has met filtered chunks, and 128 MiB for Zstandard
/// or LZ4 chunks. HCT adds 4 MiB on the host for each thread. Threads may share it.
#[derive(Debug)]
pub struct GpuLoader {
    pub(super) decoder: Decoder,
    filters: OnceCell<Filters>,
    sums: OnceCell<Sums>,
    sparse: OnceCell<sparse::Decoder>,
    pub(super) idle: Mutex<Vec<Buffers>>,
    bounces: Mutex<Vec<Bounce>>,
    pub(super) lz: LzChunks,
    hct: Mutex<Option<IdleDecoder>>,
}

impl GpuLoader {
    /// Opens the CUDA device of this number.
    pub fn new(ordinal: usize) -> Result<Self> {
        let gpu = Gpu::open(ordinal)?;
        Ok(Self {
            decoder: Decoder::new(&gpu)?,
            filters: OnceCell::new(),
            sums: OnceCell::new(),
            sparse: OnceCell::new(),
            idle: Mutex::default(),
            bounces: Mutex::default(),
            lz: LzChunks::new(&gpu),
            hct: Mutex::default(),
        })
    }

    /// Makes the pinned buffers now, which the first large load would otherwise wait for.
    #[doc(hidden)] // For weightpack's own crates: outside the promise of compatibility.
    pub fn prepare(&self) -> Result<()> {
        let missing = SLOTS - lock(&self.idle).len();
        for _ in 0..missing {
            self.keep(Buffers::new(&self.decoder)?);
        }
        let missing = MAX_THREADS - lock(&self.bounces).len();
        for _ in 0..missing {
            self.keep_bounce(Bounce::new(self.gpu())?);
        }
        Ok(())
    }

    /// Keeps buffers for the next load, or frees them if there are enough.
    pub(super) fn keep(&self, buffers: Buffers) {
        let mut idle = lock(&self.idle);
        if idle.len() < SLOTS {
            idle.push(buffers);
        }
    }

    pub(super) fn take_bounce(&self) -> Result<Bounce> {
        let idle = lock(&self.bounces).pop();
        Ok(idle.map_or_else(|| Bounce::new(self.gpu()), Ok)?)
    }

    pub(super) fn keep_bounce(&self, bounce: Bounce) {
        let mut idle = lock(&self.bounces);
        if idle.len() < MAX_THREADS {
            idle.push(bounce);
        }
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
            self.gpu().allocate_many(&lens).map_err(|error| Error::from(error).in_file(tensors[0].file()))?;
        let routes = Routes::new(tensors.into_iter().zip(buffers.iter().map(|buffer| buffer.slice(..))))?;
        let stats = self.run(routes, BaseLocation::InOptions, None, options)?;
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
        self.run(Routes::new(pairs)?, BaseLocation::InOptions, Some(&stream.record()?), options)
    }

    /// As [`GpuLoader::load_into`], where each target already holds the tensor's [base](Tensor::base), if it has
    /// one. Only the differences are read: twice, so that a damaged file, like a wrong base, is refused before anything
    /// is written.
    pub fn apply<'a, 'b>(
        &self,
        pairs: impl IntoIterator<Item = (&'a Tensor, DeviceSlice<'b>)>,
        stream: &Stream,
        options: &Options,
    ) -> Result<Stats> {
        let pairs = Vec::from_iter(pairs);
        let tensors = Vec::from_iter(pairs.iter().map(|&(tensor, _)| tensor));
        let options = &gpu_base::options_for_applying(&tensors, options);
        let routes = Routes::new(pairs)?;
        let after = stream.record()?;
        // The CPU checks the update while the GPU takes the digests of the base. Damage is the better explanation.
        let (is_sound, holds_base) = workers::side_by_side(
            || check_update(&tensors, options),
            || gpu_base::confirm_in_targets(self, &routes.content, &after),
        );
        is_sound.and(holds_base)?;
        self.run(routes, BaseLocation::InTargets, Some(&after), options)
    }

    /// The filters' kernels, which most loads never need.
    pub(crate) fn filters(&self) -> Result<&Filters> {
        Ok(self.filters.get_or_try_init(|| Filters::new(self.gpu()))?)
    }

    pub(super) fn sparse(&self) -> Result<&sparse::Decoder> {
        Ok(self.sparse.get_or_try_init(|| sparse::Decoder::new(self.gpu()))?)
    }

    pub(super) fn sums(&self) -> Result<&Sums> {
        Ok(self.sums.get_or_try_init(|| Sums::new(self.gpu()))?)
    }

    /// A decoder for files of frames. What was kept for chunks is freed to make room.
    pub(super) fn for_frames<'a>(&self, options: &'a Options) -> Result<GpuFrames<'a>> {
        self.lz.release();
        GpuFrames::new(&self.lz.codec, options)
    }

    /// Nothing is written until `after` has passed.
    fn run(
        &self,
        routes: Routes<'_, DeviceSlice<'_>>,
        base: BaseLocation,
        after: Option<&Event>,
        options: &Options,
    ) -> Result<Stats> {
        options.refuse_other_gpu(self.gpu().info().ordinal)?;
        options.refuse_hct_reading()?;
        let started = Instant::now();
        let Routes { content, frames, views, hct, totals } = routes;
        options.progress.expect(totals.bytes);
        let mut stats = Stats { tensors: totals.tensors, ..Stats::default() };
        options.progress.scope(|| {
            // The content comes first, so that a wrong base is refused before the rest is read.
            stats.add_bytes(&self.load_content(content, base, after, options)?);
            stats.add_bytes(&hct::load_on_gpu(self.gpu(), &self.hct, hct, after, options)?);
            stats.add_bytes(&frames::load_on_gpu(self, frames, after, options)?);
            stats.add_bytes(&views::load_on_gpu(self.gpu(), views, after, options)?);
            totals.check_unchanged()
        })?;
        Ok(Stats { elapsed: started.elapsed(), ..stats })
    }

    /// Serves requests for stores' content.
    pub(super) fn load_content<'a>(
        &'a self,
        mut requests: Vec<Request<'a, DeviceSlice<'a>>>,
        base: BaseLocation,
        after: Option<&'a Event>,
        options: &'a Options,
    ) -> Result<Stats> {
        let Prepared { stats, overlap } = gpu_base::prepare(self, &mut requests, base, after, options)?;
        let total = Mutex::new(stats);
        let plan = Plan::for_gpu(requests, options, MAX_THREADS);
        let threads = plan.parallelism.threads;
        // Each thread has a slot. The first to start share out the rest, one each, if the load can fill them.
        let slots = SLOTS.min(plan.left / SLOT_LEN);
        let (spare_slots, started) = (slots.saturating_sub(threads), AtomicUsize::new(0));
        workers::run(threads, plan, |batches| {
            self.gpu().enter(|| {
                let has_spare = started.fetch_add(1, Ordering::Relaxed) < spare_slots;
                let mut worker = Worker::new(self, after, 1 + usize::from(has_spare));
                for batch in batches {
                    let sent = match &overlap {
                        Some(overlap) => overlap.send(&mut worker, &batch, options),
                        None => worker.send(&batch).map(|()| Stats::default()),
                    };
                    let mut stats = sent.in_file(&batch.store.name)?;
                    stats.add_bytes(&batch.stats());
                    lock(&total).add_bytes(&stats);
                    options.progress.advance(batch.output)?;
                }
                worker.finish()
            })?
        })?;
        if let Some(overlap) = overlap {
            overlap.confirm()?;
        }
        Ok(*lock(&total))
    }
}
