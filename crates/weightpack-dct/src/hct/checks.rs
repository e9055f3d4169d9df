//! The checks of a stream's bulk, made while its values are copied.

use std::collections::VecDeque;
use std::fmt;
use std::hash::Hasher;

use twox_hash::XxHash3_64;

use super::{Spectrum, bytes};
use crate::Error;
use crate::error::Result;

/// Few enough bytes to stay in the cache between their copy and their checks.
const PART: usize = 32 << 10;

/// What is still to be checked of a fragment's payload.
pub(super) struct Fragment<'a> {
    pub(super) number: usize,
    pub(super) checksum: u64,
    /// The bytes before the values.
    pub(super) head: &'a [u8],
    pub(super) values: &'a [u8],
}

/// The checks that [`parse_unchecked`](super::parse_unchecked) left out: the checksums, and that the values are
/// finite.
#[must_use = "the tensor may be damaged until `finish` has passed it"]
pub struct Checks<'a> {
    fragments: VecDeque<Fragment<'a>>,
    hasher: XxHash3_64,
    finite: bool,
    mismatch: Option<Error>,
}

impl<'a> Checks<'a> {
    pub(super) fn new(fragments: VecDeque<Fragment<'a>>) -> Self {
        Self { fragments, hasher: XxHash3_64::new(), finite: true, mismatch: None }
    }

    /// As [`Spectrum::copy_values`], and checks as many bytes. If the calls go through the list in order, those are
    /// the bytes just copied, and memory is read once.
    pub fn copy_values(&mut self, spectrum: &Spectrum<'_>, offset: usize, output: &mut [u8]) {
        for (index, part) in output.chunks_mut(PART).enumerate() {
            spectrum.copy_values(offset + index * PART, part);
            self.advance(spectrum, part.len());
        }
    }

    /// Checks whatever is left.
    ///
    /// # Errors
    /// As [`parse`](super::parse) would have given.
    pub fn finish(mut self, spectrum: &Spectrum<'_>) -> Result<()> {
        self.advance(spectrum, usize::MAX);
        self.mismatch.map_or_else(|| Spectrum::require_finite(self.finite), Err)
    }

    fn advance(&mut self, spectrum: &Spectrum<'_>, len: usize) {
        let mut left = len - len % spectrum.precision().bytes();
        while let Some(Fragment { number, checksum, head, values }) = self.fragments.front_mut() {
            let part;
            (part, *values) = values.split_at(left.min(values.len()));
            left -= part.len();
            self.hasher.write(std::mem::take(head));
            self.hasher.write(part);
            self.finite &= spectrum.precision().all_finite(part);
            if !values.is_empty() {
                return;
            }
            if let Err(error) = bytes::compare(std::mem::take(&mut self.hasher).finish(), *checksum) {
                self.mismatch.get_or_insert(error.within(format_args!("fragment {number}")));
            }
            self.fragments.pop_front();
        }
    }
}

impl fmt::Debug for Checks<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Checks({} fragments left)", self.fragments.len())
    }
}
