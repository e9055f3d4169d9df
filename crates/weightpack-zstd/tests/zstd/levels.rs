//! Sizes, and content at the limits of the format.

use std::fs;

use weightpack_zstd::format::{BlockHeader, BlockKind, Frame};
use weightpack_zstd::{CompressOptions, Compressor, MAX_LEVEL, MIN_LEVEL, compress, decompress};

use crate::support::{Random, assert_round_trip, sample, shared};

#[test]
fn no_level_is_larger_than_libzstd() {
    let Some(folder) = shared() else { return };
    let names = [
        "corpus/alice29.txt",
        "corpus/geo.protodata",
        "corpus/silesia-mr",
        "corpus/silesia-xml",
        "decodecorpus/z000033",
    ];
    let files = names
        .map(|name| decompress(&fs::read(folder.join(format!("{name}.zst"))).unwrap(), usize::MAX).unwrap());
    for level in [-1, 1, 3, 4, 5, 9] {
        let mut totals = [0; 2];
        for (name, data) in names.iter().zip(&files) {
            let (ours, theirs) =
                (compress(data, level).len(), zstd::bulk::compress(data, level).unwrap().len());
            assert!(ours * 100 <= theirs * 101, "{name} at level {level}: {ours} against {theirs}");
            totals = [totals[0] + ours, totals[1] + theirs];
        }
        assert!(totals[0] <= totals[1], "level {level}: {totals:?}");
    }
}

#[test]
fn levels_out_of_range_act_as_the_nearest() {
    let data = sample(1, 50_000);
    for (level, acts_as) in [(0, 3), (23, MAX_LEVEL), (i32::MAX, MAX_LEVEL), (i32::MIN, MIN_LEVEL)] {
        assert!(compress(&data, level) == compress(&data, acts_as));
    }
}

#[test]
fn a_used_context_writes_what_a_new_one_does() {
    for level in (MIN_LEVEL..=13).chain([19]) {
        let mut context = Compressor::new(level);
        for len in [300_000, 50, 20_000, 0, 20_000] {
            let data = sample(2, len);
            assert!(context.compress(&data) == compress(&data, level), "level {level}");
        }
    }
}

#[test]
fn blocks_that_gain_almost_nothing_are_raw() {
    let mut data = Random(1).bytes(100_000);
    data.copy_within(..300, 400);
    for level in [-1, 1, 3, 4, 9] {
        let frame = assert_round_trip(&CompressOptions::new(level), &data);
        let Ok(Frame::Data(header)) = Frame::parse(&frame) else { panic!("no frame") };
        let block = BlockHeader::parse(&frame[header.header_len..], data.len()).unwrap();
        assert_eq!(block, BlockHeader { last: true, kind: BlockKind::Raw, size: data.len() });
    }
}

#[test]
fn the_longest_runs_of_literals_and_matches_survive() {
    let noise = Random(1).bytes(131_072);
    for len in [511, 512, 514, 515, 65_535, 65_536, 65_537, 65_538, 65_539, 100_000] {
        for level in [1, 3, 4, 6, 13] {
            let options = CompressOptions::new(level);
            assert_round_trip(&options, &[&noise[..len], &[0; 20_000][..]].concat());
            let frame = assert_round_trip(&options, &[&noise[..], &noise[..len], b"end"].concat());
            assert!(len < 1000 || frame.len() < noise.len() + 100);
        }
    }
}

#[test]
fn a_block_of_the_most_sequences_survives() {
    let mut random = Random(1);
    let words = random.bytes(4 * 200);
    let data: Vec<u8> = (0..32_768).flat_map(|_| words.as_chunks::<4>().0[random.below(200)]).collect();
    for level in 1..=13 {
        assert_round_trip(&CompressOptions::new(level), &data);
    }
}

#[test]
fn every_period_and_skew_survives() {
    let mut random = Random(1);
    for period in 1..70 {
        let data: Vec<u8> = (0..50)
            .flat_map(|i| random.bytes(period).repeat(9)[..period + i * period / 7].to_vec())
            .collect();
        assert_round_trip(&CompressOptions::new(period as i32 % 6), &data);
    }
    // Counts that halve need codes longer than the format has, and high literals need FSE-coded weights.
    for (first, spread) in [(0, 1), (200, 1), (0, 6), (3, 12)] {
        let literal =
            |word: u64| (first + word.trailing_zeros() * spread + (word >> 40) as u32 % spread) as u8;
        let data: Vec<u8> = (0..400_000).map(|_| literal(random.next())).collect();
        assert!(assert_round_trip(&CompressOptions::new(1), &data).len() < 300_000);
    }
}
