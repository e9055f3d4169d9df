//! The lossy filter: each value becomes a whole number of steps, and a step grows with its row's and column's scale.

use super::grid::{Grid, Number, narrow, ones, signed};
use super::list;
use super::scales::{Scales, sum};
use crate::chunk::Cursor;
use crate::model::{residual_bias, widen};
use crate::{Error, Isa};

/// Scales are in eighths of an octave.
const PLACES: u32 = 3;
/// Steps lie from 2^-90 to 2^90, so that no product is infinite or denormal.
const STEPS: std::ops::RangeInclusive<i64> = 37 << 23..=217 << 23;

/// The steps of a chunk's values.
#[derive(Debug)]
pub struct Lossy {
    /// Where the values lie. They are bf16, f16 or f32.
    pub grid: Grid,
    /// The bits of the `f32` step where both scales are zero.
    pub step: u32,
    /// The logarithms of the rows' scales.
    pub rows: Vec<i16>,
    /// Those of the columns'.
    pub columns: Vec<i16>,
}

impl Lossy {
    /// With the step that gives normally distributed values this many bits.
    pub(super) fn choose(isa: Isa, data: &[u8], grid: Grid, bits: f64) -> Option<Self> {
        grid.number.is_float().then_some(())?;
        let Scales { typical, rows, columns, .. } = Scales::measure(isa, data, grid, PLACES);
        let mut filter = Self { grid, step: (typical * 5.2).to_bits(), rows, columns };
        filter.coarsen(-bits);
        Some(filter)
    }

    /// Widens the step by this many octaves.
    pub(super) fn coarsen(&mut self, octaves: f64) {
        self.step = (f64::from(self.step) + octaves * f64::from(1 << 23)) as u32;
    }

    pub(super) fn is_valid(&self) -> bool {
        let fits = |row: Option<&i16>, column: Option<&i16>| {
            let scale: i64 = row.into_iter().chain(column).map(|&log| i64::from(log)).sum();
            STEPS.contains(&(i64::from(self.step) + (scale << (23 - PLACES))))
        };
        [Number::BF16, Number::F16, Number::F32].contains(&self.grid.number)
            && fits(self.rows.iter().min(), self.columns.iter().min())
            && fits(self.rows.iter().max(), self.columns.iter().max())
    }

    pub(super) fn write(&self, out: &mut Vec<u8>) {
        self.grid.write(out);
        out.extend(self.step.to_le_bytes());
        list::write(&self.rows, out);
        list::write(&self.columns, out);
    }

    pub(super) fn read(cursor: &mut Cursor<'_>, len: usize) -> Result<Self, Error> {
        let (grid, step) = (Grid::read(cursor, len)?, u32::from_le_bytes(cursor.array()?));
        let (rows, columns) = (list::read(cursor, grid.rows())?, list::read(cursor, grid.columns)?);
        Some(Self { grid, step, rows, columns })
            .filter(Self::is_valid)
            .ok_or(Error::Corrupt("a lossy chunk's steps are out of range"))
    }

    /// Replaces each value by `convert` of it and its step.
    #[inline(always)]
    fn map<const W: usize>(&self, data: &mut [u8], convert: impl Fn(u32, f32) -> u32) {
        let values = data.as_chunks_mut::<W>().0;
        let raise = |step: u32, log: i16| step.wrapping_add((log as u32) << (23 - PLACES));
        for segment in self.grid.segments() {
            let step = raise(self.step, self.rows[segment.row]);
            for (value, &column) in values[segment.values].iter_mut().zip(&self.columns[segment.columns]) {
                *value = narrow(convert(widen(*value), f32::from_bits(raise(step, column))));
            }
        }
    }

    /// Turns values into numbers of steps. Returns false if one is not finite, or is out of reach.
    pub(super) fn apply(&self, isa: Isa, data: &mut [u8]) -> bool {
        /// Adding this leaves the nearest whole number in a float's low bits.
        const ROUND: f32 = 12_582_912.0;
        const REACH: f32 = 32_000.0;
        let number = self.grid.number;
        let limit = (2 * number.exponent_bias() + 1).min(number.exponent_bias() + 90) << number.mantissa();
        with_width!(isa, number.width(), W => {
            let largest = greatest::<W>(data, |value| value & ones(number.top()));
            self.map::<W>(data, #[inline(always)] move |value, step| {
                let steps = (number.value(value) / step).clamp(-REACH, REACH);
                (steps + ROUND).to_bits().wrapping_sub(ROUND.to_bits()).wrapping_add(residual_bias(W))
            });
            largest < limit && greatest::<W>(data, |steps| steps.abs_diff(residual_bias(W))) < REACH as u32
        })
    }

    pub(super) fn undo(&self, isa: Isa, data: &mut [u8]) {
        #[inline(always)]
        fn product<const W: usize>(steps: u32, step: f32) -> u32 {
            (signed::<W>(steps.wrapping_sub(residual_bias(W))) as f32 * step).to_bits()
        }
        isa.vectorise(
            #[inline(always)]
            || match self.grid.number {
                Number::BF16 => self.map::<2>(
                    data,
                    #[inline(always)]
                    |steps, step| round_off(product::<2>(steps, step), 16),
                ),
                Number::F16 => self.map::<2>(
                    data,
                    #[inline(always)]
                    |steps, step| to_f16(product::<2>(steps, step)),
                ),
                _ => self.map::<4>(data, product::<4>),
            },
        );
    }
}

#[inline(always)]
fn greatest<const W: usize>(data: &[u8], measure: impl Fn(u32) -> u32) -> u32 {
    let mut greatest = 0;
    for &value in data.as_chunks::<W>().0 {
        greatest = greatest.max(measure(widen(value)));
    }
    greatest
}

/// Drops low bits, rounding to the nearest and ties to even.
#[inline(always)]
fn round_off(bits: u32, count: u32) -> u32 {
    bits.wrapping_add(ones(count - 1) + (bits >> count & 1)) >> count
}

/// The nearest finite f16 to the f32 with these bits.
#[inline(always)]
fn to_f16(bits: u32) -> u32 {
    let magnitude = (bits & ones(31)).min(65_504f32.to_bits());
    // In a sum with a half, the last place is that of f16's denormals.
    let denormal = (f32::from_bits(magnitude) + 0.5).to_bits().wrapping_sub(0.5f32.to_bits());
    let normal = round_off(magnitude.wrapping_sub(112 << 23), 13);
    bits >> 31 << 15 | if magnitude < 113 << 23 { denormal } else { normal }
}

/// The sum of the squared differences between two arrays of floats, and that of the first's squares.
pub fn squared_error(isa: Isa, number: Number, exact: &[u8], lossy: &[u8]) -> (f64, f64) {
    let (mut errors, mut squares) = (0.0, 0.0);
    with_width!(isa, number.width(), W => {
        for (exact, lossy) in exact.as_chunks::<W>().0.chunks(4096).zip(lossy.as_chunks::<W>().0.chunks(4096)) {
            // The square of an f32 may be too large or too small for one.
            let value = |value| f64::from(number.value(widen(value)));
            errors += sum(exact, lossy, #[inline(always)] |a, b| (value(a) - value(b)) * (value(a) - value(b)));
            squares += sum(exact, exact, #[inline(always)] |a, _| value(a) * value(a));
        }
    });
    (errors, squares)
}
