//! `weightpack::resident`, for Python.

mod packed;
mod placer;
mod tensor;

pub(crate) use packed::{GpuPacker, Packed};
pub(crate) use placer::{Placer, Prefetcher, ResidentGroup};
pub(crate) use tensor::ResidentTensor;
