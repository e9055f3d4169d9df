//! The pass down columns.
//!
//! Two neighbouring columns are the real and imaginary parts of one complex line, so one FFT serves both.
//! With its bins `Z` and `t[k] = exp(-i pi k / 2n) / sqrt(2n)`, the pair's outputs are
//! `X[k] = P + Q` and `X[n-k] = i (P - Q)`, where `P = t[k] Z[k]` and `Q = conj(t[k]) Z[n-k]`.

use std::ops::Range;
use std::sync::Arc;

use rustdct::num_complex::Complex;
use rustdct::rustfft::{Fft, FftPlanner};

use super::{Direction, Float, Scratch, narrow, simd, turn};
use crate::parallel;

/// Columns taken at once. Whole cache lines are read from each row, and the lines stay in the L2 cache.
const STRIP: usize = 32;

/// How many rows ahead to prefetch. The processor does not follow strides of a page or more by itself.
const AHEAD: usize = 8;

pub(super) struct ColumnPass<T> {
    fft: Arc<dyn Fft<T>>,
    width: usize,
    /// `t[k]` for `0 < k <= n/2`.
    twiddles: Vec<Complex<T>>,
    /// The scale of output 0.
    edge: T,
}

/// Some columns of a matrix.
trait Band<T> {
    fn row(&mut self, index: usize) -> &mut [T];

    /// Prefetches `W` columns of row `index`, if that is one of the `rows` and the strip is a wide one.
    #[inline(always)]
    fn prefetch<const W: usize>(&mut self, index: usize, rows: usize, start: usize) {
        if W == STRIP && index < rows {
            simd::prefetch(&self.row(index)[start..][..W]);
        }
    }
}

/// All the columns: the matrix and its width.
impl<T> Band<T> for (&mut [T], usize) {
    fn row(&mut self, index: usize) -> &mut [T] {
        &mut self.0[index * self.1..][..self.1]
    }
}

/// One thread's share: a piece of each row.
impl<T> Band<T> for Vec<&mut [T]> {
    fn row(&mut self, index: usize) -> &mut [T] {
        self[index]
    }
}

/// The complex lines of a strip, `stride` apart, and the FFT's scratch space.
struct Workspace<T> {
    lines: Scratch<T>,
    stride: usize,
    scratch: Scratch<T>,
}

impl<T: Float> ColumnPass<T> {
    pub(super) fn new(n: usize, width: usize, planner: &mut FftPlanner<T>) -> Self {
        let scale = (0.5 / n as f64).sqrt();
        Self {
            fft: planner.plan_fft_forward(n),
            width,
            twiddles: (1..=n / 2).map(|k| narrow(turn(k, 4 * n) * scale)).collect(),
            edge: T::narrow((n as f64).sqrt().recip()),
        }
    }

    /// Transforms the columns of each matrix in `data`.
    pub(super) fn run(&self, data: &mut [T], direction: Direction) {
        let size = self.fft.len() * self.width;
        let band_width = self.width.div_ceil(parallel::tasks(size)).next_multiple_of(STRIP);
        if band_width >= self.width {
            let mut workspace = self.workspace();
            for matrix in data.chunks_exact_mut(size) {
                self.run_band(&mut (matrix, self.width), &mut workspace, direction);
            }
            return;
        }
        for matrix in data.chunks_exact_mut(size) {
            let mut bands: Vec<Vec<&mut [T]>> =
                (0..self.width.div_ceil(band_width)).map(|_| Vec::with_capacity(self.fft.len())).collect();
            for row in matrix.chunks_exact_mut(self.width) {
                bands.iter_mut().zip(row.chunks_mut(band_width)).for_each(|(band, piece)| band.push(piece));
            }
            parallel::map(bands, |mut band| self.run_band(&mut band, &mut self.workspace(), direction));
        }
    }

    fn workspace(&self) -> Workspace<T> {
        // An odd number of cache lines between lines keeps them out of each other's cache sets.
        let per_cache_line = 64 / size_of::<Complex<T>>();
        let stride = (self.fft.len().div_ceil(per_cache_line) | 1) * per_cache_line;
        Workspace {
            lines: Scratch::new(stride * self.width.min(STRIP).div_ceil(2)),
            stride,
            scratch: Scratch::new(self.fft.get_inplace_scratch_len()),
        }
    }

    fn run_band(&self, band: &mut impl Band<T>, workspace: &mut Workspace<T>, direction: Direction) {
        let width = band.row(0).len();
        let whole = width - width % STRIP;
        for start in (0..whole).step_by(STRIP) {
            self.run_strip::<STRIP>(band, start..start + STRIP, workspace, direction);
        }
        let mut start = whole;
        while width - start >= 8 {
            self.run_strip::<8>(band, start..start + 8, workspace, direction);
            start += 8;
        }
        for start in (start..width).step_by(2) {
            self.run_strip::<2>(band, start..width.min(start + 2), workspace, direction);
        }
    }

    /// Transforms `columns`, which are `W` wide but for the last column of an odd width.
    fn run_strip<const W: usize>(
        &self,
        band: &mut impl Band<T>,
        columns: Range<usize>,
        workspace: &mut Workspace<T>,
        direction: Direction,
    ) {
        let n = self.fft.len();
        let stride = workspace.stride;
        let mut lines = Lines::<T, W> { values: &mut workspace.lines.get()[..stride * W / 2], stride };
        let place = |row: usize| if row.is_multiple_of(2) { row / 2 } else { n - 1 - row / 2 };
        let mirrored = (1..).zip(&self.twiddles).map(|(k, &twiddle)| (k, n - k, twiddle));
        let scale = |values: [T; W]| values.map(|value| value * self.edge);

        if direction == Direction::Forward {
            for row in 0..n {
                band.prefetch::<W>(row + AHEAD, n, columns.start);
                lines.set(place(row), load(band.row(row), &columns));
            }
        } else {
            lines.set(0, scale(load(band.row(0), &columns)));
            for (k, mirror, t) in mirrored.clone() {
                band.prefetch::<W>(k + AHEAD, n, columns.start);
                band.prefetch::<W>(mirror.wrapping_sub(AHEAD), n, columns.start);
                let (low, high) = (load(band.row(k), &columns), load(band.row(mirror), &columns));
                let (low, high) = combine(low, high, |x, y| {
                    let y = times_i(y);
                    (t * (x + y), t.conj() * (x - y))
                });
                lines.set(k, low);
                lines.set(mirror, high);
            }
        }

        for line in lines.values.chunks_exact_mut(stride) {
            self.fft.process_with_scratch(&mut line[..n], workspace.scratch.get());
        }

        if direction == Direction::Forward {
            store(band.row(0), &columns, scale(lines.get(0)));
            for (k, mirror, t) in mirrored {
                band.prefetch::<W>(k + AHEAD, n, columns.start);
                band.prefetch::<W>(mirror.wrapping_sub(AHEAD), n, columns.start);
                let (low, high) = combine(lines.get(k), lines.get(mirror), |x, y| {
                    let (p, q) = (t * x, t.conj() * y);
                    (p + q, times_i(p - q))
                });
                store(band.row(mirror), &columns, high);
                store(band.row(k), &columns, low);
            }
        } else {
            for row in 0..n {
                band.prefetch::<W>(row + AHEAD, n, columns.start);
                store(band.row(row), &columns, lines.get(place(row)));
            }
        }
    }
}

/// `W / 2` complex lines, read and written across: one entry of each is `W` values of a matrix row.
struct Lines<'a, T, const W: usize> {
    values: &'a mut [Complex<T>],
    stride: usize,
}

impl<T: Float, const W: usize> Lines<'_, T, W> {
    #[inline(always)]
    fn get(&self, index: usize) -> [T; W] {
        let mut row = [T::zero(); W];
        for (line, pair) in row.as_chunks_mut::<2>().0.iter_mut().enumerate() {
            let value = self.values[line * self.stride + index];
            *pair = [value.re, value.im];
        }
        row
    }

    #[inline(always)]
    fn set(&mut self, index: usize, row: [T; W]) {
        for (line, &[re, im]) in row.as_chunks::<2>().0.iter().enumerate() {
            self.values[line * self.stride + index] = Complex::new(re, im);
        }
    }
}

#[inline(always)]
fn load<T: Float, const W: usize>(row: &[T], columns: &Range<usize>) -> [T; W] {
    let mut values = [T::zero(); W];
    if W == 2 && columns.len() == 1 {
        values[0] = row[columns.start];
    } else {
        values.copy_from_slice(&row[columns.start..][..W]);
    }
    values
}

#[inline(always)]
fn store<T: Float, const W: usize>(row: &mut [T], columns: &Range<usize>, values: [T; W]) {
    if W == 2 && columns.len() == 1 {
        row[columns.start] = values[0];
    } else {
        row[columns.start..][..W].copy_from_slice(&values);
    }
}

/// Applies `butterfly` to each pair of columns of two rows.
#[inline(always)]
fn combine<T: Float, const W: usize>(
    mut low: [T; W],
    mut high: [T; W],
    butterfly: impl Fn(Complex<T>, Complex<T>) -> (Complex<T>, Complex<T>),
) -> ([T; W], [T; W]) {
    for (low, high) in low.as_chunks_mut::<2>().0.iter_mut().zip(high.as_chunks_mut::<2>().0) {
        let (x, y) = butterfly(Complex::new(low[0], low[1]), Complex::new(high[0], high[1]));
        (*low, *high) = ([x.re, x.im], [y.re, y.im]);
    }
    (low, high)
}

#[inline(always)]
fn times_i<T: Float>(value: Complex<T>) -> Complex<T> {
    Complex::new(-value.im, value.re)
}
