//! The process's GPUs and their loaders. Each is opened when first used, and kept, since making one is slow.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use weightpack::cuda::Gpu;
use weightpack::{GpuLoader, Result};

type PerDevice<T> = Mutex<BTreeMap<usize, &'static T>>;

fn kept<T>(all: &PerDevice<T>, ordinal: usize, make: impl FnOnce() -> Result<T>) -> Result<&'static T> {
    let mut all = all.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(found) = all.get(&ordinal) {
        return Ok(found);
    }
    let made = Box::leak(Box::new(make()?));
    Ok(all.entry(ordinal).or_insert(made))
}

pub(crate) fn gpu(ordinal: usize) -> Result<&'static Gpu> {
    static GPUS: PerDevice<Gpu> = Mutex::new(BTreeMap::new());
    kept(&GPUS, ordinal, || Ok(Gpu::open(ordinal)?))
}

pub(crate) fn loader(ordinal: usize) -> Result<&'static GpuLoader> {
    static LOADERS: PerDevice<GpuLoader> = Mutex::new(BTreeMap::new());
    kept(&LOADERS, ordinal, || GpuLoader::new(ordinal))
}
