//! Loading: requests are cut into batches, and each thread reads, checks and decodes whole batches.

mod cpu;
mod frames;
mod gpu;
mod gpu_base;
mod gpu_worker;
mod host_buffer;
mod plan;
mod standard;
mod stats;

pub(crate) use cpu::{for_each_chunk, read};
pub use cpu::{load, load_into};
pub use gpu::GpuLoader;
pub use host_buffer::HostBuffer;
pub(crate) use plan::Request;
pub use stats::Stats;
