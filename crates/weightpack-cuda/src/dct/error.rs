//! What can go wrong with a transform or with HCT on a GPU.

/// Why a transform, or the decoding or encoding of HCT, failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The GPU failed.
    #[error(transparent)]
    Gpu(#[from] crate::Error),
    /// The data is damaged, or cannot be stored.
    #[error(transparent)]
    Data(#[from] weightpack_dct::Error),
    /// A size or a buffer does not suit the call.
    #[error("{0}")]
    InvalidArgument(String),
    /// One tensor of a batch failed.
    #[error("tensor {index} of the batch: {cause}")]
    InBatch {
        /// Its place in the batch, from 0.
        index: usize,
        /// Why it failed.
        cause: Box<Error>,
    },
}

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// Returns [`Error::InvalidArgument`] unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::dct::Error::InvalidArgument(format!($($message)+)));
        }
    };
}

pub(crate) use require;
