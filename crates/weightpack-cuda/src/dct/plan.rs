//! Chooses a kernel for each side of a matrix, and checks what the kernels are given.

use weightpack_dct::MAX_SIDE;

use super::direct::Direct;
use super::error::{Result, require};
use super::fft::{self, Fft};
use super::kernels::Float;
use super::long::Long;
use super::pass::{PassInput, Side};
use super::scratch::Scratch;
use super::small::{self, Small};
use super::tile::Tile;
use super::{Method, Options};
use crate::{DeviceSlice, Gpu, Stream};

/// Keeps the kernels' indices along a line within 32 bits.
const _: () = assert!(MAX_SIDE <= 1 << 29);
/// The most lines in a launch.
const MAX_LINES: usize = 1 << 30;

/// The shortest side that takes the FFT. The times behind the thresholds are in `docs/benchmarks-codecs.md`.
const FFT_THRESHOLD: usize = 32;
/// The same, for an even and an odd side that need Bluestein's convolution. An even one's FFT is half as long.
const CONVOLUTION_THRESHOLDS: [usize; 2] = [64, 112];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Forward,
    Inverse,
}

enum Pass {
    Small(Small),
    Direct(Direct),
    Tile(Box<Tile>),
    Long(Long),
}

pub(crate) struct Plan {
    gpu: Gpu,
    float: Float,
    rows: usize,
    cols: usize,
    passes: Vec<Pass>,
}

impl Plan {
    pub(crate) fn new(gpu: &Gpu, float: Float, rows: usize, cols: usize, options: &Options) -> Result<Self> {
        require!(rows > 0 && cols > 0, "a {rows} x {cols} matrix has no DCT: it is empty");
        require!(
            rows.max(cols) <= MAX_SIDE,
            "a {rows} x {cols} matrix has a side over the GPU's limit of 2^29"
        );
        let needed = rows as u64 * cols as u64 * float.bytes() as u64;
        if needed > gpu.info().memory {
            return Err(crate::Error::OutOfMemory { needed, free: gpu.free_memory()? }.into());
        }
        let uses_fft = |n: usize| {
            let usual = if fft::is_smooth(n) { FFT_THRESHOLD } else { CONVOLUTION_THRESHOLDS[n % 2] };
            !options.direct && n >= options.fft_threshold.unwrap_or(usual).max(2)
        };
        let small = rows.max(cols) <= small::MAX_SIDE && !uses_fft(rows) && !uses_fft(cols);
        let passes = if small && (!options.direct || rows * cols == 1) {
            vec![Pass::Small(Small::new(gpu, float, rows, cols)?)]
        } else {
            let sides = [Side { n: cols, step: 1 }, Side { n: rows, step: cols }];
            let pass = |side: Side| {
                if !uses_fft(side.n) {
                    return Ok(Pass::Direct(Direct::new(gpu, float, side)?));
                }
                let fft = Fft::new(side.n);
                Ok(match Tile::new(gpu, float, side, &fft, options.specialise)? {
                    Some(tile) => Pass::Tile(Box::new(tile)),
                    None => Pass::Long(Long::new(gpu, float, side, fft)?),
                })
            };
            sides.into_iter().filter(|side| side.n > 1).map(pass).collect::<Result<_>>()?
        };
        Ok(Self { gpu: gpu.clone(), float, rows, cols, passes })
    }

    pub(super) fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    pub(super) fn matrix_bytes(&self) -> usize {
        self.rows * self.cols * self.float.bytes()
    }

    pub(super) fn not_whole(&self, len: usize) -> String {
        let Self { rows, cols, float, .. } = self;
        format!("{len} bytes are not a whole number of {rows} x {cols} matrices of {float:?}")
    }

    pub(super) fn methods(&self) -> Vec<Method> {
        let method = |pass: &Pass| match pass {
            Pass::Small(_) => Method::Shared,
            Pass::Direct(_) => Method::Direct,
            Pass::Tile(tile) if tile.is_specialised() => Method::SpecialisedFft,
            Pass::Tile(_) => Method::Fft,
            Pass::Long(_) => Method::LongFft,
        };
        self.passes.iter().map(method).collect()
    }

    pub(crate) fn run(
        &self,
        stream: &Stream,
        from: DeviceSlice<'_>,
        to: DeviceSlice<'_>,
        direction: Direction,
        scratch: &Scratch,
    ) -> Result<()> {
        [stream.gpu(), from.gpu(), to.gpu()].into_iter().try_for_each(|gpu| self.gpu.expect_same(gpu))?;
        let (len, size) = (from.len(), self.float.bytes());
        require!(len == to.len(), "the input has {len} bytes, but the output has {}", to.len());
        require!(len.is_multiple_of(self.matrix_bytes()), "{}", self.not_whole(len));
        let distance = from.address().abs_diff(to.address());
        require!(distance == 0 || distance >= len as u64, "the input and the output overlap in part");
        let aligned = (from.address() | to.address()).is_multiple_of(size as u64);
        require!(aligned || len == 0, "the memory is not aligned to its values' {size} bytes");

        let part_len = (MAX_LINES / self.rows.max(self.cols)).saturating_mul(self.matrix_bytes());
        for start in (0..len).step_by(part_len) {
            let part = start..len.min(start.saturating_add(part_len));
            let (from, to, values) = (from.slice(part.clone()), to.slice(part.clone()), part.len() / size);
            let mut job =
                PassInput { stream, from, to, values, inverse: direction == Direction::Inverse, scratch };
            for pass in &self.passes {
                match pass {
                    Pass::Small(pass) => pass.run(job),
                    Pass::Direct(pass) => pass.run(job),
                    Pass::Tile(pass) => pass.run(job),
                    Pass::Long(pass) => pass.run(job),
                }?;
                job.from = to;
            }
        }
        Ok(())
    }
}
