//! Plans for the DCT, on the CPU or a GPU.

use std::sync::{Mutex, PoisonError};

use bytemuck::Pod;
use pyo3::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};
use weightpack::cuda::dct as on_gpu;
use weightpack::{Error, Result};
use weightpack_dct::Real;

use crate::errors::{OrRaise, bad_argument};
use crate::gpus;
use crate::memory::{Region, Targets};

type Run = dyn Fn(Region, Region, bool) -> Result<()> + Send + Sync;

/// The FFT's threshold, whether to force the direct method, and whether to specialise kernels.
type Choices = (Option<usize>, bool, bool);

#[pyclass(frozen, module = "weightpack._native")]
pub(crate) struct DctPlan(Box<Run>);

#[pymethods]
impl DctPlan {
    #[new]
    fn new(
        py: Python<'_>,
        rows: usize,
        cols: usize,
        is_f64: bool,
        gpu: Option<usize>,
        choices: Choices,
    ) -> PyResult<Self> {
        let plan = || match (gpu, is_f64) {
            (None, false) => for_cpu::<f32>(rows, cols),
            (None, true) => for_cpu::<f64>(rows, cols),
            (Some(ordinal), false) => for_gpu::<f32>(ordinal, rows, cols, choices),
            (Some(ordinal), true) => for_gpu::<f64>(ordinal, rows, cols, choices),
        };
        py.detach(plan).map(Self).or_raise(py)
    }

    /// On a GPU the work is queued on the stream of `to`, and is waited for only if `wait` is set.
    fn run(&self, py: Python<'_>, from: Region, to: Region, inverse: bool, wait: bool) -> PyResult<()> {
        let queue = to.queue().filter(|_| wait);
        let work = || {
            self.0(from, to, inverse)?;
            queue.map_or(Ok(()), |queue| Ok(queue.stream()?.synchronize()?))
        };
        py.detach(work).or_raise(py)
    }
}

/// A pool whose threads are this process's. After a fork, the parent's are gone.
fn pool() -> Result<&'static ThreadPool> {
    static POOL: Mutex<Option<(u32, &'static ThreadPool)>> = Mutex::new(None);
    let mut kept = POOL.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, pool)) = kept.filter(|&(process, _)| process == std::process::id()) {
        return Ok(pool);
    }
    let pool = ThreadPoolBuilder::new().build().map_err(|error| Error::from(std::io::Error::other(error)))?;
    Ok(kept.insert((std::process::id(), Box::leak(Box::new(pool)))).1)
}

fn for_cpu<T: Real + Pod>(rows: usize, cols: usize) -> Result<Box<Run>> {
    let plan = weightpack_dct::Dct::<T>::new(rows, cols)?;
    Ok(Box::new(move |from, to, inverse| {
        let is_in_place = from == to;
        let mut targets = Targets::new(vec![to]).expect("one region overlaps no other");
        if !is_in_place && targets.overlap(&from) {
            return Err(bad_argument("the input and the output overlap in part"));
        }
        let bytes = targets.iter_mut().next().expect("there is one").on_host()?;
        if !is_in_place {
            bytes.copy_from_slice(from.on_host()?);
        }
        let values =
            bytemuck::try_cast_slice_mut(bytes).map_err(|_| bad_argument("the output is misaligned"))?;
        Ok(pool()?.install(|| if inverse { plan.inverse(values) } else { plan.forward(values) })?)
    }))
}

fn for_gpu<T: Real + Pod>(ordinal: usize, rows: usize, cols: usize, choices: Choices) -> Result<Box<Run>> {
    let (threshold, direct, specialise) = choices;
    let options = on_gpu::Options::new().direct(direct).specialise(specialise);
    let options = threshold.map_or(options, |len| options.fft_threshold(len));
    let plan = on_gpu::Dct::<T>::with_options(gpus::gpu(ordinal)?, rows, cols, &options)?;
    Ok(Box::new(move |from, to, inverse| {
        let (before, queue) =
            from.queue().zip(to.queue()).ok_or_else(|| bad_argument("both must be on the GPU"))?;
        let stream = queue.stream()?;
        if before != queue {
            stream.wait(&before.stream()?.record()?)?;
        }
        let (from, to) = (from.on_gpu(before)?, to.on_gpu(queue)?);
        Ok(if inverse { plan.inverse(from, to, &stream) } else { plan.forward(from, to, &stream) }?)
    }))
}
