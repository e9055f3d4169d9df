//! What can go wrong with a blob.

use crate::standard::ItemError;

/// Why a blob could not be read or written.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The bytes do not start with a blob's magic number.
    #[error("not a layer blob: it does not start with DTSZ")]
    NotABlob,
    /// Neither form of the header is followed by a frame.
    #[error("the layer blob is cut short or damaged: no Zstandard frame starts at byte 21 or 48")]
    NoFrame,
    /// The header has a version or a dtype that is not known.
    #[error("the layer blob's {field} is {value}, which is not supported")]
    Unsupported {
        /// The header's field.
        field: &'static str,
        /// Its value.
        value: u32,
    },
    /// A size in the header disagrees with another, or with the payload.
    #[error("the layer blob's {field} is {stated}, but {measure} is {actual}")]
    SizeMismatch {
        /// The header's field.
        field: &'static str,
        /// Its value.
        stated: u32,
        /// What it should equal.
        measure: &'static str,
        /// The value of that.
        actual: u64,
    },
    /// The payload holds more values than the header says.
    #[error("the layer blob's decoded size is {stated}, but its payload holds more")]
    LongContent {
        /// The header's decoded size.
        stated: usize,
    },
    /// The layer has more values than the caller allows.
    #[error("the layer blob's decoded size is {stated}, over the limit of {limit}")]
    OutputTooLarge {
        /// The header's decoded size.
        stated: usize,
        /// The caller's limit.
        limit: usize,
    },
    /// The layer or its payload has 4 GiB or more, which a header cannot state.
    #[error("a layer blob holds less than 4 GiB")]
    TooLarge,
    /// An argument does not have the length that the layer needs.
    #[error("the layer needs {needed} {what}, but {given} were given")]
    WrongLength {
        /// What was counted.
        what: &'static str,
        /// How many are needed.
        needed: usize,
        /// How many there are.
        given: usize,
    },
    /// The output for 16-bit values starts at an odd address.
    #[error("the output must be aligned to two bytes")]
    Misaligned,
    /// The CPU could not decode the payload.
    #[error("the layer blob's payload: {0}")]
    Payload(weightpack_zstd::Error),
    /// The GPU could not decode or encode the payload.
    #[error("the layer blob's payload: {0}")]
    GpuPayload(ItemError),
    /// The GPU failed.
    #[error(transparent)]
    Gpu(#[from] crate::Error),
}
