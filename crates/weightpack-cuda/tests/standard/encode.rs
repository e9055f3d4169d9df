//! The encoder's frames, as libzstd reads them.

use weightpack_cuda::standard::{Codec, Format, ItemError, compress_bound};
use weightpack_testkit::gpu::on_gpu;
use weightpack_testkit::samples::{BF16, KINDS, NOISE, Rng};

use crate::support::*;

fn encode_all(codec: &Codec, cases: &[(&[u8], usize)]) -> Vec<Decoded> {
    run_guarded(codec, cases, |items| codec.compress(items, &codec.gpu().new_stream().unwrap()).unwrap())
}

/// Encodes in one batch, and checks each frame with libzstd and with our two decoders.
fn round_trip(contents: Vec<Vec<u8>>) -> Vec<(Vec<u8>, Vec<u8>)> {
    let codec = codec();
    let cases: Vec<_> =
        contents.iter().map(|content| (&content[..], compress_bound(content.len()))).collect();
    let pairs: Vec<_> = encode_all(&codec, &cases).into_iter().map(Result::unwrap).zip(contents).collect();
    for (index, (frame, content)) in pairs.iter().enumerate() {
        let decoded = zstd::decode_all(&frame[..]).unwrap_or_else(|error| panic!("item {index}: {error}"));
        assert!(decoded == *content, "item {index}");
        assert!(weightpack_zstd::decompress(frame, content.len()).unwrap() == *content, "item {index}");
    }
    assert_decodes(&codec, Format::Zstd, &pairs);
    pairs
}

#[test]
fn every_kind_and_length_round_trips() {
    on_gpu(|| {
        let mut rng = Rng(1);
        let mut contents: Vec<_> = KINDS.iter().map(|kind| kind.values(20_000 / kind.1, 1)).collect();
        contents
            .extend((0..50).chain([255, 256, 1023, 1024, 65_535, 65_536, 65_537]).map(|len| prose(1, len)));
        contents.extend((0..scaled(60, 600)).map(|seed| mixture(seed as u64, 1 + spread(&mut rng, 18))));
        contents.extend([vec![9; 200_000], NOISE.values(140_000, 1), b"ab".repeat(9)]);
        // Records of one layout give every sequence the same codes.
        contents.push((0..=255).flat_map(|key| [&[key][..], b"a fixed field"].concat()).collect());
        // Counts that double make Huffman's tree far too deep.
        contents.push((0..60_000).map(|_| 17 * rng.bits().trailing_zeros().min(15) as u8).collect());
        // One sequence of over 64 bits, among many short ones.
        let noise = NOISE.values(17_000, 2);
        contents.push([&prose(1, 14_000)[..], &noise, &noise, &prose(1, 17_000)].concat());
        round_trip(contents);
    });
}

#[test]
fn sizes_are_near_those_of_libzstd() {
    on_gpu(|| {
        let kind = |name| KINDS.iter().find(|kind| kind.0 == name).unwrap();
        let nibbles = NOISE.values(65_536, 1).iter().map(|byte| byte.count_ones() as u8).collect();
        let contents = vec![
            BF16.values(32_768, 1),
            kind("int8").values(65_536, 1),
            nibbles,
            prose(1, 65_536),
            vec![0; 65_536],
        ];
        for ((frame, content), percent) in round_trip(contents).iter().zip([100, 100, 90, 110, 100]) {
            let theirs = zstd_frame(content, 3, false).len();
            assert!(frame.len() <= theirs * percent / 100 + 16, "{} bytes against {theirs}", frame.len());
        }
    });
}

#[test]
fn a_short_output_fails_alone() {
    on_gpu(|| {
        let (codec, content) = (codec(), BF16.values(40_000, 1));
        let frame = encode_all(&codec, &[(&content, 80_000)]).remove(0).unwrap();
        let results =
            encode_all(&codec, &[(&content, frame.len() - 1), (&content, 0), (&content, frame.len())]);
        let short = |len| Err(ItemError::OutputTooLarge { limit: len });
        assert!(results == [short(frame.len() - 1), short(0), Ok(frame)]);
    });
}
