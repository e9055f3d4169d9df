//! One input, decoded in parts.

use lz4_flex::frame::{BlockMode, BlockSize, FrameInfo};
use weightpack_cuda::standard::{Codec, Format, ItemError, StreamDecoder};
use weightpack_testkit::gpu::{on_gpu, on_mock};
use weightpack_testkit::samples::NOISE;

use crate::support::*;

/// Decodes with rounds of under 2 MiB.
fn in_parts(codec: &Codec, format: Format, input: &[u8], part_len: usize) -> Decoded {
    let (codec, stream) = (codec.clone().scratch_limit(4 << 20), codec.gpu().new_stream().unwrap());
    let (mut decoder, mut content) =
        (StreamDecoder::new(&codec, format, input.len() as u64).unwrap(), vec![]);
    for part in input.chunks(part_len).chain([&[][..]]) {
        decoder.push(part, &stream).unwrap();
        while let Some(part) = decoder.decode(&stream).unwrap()? {
            content.extend(part.to_vec().unwrap());
        }
    }
    Ok(content)
}

/// A frame with a window of 1 MiB.
fn narrow_frame(content: &[u8], is_sized: bool) -> Vec<u8> {
    let mut compressor = zstd::bulk::Compressor::new(3).unwrap();
    compressor.window_log(20).and(compressor.include_checksum(true)).unwrap();
    compressor.include_contentsize(is_sized).unwrap();
    compressor.compress(content).unwrap()
}

/// Content whose matches reach back nearly 1 MiB.
fn echoes(count: usize) -> Vec<u8> {
    [NOISE.values(100_000, 1), vec![0; 900_000]].concat().repeat(count)
}

#[test]
fn matches_and_checksums_span_rounds_and_frames() {
    on_gpu(|| {
        let (codec, long, short) = (codec(), echoes(scaled(5, 50)), mixture(1, scaled(300_000, 9_000_000)));
        let first = narrow_frame(&long, true);
        assert!(first.len() < 150_000);
        let zstd = [
            first,
            skippable(200_000),
            zstd_frame(&short, 3, true),
            narrow_frame(&long, false),
            skippable(9),
        ];
        let linked = FrameInfo::new().block_mode(BlockMode::Linked).content_checksum(true);
        let sized = linked.clone().block_size(BlockSize::Max64KB).content_size(Some(long.len() as u64));
        let lz4 = [
            lz4_frame(&long, sized, 60_000),
            lz4_frame(&short, linked.clone(), 9_000),
            lz4_frame(&long, linked.block_size(BlockSize::Max4MB), usize::MAX),
        ];
        for (format, mut input) in [(Format::Zstd, zstd.concat()), (Format::Lz4Frame, lz4.concat())] {
            for part_len in [77_777, usize::MAX] {
                assert!(
                    in_parts(&codec, format, &input, part_len) == Ok([&long[..], &short, &long].concat())
                );
            }
            // This byte is a literal of the first round, which is long gone when its frame ends.
            input[1000] ^= 1;
            assert_eq!(in_parts(&codec, format, &input, 77_777), Err(ItemError::ChecksumMismatch(format)));
        }
    });
}

#[test]
fn input_may_be_parted_anywhere_but_not_cut() {
    on_gpu(|| {
        let (codec, content) = (codec(), prose(1, 90));
        let zstd = zstd_small_blocks(&content, 3, 40, true);
        let lz4 = lz4_frame(&content, FrameInfo::new().content_checksum(true), 40);
        for (format, frame) in [(Format::Zstd, zstd), (Format::Lz4Frame, lz4)] {
            let input = [&frame[..], &skippable(3), &frame].concat();
            assert_eq!(in_parts(&codec, format, &input, 1), Ok(content.repeat(2)));
            for len in (0..frame.len()).step_by(3) {
                assert_eq!(in_parts(&codec, format, &frame[..len], 50), Err(ItemError::Truncated(format)));
            }
        }
    });
}

#[test]
fn a_frame_may_be_larger_than_the_gpu_but_its_window_may_not() {
    on_mock(&[("MOCK_CUDA_MEMORY", "9000000")], || {
        let (codec, content) = (codec(), echoes(12));
        let mut frame = narrow_frame(&content, false);
        assert!(in_parts(&codec, Format::Zstd, &frame, 1 << 20) == Ok(content));
        frame[5] = 18 << 3;
        let too_large = ItemError::WindowTooLarge { window: 1 << 28, limit: 1 << 27 };
        assert_eq!(in_parts(&codec, Format::Zstd, &frame, 1 << 20), Err(too_large));
    });
}

#[test]
fn the_window_limit_can_be_moved_up_to_2_gib() {
    on_gpu(|| {
        let (codec, stream) = (codec(), codec().gpu().default_stream());
        let first_part = |log: u8, limit| {
            let mut decoder = StreamDecoder::new(&codec, Format::Zstd, 99).unwrap().max_window(limit);
            decoder.push(&[0x28, 0xb5, 0x2f, 0xfd, 0, (log - 10) << 3, 8, 0, 0, 7], &stream).unwrap();
            decoder.decode(&stream).unwrap().map(|part| part.unwrap().to_vec().unwrap())
        };
        let too_large = |window, limit| Err(ItemError::WindowTooLarge { window, limit });
        assert_eq!([first_part(12, 4096), first_part(31, u64::MAX)], [Ok(vec![7]), Ok(vec![7])]);
        assert_eq!(first_part(12, 4095), too_large(4096, 4095));
        assert_eq!(first_part(32, u64::MAX), too_large(1 << 32, 1 << 31));
    });
}
