//! The process's GPUs, with their loaders and savers. Each is opened when first used, and kept, since making one is slow.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use pyo3::prelude::*;
use weightpack::cuda::Gpu;
use weightpack::{GpuLoader, GpuSaver, Result};

use crate::errors::OrRaise;

type PerDevice<T> = Mutex<BTreeMap<usize, T>>;

static LOADERS: PerDevice<Arc<GpuLoader>> = Mutex::new(BTreeMap::new());
static SAVERS: PerDevice<Arc<GpuSaver>> = Mutex::new(BTreeMap::new());

fn kept<T: Clone>(all: &PerDevice<T>, ordinal: usize, make: impl FnOnce() -> Result<T>) -> Result<T> {
    let mut all = all.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(found) = all.get(&ordinal) {
        return Ok(found.clone());
    }
    let made = make()?;
    all.insert(ordinal, made.clone());
    Ok(made)
}

pub(crate) fn gpu(ordinal: usize) -> Result<&'static Gpu> {
    static GPUS: PerDevice<&'static Gpu> = Mutex::new(BTreeMap::new());
    kept(&GPUS, ordinal, || Ok(Box::leak(Box::new(Gpu::open(ordinal)?))))
}

pub(crate) fn loader(ordinal: usize) -> Result<Arc<GpuLoader>> {
    kept(&LOADERS, ordinal, || Ok(Arc::new(GpuLoader::new(ordinal)?)))
}

pub(crate) fn saver(ordinal: usize) -> Result<Arc<GpuSaver>> {
    kept(&SAVERS, ordinal, || Ok(Arc::new(GpuSaver::new(ordinal)?)))
}

/// Makes a GPU's loader and its buffers, so that a load that comes later need not.
#[pyfunction]
pub(crate) fn prepare_loader(py: Python<'_>, ordinal: usize) -> PyResult<()> {
    py.detach(|| loader(ordinal)?.prepare()).or_raise(py)
}

pub(crate) fn release_buffers_of_savers() {
    let savers = SAVERS.lock().unwrap_or_else(PoisonError::into_inner).clone();
    savers.values().for_each(|saver| saver.release_buffers());
}

/// Frees the buffers that the loaders keep. A load that is under way frees its loader's when it ends.
#[pyfunction]
pub(crate) fn release_loaders(py: Python<'_>) {
    py.detach(|| LOADERS.lock().unwrap_or_else(PoisonError::into_inner).clear());
}
