//! The filter that tells a fine-tune's values from its base's.
//!
//! Training moves small and large weights by about as much, while floats lie closer together the smaller they are.
//! So each value gets a *level* on a ladder whose rungs are evenly spaced around zero, and are the floats themselves
//! further out. Differences of levels then have one distribution. What a level leaves open is kept as spare bits.

use std::ops::Range;

use super::grid::{Grid, Number, narrow, ones, signed};
use super::list::{self, BitWriter, peek};
use super::scales::sum;
use crate::chunk::Cursor;
use crate::model::{residual_bias, widen};
use crate::{Error, Isa};

/// The spare bits of each run of this many values can be found without those before.
pub const SPAN: usize = 4096;
/// A value under the first rung keeps its mantissa and this many bits of exponent.
const TINY_BITS: u32 = 3;

/// How a chunk's values follow from a base's.
#[derive(Debug)]
pub struct Difference {
    /// Where the values lie.
    pub grid: Grid,
    /// How many low bits are zero in every value.
    pub low: u8,
    /// For each row, the number of exponents whose floats are closer together than its rungs.
    pub grains: Vec<i16>,
    /// The bytes of the payload that are spare bits.
    pub spare: Range<usize>,
    /// For each span, the 4-byte offset of its spare bits. With no spare bits, it is empty.
    pub starts: Range<usize>,
}

/// One row's rungs.
#[derive(Clone, Copy)]
struct Ladder {
    low: u32,
    mantissa: u32,
    grain: u32,
}

impl Ladder {
    #[inline(always)]
    fn magnitude<const W: usize>(self, value: u32) -> u32 {
        (value & ones(8 * W as u32 - 1)) >> self.low
    }

    /// The rung at or under a magnitude.
    #[inline(always)]
    fn rung(self, magnitude: u32) -> u32 {
        let exponent = ((magnitude >> self.mantissa).max(1).wrapping_sub(1)).min(self.grain);
        magnitude.wrapping_sub(exponent << self.mantissa) >> self.grain.wrapping_sub(exponent).min(31)
    }

    /// The least magnitude on a rung, and the number of spare bits to add to it.
    #[inline(always)]
    fn foot<const W: usize>(self, rung: u32, base: u32) -> (u32, u32) {
        let Self { low, mantissa, grain } = self;
        let exponent = (rung.min(1 << mantissa) as i32 as f32).to_bits() >> 23;
        let count = (127 + mantissa).wrapping_sub(exponent).min(grain);
        let foot = (grain.wrapping_sub(count) << mantissa).wrapping_add(rung << (count & 31));
        let tiny = grain.saturating_sub(mantissa + ones(TINY_BITS)) << mantissa;
        let usual = (foot & ones(8 * W as u32 - 1) >> low, count);
        let lowest = if grain > mantissa + 1 { (tiny, mantissa + TINY_BITS) } else { usual };
        // The zeros of a pruned model cost nothing.
        let lowest = if base == 0 { (0, 0) } else { lowest };
        if rung == 0 { lowest } else { usual }
    }

    /// The biased difference of levels, and the spare bits with their count.
    #[inline(always)]
    fn apply<const W: usize>(self, value: u32, base: u32) -> (u32, u32, u32) {
        let (magnitude, base_magnitude) = (self.magnitude::<W>(value), self.magnitude::<W>(base));
        let rung = self.rung(magnitude);
        let (foot, count) = self.foot::<W>(rung, base_magnitude);
        let spare = magnitude.wrapping_sub(foot);
        // The ladder goes on past the largest float and wraps round, which gives the rest a rung each.
        let far = magnitude.wrapping_sub(self.grain << self.mantissa) & ones(8 * W as u32 - 1) >> self.low;
        let (rung, spare, count) =
            if spare >> (count & 31) == 0 { (rung, spare, count) } else { (far, 0, 0) };
        let difference = level::<W>(rung, value).wrapping_sub(level::<W>(self.rung(base_magnitude), base));
        (difference.wrapping_add(residual_bias(W)), spare, count)
    }

    /// The value without its spare bits, and their count.
    #[inline(always)]
    fn undo<const W: usize>(self, difference: u32, base: u32) -> (u32, u32) {
        let base_magnitude = self.magnitude::<W>(base);
        let from = level::<W>(self.rung(base_magnitude), base);
        let level = signed::<W>(from.wrapping_add(difference).wrapping_sub(residual_bias(W)));
        let (foot, count) = self.foot::<W>((level ^ level >> 31) as u32, base_magnitude);
        (foot << self.low | (level as u32 >> 31) << (8 * W - 1), count)
    }
}

#[inline(always)]
fn level<const W: usize>(rung: u32, value: u32) -> u32 {
    rung ^ (signed::<W>(value) >> 31) as u32
}

fn largest_grain(number: Number) -> i16 {
    if number.is_float() { 2 * number.exponent_bias() as i16 } else { 0 }
}

impl Difference {
    /// Appends the filter to `out`, and turns `data` into differences.
    pub(super) fn apply(isa: Isa, grid: Grid, data: &mut [u8], base: &[u8], out: &mut Vec<u8>) {
        let (mut writer, mut starts) = (BitWriter::default(), Vec::new());
        let filter = with_width!(isa, grid.number.width(), W => {
            let filter = Self::choose::<W>(grid, data.as_chunks().0, base.as_chunks().0);
            filter.subtract::<W>(data.as_chunks_mut().0, base.as_chunks().0, &mut writer, &mut starts);
            filter
        });
        grid.write(out);
        out.push(filter.low);
        list::write(&filter.grains, out);
        let spare = writer.pad();
        out.extend((spare.len() as u32).to_le_bytes());
        out.extend_from_slice(spare);
        out.extend_from_slice(if spare.is_empty() { &[] } else { &starts });
    }

    #[inline(always)]
    fn choose<const W: usize>(grid: Grid, values: &[[u8; W]], base: &[[u8; W]]) -> Self {
        let number = grid.number;
        let ever = values.iter().fold(0, |ever, &value| ever | widen(value));
        let low = ever.trailing_zeros().min(number.mantissa().saturating_sub(1));
        let mut grains = vec![0; grid.rows()];
        for segment in grid.segments().filter(|_| number.is_float()) {
            let (values, base) = (&values[segment.values.clone()], &base[segment.values]);
            let moved = sum(
                values,
                base,
                #[inline(always)]
                |a, b| (number.value(widen(a)) - number.value(widen(b))).abs(),
            );
            // The mean move is three to six rungs.
            let exponent = (moved / values.len() as f32 * std::f32::consts::SQRT_2).to_bits() >> 23;
            let grain = (exponent + number.exponent_bias() + number.mantissa() - low).saturating_sub(130);
            grains[segment.row] = if moved > 0.0 { (grain as i16).min(largest_grain(number)) } else { 0 };
        }
        Self { grid, low: low as u8, grains, spare: 0..0, starts: 0..0 }
    }

    /// The runs of values that lie in one row and one span.
    #[inline(always)]
    fn runs(&self) -> Vec<(Range<usize>, Ladder)> {
        let (low, mut runs) = (u32::from(self.low), Vec::new());
        for segment in self.grid.segments() {
            let (mantissa, grain) = (self.grid.number.mantissa() - low, self.grains[segment.row] as u32);
            let Range { mut start, end } = segment.values;
            while start < end {
                let run = start..end.min((start + 1).next_multiple_of(SPAN));
                start = run.end;
                runs.push((run, Ladder { low, mantissa, grain }));
            }
        }
        runs
    }

    #[inline(always)]
    fn subtract<const W: usize>(
        &self,
        values: &mut [[u8; W]],
        base: &[[u8; W]],
        writer: &mut BitWriter,
        starts: &mut Vec<u8>,
    ) {
        if !self.grid.number.is_float() {
            for (value, &base) in values.iter_mut().zip(base) {
                *value = narrow(widen(*value).wrapping_sub(widen(base)).wrapping_add(residual_bias(W)));
            }
            return;
        }
        let (mut spares, mut counts) = ([0; SPAN], [0; SPAN]);
        for (run, ladder) in self.runs() {
            if run.start % SPAN == 0 {
                starts.extend((writer.pad().len() as u32).to_le_bytes());
            }
            let pairs = values[run.clone()].iter_mut().zip(&base[run.clone()]);
            for ((value, &base), (spare, count)) in pairs.zip(spares.iter_mut().zip(&mut counts)) {
                let parts = ladder.apply::<W>(widen(*value), widen(base));
                (*value, *spare, *count) = (narrow(parts.0), parts.1, parts.2);
            }
            writer.extend(spares[..run.len()].iter().copied().zip(counts.iter().copied()));
        }
    }

    pub(super) fn read(cursor: &mut Cursor<'_>, len: usize) -> Result<Self, Error> {
        let (grid, low) = (Grid::read(cursor, len)?, cursor.byte()?);
        let grains = list::read(cursor, grid.rows())?;
        let fits = |grain| (0..=largest_grain(grid.number)).contains(grain);
        if u32::from(low) >= grid.number.mantissa().max(1) || !grains.iter().all(fits) {
            return Err(Error::Corrupt("a difference's rungs do not fit its values"));
        }
        let spare_len = cursor.length()?;
        let spare = cursor.take(spare_len)?;
        let starts = cursor.take(if spare.is_empty() { 0 } else { 4 * grid.values.div_ceil(SPAN) })?;
        Ok(Self { grid, low, grains, spare, starts })
    }

    pub(super) fn undo(&self, isa: Isa, payload: &[u8], base: &[u8], data: &mut [u8]) {
        with_width!(isa, self.grid.number.width(), W => {
            self.add::<W>(payload, base.as_chunks().0, data.as_chunks_mut().0);
        });
    }

    #[inline(always)]
    fn add<const W: usize>(&self, payload: &[u8], base: &[[u8; W]], values: &mut [[u8; W]]) {
        if !self.grid.number.is_float() {
            for (value, &base) in values.iter_mut().zip(base) {
                *value = narrow(widen(*value).wrapping_add(widen(base)).wrapping_sub(residual_bias(W)));
            }
            return;
        }
        let (spare, starts) = (&payload[self.spare.clone()], payload[self.starts.clone()].as_chunks().0);
        let (mut counts, mut spares, mut position) = ([0u32; SPAN], [0u32; SPAN], 0);
        for (run, ladder) in self.runs() {
            if run.start % SPAN == 0 {
                position = starts.get(run.start / SPAN).map_or(0, |&at| 8 * u32::from_le_bytes(at) as usize);
            }
            let values = &mut values[run.clone()];
            for ((value, &base), count) in values.iter_mut().zip(&base[run.clone()]).zip(&mut counts) {
                let parts = ladder.undo::<W>(widen(*value), widen(base));
                (*value, *count) = (narrow(parts.0), parts.1);
            }
            for (bits, &count) in spares.iter_mut().zip(&counts[..run.len()]) {
                *bits = peek(spare, position) as u32;
                position = position.wrapping_add(count as usize);
            }
            for ((value, &bits), &count) in values.iter_mut().zip(&spares).zip(&counts) {
                *value = narrow(widen(*value).wrapping_add((bits & !(!0 << (count & 31))) << ladder.low));
            }
        }
    }
}
