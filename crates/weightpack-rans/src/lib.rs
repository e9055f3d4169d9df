//! The tensor codec: lossless coding of one chunk of fixed-width values.
//!
//! Each value is split into a symbol, which 32 interleaved rANS states code, and raw bits, which are
//! packed as they are. The encoder finds the split from the data, so it needs only the values' width.
//! `docs/format.md` defines the bytes.
//!
//! ```
//! use weightpack_rans::{Chunk, Encoder, Isa};
//!
//! let values: Vec<u8> = (0..50_000u16).flat_map(|i| (0x3c00 + i % 700).to_le_bytes()).collect();
//! let mut encoder = Encoder::new(Isa::best());
//! let payload = encoder.encode(&values, 2).expect("these values compress");
//!
//! let mut decoded = vec![0; values.len()];
//! Chunk::parse(payload, values.len())?.decode(Isa::best(), &mut decoded)?;
//! assert_eq!(decoded, values);
//! # Ok::<(), weightpack_rans::Error>(())
//! ```

mod chunk;
mod coder;
mod decode;
mod encode;
#[doc(hidden)] // For weightpack's own crates: outside the promise of compatibility.
pub mod filter;
mod model;
mod rows;
#[doc(hidden)] // For weightpack's own crates: outside the promise of compatibility.
pub mod sparse;
mod table;

#[doc(inline)]
pub use chunk::Chunk;
pub use coder::Isa;
pub use encode::Encoder;

/// The parts of a parsed chunk.
#[doc(hidden)] // For weightpack's own crates: outside the promise of compatibility.
pub mod layout {
    pub use crate::chunk::*;
}

/// Why a payload does not decode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The payload ends before the data that it describes.
    #[error("the coded data ends early")]
    Truncated,
    /// The payload breaks a rule of the format.
    #[error("{0}")]
    Corrupt(&'static str),
    /// The payload uses a kind of part or filter that a later version added.
    #[error("part or filter kind {0} is unknown to this version")]
    TooNew(u8),
}

impl Error {
    /// A block's symbols do not use up its stream exactly, or leave a state out of place.
    #[doc(hidden)] // For weightpack's own crates: outside the promise of compatibility.
    pub const BAD_STREAM: Self = Self::Corrupt("a block's stream does not match its symbols");
}
