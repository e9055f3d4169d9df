//! Filtered chunks, as `docs/filters.md` has them.

use half::{bf16, f16};

use super::{Bytes, chunk, require};

struct Grid {
    width: usize,
    bits: u32,
    mantissa: u32,
    columns: usize,
    first: usize,
    rows: usize,
    bias: i64,
}

fn low_bits(number: i64, count: u32) -> i64 {
    number & ((1 << count) - 1)
}

fn signed(number: i64, count: u32) -> i64 {
    number << (64 - count) >> (64 - count)
}

fn bit(bytes: &[u8], position: usize) -> i64 {
    bytes.get(position / 8).map_or(0, |byte| i64::from(byte >> (position % 8) & 1))
}

fn take_bits(bytes: &[u8], position: &mut usize, count: u32) -> i64 {
    *position += count as usize;
    (0..count as usize).map(|n| bit(bytes, *position - count as usize + n) << n).sum()
}

fn list(bytes: &mut Bytes<'_>, count: usize) -> Option<Vec<i64>> {
    let (centre, k) = (bytes.int(2)? as i64, bytes.int(1)? as u32);
    let (string, mut position, mut numbers) = (&bytes.data[bytes.at..], 0, Vec::new());
    for _ in 0..count {
        let mut f = 0;
        if k != 255 {
            let h = (0..32).find(|_| take_bits(string, &mut position, 1) == 1).filter(|_| k < 12)?;
            f = low_bits(h << k | take_bits(string, &mut position, k), 16);
        }
        numbers.push(signed(if f % 2 == 0 { centre + f / 2 } else { centre - (f + 1) / 2 }, 16));
    }
    bytes.take(position.div_ceil(8)).map(|_| numbers)
}

fn inner(bytes: &mut Bytes<'_>, len: usize) -> Option<Vec<u8>> {
    let payload_len = bytes.int(4)?;
    bytes.align(32)?;
    chunk(bytes.take(payload_len)?, len)
}

impl Grid {
    fn read(bytes: &mut Bytes<'_>, len: usize) -> Option<Self> {
        let (width, mantissa, columns, first) =
            (bytes.int(1)?, bytes.int(1)? as u32, bytes.int(4)?, bytes.int(4)?);
        require(matches!((width, mantissa), (1, 0 | 2 | 3) | (2, 0 | 7 | 10) | (4, 0 | 23)))?;
        require(len.is_multiple_of(width) && (64..=65_536).contains(&columns) && first < columns)?;
        let (rows, bias) = ((first + len / width).div_ceil(columns), if width == 1 { 128 } else { 32_768 });
        Some(Self { width, bits: 8 * width as u32, mantissa, columns, first, rows, bias })
    }

    fn value(&self, bytes: &[u8], index: usize) -> i64 {
        Bytes { data: bytes, at: index * self.width }.int(self.width).unwrap() as i64
    }

    /// Decodes the inner chunk, and passes `convert` each value with its index, row and column.
    fn map(
        &self,
        bytes: &mut Bytes<'_>,
        len: usize,
        mut convert: impl FnMut(i64, usize, usize, usize) -> i64,
    ) -> Option<Vec<u8>> {
        let (filtered, mut out) = (inner(bytes, len)?, Vec::new());
        for index in 0..len / self.width {
            let place = self.first + index;
            let value =
                convert(self.value(&filtered, index), index, place / self.columns, place % self.columns);
            out.extend(&value.to_le_bytes()[..self.width]);
        }
        Some(out)
    }
}

/// Decodes the payload of a filtered chunk to `len` bytes, over those of the base if it is linked to one.
pub fn filtered(payload: &[u8], len: usize, base: Option<&[u8]>) -> Option<Vec<u8>> {
    let bytes = &mut Bytes::new(payload);
    let out = match (bytes.int(1)?, base) {
        (0, None) => offsets(bytes, len),
        (1, Some(base)) => difference(bytes, len, base),
        (2, None) => lossy(bytes, len),
        (3, None) => records(bytes, len),
        _ => None,
    };
    out.filter(|_| bytes.is_done())
}

fn offsets(bytes: &mut Bytes<'_>, len: usize) -> Option<Vec<u8>> {
    let (grid, sign) = (Grid::read(bytes, len)?, bytes.int(1)? as u32);
    let top = grid.bits - 1;
    require(sign == top || (sign < top && grid.mantissa > 0))?;
    let (rows, columns) = (list(bytes, grid.rows)?, list(bytes, grid.columns)?);
    grid.map(bytes, len, |value, _, row, column| {
        let (offset, flip) = if sign < top {
            (columns[column] >> 1, columns[column] & 1)
        } else {
            (signed(columns[column], 15), 0)
        };
        let sum = rows[row] + offset;
        if grid.mantissa == 0 {
            return value + sum;
        }
        let left = value >> (sign + 1) << sign | low_bits(value, sign);
        (value >> sign & 1 ^ flip) << top | low_bits(left + (sum << (grid.mantissa - 2)), top)
    })
}

fn difference(bytes: &mut Bytes<'_>, len: usize, base: &[u8]) -> Option<Vec<u8>> {
    let (grid, low) = (Grid::read(bytes, len)?, bytes.int(1)? as u32);
    let (grains, top) = (list(bytes, grid.rows)?, grid.bits - 1);
    let largest = if grid.mantissa == 0 { 0 } else { (1 << (top - grid.mantissa)) - 2 };
    require((low == 0 || low < grid.mantissa) && grains.iter().all(|grain| (0..=largest).contains(grain)))?;
    let spare_len = bytes.int(4)?;
    let spare = bytes.take(spare_len)?;
    let mut starts =
        Bytes::new(bytes.take(if spare_len > 0 { 4 * (len / grid.width).div_ceil(4096) } else { 0 })?);
    let (m, mut position) = (i64::from(grid.mantissa - low), 0);
    grid.map(bytes, len, |value, index, row, _| {
        let (base, grain) = (grid.value(base, index), grains[row]);
        if grid.mantissa == 0 {
            return base + value - grid.bias;
        }
        if index % 4096 == 0 {
            position = 8 * starts.int(4).unwrap_or(0);
        }
        let b = low_bits(base, top) >> low;
        let e = ((b >> m).max(1) - 1).min(grain);
        let rung = (b - (e << m)) >> (grain - e).min(63);
        let level = signed(if base >> top == 1 { -1 - rung } else { rung } + value - grid.bias, grid.bits);
        let rung = if level < 0 { -1 - level } else { level };
        let (foot, count) = if rung == 0 && b == 0 {
            (0, 0)
        } else if rung == 0 && grain > m + 1 {
            ((grain - m - 7).max(0) << m, m + 3)
        } else {
            let count = (0..grain).find(|count| rung << count >= 1 << m).unwrap_or(grain);
            (((grain - count) << m) + (rung << count), count)
        };
        i64::from(level < 0) << top
            | low_bits((foot + take_bits(spare, &mut position, count as u32)) << low, top)
    })
}

fn lossy(bytes: &mut Bytes<'_>, len: usize) -> Option<Vec<u8>> {
    let (grid, step) = (Grid::read(bytes, len)?, bytes.int(4)? as i64);
    let (rows, columns) = (list(bytes, grid.rows)?, list(bytes, grid.columns)?);
    let step = |row: &i64, column: &i64| step + ((row + column) << 20);
    let (least, greatest) =
        (step(rows.iter().min()?, columns.iter().min()?), step(rows.iter().max()?, columns.iter().max()?));
    require(grid.mantissa > 3 && least >= (127 - 90) << 23 && greatest <= (127 + 90) << 23)?;
    grid.map(bytes, len, |value, _, row, column| {
        let product = signed(value - grid.bias, grid.bits) as f32
            * f32::from_bits(step(&rows[row], &columns[column]) as u32);
        match grid.mantissa {
            7 => bf16::from_f32(product).to_bits().into(),
            10 => f16::from_f32(product.clamp(-65_504.0, 65_504.0)).to_bits().into(),
            _ => product.to_bits().into(),
        }
    })
}

fn records(bytes: &mut Bytes<'_>, len: usize) -> Option<Vec<u8>> {
    let (length, scales) = (bytes.int(2)?, bytes.int(2)?..bytes.int(2)?);
    require((1..length).contains(&scales.len()) && scales.end <= length && len.is_multiple_of(length))?;
    let scales_len = len / length * scales.len();
    let (mut first, mut second) =
        (inner(bytes, scales_len)?.into_iter(), inner(bytes, len - scales_len)?.into_iter());
    (0..len).map(|at| if scales.contains(&(at % length)) { first.next() } else { second.next() }).collect()
}

/// The digest of a base's bytes.
pub fn digest(bytes: &[u8]) -> usize {
    bytes.chunks(4).zip(1u32..).fold(0, |sum, (word, number)| {
        let key = number.wrapping_mul(0x9e37_79b1);
        let factor = (key ^ key >> 15).wrapping_mul(0x85eb_ca6b) | 1;
        sum.wrapping_add(Bytes::new(word).int(word.len()).unwrap() * factor as usize)
    })
}
