//! Test data and the oracle.

use std::path::PathBuf;

use proptest::strategy::Strategy;
use proptest::test_runner::{Config, RngSeed};
use weightpack_zstd::{
    CompressOptions, Compressor, DecompressOptions, DecompressReader, Decompressor, Error,
};

/// The same cases on every run.
pub fn config(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(8878),
        failure_persistence: None,
        max_shrink_iters: 50,
        ..Config::default()
    }
}

/// Sizes up to `1 << max_log` whose logarithm is evenly spread.
pub fn sizes(max_log: u32) -> impl Strategy<Value = usize> {
    (0..=max_log).prop_flat_map(|log| 0..=1usize << log)
}

/// The error that a stream must have failed with.
#[track_caller]
pub fn our_error<T>(result: std::io::Result<T>) -> Error {
    result.err().expect("the stream did not fail").downcast().unwrap()
}

pub fn read_stream(frames: &[u8], options: &DecompressOptions) -> Result<Vec<u8>, Error> {
    let mut content = Vec::new();
    let result = std::io::copy(&mut DecompressReader::with_options(frames, options.clone()), &mut content);
    result.map(|_| content).map_err(|error| error.downcast().unwrap())
}

/// The folder of public frames, or `None` after saying that the test is skipped.
pub fn shared() -> Option<PathBuf> {
    weightpack_testkit::shared("testdata/zstd")
}

/// A seeded generator (SplitMix64).
pub struct Random(pub u64);

impl Random {
    pub fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let x = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ x >> 31
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (self.next() % bound as u64) as usize
    }

    /// A number under `1 << max_log` whose logarithm is evenly spread.
    pub fn scaled(&mut self, max_log: usize) -> usize {
        let log = self.below(max_log + 1);
        self.below(1 << log)
    }

    pub fn bytes(&mut self, len: usize) -> Vec<u8> {
        (0..len).map(|_| self.next() as u8).collect()
    }
}

/// Stretches of differing character: skewed alphabets, noise, runs, and matches near, far and recent.
pub fn sample(seed: u64, len: usize) -> Vec<u8> {
    let mut random = Random(seed);
    let mut data = Vec::with_capacity(len);
    let mut offsets = [1, 4, 8];
    while data.len() < len {
        let end = len.min(data.len() + 1 + random.scaled(18));
        let (first, alphabet, skewed) = (random.next() as u8, random.below(9), random.below(3) > 0);
        let (literal_log, match_log, offset_log) = (random.below(12), random.below(10), random.below(24));
        while data.len() < end {
            for _ in 0..random.scaled(literal_log) + usize::from(data.is_empty()) {
                let step = if skewed { random.scaled(alphabet) } else { random.below(1 << alphabet) };
                data.push(first.wrapping_add(step as u8));
            }
            let recent = random.below(6);
            if recent > 2 {
                offsets[recent - 3] = 1 + random.scaled(offset_log);
            }
            let offset = offsets[recent % 3].min(data.len());
            for _ in 0..3 + random.scaled(match_log) {
                data.push(data[data.len() - offset]);
            }
        }
    }
    data.truncate(len);
    data
}

/// What libzstd makes of `frames`, with any window. It decodes as a stream, which holds frames to the
/// window that they declare.
pub fn oracle(frames: &[u8], dictionary: &[u8]) -> std::io::Result<Vec<u8>> {
    let mut decoder = zstd::Decoder::with_dictionary(frames, dictionary)?;
    decoder.window_log_max(31)?;
    let mut content = Vec::new();
    std::io::copy(&mut decoder, &mut content)?;
    Ok(content)
}

pub fn compress_with(options: &CompressOptions, data: &[u8]) -> Vec<u8> {
    Compressor::with_options(options.clone()).unwrap().compress(data)
}

/// Checks that `frames` decode to `content` on both instruction paths, into a buffer of just that size,
/// and as a stream.
#[track_caller]
pub fn assert_decodes(frames: &[u8], options: &DecompressOptions, content: &[u8]) {
    for portable in [false, true] {
        let mut output = vec![0xaa; content.len()];
        let mut context = Decompressor::with_options(options.clone().portable(portable));
        assert_eq!(context.decompress_into(frames, &mut output), Ok(content.len()));
        assert!(output == content, "wrong content, portable: {portable}");
    }
    assert!(read_stream(frames, options).unwrap() == content, "wrong content from a stream");
}

/// Compresses on both instruction paths, and checks the frame with both decoders.
#[track_caller]
pub fn assert_round_trip(options: &CompressOptions, data: &[u8]) -> Vec<u8> {
    let frame = compress_with(options, data);
    assert!(frame == compress_with(&options.clone().portable(true), data), "paths differ: {options:?}");
    assert!(oracle(&frame, &[]).unwrap() == data, "libzstd reads other content: {options:?}");
    assert_decodes(&frame, &DecompressOptions::new(), data);
    frame
}
