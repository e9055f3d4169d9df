//! Writing the payloads of filtered chunks.

use super::{DIFFERENCE, Difference, Grid, LOSSY, Lossy, OFFSETS, Offsets, RECORDS, Records};
use crate::chunk::{ALIGNMENT, STORED};
use crate::encode::Hint;
use crate::{Encoder, Isa};

/// Encodes chunks through filters, reusing its buffers. The bytes do not depend on the instruction set. A payload
/// may be longer than another form of its chunk, so the caller compares.
///
/// Each method that takes a grid panics unless the data has the grid's number of values.
pub struct FilterEncoder {
    isa: Isa,
    inner: Encoder,
    filtered: Vec<u8>,
    payload: Vec<u8>,
}

impl FilterEncoder {
    /// An encoder that uses this instruction set.
    pub fn new(isa: Isa) -> Self {
        Self { isa, inner: Encoder::thorough(isa), filtered: Vec::new(), payload: Vec::new() }
    }

    /// Takes out the scales of rows and columns, and the columns' signs or means, as far as they pay.
    pub fn offsets(&mut self, data: &[u8], grid: Grid) -> &[u8] {
        self.start(OFFSETS, data, grid);
        let filter = Offsets::choose(self.isa, data, grid);
        filter.write(&mut self.payload);
        filter.apply(self.isa, &mut self.filtered);
        self.finish(grid, if filter.has_flips() { Hint::Wide { shift: filter.sign } } else { Hint::None })
    }

    /// Codes the difference from a base of the same length.
    pub fn difference(&mut self, data: &[u8], base: &[u8], grid: Grid) -> &[u8] {
        assert_eq!(data.len(), base.len(), "the base must have the chunk's length");
        self.start(DIFFERENCE, data, grid);
        Difference::apply(self.isa, grid, &mut self.filtered, base, &mut self.payload);
        self.finish(grid, Hint::Residuals)
    }

    /// Rounds bf16, f16 or f32 values so that the payload has about `len` bytes, or fewer if no step gives that.
    /// Returns `None` for other types, and for values that are not finite or lie too far apart.
    pub fn lossy(&mut self, data: &[u8], grid: Grid, len: usize) -> Option<&[u8]> {
        const TRIES: u32 = 16;
        /// Ordinary weights need no more.
        const GUESSES: u32 = 3;
        let bits = |len: usize| 8.0 * len as f64 / grid.values as f64;
        let mut filter = Lossy::choose(self.isa, data, grid, bits(len))?;
        // The step sought lies between these.
        let (mut too_fine, mut too_coarse) = (None, None);
        for tried in 0..TRIES {
            let found = self.round(data, &filter);
            match found {
                Some(found) if found.abs_diff(len) <= len / 500 => return Some(&self.payload),
                Some(found) if found < len => too_coarse = Some(filter.step),
                // Reaching an outlier would take a step that wipes out the rest.
                None if too_coarse.is_none() => return None,
                _ => too_fine = Some(filter.step),
            }
            // Twice the step takes a bit less, unless the values are sparse or bunched.
            let boost = f64::from(1 << (tried + 1).saturating_sub(GUESSES));
            found.inspect(|&found| filter.coarsen((bits(found) - bits(len)) * boost));
            if let (Some(fine), Some(coarse)) = (too_fine, too_coarse)
                && (tried >= GUESSES || !(fine + 1..coarse).contains(&filter.step))
            {
                filter.step = fine.midpoint(coarse);
            }
        }
        filter.step = too_coarse?;
        self.round(data, &filter).map(|_| &self.payload[..])
    }

    /// Returns the length of the payload, unless the step does not suit the values.
    fn round(&mut self, data: &[u8], filter: &Lossy) -> Option<usize> {
        self.start(LOSSY, data, filter.grid);
        filter.write(&mut self.payload);
        (filter.is_valid() && filter.apply(self.isa, &mut self.filtered))
            .then(|| self.finish(filter.grid, Hint::Residuals).len())
    }

    /// Codes the 16-bit scales of records apart from their other bytes. Returns `None` unless the records tile the data.
    pub fn records(&mut self, data: &[u8], records: &Records) -> Option<&[u8]> {
        (!data.is_empty() && records.fits(data.len())).then_some(())?;
        self.payload = vec![RECORDS];
        records.write(&mut self.payload);
        self.filtered.resize(data.len(), 0);
        records.apply(data, &mut self.filtered);
        let (scales, rest) = self.filtered.split_at(records.scale_bytes(data.len()));
        append(&mut self.inner, scales, 2, Hint::None, &mut self.payload);
        append(&mut self.inner, rest, 1, Hint::None, &mut self.payload);
        Some(&self.payload)
    }

    fn start(&mut self, kind: u8, data: &[u8], grid: Grid) {
        assert_eq!(data.len(), grid.values * grid.number.width(), "the grid must fit the data");
        self.payload.clear();
        self.payload.push(kind);
        data.clone_into(&mut self.filtered);
    }

    fn finish(&mut self, grid: Grid, hint: Hint) -> &[u8] {
        append(&mut self.inner, &self.filtered, grid.number.width(), hint, &mut self.payload);
        &self.payload
    }
}

fn append(encoder: &mut Encoder, data: &[u8], width: usize, hint: Hint, out: &mut Vec<u8>) {
    if data.is_empty() {
        return;
    }
    let (head, body): (&[u8], _) = match encoder.encode_as(data, width, hint) {
        Some(payload) => (&[], payload),
        None => (&[1, STORED], data),
    };
    out.extend(((head.len() + body.len()) as u32).to_le_bytes());
    out.resize(out.len().next_multiple_of(ALIGNMENT), 0);
    out.extend_from_slice(head);
    out.extend_from_slice(body);
}
