//! Loading: each request is routed by its tensor's storage. Those for a file's content are cut into batches, and each
//! thread reads, checks and decodes whole batches.

mod check;
mod cpu;
mod deltas;
mod excerpt;
mod frames;
mod gpu;
mod gpu_base;
mod gpu_frames;
mod gpu_overlap;
mod gpu_tasks;
mod gpu_worker;
mod hct;
mod lz;
mod plan;
mod route;
mod stats;
pub(crate) mod unpack;
mod views;

pub use check::check_stored;
pub(crate) use cpu::{DecodedChunk, fold_chunks};
pub use cpu::{apply, load, load_into};
pub use excerpt::Excerpt;
pub use gpu::GpuLoader;
pub use stats::Stats;
