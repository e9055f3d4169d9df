//! Tensors that stay compressed in memory, and are decoded each time that they are needed.
//!
//! ```no_run
//! use weightpack::resident::{Home, ResidentStore};
//! use weightpack::{Checkpoint, Options, cuda::Gpu};
//!
//! let (gpu, checkpoint) = (Gpu::open(0)?, Checkpoint::open("model.safetensors.wpk")?);
//! let store = ResidentStore::load(&gpu, checkpoint.tensors(), Home::Gpu, &Options::new())?;
//!
//! let buffer = gpu.allocate(store.byte_len("lm_head.weight")?)?;
//! store.decode("lm_head.weight", buffer.slice(..), &gpu.default_stream())?;
//! # Ok::<(), weightpack::Error>(())
//! ```
//!
//! A [`Packed`] is one such tensor in ordinary host memory, and needs no GPU.

mod gpu_packer;
mod packed;
mod reading;
mod store;

pub use gpu_packer::GpuPacker;
pub use packed::Packed;
pub use store::ResidentStore;
pub use weightpack_cuda::Home;
