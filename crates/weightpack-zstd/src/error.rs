//! The crate's error type.

use std::io;

/// Why data could not be compressed or decompressed.
///
/// The streams wrap it in an [`io::Error`]; `io::Error::downcast` gets it back.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The bytes where a frame should start are not a Zstandard or skippable magic number.
    #[error("not Zstandard data: unknown magic number")]
    UnknownMagic,
    /// The input ends inside a frame, or is empty.
    #[error("the Zstandard data is cut short")]
    Truncated,
    /// The frame breaks a rule of the format.
    #[error("the Zstandard data is damaged: {0}")]
    Corrupt(&'static str),
    /// The frame decoded, but not to the content that was compressed.
    #[error(
        "the Zstandard data is damaged: its checksum is {stored:08x} but its content gives {computed:08x}"
    )]
    ChecksumMismatch {
        /// The checksum in the frame.
        stored: u32,
        /// The checksum of the decoded content.
        computed: u32,
    },
    /// The frame names a dictionary and none was given.
    #[error("the frame needs dictionary {needed}, and none was given")]
    MissingDictionary {
        /// The ID in the frame.
        needed: u32,
    },
    /// The frame names another dictionary than the one given.
    #[error("the frame needs dictionary {needed}, but dictionary {given} was given")]
    WrongDictionary {
        /// The ID in the frame.
        needed: u32,
        /// The ID of the dictionary given, which is 0 for raw content.
        given: u32,
    },
    /// The bytes start as a trained dictionary but do not go on as one.
    #[error("the dictionary is damaged: {0}")]
    BadDictionary(&'static str),
    /// The frame's window is over the decoder's limit.
    #[error("the frame needs a window of {window} bytes, over the limit of {limit}")]
    WindowTooLarge {
        /// The window that the frame declares, in bytes.
        window: u64,
        /// The limit in force, in bytes.
        limit: u64,
    },
    /// The content does not fit the output buffer or the caller's cap.
    #[error("the content is larger than the limit of {limit} bytes")]
    OutputTooLarge {
        /// The size of the buffer, or the cap.
        limit: u64,
    },
    /// A stream was given more or fewer bytes than the size declared for it.
    #[error("{declared} bytes were declared but {given} were given")]
    SizeMismatch {
        /// The size declared.
        declared: u64,
        /// The bytes given so far.
        given: u64,
    },
    /// An option is out of range.
    #[error("invalid option: {0}")]
    InvalidOption(&'static str),
    /// There is too little to train a dictionary on.
    #[error("a dictionary needs at least {needed} samples of 8 bytes or more, and there are {given}")]
    TooFewSamples {
        /// The least number of samples.
        needed: usize,
        /// The samples that are long enough to count.
        given: usize,
    },
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error {
            Error::Truncated => io::ErrorKind::UnexpectedEof,
            Error::SizeMismatch { .. } | Error::InvalidOption(_) | Error::TooFewSamples { .. } => {
                io::ErrorKind::InvalidInput
            }
            _ => io::ErrorKind::InvalidData,
        };
        io::Error::new(kind, error)
    }
}

pub(crate) type Result<T> = std::result::Result<T, Error>;
