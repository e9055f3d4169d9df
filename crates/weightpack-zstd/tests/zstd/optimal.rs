//! Levels 13 to 22.

use std::fs;
use std::io::Write;

use weightpack_zstd::format::Frame;
use weightpack_zstd::{CompressOptions, CompressWriter, MAX_LEVEL, compress, decompress};

use crate::support::{Random, assert_round_trip, oracle, sample, shared};

/// The start of each file of the public corpus.
fn corpus(len: usize) -> Option<[Vec<u8>; 4]> {
    let folder = shared()?.join("corpus");
    Some(["alice29.txt", "geo.protodata", "silesia-mr", "silesia-xml"].map(|name| {
        let mut content =
            decompress(&fs::read(folder.join(format!("{name}.zst"))).unwrap(), usize::MAX).unwrap();
        content.truncate(len);
        content
    }))
}

#[test]
fn level_19_is_within_half_a_percent_of_libzstd() {
    let Some(files) = corpus(200_000) else { return };
    for content in files {
        let (ours, theirs) =
            (compress(&content, 19).len(), zstd::bulk::compress(&content, 19).unwrap().len());
        assert!(ours * 1000 <= theirs * 1005, "{ours} against {theirs}");
    }
}

/// Their zeros are the commonest byte, yet make poor literals.
#[test]
fn records_of_fixed_length_are_as_small_as_libzstds() {
    let mut random = Random(1);
    let (mut content, mut time) = (Vec::new(), 1u64 << 40);
    for number in 0..1300u32 {
        time += random.scaled(10) as u64;
        let kind = Random(random.scaled(4) as u64).next();
        content.extend([&number.to_le_bytes()[..], &time.to_le_bytes(), &kind.to_le_bytes()].concat());
        content.extend((random.scaled(12) as u32).to_le_bytes());
    }
    let (ours, theirs) = (compress(&content, 19).len(), zstd::bulk::compress(&content, 19).unwrap().len());
    assert!(ours * 100 <= theirs * 101, "{ours} against {theirs}");
}

#[test]
fn each_level_is_as_small_as_the_last() {
    let Some(files) = corpus(50_000) else { return };
    let total = |level| files.iter().map(|content| compress(content, level).len()).sum();
    let sizes: Vec<usize> = (12..=MAX_LEVEL).map(total).collect();
    // Prices that adapt make the size wander a little.
    assert!(sizes.windows(2).all(|pair| pair[1] <= pair[0] + pair[0] / 1000), "{sizes:?}");
    assert!(sizes[1] < sizes[0] * 98 / 100 && sizes[7] < sizes[1], "{sizes:?}");
}

#[test]
fn runs_and_periods_survive_and_shrink() {
    const LEN: usize = 140_000;
    let mut random = Random(1);
    let (mut shorter, mut fibonacci) = (b"a".to_vec(), b"ab".to_vec());
    while fibonacci.len() < LEN {
        (fibonacci, shorter) = ([&fibonacci[..], &shorter].concat(), fibonacci);
    }
    let thue_morse = Vec::from_iter((0..LEN).map(|i| i.count_ones() as u8 % 2));
    let growing_runs = Vec::from_iter((0..530).flat_map(|len| [vec![0; len], vec![1]].concat()));
    let record = random.bytes(450);
    let records = Vec::from_iter((0..310u16).flat_map(|i| [&record[..], &i.to_be_bytes()].concat()));
    let periods = [1, 2, 3, 31, 33, 1000].map(|period| random.bytes(period).repeat(LEN / period));
    for content in [fibonacci, thue_morse, growing_runs, records].iter().chain(&periods) {
        let len = assert_round_trip(&CompressOptions::new(19), content).len();
        assert!(len < content.len() / 50, "{len} bytes");
    }
}

#[test]
fn a_block_of_three_byte_matches_survives() {
    let mut random = Random(1);
    let words = random.bytes(3 * 600);
    let content: Vec<u8> = (0..90_000).flat_map(|_| words.as_chunks::<3>().0[random.below(600)]).collect();
    let frame = assert_round_trip(&CompressOptions::new(19), &content);
    assert!(frame.len() < content.len() * 6 / 10, "{}", frame.len());
}

#[test]
fn a_stream_that_outgrows_its_window_is_the_frame_of_one_call() {
    let content = sample(3, 400_000);
    for (level, window_log, long_matches) in [(13, 10, false), (16, 17, true), (19, 15, false)] {
        let options = CompressOptions::new(level).window_log(window_log).long_matches(long_matches);
        let mut writer =
            CompressWriter::new(Vec::new(), options.clone(), Some(content.len() as u64)).unwrap();
        writer.write_all(&content).unwrap();
        assert!(writer.finish().unwrap() == assert_round_trip(&options, &content), "level {level}");
    }
}

#[test]
fn threads_and_jobs_change_nothing() {
    // Long repeats are quick to compress, and some are beyond the trees' reach.
    let mut random = Random(4);
    let mut content = sample(4, 100_000);
    while content.len() < 9 << 20 {
        let start = content.len() - 50_000 - random.below(50_000);
        content.extend_from_within(start..start + 40_000);
        content.extend(random.bytes(20));
    }
    let options = CompressOptions::new(13).window_log(17).long_matches(true);
    let frames = [1, 2].map(|threads| {
        let mut writer = CompressWriter::new(Vec::new(), options.clone().threads(threads), None).unwrap();
        writer.write_all(&content).unwrap();
        writer.finish().unwrap()
    });
    assert!(frames[0] == frames[1]);
    assert!(oracle(&frames[0], &[]).unwrap() == content);
}

#[test]
fn only_the_last_three_levels_ask_for_more_than_8_mib() {
    for (level, mib) in [(13, 4), (19, 8), (20, 32), (21, 64), (22, 128)] {
        let mut writer = CompressWriter::new(Vec::new(), CompressOptions::new(level), None).unwrap();
        writer.write_all(b"a flush starts the frame before its size is known").unwrap();
        writer.flush().unwrap();
        let Ok(Frame::Data(header)) = Frame::parse(&writer.finish().unwrap()) else { panic!("no frame") };
        assert_eq!(header.window_size, mib << 20);
    }
}
