//! The DCT of whole small matrices in shared memory: `dct_direct.cu`.
#![allow(unsafe_code)]

use super::direct::{PTX, THREADS};
use super::fft::half_turns;
use super::kernels::{Divisor, Float};
use super::pass::PassInput;
use crate::module::{Grid, Kernel};
use crate::{DeviceBuffer, Gpu, Result};

pub(super) const MAX_SIDE: usize = 32;
const VALUES_PER_BLOCK: usize = MAX_SIDE * MAX_SIDE;

#[repr(C)]
struct Arguments {
    from: u64,
    to: u64,
    bases: [u64; 2],
    values: u64,
    rows: Divisor,
    cols: Divisor,
}

pub(super) struct Small {
    kernel: Kernel,
    rows: usize,
    cols: usize,
    /// For the forward and the inverse transform: the basis along rows, and that along columns.
    bases: [[DeviceBuffer; 2]; 2],
}

impl Small {
    pub(super) fn new(gpu: &Gpu, float: Float, rows: usize, cols: usize) -> Result<Self> {
        let upload = |n, inverse| float.upload(gpu, &basis(n, inverse));
        let bases =
            [[upload(cols, false)?, upload(rows, false)?], [upload(cols, true)?, upload(rows, true)?]];
        Ok(Self { kernel: float.kernel(gpu, "dct_small", PTX)?, rows, cols, bases })
    }

    pub(super) fn run(&self, job: PassInput<'_>) -> Result<()> {
        let matrix = self.rows * self.cols;
        let arguments = Arguments {
            from: job.from.address(),
            to: job.to.address(),
            bases: self.bases[usize::from(job.inverse)].each_ref().map(DeviceBuffer::address),
            values: job.values as u64,
            rows: Divisor::new(self.rows),
            cols: Divisor::new(self.cols),
        };
        let blocks = job.values.div_ceil(VALUES_PER_BLOCK / matrix * matrix) as u32;
        let grid = Grid { blocks, threads: THREADS as u32, shared: 0 };
        // SAFETY: the bases are this size's, a job's slices hold its matrices, and freeing either waits.
        unsafe { self.kernel.launch_with(job.stream, grid, [arguments]) }
    }
}

/// The weight of each input in each output, input by input.
fn basis(n: usize, inverse: bool) -> Vec<f64> {
    let weight = |i: usize| {
        let (position, k) = if inverse { (i % n, i / n) } else { (i / n, i % n) };
        half_turns((2 * position + 1) * k, 2 * n, (if k == 0 { 1.0 } else { 2.0 } / n as f64).sqrt())[0]
    };
    (0..n * n).map(weight).collect()
}
