//! What a chunk's values are, and where they lie in their matrix.

use std::ops::Range;

use crate::Error;
use crate::chunk::Cursor;

const COLUMNS: Range<usize> = 64..(1 << 16) + 1;

/// A type of number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Number {
    width: u8,
    mantissa: u8,
}

impl Number {
    /// An 8-bit float with a 4-bit exponent.
    pub const E4M3: Self = Self { width: 1, mantissa: 3 };
    /// An 8-bit float with a 5-bit exponent.
    pub const E5M2: Self = Self { width: 1, mantissa: 2 };
    /// A brain float.
    pub const BF16: Self = Self { width: 2, mantissa: 7 };
    /// A half-precision float.
    pub const F16: Self = Self { width: 2, mantissa: 10 };
    /// A single-precision float.
    pub const F32: Self = Self { width: 4, mantissa: 23 };

    /// An integer of this many bytes. Those wider than 4 are taken as several.
    pub fn integer(width: usize) -> Self {
        Self { width: 1 << width.trailing_zeros().min(2), mantissa: 0 }
    }

    /// Its bytes: 1, 2 or 4.
    pub const fn width(self) -> usize {
        self.width as usize
    }

    /// The bits of its mantissa, or 0 for an integer.
    pub const fn mantissa(self) -> u32 {
        self.mantissa as u32
    }

    pub(super) const fn is_float(self) -> bool {
        self.mantissa > 0
    }

    /// The position of its top bit.
    pub(super) const fn top(self) -> u32 {
        8 * self.width as u32 - 1
    }

    pub(super) const fn exponent_bias(self) -> u32 {
        ones(self.top() - self.mantissa() - 1)
    }

    /// A float's absolute value, held below 2^100 so that sums stay finite.
    #[inline(always)]
    pub(super) fn magnitude(self, value: u32) -> f32 {
        let placed = (value & ones(self.top())) << (23 - self.mantissa());
        f32::from_bits(placed.min(0x7100_0000)) * f32::from_bits((254 - self.exponent_bias()) << 23)
    }

    /// The same with the float's sign.
    #[inline(always)]
    pub(super) fn value(self, value: u32) -> f32 {
        f32::from_bits(self.magnitude(value).to_bits() | value >> self.top() << 31)
    }
}

/// The low `count` bits, for a count under 32.
#[inline(always)]
pub(super) const fn ones(count: u32) -> u32 {
    (1 << count) - 1
}

#[inline(always)]
pub(crate) fn narrow<const W: usize>(word: u32) -> [u8; W] {
    *word.to_le_bytes().first_chunk().expect("a value has at most four bytes")
}

/// Takes a word's low `W` bytes as a signed number.
#[inline(always)]
pub(crate) fn signed<const W: usize>(word: u32) -> i32 {
    (word << (32 - 8 * W)) as i32 >> (32 - 8 * W)
}

/// A run of a matrix's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    pub(super) number: Number,
    pub(super) columns: usize,
    pub(super) first: usize,
    pub(super) values: usize,
}

/// The values of one row that a grid holds, and their columns.
pub(super) struct Segment {
    pub(super) row: usize,
    pub(super) values: Range<usize>,
    pub(super) columns: Range<usize>,
}

impl Grid {
    /// The values `run` of a matrix whose rows have this many. Very short rows are taken several at a time, and
    /// very long ones in pieces.
    pub fn new(number: Number, columns: u64, run: Range<u64>) -> Self {
        let columns = (COLUMNS.start as u64).next_multiple_of(columns.max(1));
        let columns = if COLUMNS.contains(&(columns as usize)) { columns } else { 4096 };
        let values = (run.end - run.start) as usize;
        Self { number, columns: columns as usize, first: (run.start % columns) as usize, values }
    }

    /// The values' type.
    pub fn number(self) -> Number {
        self.number
    }

    /// The values in a whole row.
    pub fn columns(self) -> usize {
        self.columns
    }

    /// The column of the first value.
    pub fn first(self) -> usize {
        self.first
    }

    pub(super) fn rows(self) -> usize {
        (self.first + self.values).div_ceil(self.columns)
    }

    #[inline(always)]
    pub(super) fn segments(self) -> impl Iterator<Item = Segment> {
        (0..self.rows()).map(move |row| {
            let origin = row * self.columns;
            let columns =
                self.first.saturating_sub(origin)..self.columns.min(self.first + self.values - origin);
            let values = origin + columns.start - self.first..origin + columns.end - self.first;
            Segment { row, values, columns }
        })
    }

    pub(super) fn write(self, out: &mut Vec<u8>) {
        out.extend([self.number.width, self.number.mantissa]);
        out.extend([self.columns as u32, self.first as u32].map(u32::to_le_bytes).as_flattened());
    }

    pub(super) fn read(cursor: &mut Cursor<'_>, len: usize) -> Result<Self, Error> {
        let ([width, mantissa], columns, first) = (cursor.array()?, cursor.length()?, cursor.length()?);
        let number = Number { width, mantissa };
        let is_known = number == Number::integer(width.into())
            || [Number::E4M3, Number::E5M2, Number::BF16, Number::F16, Number::F32].contains(&number);
        if is_known && len.is_multiple_of(number.width()) && COLUMNS.contains(&columns) && first < columns {
            Ok(Self { number, columns, first, values: len / number.width() })
        } else {
            Err(Error::Corrupt("a filter's matrix does not fit the chunk"))
        }
    }
}
