//! Filters: steps around the tensor codec that use what is known of a chunk's values.
//!
//! A filter turns a chunk into as many bytes that code better, and a little side data. Undoing it needs only a
//! value's position, so the tensor codec's decoders stay as they are, on the CPU and the GPU.
//!
//! ```
//! use weightpack_rans::Isa;
//! use weightpack_rans::filter::{FilterEncoder, Filtered, Grid, Number};
//!
//! let base: Vec<u8> = (0..65_536u32).flat_map(|i| (0x3c00 | (i * i >> 7) as u16 & 0x83ff).to_le_bytes()).collect();
//! let mut tuned = base.clone();
//! tuned.iter_mut().step_by(14).for_each(|byte| *byte ^= 1);
//!
//! let mut encoder = FilterEncoder::new(Isa::best());
//! let payload = encoder.difference(&tuned, &base, Grid::new(Number::BF16, 256, 0..65_536));
//! assert!(payload.len() < tuned.len() / 10);
//!
//! let mut decoded = vec![0; tuned.len()];
//! Filtered::parse(payload, tuned.len())?.decode(Isa::best(), &base, &mut decoded)?;
//! assert_eq!(decoded, tuned);
//! # Ok::<(), weightpack_rans::Error>(())
//! ```

/// Evaluates `$body`, compiled for the instruction set, with the constant `$W` set to a width of 1, 2 or 4.
macro_rules! with_width {
    ($isa:expr, $width:expr, $W:ident => $body:expr) => {
        match $width {
            1 => with_width!($isa, $W = 1, $body),
            2 => with_width!($isa, $W = 2, $body),
            _ => with_width!($isa, $W = 4, $body),
        }
    };
    ($isa:expr, $W:ident = $width:literal, $body:expr) => {{
        const $W: usize = $width;
        $isa.vectorise(
            #[inline(always)]
            || $body,
        )
    }};
}

mod difference;
mod digest;
mod encode;
mod grid;
mod list;
mod lossy;
mod offsets;
mod records;
mod scales;

pub use difference::{Difference, SPAN};
pub use digest::digest;
pub use encode::FilterEncoder;
pub use grid::{Grid, Number};
pub(crate) use grid::{narrow, signed};
pub(crate) use list::peek;
pub use lossy::{Lossy, squared_error};
pub use offsets::Offsets;
pub use records::Records;

use crate::chunk::{ALIGNMENT, Cursor};
use crate::{Chunk, Error, Isa};

const OFFSETS: u8 = 0;
const DIFFERENCE: u8 = 1;
const LOSSY: u8 = 2;
const RECORDS: u8 = 3;

/// A filter and its side data.
#[derive(Debug)]
pub enum Filter {
    /// Row and column scales are taken out.
    Offsets(Offsets),
    /// The values are told from those of a base.
    Difference(Difference),
    /// The values are multiples of a step.
    Lossy(Lossy),
    /// The scales of quantised blocks are set apart.
    Records(Records),
}

/// A parsed payload of a filtered chunk.
#[derive(Debug)]
pub struct Filtered<'a> {
    payload: &'a [u8],
    filter: Filter,
    inner: Vec<(usize, Chunk<'a>)>,
}

impl<'a> Filtered<'a> {
    /// Parses a payload that stands for `len` bytes.
    pub fn parse(payload: &'a [u8], len: usize) -> Result<Self, Error> {
        let mut cursor = Cursor::new(payload);
        let filter = match cursor.byte()? {
            OFFSETS => Filter::Offsets(Offsets::read(&mut cursor, len)?),
            DIFFERENCE => Filter::Difference(Difference::read(&mut cursor, len)?),
            LOSSY => Filter::Lossy(Lossy::read(&mut cursor, len)?),
            RECORDS => Filter::Records(Records::read(&mut cursor, len)?),
            kind => return Err(Error::TooNew(kind)),
        };
        let first = if let Filter::Records(records) = &filter { records.scale_bytes(len) } else { len };
        let mut inner = Vec::new();
        for len in [first, len - first].into_iter().filter(|&len| len > 0) {
            let payload_len = cursor.length()?;
            cursor.align(ALIGNMENT)?;
            let range = cursor.take(payload_len)?;
            inner.push((range.start, Chunk::parse(&payload[range], len)?));
        }
        cursor.finish()?;
        Ok(Self { payload, filter, inner })
    }

    /// The bytes that the filter's ranges refer to.
    pub fn payload(&self) -> &'a [u8] {
        self.payload
    }

    /// The filter.
    pub fn filter(&self) -> &Filter {
        &self.filter
    }

    /// The chunks that decode, end to end, to what the filter made. Each comes with its offset in the payload.
    pub fn inner(&self) -> &[(usize, Chunk<'a>)] {
        &self.inner
    }

    /// The number of bytes that the chunk decodes to.
    pub fn decoded_len(&self) -> usize {
        self.inner.iter().map(|(_, chunk)| chunk.decoded_len()).sum()
    }

    /// Fails unless the chunk has a base exactly if it is a difference.
    pub fn expect_base(&self, has_base: bool) -> Result<(), Error> {
        match has_base == matches!(self.filter, Filter::Difference(_)) {
            true => Ok(()),
            false => Err(Error::Corrupt("a chunk's filter and its link to the base disagree")),
        }
    }

    /// Decodes the chunk into `out`. `base` is empty, unless the chunk is a difference from those bytes.
    ///
    /// # Panics
    ///
    /// If `out`, or a base, is not as long as the length given to [`Filtered::parse`].
    pub fn decode(&self, isa: Isa, base: &[u8], out: &mut [u8]) -> Result<(), Error> {
        assert_eq!(out.len(), self.decoded_len(), "the output must have the chunk's length");
        assert!(base.is_empty() || base.len() == out.len(), "the base must have the chunk's length");
        self.expect_base(!base.is_empty())?;
        let mut rest = &mut *out;
        for (_, chunk) in &self.inner {
            chunk.decode(isa, rest.split_off_mut(..chunk.decoded_len()).expect("the lengths add up"))?;
        }
        match &self.filter {
            Filter::Offsets(filter) => filter.undo(isa, out),
            Filter::Difference(filter) => filter.undo(isa, self.payload, base, out),
            Filter::Lossy(filter) => filter.undo(isa, out),
            Filter::Records(filter) => filter.undo(out),
        }
        Ok(())
    }
}
