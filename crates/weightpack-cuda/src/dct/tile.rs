//! The FFT in shared memory: `dct_tile.cuh`.
#![allow(unsafe_code)]

use super::fft::{Fft, half_turns};
use super::kernels::{Divisor, Float};
use super::pass::{PassInput, Side};
use crate::module::{Grid, Kernel};
use crate::nvrtc::{self, Program};
use crate::{DeviceBuffer, Gpu, Result};

static PTX_F32: &str = include_str!("../../kernels/ptx/dct_tile_f32.ptx");
static PTX_F64: &str = include_str!("../../kernels/ptx/dct_tile_f64.ptx");

macro_rules! sources {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../../kernels/", $name)))),*] };
}

const SOURCES: &[(&str, &str)] =
    sources!("dct_tile.cuh", "dct_phases.cuh", "dct_butterfly.cuh", "dct_divisor.cuh", "warp.cuh");

/// What a [`Divisor`] and a place of 16 bits allow.
const MAX_LENGTH: usize = 1 << 15;
/// One butterfly of the largest radix.
const POINTS_PER_THREAD: usize = 16;
const LEAST_THREADS: usize = 128;
/// So many columns of f32 fill a sector of memory.
const MAX_COLUMNS: usize = 8;

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Stage {
    radix: u32,
    span: Divisor,
    stride: u32,
    twiddles: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Shape {
    n: u32,
    length: u32,
    columns: u32,
    lines: u32,
    workers: u32,
    lanes: Divisor,
    pitch: u32,
    gaps: [Divisor; 2],
    stage_count: u32,
    stages: [Stage; 8],
}

#[repr(C)]
struct Arguments {
    from: u64,
    to: u64,
    tables: [u64; 5],
    line_count: u32,
    step: u32,
    inverse: u32,
    shape: Shape,
}

impl Shape {
    /// Lays out a block, if a line fits in the GPU's shared memory.
    fn new(gpu: &Gpu, float: Float, side: Side, fft: &Fft) -> Option<Self> {
        if fft.length > MAX_LENGTH {
            return None;
        }
        let mut shape = Self {
            n: side.n as u32,
            length: fft.length as u32,
            columns: u32::from(side.step > 1),
            lines: 0,
            workers: 0,
            lanes: Divisor::INFINITE,
            pitch: 0,
            gaps: [Divisor::INFINITE; 2],
            stage_count: fft.radices.len() as u32,
            stages: Default::default(),
        };
        // Lanes stride by the last radix in the last stage, and by the first span when they look for bins.
        let stages = fft.stages();
        if let [(_, first_span), .., (last_radix, _)] = stages[..] {
            for (gap, stride) in [last_radix, first_span].into_iter().enumerate() {
                if shape.place(stride).is_multiple_of(2) {
                    shape.gaps[gap] = Divisor::new(stride);
                }
            }
        }
        let mut twiddles = 0;
        for (i, &(radix, span)) in stages.iter().enumerate() {
            let stride = shape.place(span) as u32;
            shape.stages[i] = Stage { radix: radix as u32, span: Divisor::new(span), stride, twiddles };
            twiddles += ((radix - 1) * span) as u32;
        }

        let (point, most_threads) = (2 * float.bytes(), float.pick(1024, 512));
        let (places, banks) = (shape.place(fft.length - 1) + 1, 128 / point);
        // The lanes that access shared memory together, `along` in each line, must fall in different banks.
        let pitch =
            |along: usize| if along >= banks { places } else { places.next_multiple_of(banks) + along };
        let most = gpu.info().shared_memory as usize;
        let workers = fft.length.div_ceil(POINTS_PER_THREAD);
        let (lines, workers, pitch) = if side.step == 1 {
            let workers =
                if workers < 32 { workers.max(8).next_power_of_two() } else { workers.next_multiple_of(32) };
            let workers = workers.min(most_threads);
            ((LEAST_THREADS / workers).max(1), workers, pitch(workers))
        } else {
            let pitch = |lines: usize| pitch(banks.div_ceil(lines));
            let mut lines = MAX_COLUMNS.min(side.step.next_power_of_two());
            while lines > 1 && lines * pitch(lines) * point > most {
                lines /= 2;
            }
            let workers = workers.max(LEAST_THREADS / lines).next_multiple_of(32 / lines);
            (lines, workers.min(most_threads / lines), pitch(lines))
        };
        (shape.lines, shape.workers, shape.pitch) = (lines as u32, workers as u32, pitch as u32);
        shape.lanes = Divisor::new(if side.step == 1 { workers } else { lines });
        (lines * pitch * point <= most).then_some(shape)
    }

    fn place(&self, point: usize) -> usize {
        point + self.gaps.iter().map(|gap| point / gap.value as usize).sum::<usize>()
    }

    /// The shape as a C++ initialiser.
    fn source(&self) -> String {
        let Self { n, length, columns, lines, workers, pitch, stage_count, .. } = self;
        let divisor = |Divisor { value, magic }| format!("{{{value}u,{magic}u}}");
        let (lanes, gaps) = (divisor(self.lanes), self.gaps.map(divisor).join(","));
        let stage = |Stage { radix, span, stride, twiddles }| {
            format!("{{{radix},{},{stride},{twiddles}}}", divisor(span))
        };
        let stages = self.stages.map(stage).join(",");
        format!(
            "{{{n},{length},{columns},{lines},{workers},{lanes},{pitch},{{{gaps}}},{stage_count},{{{stages}}}}}"
        )
    }
}

enum Kernels {
    Shipped(Kernel),
    /// The forward and the inverse one.
    Specialised([Kernel; 2]),
}

pub(super) struct Tile {
    kernels: Kernels,
    side: Side,
    shape: Shape,
    shared: u32,
    /// In the order of the kernel's arguments.
    tables: [DeviceBuffer; 5],
}

impl Tile {
    /// Gives `None` if a line does not fit in shared memory.
    pub(super) fn new(
        gpu: &Gpu,
        float: Float,
        side: Side,
        fft: &Fft,
        specialise: bool,
    ) -> Result<Option<Self>> {
        let Some(shape) = Shape::new(gpu, float, side, fft) else { return Ok(None) };
        let kernels = match specialise.then(|| specialised(gpu, float, &shape)).flatten() {
            Some(kernels) => Kernels::Specialised(kernels),
            None => Kernels::Shipped(float.kernel(gpu, "dct_tile", float.pick(PTX_F32, PTX_F64))?),
        };
        let all = match &kernels {
            Kernels::Shipped(kernel) => std::slice::from_ref(kernel),
            Kernels::Specialised(kernels) => kernels,
        };
        all.iter().try_for_each(|kernel| kernel.allow_shared(gpu.info().shared_memory))?;

        let powers = |(radix, span): (usize, usize)| {
            (1..radix)
                .flat_map(move |r| (0..span).flat_map(move |j| half_turns(2 * r * j, radix * span, 1.0)))
        };
        let twiddles = float.upload(gpu, &Vec::from_iter(fft.stages().into_iter().flat_map(powers)))?;
        let [chirp, response] = fft.upload_convolution(gpu, float)?;
        let (factors, places) = pairs(side.n, fft, &shape);
        let (factors, places) = (float.upload(gpu, &factors)?, gpu.upload(bytemuck::cast_slice(&places))?);
        let shared = shape.lines * shape.pitch * 2 * float.bytes() as u32;
        Ok(Some(Self { kernels, side, shape, shared, tables: [twiddles, chirp, response, factors, places] }))
    }

    pub(super) fn is_specialised(&self) -> bool {
        matches!(self.kernels, Kernels::Specialised(_))
    }

    pub(super) fn run(&self, job: PassInput<'_>) -> Result<()> {
        let Self { side, shape, shared, .. } = *self;
        let line_count = (job.values / side.n) as u32;
        let arguments = Arguments {
            from: job.from.address(),
            to: job.to.address(),
            tables: self.tables.each_ref().map(DeviceBuffer::address),
            line_count,
            step: side.step as u32,
            inverse: job.inverse.into(),
            shape,
        };
        let grid =
            Grid { blocks: line_count.div_ceil(shape.lines), threads: shape.lines * shape.workers, shared };
        let kernel = match &self.kernels {
            Kernels::Shipped(kernel) => kernel,
            Kernels::Specialised(kernels) => &kernels[usize::from(job.inverse)],
        };
        // SAFETY: the tables are this shape's, a job's slices hold its lines, and freeing either waits.
        unsafe { kernel.launch_with(job.stream, grid, [arguments]) }
    }
}

fn specialised(gpu: &Gpu, float: Float, shape: &Shape) -> Option<[Kernel; 2]> {
    let defines = [
        ("DCT_SHAPE", shape.source()),
        ("DCT_REAL", float.pick("float", "double").into()),
        ("DCT_THREADS", (shape.lines * shape.workers).to_string()),
    ];
    let module = nvrtc::load(gpu, &Program { sources: SOURCES, defines: &defines })?;
    Some([module.kernel(c"dct_sized_forward").ok()?, module.kernel(c"dct_sized_inverse").ok()?])
}

/// The factors and the places of each pair of bins, as `turn` in `dct_phases.cuh` uses them.
fn pairs(n: usize, fft: &Fft, shape: &Shape) -> (Vec<f64>, Vec<[u16; 2]>) {
    let (first, scale) = ((1.0 / n as f64).sqrt(), (2.0 / n as f64).sqrt());
    let factors = |k: usize| match (k, n % 2) {
        (0, _) => [[first, 0.0], half_turns(1, 8, scale)],
        (_, 0) => [half_turns(k, 2 * n, scale / 2.0), half_turns(5 * k + n, 2 * n, scale / 2.0)],
        _ => [half_turns(k, 2 * n, scale), [0.0; 2]],
    };
    let partner = |k: usize| if k == 0 { fft.points / 2 } else { fft.points - k };
    let places = |k: usize| [k, partner(k)].map(|bin| shape.place(fft.position(bin)) as u16);
    let pairs = 0..fft.points.div_ceil(2);
    (pairs.clone().flat_map(factors).flatten().collect(), pairs.map(places).collect())
}
