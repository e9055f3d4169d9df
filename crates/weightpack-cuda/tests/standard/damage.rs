//! Damaged input gives an error, or exactly what a CPU decoder gives.

use std::io::Read;

use lz4_flex::frame::{BlockMode, BlockSize, FrameDecoder, FrameInfo};
use weightpack_cuda::standard::{Codec, Format, ItemError};
use weightpack_testkit::gpu::on_gpu;
use weightpack_testkit::samples::{BF16, Rng};

use crate::support::*;

fn damaged(input: &[u8], rng: &mut Rng) -> Vec<u8> {
    let mut bytes = input.to_vec();
    // Headers and tables are at the start, and streams begin at the end.
    let at = match rng.below(4) {
        0 => rng.below(bytes.len().min(80)),
        1 => bytes.len() - 1 - rng.below(bytes.len().min(80)),
        _ => rng.below(bytes.len()),
    };
    match rng.below(8) {
        0 => bytes[at] = 255 * rng.below(2) as u8,
        1 => bytes[at..].iter_mut().take(rng.below(20)).for_each(|byte| *byte = rng.bits() as u8),
        2 => drop(bytes.remove(at)),
        _ => bytes[at] ^= 1 << rng.below(8),
    }
    bytes
}

/// Damages an input many times, and compares each outcome with the CPU's. Returns how many copies still decode.
fn compare(
    codec: &Codec,
    format: Format,
    (input, len): (&[u8], usize),
    counts: [usize; 2],
    cpu: impl Fn(&[u8], usize) -> Option<Vec<u8>>,
) -> usize {
    let ([batches, each], mut rng, mut decoded) = (counts, Rng(input.len() as u64), 0);
    for _ in 0..batches {
        let inputs: Vec<_> = (0..each).map(|_| damaged(input, &mut rng)).collect();
        let cases: Vec<_> = inputs.iter().map(|input| (&input[..], len + 100)).collect();
        for (result, (input, room)) in decode_all(codec, format, &cases).into_iter().zip(cases) {
            let expected = cpu(input, room);
            assert!(
                result.as_ref().ok() == expected.as_ref(),
                "{:?} for {input:02x?}",
                result.map(|bytes| bytes.len())
            );
            decoded += usize::from(expected.is_some());
        }
    }
    decoded
}

#[test]
fn damaged_zstd_frames_fare_as_on_the_cpu() {
    on_gpu(|| {
        let (codec, cpu) = (codec(), |input: &[u8], room| weightpack_zstd::decompress(input, room).ok());
        let contents =
            [prose(1, 300), prose(2, 3000), BF16.values(1500, 1), mixture(5, 4000), mixture(8, 2000)];
        for content in &contents {
            for frame in [zstd_frame(content, 3, false), zstd_small_blocks(content, 19, 700, false)] {
                let count = scaled(250, 1000);
                let decoded = compare(&codec, Format::Zstd, (&frame, content.len()), [1, count], cpu);
                assert!(0 < decoded && decoded < count);
            }
        }
        // Alone, a frame of many blocks has its matches resolved by links.
        let frame = zstd_small_blocks(&contents[1], 19, 300, false);
        assert!(compare(&codec, Format::Zstd, (&frame, 3000), [200, 1], cpu) > 0);
    });
}

#[test]
fn damaged_lz4_fares_as_on_the_cpu() {
    on_gpu(|| {
        let codec = codec();
        for content in [prose(1, 2000), mixture(5, 4000), mixture(8, 2000)] {
            let (block, count) = (lz4_flex::block::compress(&content), scaled(400, 1000));
            let cpu = |input: &[u8], room| lz4_flex::block::decompress(input, room).ok();
            let decoded = compare(&codec, Format::Lz4Block, (&block, content.len()), [1, count], cpu);
            assert!(0 < decoded && decoded < count);

            let info = FrameInfo::new().block_mode(BlockMode::Linked).block_size(BlockSize::Max64KB);
            let frame = lz4_frame(&content, info, 400);
            let cpu = |input: &[u8], room| {
                // lz4_flex takes a frame without its end mark as whole, and stops at the mark. So it gets some more
                // bytes, and must leave just those.
                let (padded, mut content) = ([input, &[0xff; 4]].concat(), Vec::new());
                let mut decoder = FrameDecoder::new(&padded[..]);
                decoder.read_to_end(&mut content).ok()?;
                (decoder.get_ref().len() == 4 && content.len() <= room).then_some(content)
            };
            for counts in [[1, count / 2], [30, 1]] {
                assert!(compare(&codec, Format::Lz4Frame, (&frame, content.len()), counts, cpu) > 0);
            }
        }
    });
}

#[test]
fn a_frame_cut_at_any_byte_is_refused() {
    on_gpu(|| {
        let (codec, content) = (codec(), prose(1, 900));
        let info = FrameInfo::new().content_checksum(true).block_checksums(true).content_size(Some(900));
        let frames = [
            (Format::Zstd, zstd_small_blocks(&content, 3, 300, true)),
            (Format::Lz4Frame, lz4_frame(&content, info, 300)),
        ];
        for (format, frame) in frames {
            let cases: Vec<_> = (0..=frame.len()).map(|len| (&frame[..len], content.len())).collect();
            let mut expected = vec![Err(ItemError::Truncated(format)); frame.len()];
            expected.push(Ok(content.clone()));
            assert_eq!(decode_all(&codec, format, &cases), expected);
            for len in 1..11 {
                let cut = [&frame[..], &skippable(3)[..len]].concat();
                assert_eq!(decode(&codec, format, &cut, 900), Err(ItemError::Truncated(format)));
            }
            let trailed = [&frame[..], b"more"].concat();
            assert_eq!(decode(&codec, format, &trailed, 900), Err(ItemError::UnknownMagic(format)));
        }
    });
}

#[test]
fn checksums_are_verified_unless_that_is_turned_off() {
    on_gpu(|| {
        let codec = codec();
        // The longer content is hashed by the host.
        for content in [prose(1, 5000), b"0123456".repeat(400_000)] {
            let zstd = zstd_frame(&content, 1, true);
            let by_content = lz4_frame(&content, FrameInfo::new().content_checksum(true), usize::MAX);
            let by_block = lz4_frame(&content, FrameInfo::new().block_checksums(true), usize::MAX);
            for (format, mut frame, from_end) in
                [(Format::Zstd, zstd, 1), (Format::Lz4Frame, by_content, 1), (Format::Lz4Frame, by_block, 5)]
            {
                assert!(decode(&codec, format, &frame, content.len()).unwrap() == content);
                *frame.iter_mut().nth_back(from_end).unwrap() ^= 1;
                assert_eq!(
                    decode(&codec, format, &frame, content.len()).err(),
                    Some(ItemError::ChecksumMismatch(format))
                );
                assert!(
                    decode(&codec.clone().verify_checksums(false), format, &frame, content.len()).unwrap()
                        == content
                );
            }
        }
    });
}

/// Its tables each have one symbol, so their states take no bits, and its stream ends on a word's edge.
#[test]
fn states_of_no_bits_are_read_within_the_window() {
    on_gpu(|| {
        let hex = "28b52ffd0468f401009402ce2f644229b38683ff6c8e202d8239550f478ca10002000526c81508\
                   f90a94015400000002000d801f0a54000801020000010015cef087403c000001010000bbad2781";
        let byte = |at: usize| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
        let frame = Vec::from_iter((0..hex.len()).step_by(2).map(byte));
        let expected = weightpack_zstd::decompress(&frame, 1000).ok();
        // The input's alignment, which moves the edge, follows the output's length.
        for room in 1000..1005 {
            assert_eq!(decode(&codec(), Format::Zstd, &frame, room).ok(), expected);
        }
    });
}
