//! A run-time binding to the CUDA driver, and weightpack's GPU kernels.
//!
//! Nothing here links to CUDA. [`Gpu::open`] loads the driver, and fails with an error that says what is
//! missing. All work happens in the device's primary context, the one that PyTorch and the CUDA runtime
//! use. Each call makes it current for its own duration only, so any thread may call and drop anything.
//! Dropping memory first waits for the work that was queued through this crate. No call disturbs a CUDA graph that
//! another thread is capturing on a non-blocking stream, as PyTorch's are.
//!
//! | Module | Does |
//! |---|---|
//! | [`tiles`] | bf16 matrices in 12 bits a weight, and products with them |
//! | [`standard`] | Zstandard and LZ4, in batches or as a stream |
//! | [`blob`] | CodecLLM's layer blobs |
//! | [`dct`] | The 2-D DCT and its inverse |
//! | [`hct`] | Batches of HCT tensors |
//!
//! ```no_run
//! let gpu = weightpack_cuda::Gpu::open(0)?;
//! let buffer = gpu.upload(&[1, 2, 3])?;
//! assert_eq!(buffer.slice(1..).to_vec()?, [2, 3]);
//! # Ok::<(), weightpack_cuda::Error>(())
//! ```

pub mod blob;
#[doc(hidden)] // For weightpack's own crates: outside the promise of compatibility.
pub mod bundle;
pub mod dct;
mod driver;
mod error;
#[doc(hidden)] // For weightpack's own crates: outside the promise of compatibility.
pub mod filter;
mod gpu;
pub mod hct;
mod in_flight;
mod memory;
mod module;
mod nvrtc;
mod pinned;
#[doc(hidden)] // For weightpack's own crates: outside the promise of compatibility.
pub mod rans;
#[doc(hidden)] // For weightpack's own crates: outside the promise of compatibility.
pub mod sparse;
mod staging;
pub mod standard;
mod stream;
#[doc(hidden)] // For weightpack's own crates: outside the promise of compatibility.
pub mod sums;
mod tensor_map;
pub mod tiles;

pub use error::Error;
pub use gpu::{DeviceInfo, Gpu, devices, driver_version};
pub use memory::{DeviceBuffer, DeviceSlice, Home};
pub use pinned::PinnedBuffer;
pub use stream::{Event, Stream};

type Result<T> = std::result::Result<T, Error>;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/gpu-codecs.md")]
mod gpu_codecs_guide {}

#[cfg(doctest)]
#[doc = include_str!("../../../docs/hct.md")]
mod hct_guide {}

#[cfg(doctest)]
#[doc = include_str!("../../../docs/dct.md")]
mod dct_guide {}
