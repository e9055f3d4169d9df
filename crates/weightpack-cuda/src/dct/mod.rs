//! The orthonormal DCT-II and its inverse on a GPU.
//!
//! ```no_run
//! use weightpack_cuda::{Gpu, dct::Dct};
//!
//! let gpu = Gpu::open(0)?;
//! let dct = Dct::<f32>::new(&gpu, 576, 576)?;
//! let matrix = gpu.upload(&1.0f32.to_le_bytes().repeat(576 * 576))?;
//! dct.forward(matrix.slice(..), matrix.slice(..), &gpu.default_stream())?;
//! # Ok::<(), weightpack_cuda::dct::Error>(())
//! ```

mod direct;
pub(crate) mod error;
mod fft;
pub(crate) mod kernels;
mod long;
mod pass;
pub(crate) mod plan;
pub(crate) mod scratch;
mod small;
mod tile;

use std::fmt;
use std::marker::PhantomData;

pub use weightpack_dct::Real;

pub use crate::nvrtc::{CacheStats, cache_stats};
use crate::{DeviceSlice, Gpu, Stream};
pub use error::Error;
use error::{Result, require};
use kernels::Float;
use plan::{Direction, Plan};
use scratch::Scratch;

/// How to choose kernels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Options {
    pub(crate) fft_threshold: Option<usize>,
    pub(crate) direct: bool,
    specialise: bool,
}

impl Options {
    /// Chooses each side's method by its length, from the shipped kernels.
    pub fn new() -> Self {
        Self::default()
    }

    /// Uses the FFT for sides of at least `len` values, and for no others.
    pub fn fft_threshold(mut self, len: usize) -> Self {
        self.fft_threshold = Some(len);
        self
    }

    /// Sets whether every side uses the direct method, whatever its length.
    pub fn direct(mut self, direct: bool) -> Self {
        self.direct = direct;
        self
    }

    /// Sets whether to compile the FFT's kernels for this size, or take them from the cache.
    ///
    /// Without an NVRTC that knows the GPU, the shipped kernels are used. [`Dct::methods`] says which.
    pub fn specialise(mut self, specialise: bool) -> Self {
        self.specialise = specialise;
        self
    }
}

/// The kind of kernel that transforms a side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Method {
    /// Plain sums over whole matrices in shared memory, for both sides at once.
    Shared,
    /// Plain sums along each line.
    Direct,
    /// An FFT in shared memory.
    Fft,
    /// The same, compiled for the size.
    SpecialisedFft,
    /// An FFT in scratch memory, for lines too long for shared memory.
    LongFft,
}

/// A plan for the orthonormal DCT-II of row-major matrices of one size on one GPU, and for its inverse.
///
/// The values are those of SciPy's `dctn` and `idctn` with `norm="ortho"`. A 1-D transform is a matrix of one
/// row. Memory that holds several matrices is a batch. Any threads and streams may share a plan.
pub struct Dct<T> {
    plan: Plan,
    scratch: Scratch,
    values: PhantomData<T>,
}

impl<T: Real> Dct<T> {
    /// Plans for matrices of `rows` by `cols`.
    ///
    /// # Errors
    /// If a side is zero or over 2^29, a matrix is larger than the GPU's memory, or the GPU fails.
    pub fn new(gpu: &Gpu, rows: usize, cols: usize) -> Result<Self> {
        Self::with_options(gpu, rows, cols, &Options::new())
    }

    /// As [`Dct::new`], with a say in the kernels.
    pub fn with_options(gpu: &Gpu, rows: usize, cols: usize, options: &Options) -> Result<Self> {
        let float = if size_of::<T>() == 4 { Float::F32 } else { Float::F64 };
        let plan = Plan::new(gpu, float, rows, cols, options)?;
        Ok(Self { plan, scratch: Scratch::default(), values: PhantomData })
    }

    /// Queues the DCT-II of each matrix in `from`, into `to`. They are the same memory, or do not overlap.
    ///
    /// # Errors
    /// If they differ in length, overlap in part, are misaligned, or are not a whole number of matrices.
    pub fn forward(&self, from: DeviceSlice<'_>, to: DeviceSlice<'_>, stream: &Stream) -> Result<()> {
        self.plan.run(stream, from, to, Direction::Forward, &self.scratch)
    }

    /// As [`Dct::forward`], for the inverse.
    pub fn inverse(&self, from: DeviceSlice<'_>, to: DeviceSlice<'_>, stream: &Stream) -> Result<()> {
        self.plan.run(stream, from, to, Direction::Inverse, &self.scratch)
    }

    /// Replaces each matrix in host memory by its DCT-II, computed on the GPU.
    ///
    /// # Errors
    /// If `data` is not a whole number of matrices, or the GPU fails.
    pub fn forward_host(&self, data: &mut [T]) -> Result<()> {
        self.on_host(bytemuck::cast_slice_mut(data), Direction::Forward)
    }

    /// As [`Dct::forward_host`], for the inverse.
    pub fn inverse_host(&self, data: &mut [T]) -> Result<()> {
        self.on_host(bytemuck::cast_slice_mut(data), Direction::Inverse)
    }

    /// The kernels in use: along rows and then along columns, or one if there is a single pass.
    pub fn methods(&self) -> Vec<Method> {
        self.plan.methods()
    }

    /// The bytes of device scratch that the plan has needed so far, and keeps.
    pub fn scratch_len(&self) -> usize {
        self.scratch.len()
    }

    fn on_host(&self, data: &mut [u8], direction: Direction) -> Result<()> {
        /// A batch passes through the GPU in parts of about this many bytes.
        const PART: usize = 64 << 20;
        let (gpu, matrix) = (self.plan.gpu(), self.plan.matrix_bytes());
        require!(data.len().is_multiple_of(matrix), "{}", self.plan.not_whole(data.len()));
        let part_len = PART.next_multiple_of(matrix);
        let buffer = gpu.allocate(data.len().min(part_len))?;
        for part in data.chunks_mut(part_len) {
            let slice = buffer.slice(..part.len());
            slice.write(part)?;
            self.plan.run(&gpu.default_stream(), slice, slice, direction, &self.scratch)?;
            slice.read(part)?;
        }
        Ok(())
    }
}

impl<T> fmt::Debug for Dct<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Dct({:?} on {:?})", self.plan.methods(), self.plan.gpu())
    }
}
