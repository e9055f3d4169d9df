//! Files of the standard Zstandard and LZ4 formats.

use std::fs;
use std::io::Write;

use lz4_flex::frame::{BlockMode, BlockSize, FrameEncoder, FrameInfo};
use weightpack::{Options, Result};
use weightpack_zstd::{CompressOptions, Compressor};

const SKIPPABLE: &[u8] = b"\x53\x2a\x4d\x18\x02\0\0\0hi";

fn text(lines: usize) -> Vec<u8> {
    (0..lines).flat_map(|line| format!("line {} of some text\n", line * 7 % 1000).into_bytes()).collect()
}

/// A frame whose blocks have `step` bytes each.
fn lz4(info: FrameInfo, content: &[u8], step: usize) -> Vec<u8> {
    let mut encoder = FrameEncoder::with_frame_info(info.block_size(BlockSize::Max64KB), Vec::new());
    content.chunks(step).for_each(|piece| encoder.write_all(piece).and_then(|()| encoder.flush()).unwrap());
    encoder.finish().unwrap()
}

fn restore(file: &[u8]) -> Result<Vec<u8>> {
    let folder = tempfile::tempdir().unwrap();
    let (source, output) = (folder.path().join("in"), folder.path().join("out"));
    fs::write(&source, file).unwrap();
    let report = weightpack::decompress(source, &output, &Options::new());
    assert_eq!(output.exists(), report.is_ok());
    report.map(|_| fs::read(output).unwrap())
}

#[test]
fn joined_frames_of_every_kind_decode() {
    let content = text(20_000);
    let full = FrameInfo::new().block_mode(BlockMode::Linked).block_checksums(true).content_checksum(true);
    let block = lz4_flex::block::compress(&content);
    let legacy = [&b"\x02\x21\x4c\x18"[..], &(block.len() as u32).to_le_bytes(), &block].concat();
    let mut with_empty_block = lz4(FrameInfo::new(), &content, 50_000);
    with_empty_block.splice(7..7, [0, 0, 0, 0x80]);
    let linked = lz4(full.content_size(Some(content.len() as u64)), &content, 9000);
    assert!(
        restore(&[SKIPPABLE, &linked, &legacy, &legacy, &with_empty_block, SKIPPABLE].concat()).unwrap()
            == content.repeat(4)
    );
    let zstd = weightpack_zstd::compress(&content, 3);
    assert!(restore(&[SKIPPABLE, &zstd, SKIPPABLE, &zstd].concat()).unwrap() == content.repeat(2));
}

#[test]
fn no_cut_passes_and_no_flip_gives_other_bytes() {
    let content = text(30);
    let zstd = Compressor::with_options(CompressOptions::new(3).checksum(true)).unwrap().compress(&content);
    let checked = lz4(FrameInfo::new().content_checksum(true), &content, 200);
    for frame in [&zstd, &checked, &lz4(FrameInfo::new(), &content, 200)] {
        assert!((0..frame.len()).all(|len| restore(&frame[..len]).is_err()));
    }
    for frame in [zstd, checked] {
        for at in 0..frame.len() {
            let mut damaged = frame.clone();
            damaged[at] ^= 1 << (at % 8);
            assert!(restore(&damaged).ok().is_none_or(|restored| restored == content), "byte {at}");
        }
    }
}
