//! A file of any format: safetensors, another container, Zstandard or LZ4 frames, a layer blob. Whatever it is, it
//! is archived exactly, and a tensor that loads from both the file and the archive is the same.
//!
//! Most frames and blobs have their checksums and sizes mended first.
#![no_main]

use weightpack::{Checkpoint, Options};
use weightpack_fuzz::file::{self, LIMIT};
use weightpack_fuzz::{lz4, mend_blob, mend_zstd};
use weightpack_testkit::samples::safetensors_header;

/// Holds the reader of LZ4 frames to the plain one. A frame is put before them that makes their content a tensor.
fn compare_lz4(frames: &mut [u8], mend: bool, options: &Options) {
    let (content, outcome) = lz4::read(frames, mend, LIMIT);
    if content.is_empty() || outcome == Err(lz4::Refusal::OverLimit) {
        return;
    }
    let header = safetensors_header(&[("all", "U8", &[content.len() as u64], content.len() as u64)]);
    let block_header = (header.len() as u32 | 1 << 31).to_le_bytes();
    let file = [&lz4::MAGIC[..], &[0x60, 0x40, 0x82], &block_header, &header, &[0; 4], frames].concat();
    let found = Checkpoint::from_source("input", file)
        .and_then(|checkpoint| weightpack::load(checkpoint.tensors(), options))
        .map(|(tensors, _)| tensors[0].to_vec());
    assert!(found.as_ref().ok() == outcome.ok().map(|()| &content), "{:?}, but {outcome:?}", found.err());
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (mut input, options) = (input.to_vec(), file::options());
    let mend = !input.len().is_multiple_of(4);
    match input.first_chunk() {
        Some(&(lz4::MAGIC | lz4::LEGACY_MAGIC)) => compare_lz4(&mut input, mend, &options),
        Some(b"DTSZ") if mend => mend_blob(&mut input, LIMIT),
        _ if mend => mend_zstd(&mut input, |frames| weightpack_zstd::decompress(frames, LIMIT)),
        _ => {}
    }
    file::check(&input);
});
