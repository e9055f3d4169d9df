//! Decompression.

mod block;
mod frame;
mod literals;
mod oneshot;
mod sequences;
mod stream;
mod window;

pub use oneshot::{Decompressor, decompress, decompress_into};
pub(crate) use stream::StreamDecoder;

use crate::error::Error;
use crate::{Dictionary, copy};

/// The window limit of streams, unless [`DecompressOptions::max_window`] sets another: 128 MiB.
pub const DEFAULT_MAX_WINDOW: u64 = 1 << 27;

/// How to decompress. Each setter returns the changed options.
#[derive(Clone, Debug)]
#[must_use]
pub struct DecompressOptions {
    dictionary: Option<Dictionary>,
    max_window: Option<u64>,
    max_output: u64,
    verify_checksums: bool,
    portable: bool,
}

impl Default for DecompressOptions {
    fn default() -> Self {
        Self {
            dictionary: None,
            max_window: None,
            max_output: u64::MAX,
            verify_checksums: true,
            portable: false,
        }
    }
}

impl DecompressOptions {
    /// No dictionary, no cap on the output, and checksums verified.
    pub fn new() -> Self {
        Self::default()
    }

    /// Decodes every frame with this dictionary.
    pub fn dictionary(self, dictionary: Dictionary) -> Self {
        Self { dictionary: Some(dictionary), ..self }
    }

    /// Refuses frames whose window is over `bytes`.
    ///
    /// Unless this is set, streams stop at [`DEFAULT_MAX_WINDOW`]. A [`Decompressor`] keeps no window, so it
    /// then takes any.
    pub fn max_window(self, bytes: u64) -> Self {
        Self { max_window: Some(bytes), ..self }
    }

    /// Refuses to produce more than `bytes` from all the frames of one input.
    pub fn max_output(self, bytes: u64) -> Self {
        Self { max_output: bytes, ..self }
    }

    /// Whether to verify the checksums of frames that have them.
    pub fn verify_checksums(self, verify_checksums: bool) -> Self {
        Self { verify_checksums, ..self }
    }

    /// Whether to keep to the target's baseline instructions even where the processor has more.
    #[doc(hidden)] // For weightpack's own crates: outside the promise of compatibility.
    pub fn portable(self, portable: bool) -> Self {
        Self { portable, ..self }
    }
}

/// Where blocks are decoded to. Matches may reach into `buffer[..len]`, and past that into `older`.
struct Output<'a> {
    buffer: &'a mut [u8],
    len: usize,
    older: &'a [u8],
}

/// Why a block stopped. Only the frame knows whose fault a full output is.
enum Stop {
    Full,
    Invalid(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Invalid(error)
    }
}

impl Output<'_> {
    /// Counts the next `len` bytes as written, and returns them.
    #[inline(always)]
    fn claim(&mut self, len: usize) -> Result<&mut [u8], Stop> {
        let claimed = self.buffer.get_mut(self.len..self.len + len).ok_or(Stop::Full)?;
        self.len += len;
        Ok(claimed)
    }

    #[inline(always)]
    fn append(&mut self, bytes: &[u8]) -> Result<(), Stop> {
        copy::exact(bytes, self.claim(bytes.len())?);
        Ok(())
    }
}
