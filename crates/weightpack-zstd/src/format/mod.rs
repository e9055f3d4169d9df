//! The headers of frames and blocks, parsed and validated, for tools that walk Zstandard data.
//!
//! Nothing here decodes content or allocates. Each `parse` takes bytes that start at its item, and may
//! be given more than the item needs.
//!
//! ```
//! use weightpack_zstd::format::{BlockHeader, Frame};
//!
//! let packed = weightpack_zstd::compress(&[7; 300_000], 3);
//! let Frame::Data(header) = Frame::parse(&packed)? else { unreachable!() };
//! assert_eq!(header.content_size, Some(300_000));
//!
//! let mut at = header.header_len;
//! loop {
//!     let block = BlockHeader::parse(&packed[at..], header.max_block_size())?;
//!     at += BlockHeader::LEN + block.stored_size();
//!     if block.last {
//!         break;
//!     }
//! }
//! assert_eq!(at, packed.len());
//! # Ok::<(), weightpack_zstd::Error>(())
//! ```

// frame       = FrameHeader, blocks, [checksum: 4 bytes]
// block       = BlockHeader, (raw bytes | one byte | literals, sequences)
// literals    = LiteralsHeader, (raw bytes | one byte | [HuffmanWeights], [jump table], streams)
// sequences   = SequencesHeader, [for each Field: nothing | one byte | Distribution], bit stream

mod block;
mod dictionary;
mod frame;
mod fse;
mod weights;

pub use block::{BlockHeader, BlockKind};
pub(crate) use block::{LiteralsHeader, LiteralsKind, SequencesHeader, TableMode, four_streams};
pub(crate) use dictionary::DICTIONARY_MAGIC;
pub use frame::{Frame, FrameHeader};
#[doc(hidden)] // For weightpack's own crates: outside the promise of compatibility.
pub use {
    dictionary::DictionaryHeader,
    fse::{Code, Distribution, Field},
    weights::HuffmanWeights,
};

/// The first four bytes of a frame.
pub const MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];
/// The most that a block stores or decodes to.
pub const MAX_BLOCK_SIZE: usize = 128 << 10;
/// The recent offsets at the start of a frame that has no trained dictionary, newest first.
#[doc(hidden)] // For weightpack's own crates: outside the promise of compatibility.
pub const INITIAL_OFFSETS: [u32; 3] = [1, 4, 8];
