//! What can go wrong with one item.

use super::Format;

/// Why one item of a batch failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ItemError {
    /// The bytes where a frame should start are not a magic number of the format.
    #[error("no {0} starts here: unknown magic number")]
    UnknownMagic(Format),
    /// The input ends early, or is empty.
    #[error("the {0} is cut short")]
    Truncated(Format),
    /// The input breaks a rule of its format.
    #[error("the {0} is damaged: {1}")]
    Corrupt(Format, &'static str),
    /// The input decoded, but not to the content that was compressed.
    #[error("the {0} is damaged: its checksum does not match")]
    ChecksumMismatch(Format),
    /// The frame names a dictionary that the codec was not given. LZ4 dictionaries are not supported.
    #[error("the frame needs dictionary {needed}, which was not given")]
    MissingDictionary {
        /// The ID in the frame.
        needed: u32,
    },
    /// The result does not fit the item's output.
    #[error("the result is larger than its output of {limit} bytes")]
    OutputTooLarge {
        /// The length of the output.
        limit: usize,
    },
    /// A frame that is decoded in parts needs too much of its content kept.
    #[error("the frame needs a window of {window} bytes, over the limit of {limit}")]
    WindowTooLarge {
        /// The window that the frame needs, in bytes.
        window: u64,
        /// The limit in force, in bytes.
        limit: u64,
    },
    /// A part of the item that must be on the device in one piece does not fit the scratch limit.
    #[error("the item needs more GPU scratch than the limit of {limit} bytes allows")]
    ScratchLimit {
        /// The limit in force.
        limit: usize,
    },
}
