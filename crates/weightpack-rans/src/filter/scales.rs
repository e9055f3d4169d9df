//! Measuring the scales of a matrix's rows and columns.
//!
//! Sums are taken in a fixed order, and logarithms are read off a float's bits, so every machine finds the same.

use std::ops::AddAssign;

use super::grid::Grid;
use super::list;
use crate::Isa;
use crate::model::widen;

/// A scale is held within this many octaves of the middle one.
const REACH: i32 = 10;
const OCTAVE: i32 = 1 << 23;

/// Adds up a function of pairs in an order that vector units can follow.
#[inline(always)]
pub(super) fn sum<T: Copy, S: Copy + Default + AddAssign>(
    first: &[T],
    second: &[T],
    term: impl Fn(T, T) -> S,
) -> S {
    let ((runs, rest), (other_runs, other_rest)) = (first.as_chunks::<32>(), second.as_chunks::<32>());
    let mut sums = [S::default(); 32];
    for (run, other) in runs.iter().zip(other_runs) {
        for lane in 0..32 {
            sums[lane] += term(run[lane], other[lane]);
        }
    }
    for (lane, (&a, &b)) in rest.iter().zip(other_rest).enumerate() {
        sums[lane] += term(a, b);
    }
    for half in [16, 8, 4, 2, 1] {
        for lane in 0..half {
            let other = sums[lane + half];
            sums[lane] += other;
        }
    }
    sums[0]
}

/// A value's magnitude is about `typical` times its row's scale times its column's.
pub(super) struct Scales {
    pub(super) typical: f32,
    /// Logarithms. Those of rows, or of columns, are all zero if they would not pay for their bytes.
    pub(super) rows: Vec<i16>,
    pub(super) columns: Vec<i16>,
    /// For each column, how many values are negative.
    pub(super) negatives: Vec<u32>,
}

impl Scales {
    /// The logarithms have `places` binary places.
    pub(super) fn measure(isa: Isa, data: &[u8], grid: Grid, places: u32) -> Self {
        let (mut sums, mut negatives) = (vec![0.0; grid.columns], vec![0; grid.columns]);
        let rows = with_width!(isa, grid.number.width(), W => {
            add_up::<W>(data.as_chunks().0, grid, &mut sums, &mut negatives)
        });
        let (whole, extra) = (grid.values / grid.columns, grid.values % grid.columns);
        for (column, sum) in sums.iter_mut().enumerate() {
            let has_extra = (column + grid.columns - grid.first) % grid.columns < extra;
            *sum /= (whole + usize::from(has_extra)).max(1) as f32;
        }
        let (typical, rows) = logarithms(&rows, grid, places);
        let (factor, columns) = logarithms(&sums, grid, places);
        Self { typical: typical * factor, rows, columns, negatives }
    }
}

/// Returns the rows' mean magnitudes, and adds each value to its column's sum in units of its row's.
#[inline(always)]
fn add_up<const W: usize>(
    values: &[[u8; W]],
    grid: Grid,
    sums: &mut [f32],
    negatives: &mut [u32],
) -> Vec<f32> {
    let (number, mut means) = (grid.number, Vec::with_capacity(grid.rows()));
    for segment in grid.segments() {
        let values = &values[segment.values];
        let mean = sum(
            values,
            values,
            #[inline(always)]
            |value, _| number.magnitude(widen(value)),
        );
        means.push(mean / values.len() as f32);
        let inverse = values.len() as f32 / mean.max(1e-30);
        let columns = sums[segment.columns.clone()].iter_mut().zip(&mut negatives[segment.columns]);
        for (&value, (sum, negatives)) in values.iter().zip(columns) {
            *sum += number.magnitude(widen(value)) * inverse;
            *negatives = negatives.wrapping_add(widen(value) >> (8 * W - 1));
        }
    }
    means
}

/// The middle scale, and the logarithm of each in relation to it.
fn logarithms(scales: &[f32], grid: Grid, places: u32) -> (f32, Vec<i16>) {
    let mut logs: Vec<_> = scales.iter().map(|scale| scale.to_bits() as i32).filter(|&log| log > 0).collect();
    let half = logs.len() / 2;
    let middle = if logs.is_empty() { 0 } else { *logs.select_nth_unstable(half).1 };
    let (unit, mut gain) = (OCTAVE >> places, 0.0);
    let round = |&scale: &f32| {
        let log = if scale > 0.0 { scale.to_bits() as i32 - middle } else { 0 };
        let log = log.clamp(-REACH * OCTAVE, REACH * OCTAVE);
        let rounded = (log + unit / 2).div_euclid(unit);
        // Coding a value as if its scale were `d` octaves off costs about d² ln 2 bits.
        let squared = |log: i32| f64::from(log) / f64::from(OCTAVE) * (f64::from(log) / f64::from(OCTAVE));
        gain += (squared(log) - squared(log - rounded * unit)) * std::f64::consts::LN_2;
        rounded as i16
    };
    let mut list: Vec<_> = scales.iter().map(round).collect();
    if gain * (grid.values as f64) < (scales.len() * list::cost(&list)) as f64 {
        list.fill(0);
    }
    (f32::from_bits(middle as u32), list)
}
