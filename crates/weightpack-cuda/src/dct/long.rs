//! The FFT in scratch memory: `dct_long.cuh`.
#![allow(unsafe_code)]

use super::fft::Fft;
use super::kernels::Float;
use super::pass::{PassInput, Side};
use crate::module::{Grid, Kernel};
use crate::{DeviceBuffer, Gpu, Result};

static PTX_F32: &str = include_str!("../../kernels/ptx/dct_long_f32.ptx");
static PTX_F64: &str = include_str!("../../kernels/ptx/dct_long_f64.ptx");

const THREADS: usize = 256;
/// Lines are taken so many bytes at a time, so that they can stay in the L2 cache from one phase to the next.
const SCRATCH: usize = 32 << 20;

#[derive(Clone, Copy)]
#[repr(u32)]
enum Phase {
    Gather,
    Turn,
    Unturn,
    Scatter,
    ChirpIn,
    Filter,
    ChirpOut,
    InFrequency,
    InTime,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Step {
    phase: Phase,
    radix: u32,
    span: u32,
}

#[repr(C)]
struct Arguments {
    from: u64,
    to: u64,
    scratch: u64,
    convolution: [u64; 2],
    n: u32,
    step: u32,
    length: u32,
    first_line: u32,
    lines: u32,
    workers: u32,
    what: Step,
    radices: [u32; 21],
}

pub(super) struct Long {
    kernel: Kernel,
    float: Float,
    side: Side,
    fft: Fft,
    convolution: [DeviceBuffer; 2],
}

impl Long {
    pub(super) fn new(gpu: &Gpu, float: Float, side: Side, fft: Fft) -> Result<Self> {
        let kernel = float.kernel(gpu, "dct_long", float.pick(PTX_F32, PTX_F64))?;
        Ok(Self { kernel, float, side, convolution: fft.upload_convolution(gpu, float)?, fft })
    }

    fn steps(&self, inverse: bool) -> Vec<Step> {
        let only = |phase| vec![Step { phase, radix: 0, span: 0 }];
        let stages = |phase| {
            let step = move |(radix, span)| Step { phase, radix: radix as u32, span: span as u32 };
            self.fft.stages().into_iter().map(step)
        };
        let (in_frequency, in_time) =
            (stages(Phase::InFrequency).collect(), stages(Phase::InTime).rev().collect());
        let fft = if self.fft.convolves() {
            [only(Phase::ChirpIn), in_frequency, only(Phase::Filter), in_time, only(Phase::ChirpOut)].concat()
        } else if inverse {
            in_time
        } else {
            in_frequency
        };
        let (first, last) =
            if inverse { (Phase::Unturn, Phase::Scatter) } else { (Phase::Gather, Phase::Turn) };
        [only(first), fft, only(last)].concat()
    }

    pub(super) fn run(&self, job: PassInput<'_>) -> Result<()> {
        let (Side { n, step }, length) = (self.side, self.fft.length);
        let (line_count, line_bytes) = (job.values / n, length * 2 * self.float.bytes());
        // A power of two of columns starts on a sector's edge.
        let at_once = 1 << (job.to.len().min(SCRATCH) / line_bytes).max(1).ilog2();
        let (steps, workers) = (self.steps(job.inverse), length.div_ceil(16));
        job.scratch.with(job.stream, at_once * line_bytes, |scratch| {
            for first_line in (0..line_count).step_by(at_once) {
                let lines = at_once.min(line_count - first_line);
                let blocks = (lines * workers).div_ceil(THREADS) as u32;
                for &what in &steps {
                    let arguments = Arguments {
                        from: job.from.address(),
                        to: job.to.address(),
                        scratch: scratch.address(),
                        convolution: self.convolution.each_ref().map(DeviceBuffer::address),
                        n: n as u32,
                        step: step as u32,
                        length: length as u32,
                        first_line: first_line as u32,
                        lines: lines as u32,
                        workers: workers as u32,
                        what,
                        radices: std::array::from_fn(|i| {
                            self.fft.radices.get(i).map_or(0, |&radix| radix as u32)
                        }),
                    };
                    let grid = Grid { blocks, threads: THREADS as u32, shared: 0 };
                    // SAFETY: the scratch holds these lines' points, a job's slices hold its lines, and freeing
                    // any of them waits.
                    unsafe { self.kernel.launch_with(job.stream, grid, [arguments]) }?;
                }
            }
            Ok(())
        })
    }
}
