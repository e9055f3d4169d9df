//! Tensors that stay compressed in memory, and are decoded or multiplied by each time that they are needed.
//!
//! ```no_run
//! use weightpack::resident::{Home, Layout, Product, ResidentStore};
//! use weightpack::{Checkpoint, Options, cuda::Gpu};
//!
//! let gpu = Gpu::open(0)?;
//! let checkpoint = Checkpoint::open("model.safetensors.wpk")?;
//! let store = ResidentStore::load_as(&gpu, checkpoint.tensors(), Layout::Tiles, Home::Gpu, &Options::new())?;
//!
//! let buffer = gpu.allocate(store.byte_len("model.norm.weight")?)?;
//! store.decode("model.norm.weight", buffer.slice(..), &gpu.default_stream())?;
//!
//! // The logits of one token.
//! let head = store.tensor("lm_head.weight")?;
//! let input = gpu.upload(&vec![0; 2 * head.shape()[1] as usize])?;
//! let out = gpu.allocate(2 * head.shape()[0] as usize)?;
//! let scratch = gpu.allocate(head.scratch_len(input.slice(..))?)?;
//! let product = Product { input: input.slice(..), bias: None, out: out.slice(..), scratch: scratch.slice(..) };
//! head.multiply(product, &gpu.default_stream())?;
//! # Ok::<(), weightpack::Error>(())
//! ```
//!
//! A tensor starts as a [`Packed`], which in ordinary memory needs no GPU. A [`Placer`] makes that a
//! [`ResidentTensor`]. A [`ResidentStore`] does both steps for many tensors, and keeps them by name.

mod gpu_packer;
mod packed;
mod placer;
mod reading;
mod store;
mod tensor;

pub use gpu_packer::GpuPacker;
pub use packed::Packed;
pub use placer::{Allocate, Placer, Prefetcher, ResidentGroup};
pub use store::ResidentStore;
pub use tensor::{Layout, ResidentTensor};
pub use weightpack_cuda::Home;
pub use weightpack_cuda::tiles::{Bounds, Product};
