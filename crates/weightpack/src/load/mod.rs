//! Loading: requests are cut into batches, and each thread reads, checks and decodes whole batches.

mod cpu;
mod frames;
mod gpu;
mod gpu_base;
mod gpu_worker;
pub(crate) mod hct;
mod plan;
mod standard;
mod stats;
pub(crate) mod unpack;
mod views;

pub use cpu::{apply, load, load_into};
pub(crate) use cpu::{for_each_chunk, read, room};
pub use gpu::GpuLoader;
pub(crate) use plan::Request;
pub use stats::Stats;
