//! Valid LZ4 blocks and frames.

use lz4_flex::frame::{BlockMode, BlockSize, FrameInfo};
use weightpack_cuda::standard::Format::{Lz4Block, Lz4Frame};
use weightpack_cuda::standard::Input;
use weightpack_testkit::gpu::on_gpu;
use weightpack_testkit::samples::NOISE;

use crate::support::*;

#[test]
fn bare_blocks_decode_and_are_measured() {
    on_gpu(|| {
        let mut contents: Vec<_> = (0..scaled(8, 200)).map(|seed| mixture(seed as u64, 100_000)).collect();
        contents.extend([prose(1, 200_000), vec![0; 1 << 20], NOISE.values(1 << 20, 1)]);
        // Lengths on both sides of each further byte of length, and of the parser's window.
        for len in (0..24).chain(240..280).chain(520..535) {
            let noise = NOISE.values(len, 1);
            contents.extend([[&noise[..], &noise, &noise[..len / 2], b"the last literals"].concat(), noise]);
        }
        let pairs: Vec<_> =
            contents.into_iter().map(|content| (lz4_flex::block::compress(&content), content)).collect();
        let codec = codec();
        assert_decodes(&codec, Lz4Block, &pairs);

        let inputs: Vec<_> = pairs.iter().map(|(block, _)| Input::Host(block)).collect();
        let lens = codec.decompressed_lens(Lz4Block, &inputs, &codec.gpu().default_stream()).unwrap();
        assert_eq!(lens, pairs.iter().map(|(_, content)| Ok(content.len())).collect::<Vec<_>>());
    });
}

#[test]
fn frames_of_every_form_decode_singly_and_as_a_batch() {
    on_gpu(|| {
        let sizes = [BlockSize::Max64KB, BlockSize::Max256KB, BlockSize::Max1MB, BlockSize::Max4MB];
        let pair = |form: usize| {
            let content = mixture(form as u64, scaled(150_000, 3 << 20) + form);
            let info = FrameInfo::new()
                .block_mode(if form & 1 == 0 { BlockMode::Linked } else { BlockMode::Independent })
                .block_checksums(form & 2 != 0)
                .content_checksum(form & 4 != 0)
                .content_size((form & 8 != 0).then_some(content.len() as u64))
                .block_size(sizes[form / 3 % 4]);
            (lz4_frame(&content, info, if form % 5 < 2 { 9999 } else { usize::MAX }), content)
        };
        let (codec, pairs) = (codec(), (0..16).map(pair).collect::<Vec<_>>());
        assert_decodes(&codec, Lz4Frame, &pairs);
        pairs.chunks(1).take(scaled(7, 16)).for_each(|one| assert_decodes(&codec, Lz4Frame, one));
    });
}

#[test]
fn legacy_joined_and_skippable_frames_decode() {
    on_gpu(|| {
        let content = prose(1, 20_000);
        let block = lz4_flex::block::compress(&content);
        let sized = [&(block.len() as u32).to_le_bytes(), &block[..]].concat();
        let legacy = [&[0x02, 0x21, 0x4c, 0x18], &sized[..], &sized].concat();
        let checked = FrameInfo::new().block_mode(BlockMode::Linked).content_checksum(true);
        let (frame, empty) = (lz4_frame(&content, checked.clone(), 3000), lz4_frame(&[], checked, 1));
        // A stored block of no bytes is not the end mark.
        let hollow = [&frame[..7], &[0, 0, 0, 0x80], &frame[7..]].concat();
        let joined =
            [&skippable(5), &legacy[..], &frame, &empty, &legacy, &skippable(0), &hollow, &legacy].concat();
        let pairs = [(joined, content.repeat(8)), (legacy, content.repeat(2)), (empty, vec![])];
        assert_decodes(&codec(), Lz4Frame, &pairs);
    });
}
