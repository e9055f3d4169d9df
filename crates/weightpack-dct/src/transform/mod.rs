//! The orthonormal DCT-II and its inverse.
//!
//! Both passes rest on one identity: with a line's even values first and its odd values after them in
//! reverse, the DCT is the FFT of that line turned by a quarter of a sample. The inverse of an orthonormal
//! map is its transpose, so each inverse runs the same steps backwards. It keeps the forward FFT by storing
//! bin `k` at `-k`.

mod columns;
mod rows;
mod simd;

use std::fmt;
use std::hint::black_box;

use rustdct::DctNum;
use rustdct::num_complex::Complex;
use rustdct::rustfft::FftPlanner;

use crate::error::{Result, ensure};
use crate::parallel;
use columns::ColumnPass;
use rows::RowPass;
use sealed::{Direction, Plan, Sealed};

/// The most values along one side of a matrix.
pub const MAX_SIDE: usize = 1 << 29;

/// A bound on the values that a side's tables and scratch take. Large factors need a convolution, which takes most.
fn plan_len(side: usize) -> usize {
    let mut large = side;
    for prime in [2, 3, 5, 7, 11] {
        while large.is_multiple_of(prime) {
            large /= prime;
        }
    }
    side.saturating_mul(12).saturating_add(large.saturating_mul(36))
}

pub(crate) fn check_sides(rows: usize, cols: usize) -> Result<()> {
    let fits = rows.max(cols) <= MAX_SIDE;
    ensure!(fits, TooLarge, "a {rows} x {cols} matrix has a side over the limit of {MAX_SIDE} values");
    Ok(())
}

mod sealed {
    #[derive(Clone, Copy, PartialEq, Eq)]
    pub enum Direction {
        Forward,
        Inverse,
    }

    pub type Plan<T> = Box<dyn Fn(&mut [T], Direction) + Send + Sync>;

    /// Planning behind a function that is not generic compiles the FFTs once, here, and not in every caller.
    pub trait Sealed: bytemuck::Pod + Send + Sync + 'static {
        fn plan(rows: usize, cols: usize) -> Plan<Self>;
    }
}

/// A type that can be transformed: `f32` or `f64`.
pub trait Real: Sealed {}

trait Float: DctNum {
    fn narrow(value: f64) -> Self;
}

macro_rules! real {
    ($float:ty) => {
        impl Real for $float {}

        impl Sealed for $float {
            fn plan(rows: usize, cols: usize) -> Plan<Self> {
                plan(rows, cols)
            }
        }

        impl Float for $float {
            fn narrow(value: f64) -> Self {
                value as Self
            }
        }
    };
}

real!(f32);
real!(f64);

fn plan<T: Float>(rows: usize, cols: usize) -> Plan<T> {
    // A single column lies in memory as a single row does.
    let (rows, cols) = if cols == 1 { (1, rows) } else { (rows, cols) };
    let mut planner = FftPlanner::new();
    let row_pass = RowPass::new(cols, &mut planner);
    let column_pass = (rows > 1).then(|| ColumnPass::new(rows, cols, &mut planner));
    Box::new(move |data, direction| {
        parallel::for_each_part(data, cols, |part| row_pass.run(part, direction));
        if let Some(pass) = &column_pass {
            parallel::for_each_part(data, rows * cols, |part| pass.run(part, direction));
        }
    })
}

/// A plan for the orthonormal DCT-II of row-major matrices of one size, and for its inverse.
///
/// The values are those of SciPy's `dctn` and `idctn` with `norm="ortho"`. A 1-D transform is a matrix of
/// one row. A slice that holds several matrices is a batch, and each is transformed on its own.
pub struct Dct<T: Real> {
    rows: usize,
    cols: usize,
    plan: Plan<T>,
}

impl<T: Real> Dct<T> {
    /// Plans for matrices of `rows` by `cols`.
    ///
    /// # Errors
    /// If a side is zero or over [`MAX_SIDE`], or the matrix and its plan could not fit in memory.
    pub fn new(rows: usize, cols: usize) -> Result<Self> {
        ensure!(rows > 0 && cols > 0, InvalidArgument, "a {rows} x {cols} matrix has no DCT: it is empty");
        check_sides(rows, cols)?;
        // The planners abort when memory runs out, so ask first whether there is enough. The black box keeps the
        // optimiser from dropping the question.
        let needed = rows.saturating_mul(cols).max(plan_len(rows).saturating_add(plan_len(cols)));
        let fits = black_box(&mut Vec::<T>::new()).try_reserve_exact(needed).is_ok();
        ensure!(fits, TooLarge, "a {rows} x {cols} matrix, or its plan, does not fit in memory");
        Ok(Self { rows, cols, plan: T::plan(rows, cols) })
    }

    /// Replaces each matrix in `data` by its DCT-II.
    ///
    /// # Errors
    /// If `data` is not a whole number of matrices.
    pub fn forward(&self, data: &mut [T]) -> Result<()> {
        self.run(data, Direction::Forward)
    }

    /// Replaces each matrix in `data` by its inverse DCT-II, which is the DCT-III.
    ///
    /// # Errors
    /// If `data` is not a whole number of matrices.
    pub fn inverse(&self, data: &mut [T]) -> Result<()> {
        self.run(data, Direction::Inverse)
    }

    fn run(&self, data: &mut [T], direction: Direction) -> Result<()> {
        let Self { rows, cols, .. } = *self;
        let (len, size) = (data.len(), rows * cols);
        ensure!(
            len.is_multiple_of(size),
            WrongShape,
            "{len} values are not a whole number of {rows} x {cols} matrices"
        );
        (self.plan)(data, direction);
        Ok(())
    }
}

impl<T: Real> fmt::Debug for Dct<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dct").field("rows", &self.rows).field("cols", &self.cols).finish_non_exhaustive()
    }
}

/// `exp(-2 pi i k / n)`.
fn turn(k: usize, n: usize) -> Complex<f64> {
    Complex::cis(-std::f64::consts::TAU * k as f64 / n as f64)
}

fn narrow<T: Float>(value: Complex<f64>) -> Complex<T> {
    Complex::new(T::narrow(value.re), T::narrow(value.im))
}

/// Complex scratch space that starts on a cache line, which the FFT's vector loads need for full speed.
struct Scratch<T>(Vec<Complex<T>>);

impl<T: DctNum> Scratch<T> {
    const SLACK: usize = 64 / size_of::<Complex<T>>();

    fn new(len: usize) -> Self {
        Self(vec![Complex::new(T::zero(), T::zero()); len + Self::SLACK])
    }

    fn get(&mut self) -> &mut [Complex<T>] {
        let start = self.0.as_ptr().align_offset(64).min(Self::SLACK);
        let len = self.0.len() - Self::SLACK;
        &mut self.0[start..start + len]
    }
}
