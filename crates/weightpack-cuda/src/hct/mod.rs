//! HCT on a GPU.
//!
//! Threads check the streams and pass their bitmaps and values, as stored, through pinned memory. The GPU expands
//! them and runs the inverse DCT, while the threads go on to the next tensors. Where it can, the GPU also unwraps
//! and checks the streams that are in Zstandard frames.
//!
//! ```no_run
//! use weightpack_cuda::Gpu;
//! use weightpack_cuda::hct::{Decoder, Dtype, Input};
//!
//! let file = std::fs::read("tensor.hct").unwrap();
//! let mut decoder = Decoder::new(&Gpu::open(0)?, 0)?;
//! let (tensors, stats) = decoder.decode(&[Input::new(&file)], Dtype::Bf16)?;
//! println!("{:?}: {stats}", tensors[0].shape);
//! # Ok::<(), weightpack_cuda::hct::Error>(())
//! ```

mod batch;
mod engine;
mod piece;
mod stats;
mod unwrap;

use std::fmt;
use std::time::Instant;

use rayon::{ThreadPool, ThreadPoolBuilder};
use weightpack_dct::hct;
pub use weightpack_dct::hct::{Dtype, Encoded, ReadOptions, Spectrum, WriteOptions};

pub use crate::dct::Error;
use crate::dct::error::{Result, require};
use crate::dct::{Dct, Options};
use crate::{DeviceBuffer, DeviceSlice, Gpu};
use batch::Output;
use engine::{Engine, Target};
pub use stats::Stats;

/// More threads than this would only wait for the bus.
const MAX_THREADS: usize = 32;

/// One tensor's bytes, in any layout that [`weightpack_dct::hct::parse`] reads.
#[derive(Clone)]
pub struct Input<'a> {
    bytes: &'a [u8],
    options: ReadOptions,
}

impl<'a> Input<'a> {
    /// Reads all of the tensor, in the shape that it stores.
    pub fn new(bytes: &'a [u8]) -> Self {
        Self::with_options(bytes, ReadOptions::new())
    }

    /// Reads it with a shape, or from only its first fragments.
    pub fn with_options(bytes: &'a [u8], options: ReadOptions) -> Self {
        Self { bytes, options }
    }
}

impl fmt::Debug for Input<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Input({} bytes, {:?})", self.bytes.len(), self.options)
    }
}

/// A decoded tensor.
#[derive(Debug)]
#[non_exhaustive]
pub struct Decoded<Data> {
    /// Its shape.
    pub shape: Vec<usize>,
    /// Its values, little-endian and in row-major order.
    pub data: Data,
}

/// Decodes batches of tensors on one GPU. It keeps its threads, plans and buffers for the next batch.
///
/// Each call returns when its work has finished. A tensor that fails is named by [`Error::InBatch`].
pub struct Decoder {
    pool: ThreadPool,
    engine: Engine,
    unzstd_workers: Vec<unwrap::UnzstdWorker>,
}

impl Decoder {
    /// Starts a decoder with so many threads, or for 0 with one for each core.
    ///
    /// # Errors
    /// If the kernels do not load, or the threads do not start.
    pub fn new(gpu: &Gpu, threads: usize) -> Result<Self> {
        Self::with_options(gpu, threads, &Options::new())
    }

    /// As [`Decoder::new`], with a say in the inverse DCT's kernels.
    pub fn with_options(gpu: &Gpu, threads: usize, options: &Options) -> Result<Self> {
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let threads = if threads == 0 { cores() } else { threads }.min(MAX_THREADS);
        let engine = Engine::new(gpu, threads, *options)?;
        let pool = ThreadPoolBuilder::new().num_threads(threads).build();
        let pool = pool
            .map_err(|error| Error::InvalidArgument(format!("{threads} threads did not start: {error}")))?;
        Ok(Self { pool, engine, unzstd_workers: Vec::new() })
    }

    /// Decodes each tensor into new GPU memory, as F32, F16 or BF16.
    pub fn decode(
        &mut self,
        inputs: &[Input<'_>],
        dtype: Dtype,
    ) -> Result<(Vec<Decoded<DeviceBuffer>>, Stats)> {
        self.run(inputs, Output { dtype, on_host: false }, |engine, _, len, fill| {
            let buffer = engine.gpu.allocate(len)?;
            fill(Target::Device(buffer.slice(..)))?;
            Ok(buffer)
        })
    }

    /// Decodes each tensor into the output of the same number, which no queued work may be using. After an error,
    /// the outputs hold nothing of use.
    pub fn decode_into(
        &mut self,
        inputs: &[Input<'_>],
        dtype: Dtype,
        outputs: &[DeviceSlice<'_>],
    ) -> Result<Stats> {
        require!(inputs.len() == outputs.len(), "{} tensors have {} outputs", inputs.len(), outputs.len());
        let done = self.run(inputs, Output { dtype, on_host: false }, |engine, index, len, fill| {
            let output = outputs[index];
            engine.gpu.expect_same(output.gpu())?;
            require!(output.len() == len, "it needs {len} bytes, but its output has {}", output.len());
            let aligned = len == 0 || output.address().is_multiple_of(dtype.bytes() as u64);
            require!(aligned, "its output is not aligned to {} bytes", dtype.bytes());
            fill(Target::Device(output))
        });
        Ok(done?.1)
    }

    /// Decodes each tensor on the GPU, and copies it to the host.
    pub fn decode_to_host(
        &mut self,
        inputs: &[Input<'_>],
        dtype: Dtype,
    ) -> Result<(Vec<Decoded<Vec<u8>>>, Stats)> {
        self.run(inputs, Output { dtype, on_host: true }, |_, _, len, fill| {
            let bytes = bytemuck::allocation::try_zeroed_vec(len);
            let mut bytes =
                bytes.map_err(|()| Error::InvalidArgument(format!("{len} bytes do not fit in memory")))?;
            fill(Target::Host(&mut bytes))?;
            Ok(bytes)
        })
    }

    /// Decodes coefficients that are already parsed, and copies the values to the host.
    pub fn decode_spectrum(&mut self, spectrum: &Spectrum<'_>) -> Result<Vec<f32>> {
        self.engine.gpu.with(|_| Ok(()))?;
        let buffer = self.engine.gpu.allocate(4 * spectrum.rows() * spectrum.cols())?;
        let queued =
            self.pool.install(|| self.engine.decode(spectrum, Dtype::F32, Target::Device(buffer.slice(..))));
        let finished = self.engine.finish();
        queued.and(finished)?;
        let mut values = vec![0.0; buffer.len() / 4];
        buffer.slice(..).read(bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    /// Frees the memory that Zstandard frames were decoded into: on the host, up to a whole stream for each thread.
    pub fn trim(&mut self) {
        engine::lock(&self.engine.spare_buffers).clear();
        self.unzstd_workers.iter_mut().for_each(unwrap::UnzstdWorker::release_scratch);
    }

    fn run<Data: Send>(
        &mut self,
        inputs: &[Input<'_>],
        output: Output,
        place: impl Fn(&Engine, usize, usize, batch::Fill<'_>) -> Result<Data> + Sync,
    ) -> Result<(Vec<Decoded<Data>>, Stats)> {
        require!(output.dtype != Dtype::I8, "HCT decodes to F32, F16 or BF16, and not to I8");
        // A forked child has lost the pool's threads, so it must fail here.
        self.engine.gpu.with(|_| Ok(()))?;
        let (start, engine) = (Instant::now(), &self.engine);
        let place: batch::Place<'_, _> = &|index, len, fill| place(engine, index, len, fill);
        let done = match output.is_in_place() {
            true => unwrap::run(&mut self.unzstd_workers, &self.pool, engine, inputs, place),
            false => Ok(inputs.iter().map(|_| None).collect()),
        };
        let queued = done.and_then(|done| batch::run(&self.pool, engine, inputs, output, place, done));
        let finished = engine.finish();
        let (tensors, stats) = queued?;
        finished?;
        let scratch_len = engine.scratch_len()
            + self.unzstd_workers.iter().map(unwrap::UnzstdWorker::scratch_len).sum::<usize>();
        Ok((tensors, Stats { scratch_bytes: scratch_len as u64, elapsed: start.elapsed(), ..stats }))
    }
}

impl fmt::Debug for Decoder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Decoder({} threads for {:?})", self.pool.current_num_threads(), self.engine.gpu)
    }
}

/// As [`weightpack_dct::hct::encode`], with the DCT on the GPU. The current rayon pool chooses the coefficients.
pub fn encode(gpu: &Gpu, values: &[f32], shape: &[usize], options: &WriteOptions) -> Result<Encoded> {
    hct::encode_with(values, shape, options, |data, rows, cols| Dct::new(gpu, rows, cols)?.forward_host(data))
}
