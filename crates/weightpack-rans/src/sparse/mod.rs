//! The sparse codec: the few values of a chunk that differ from those of an older version.
//!
//! A step of training changes small weights far more often than large ones, and the reader has the old weights. So
//! values fall into *classes* by their old exponent, and each class has its own streams of gaps and sizes, which one
//! loop or one lane of a warp decodes alone. `docs/format.md` defines the bytes.
//!
//! ```
//! use weightpack_rans::Isa;
//! use weightpack_rans::sparse::{Changes, Layout, SparseEncoder};
//!
//! let old: Vec<u8> = (0..65_536u32).flat_map(|i| (0x3c00 | (i * i >> 7) as u16 & 0x83ff).to_le_bytes()).collect();
//! let mut new = old.clone();
//! new.iter_mut().step_by(200).for_each(|byte| *byte ^= 1);
//!
//! let mut payload = Vec::new();
//! SparseEncoder::new(Isa::best()).encode(Layout::Bf16, &old, &new, &mut payload);
//! assert!(payload.len() < new.len() / 100);
//!
//! let mut weights = old;
//! Changes::parse(&payload, weights.len())?.apply(Isa::best(), &mut weights);
//! assert_eq!(weights, new);
//! # Ok::<(), weightpack_rans::Error>(())
//! ```

mod apply;
mod classes;
mod codes;
mod encode;
mod parameters;

use std::ops::Range;

pub use encode::{SparseEncoder, write_payload};
pub use parameters::{Parameters, Statistics};

use crate::chunk::Cursor;
use crate::filter::signed;
use crate::{Error, Isa};

/// The number of classes.
pub const CLASSES: usize = 32;

/// The width of a chunk's values, and where their exponent lies. Any layout is exact for any bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Layout {
    Bf16 = 0,
    F16 = 1,
    F32 = 2,
    E4M3 = 3,
    E5M2 = 4,
}

impl Layout {
    /// All of them, in the order of their numbers.
    pub const ALL: [Self; 5] = [Self::Bf16, Self::F16, Self::F32, Self::E4M3, Self::E5M2];

    /// The bytes of a value.
    pub const fn width(self) -> usize {
        match self {
            Self::E4M3 | Self::E5M2 => 1,
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
        }
    }

    /// A value's class is `value >> class_shift & class_mask`.
    pub const fn class_shift(self) -> u32 {
        match self {
            Self::Bf16 => 7,
            Self::F16 => 10,
            Self::F32 => 23,
            Self::E4M3 => 3,
            Self::E5M2 => 2,
        }
    }

    /// See [`Layout::class_shift`].
    pub const fn class_mask(self) -> u32 {
        if matches!(self, Self::E4M3) { 15 } else { 31 }
    }

    #[inline(always)]
    fn class(self, value: u32) -> u32 {
        value >> self.class_shift() & self.class_mask()
    }
}

/// A value's place in the order of floats, in its low `W` bytes. The same steps turn a level back into its value.
#[inline(always)]
fn level<const W: usize>(value: u32) -> u32 {
    // A product with the sign bit is compiled to a branch, which is mispredicted half the time.
    value ^ ((signed::<W>(value) >> 31) as u32 >> (33 - 8 * W))
}

/// Where one class's streams lie in a payload. Both are empty for a class with no changes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Streams {
    /// The gaps and signs, or every member's delta.
    pub main: Range<usize>,
    /// The sizes of 2 and more.
    pub second: Range<usize>,
}

/// A parsed payload. Only its header can be invalid, so applying it cannot fail.
#[derive(Clone, Debug)]
pub struct Changes<'a> {
    payload: &'a [u8],
    len: usize,
    layout: Layout,
    streams: [Streams; CLASSES],
}

impl<'a> Changes<'a> {
    /// Parses a payload that stands for `len` bytes.
    pub fn parse(payload: &'a [u8], len: usize) -> Result<Self, Error> {
        let mut changes = Self { payload, len, layout: Layout::E5M2, streams: Default::default() };
        if payload.is_empty() {
            return Ok(changes);
        }
        let mut cursor = Cursor::new(payload);
        let number = cursor.byte()?;
        changes.layout = *Layout::ALL.get(usize::from(number)).ok_or(Error::TooNew(number))?;
        if !len.is_multiple_of(changes.layout.width()) {
            return Err(Error::Corrupt("the width of the values does not fit the chunk"));
        }
        let classes = u32::from_le_bytes(cursor.array()?);
        let mut lens = [[0; 2]; CLASSES];
        for class in (0..CLASSES).filter(|class| classes >> class & 1 == 1) {
            let first = codes::read_leb128(&mut cursor)?;
            let second = if first & 1 == 1 { codes::read_leb128(&mut cursor)? } else { 0 };
            lens[class] = [first / 2, second];
        }
        for (streams, [main, second]) in changes.streams.iter_mut().zip(lens) {
            *streams = Streams { main: cursor.take(main)?, second: cursor.take(second)? };
        }
        cursor.finish()?;
        Ok(changes)
    }

    /// Whether the payload is empty, which leaves the bytes as they are.
    pub fn is_unchanged(&self) -> bool {
        self.payload.is_empty()
    }

    /// The values' layout.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// Each class's streams.
    pub fn streams(&self) -> &[Streams; CLASSES] {
        &self.streams
    }

    /// Turns the old bytes into the new.
    ///
    /// # Panics
    ///
    /// If they are not as long as the length given to [`Changes::parse`].
    pub fn apply(&self, isa: Isa, bytes: &mut [u8]) {
        assert_eq!(bytes.len(), self.len, "the bytes must have the chunk's length");
        if !self.is_unchanged() {
            apply::apply(isa, self, bytes);
        }
    }
}
