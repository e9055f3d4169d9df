//! The DCT of lines as plain sums: `dct_direct.cu`.
#![allow(unsafe_code)]

use super::fft::half_turns;
use super::kernels::Float;
use super::pass::{PassInput, Side};
use crate::module::{Grid, Kernel};
use crate::{DeviceBuffer, DeviceSlice, Gpu, Result};

pub(super) static PTX: &str = include_str!("../../kernels/ptx/dct_direct.ptx");
pub(super) const THREADS: usize = 256;
const LINES_PER_THREAD: usize = 8;

#[repr(C)]
struct Arguments {
    from: u64,
    to: u64,
    cosines: u64,
    n: u32,
    step: u32,
    line_count: u32,
    inverse: u32,
}

pub(super) struct Direct {
    kernel: Kernel,
    side: Side,
    cosines: DeviceBuffer,
}

impl Direct {
    pub(super) fn new(gpu: &Gpu, float: Float, side: Side) -> Result<Self> {
        let scale = (2.0 / side.n as f64).sqrt();
        let cosines = Vec::from_iter((0..4 * side.n).map(|i| half_turns(i, 2 * side.n, scale)[0]));
        Ok(Self {
            kernel: float.kernel(gpu, "dct_direct", PTX)?,
            side,
            cosines: float.upload(gpu, &cosines)?,
        })
    }

    pub(super) fn run(&self, job: PassInput<'_>) -> Result<()> {
        let Side { n, step } = self.side;
        let (line_count, parts) = (job.values / n, n.div_ceil(THREADS));
        let blocks = line_count.div_ceil(THREADS / n.min(THREADS) * LINES_PER_THREAD) * parts;
        let launch = |from: DeviceSlice<'_>| {
            let arguments = Arguments {
                from: from.address(),
                to: job.to.address(),
                cosines: self.cosines.address(),
                n: n as u32,
                step: step as u32,
                line_count: line_count as u32,
                inverse: job.inverse.into(),
            };
            let grid = Grid { blocks: blocks as u32, threads: THREADS as u32, shared: 0 };
            // SAFETY: the table is this side's, both slices hold the job's lines, and freeing any of them waits.
            unsafe { self.kernel.launch_with(job.stream, grid, [arguments]) }
        };
        if parts == 1 || job.from.address() != job.to.address() {
            return launch(job.from);
        }
        job.scratch.with(job.stream, job.from.len(), |copy| {
            job.stream.copy(job.from, copy)?;
            launch(copy)
        })
    }
}
