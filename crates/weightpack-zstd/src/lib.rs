//! Zstandard (RFC 8878) in pure Rust.
//!
//! ```
//! let text = b"to be, or not to be, or not to be".repeat(100);
//! let packed = weightpack_zstd::compress(&text, 3);
//! assert_eq!(weightpack_zstd::decompress(&packed, 1 << 20)?, text);
//! # Ok::<(), weightpack_zstd::Error>(())
//! ```
//!
//! | To | Compress | Decompress |
//! |---|---|---|
//! | do it once | [`compress`] | [`decompress`], [`decompress_into`] |
//! | do it often, or with options | [`Compressor`] | [`Decompressor`] |
//! | stream | [`CompressWriter`], [`CompressReader`] | [`DecompressReader`], [`DecompressWriter`] |
//! | choose how | [`CompressOptions`] | [`DecompressOptions`] |
//!
//! [`train_dictionary`] makes a [`Dictionary`] for small inputs from samples of them.
//!
//! The same input and options give the same bytes on every processor and with any number of threads. Bad input
//! gives an [`Error`], never a panic.

mod bits;
mod copy;
mod cpu;
mod decode;
mod dictionary;
mod encode;
mod error;
pub mod format;
mod hint;
mod io;
mod tables;

pub use decode::{DEFAULT_MAX_WINDOW, DecompressOptions, Decompressor, decompress, decompress_into};
pub use dictionary::Dictionary;
pub use encode::{
    CompressOptions, Compressor, DEFAULT_LEVEL, MAX_LEVEL, MIN_LEVEL, TrainOptions, WINDOW_LOGS, compress,
    effective_level, train_dictionary,
};
pub use error::Error;
pub use io::{CompressReader, CompressWriter, DecompressReader, DecompressWriter};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/zstd.md")]
mod zstd_guide {}
