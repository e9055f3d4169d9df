//! The Zstandard and LZ4 codecs against libzstd, lz4_flex and our CPU decoder.

mod batch;
mod blob;
mod damage;
mod encode;
mod lz4;
mod streaming;
mod support;
mod zstd_frames;
