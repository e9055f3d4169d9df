//! bf16 matrices in 12 bits a weight, exactly, and products that decode them on the way to the tensor cores.
//!
//! The layout exists only in memory, and may change in any release. The caller owns all memory. Only
//! [`TileKernels::measure`] and [`TileKernels::pack`] wait, so a CUDA graph can capture the rest.
//!
//! ```no_run
//! use weightpack_cuda::Gpu;
//! use weightpack_cuda::tiles::{Product, Shape, TileKernels, Tiles};
//!
//! let gpu = Gpu::open(0)?;
//! let (kernels, stream) = (TileKernels::new(&gpu)?, gpu.default_stream());
//! let shape = Shape { matrices: 1, rows: 4096, columns: 4096 };
//! let (raw, scratch) = (gpu.allocate(shape.raw_len())?, gpu.allocate(shape.scratch_len())?);
//! let layout = kernels.measure(raw.slice(..), shape, scratch.slice(..), &stream)?.expect("within the limits");
//! let memory = gpu.allocate(layout.byte_len())?;
//! kernels.pack(raw.slice(..), layout, scratch.slice(..), memory.slice(..), &stream)?;
//!
//! let (input, out) = (gpu.allocate(2 * shape.columns)?, gpu.allocate(2 * shape.rows)?);
//! let product = Product { input: input.slice(..), bias: None, out: out.slice(..), scratch: scratch.slice(..0) };
//! kernels.multiply(Tiles { layout, memory: memory.slice(..) }, product, &stream)?;
//! # Ok::<(), weightpack_cuda::Error>(())
//! ```

mod kernels;
mod layout;
mod multiply;
mod order;
mod pack;
mod plan;
#[cfg(test)]
mod tests;
mod unpack;

pub use kernels::TileKernels;
pub use layout::{Layout, Shape, Tiles};
pub use multiply::Product;
pub use unpack::Bounds;
