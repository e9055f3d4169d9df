//! The filter of the best mode. A float's bits are nearly its logarithm, so taking an offset for its row and one
//! for its column from them divides out those scales, and is exactly undone.

use super::grid::{Grid, narrow, ones, signed};
use super::list;
use super::scales::Scales;
use crate::chunk::Cursor;
use crate::model::widen;
use crate::{Error, Isa};

/// Floats' offsets are in quarters of an octave.
const PLACES: u32 = 2;

/// An offset for each row and each column.
#[derive(Debug)]
pub struct Offsets {
    /// Where the values lie.
    pub grid: Grid,
    /// The position that the top bit is moved to. Just under the exponent, it becomes part of the symbol.
    pub sign: u8,
    /// The rows' offsets.
    pub rows: Vec<i16>,
    /// Twice the columns' offsets, plus 1 where a column's signs are flipped.
    pub columns: Vec<i16>,
}

impl Offsets {
    pub(super) fn choose(isa: Isa, data: &[u8], grid: Grid) -> Self {
        if !grid.number.is_float() {
            let (sign, rows) = (grid.number.top() as u8, vec![0; grid.rows()]);
            return Self { grid, sign, rows, columns: means(isa, data, grid) };
        }
        let Scales { mut rows, mut columns, negatives, .. } = Scales::measure(isa, data, grid, PLACES);
        // Magnitudes only grow, so that the smallest do not wrap round.
        let largest = |list: &[i16]| list.iter().copied().max().unwrap_or(0);
        let lift = largest(&rows) + largest(&columns);
        rows.iter_mut().for_each(|row| *row -= lift);

        // Signs that lean by `lean` save about 0.72 lean² bits each. Coding them is slower, so they must save a
        // thousandth.
        let (height, top) = (grid.values as f64 / grid.columns as f64, grid.number.top());
        let leaning: f64 = negatives.iter().map(|&count| (2.0 * f64::from(count) - height).abs()).sum();
        let gain = 0.72 * leaning * leaning / grid.values as f64 - grid.columns as f64;
        let has_flips = gain > (0.015 + f64::from(top) / 1000.0) * grid.values as f64;
        for (column, &count) in columns.iter_mut().zip(&negatives) {
            *column = *column << 1 | i16::from(has_flips && 2.0 * f64::from(count) > height);
        }
        let sign = if has_flips { (grid.number.mantissa() - 1).min(top - 7) } else { top };
        Self { grid, sign: sign as u8, rows, columns }
    }

    pub(super) fn has_flips(&self) -> bool {
        u32::from(self.sign) < self.grid.number.top()
    }

    pub(super) fn write(&self, out: &mut Vec<u8>) {
        self.grid.write(out);
        out.push(self.sign);
        list::write(&self.rows, out);
        let unused = u32::from(!self.has_flips());
        list::write(&self.columns.iter().map(|column| column >> unused).collect::<Vec<_>>(), out);
    }

    pub(super) fn read(cursor: &mut Cursor<'_>, len: usize) -> Result<Self, Error> {
        let (grid, sign) = (Grid::read(cursor, len)?, cursor.byte()?);
        let top = grid.number.top() as u8;
        if sign > top || (sign < top && !grid.number.is_float()) {
            return Err(Error::Corrupt("a filter's sign is out of place"));
        }
        let (rows, mut columns) = (list::read(cursor, grid.rows())?, list::read(cursor, grid.columns)?);
        columns.iter_mut().for_each(|column| *column <<= u32::from(sign == top));
        Ok(Self { grid, sign, rows, columns })
    }

    pub(super) fn apply(&self, isa: Isa, data: &mut [u8]) {
        with_width!(isa, self.grid.number.width(), W => self.convert::<W, true>(data.as_chunks_mut().0));
    }

    pub(super) fn undo(&self, isa: Isa, data: &mut [u8]) {
        with_width!(isa, self.grid.number.width(), W => self.convert::<W, false>(data.as_chunks_mut().0));
    }

    #[inline(always)]
    fn convert<const W: usize, const APPLY: bool>(&self, values: &mut [[u8; W]]) {
        // Told that no shift passes the values' width, the compiler keeps its lanes that narrow.
        let (number, top) = (self.grid.number, 8 * W as u32 - 1);
        let (unit, sign) = (number.mantissa().saturating_sub(PLACES) & top, u32::from(self.sign) & top);
        let (under, summed) = (ones(sign), if number.is_float() { ones(top) } else { !0 });
        for segment in self.grid.segments() {
            let row = i32::from(self.rows[segment.row]);
            for (place, &column) in values[segment.values].iter_mut().zip(&self.columns[segment.columns]) {
                let (value, flip) = (widen(*place), (column as u32) << top);
                let offset = (row.wrapping_add(i32::from(column >> 1)) as u32) << unit;
                *place = narrow(if APPLY {
                    let value = value.wrapping_sub(offset) & summed | (value ^ flip) & !summed;
                    (value & !under) << 1 | u32::from(value & 1 << top != 0) << sign | value & under
                } else {
                    let value = (value >> sign) << top | value >> 1 & !under | value & under;
                    value.wrapping_add(offset) & summed | (value ^ flip) & !summed
                });
            }
        }
    }
}

/// Twice the mean of each column of integers, or zeros if those would not pay.
fn means(isa: Isa, data: &[u8], grid: Grid) -> Vec<i16> {
    let (mut sums, mut squares) = (vec![0.0f32; grid.columns], vec![0.0f32; grid.columns]);
    with_width!(isa, grid.number.width(), W => {
        for segment in grid.segments() {
            let columns = sums[segment.columns.clone()].iter_mut().zip(&mut squares[segment.columns]);
            for (&value, (sum, square)) in data.as_chunks::<W>().0[segment.values].iter().zip(columns) {
                let value = signed::<W>(widen(value)) as f32;
                (*sum, *square) = (*sum + value, *square + value * value);
            }
        }
    });
    let height = grid.values as f32 / grid.columns as f32;
    let mut means: Vec<_> = sums.iter().map(|sum| (sum / height).round().clamp(-8e3, 8e3) as i16).collect();
    let saved =
        means.iter().zip(&sums).map(|(&mean, sum)| f32::from(mean) * (2.0 * sum - f32::from(mean) * height));
    let gain = 0.72 * saved.sum::<f32>() / squares.iter().sum::<f32>().max(1.0) * grid.values as f32;
    let factor = if gain > list::cost(&means) as f32 { 2 } else { 0 };
    means.iter_mut().for_each(|mean| *mean *= factor);
    means
}
