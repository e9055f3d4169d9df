//! A file of any format: safetensors, another container, Zstandard or LZ4 frames, a layer blob. Whatever it is, it
//! is archived exactly, and a tensor that loads from both the file and the archive is the same.
//!
//! Most frames and blobs have their checksums and sizes mended first.
#![no_main]

use std::io::Cursor;

use weightpack::{Checkpoint, Options, Tensor};
use weightpack_fuzz::{lz4, mend_blob, mend_zstd};
use weightpack_testkit::reference;
use weightpack_testkit::samples::safetensors_header;

const LIMIT: usize = 1 << 20;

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

fn packed(input: &[u8], options: &Options) -> Option<Checkpoint> {
    let mut archive = Cursor::new(Vec::new());
    weightpack::pack("input", input, &mut archive, options).expect("any bytes can be packed");
    let restored = reference::archive(archive.get_ref(), |_, payload, len| {
        weightpack_zstd::decompress(payload, len).ok()
    });
    assert!(restored.as_deref() == Some(input), "the archive differs from its source");
    Checkpoint::from_source("input", archive.into_inner()).ok()
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (mut input, options) = (input.to_vec(), Options::new().threads(1).best(true));
    let mend = !input.len().is_multiple_of(4);
    match input.first_chunk() {
        Some(&(lz4::MAGIC | lz4::LEGACY_MAGIC)) => compare_lz4(&mut input, mend, &options),
        Some(b"DTSZ") if mend => mend_blob(&mut input, LIMIT),
        _ if mend => mend_zstd(&mut input, |frames| weightpack_zstd::decompress(frames, LIMIT)),
        _ => {}
    }
    let plain = Checkpoint::from_source("input", input.clone());
    // Packing is far slower than parsing, so only some inputs get it.
    let is_chosen = input.iter().fold(0, |sum, byte| sum ^ byte) % 16 == 0;
    let packed = is_chosen.then(|| packed(&input, &options)).flatten();
    let load = |tensor: &Tensor| Some(weightpack::load([tensor], &options).ok()?.0[0].to_vec());
    for tensor in
        plain.iter().flat_map(Checkpoint::tensors).filter(|tensor| tensor.byte_len() < LIMIT).take(8)
    {
        let twin = packed.as_ref().and_then(|packed| load(packed.tensor(tensor.name()).ok()?));
        assert!(load(tensor).zip(twin).is_none_or(|(plain, packed)| plain == packed), "{tensor:?} differs");
    }
});
