//! Training a dictionary on samples.
//!
//! The content is made of segments of the samples. The shape of those is chosen by trial, on samples that are held
//! back. The tables come from the same trial, since a sample that lent its own text to the dictionary would show
//! longer matches than new content will.

mod segments;

use twox_hash::XxHash64;

use super::entropy::{Histogram, describe_tables, offset_field};
use super::{CompressOptions, Compressor, DEFAULT_LEVEL};
use crate::Dictionary;
use crate::error::{Error, Result};
use crate::format::{DICTIONARY_MAGIC, INITIAL_OFFSETS, MAX_BLOCK_SIZE};
use segments::{Corpus, SHORTEST_SAMPLE, Shape};

const MIN_SAMPLES: usize = 5;
/// Leaves room for some content beside the largest tables.
const MIN_SIZE: usize = 256;
/// One sample in this many is held back.
const HELD_BACK: usize = 4;
/// About the most bytes that a trial trains on, and that it compresses.
const TRIAL_TRAINING: usize = 16 << 20;
const TRIAL_TESTING: usize = 2 << 20;

/// How to train a dictionary. Each setter returns the changed options.
#[derive(Clone, Debug)]
#[must_use]
pub struct TrainOptions {
    max_size: usize,
    level: i32,
    id: u32,
}

impl Default for TrainOptions {
    /// A dictionary of up to 110 KiB, as `zstd --train` makes.
    fn default() -> Self {
        Self::new(110 << 10)
    }
}

impl TrainOptions {
    /// A dictionary of up to `max_size` bytes, which must be 256 or more, for the default level.
    pub fn new(max_size: usize) -> Self {
        Self { max_size, level: DEFAULT_LEVEL, id: 0 }
    }

    /// The level to suit. The dictionary works at every other too.
    pub fn level(self, level: i32) -> Self {
        Self { level, ..self }
    }

    /// The number by which frames will name the dictionary. With 0, the default, it is made from the content.
    pub fn id(self, id: u32) -> Self {
        Self { id, ..self }
    }
}

/// Trains a dictionary for content like the `samples`, and returns it as [`Dictionary::new`] and libzstd read it.
///
/// It takes at least five samples, and does best with a hundred times its own size. Only the first 128 KiB of a
/// sample count.
pub fn train_dictionary(samples: &[impl AsRef<[u8]>], options: &TrainOptions) -> Result<Vec<u8>> {
    let samples = samples.iter().map(AsRef::as_ref).filter(|sample| sample.len() >= SHORTEST_SAMPLE);
    train(&Vec::from_iter(samples.map(|sample| &sample[..sample.len().min(MAX_BLOCK_SIZE)])), options)
}

fn train(samples: &[&[u8]], options: &TrainOptions) -> Result<Vec<u8>> {
    if options.max_size < MIN_SIZE {
        return Err(Error::InvalidOption("a dictionary must be allowed at least 256 bytes"));
    }
    if samples.len() < MIN_SAMPLES {
        return Err(Error::TooFewSamples { needed: MIN_SAMPLES, given: samples.len() });
    }
    let size = options.max_size.min(total_len(samples) + MIN_SIZE);
    let best = best_trial(samples, size, options.level);

    let mut tables = Vec::new();
    describe_tables(&best.seen, size + MAX_BLOCK_SIZE, &mut tables);
    tables.extend(INITIAL_OFFSETS.into_iter().flat_map(u32::to_le_bytes));
    let room = size.saturating_sub(DICTIONARY_MAGIC.len() + size_of::<u32>() + tables.len());
    if room < SHORTEST_SAMPLE {
        return Err(Error::InvalidOption("the dictionary's size leaves no room beside its tables"));
    }
    let mut content = Corpus::new(samples, best.shape.gram).select(best.shape.segment, room);
    // The starting offsets must lie within the content.
    content.resize(content.len().max(SHORTEST_SAMPLE), 0);

    let body = [tables, content].concat();
    // RFC 8878 reserves the numbers under 2^15 and from 2^31 on.
    let made_up = (1 << 15) + (XxHash64::oneshot(0, &body) % ((1 << 31) - (1 << 15))) as u32;
    let id = if options.id == 0 { made_up } else { options.id };
    Ok([&DICTIONARY_MAGIC[..], &id.to_le_bytes(), &body].concat())
}

/// What the content of one shape made of the samples that were held back.
struct Trial {
    shape: Shape,
    compressed: usize,
    seen: Histogram,
}

fn best_trial(samples: &[&[u8]], size: usize, level: i32) -> Trial {
    let (mut training, mut testing) = (Vec::new(), Vec::new());
    for (i, &sample) in samples.iter().enumerate() {
        if i % HELD_BACK == HELD_BACK - 1 { testing.push(sample) } else { training.push(sample) }
    }
    let (training, mut testing) =
        (thin(&training, TRIAL_TRAINING.max(16 * size)), thin(&testing, TRIAL_TESTING));
    // A compressor prepares its dictionary anew whenever the size of the input changes much.
    testing.sort_by_key(|sample| sample.len());
    let run =
        |corpus: &Corpus, shape: Shape| test(shape, corpus.select(shape.segment, size), &testing, level);
    let better = |a: Trial, b: Trial| if b.compressed < a.compressed { b } else { a };

    let corpus = Corpus::new(&training, 8);
    let mut best = run(&corpus, Shape { gram: 8, segment: 64 });
    for segment in [128, 256, 512, 1024, 2048] {
        best = better(best, run(&corpus, Shape { gram: 8, segment }));
    }
    let shape = Shape { gram: 6, ..best.shape };
    better(best, run(&Corpus::new(&training, shape.gram), shape))
}

fn test(shape: Shape, content: Vec<u8>, samples: &[&[u8]], level: i32) -> Trial {
    let mut compressor =
        Compressor::of_valid(CompressOptions::new(level).dictionary(Dictionary::raw(content)));
    let mut trial = Trial { shape, compressed: 0, seen: Histogram::EMPTY };
    for sample in samples {
        trial.compressed += compressor.compress(sample).len();
        // A sample is a single block.
        let parse = compressor.last_parse();
        trial.seen.add_literals(if parse.sequences.is_empty() { sample } else { &parse.literals });
        let mut recent = INITIAL_OFFSETS;
        for &sequence in &parse.sequences {
            trial.seen.add_sequence(sequence, offset_field(sequence, &mut recent));
        }
    }
    trial
}

/// Samples from all over, of about `bytes` in all.
fn thin<'a>(samples: &[&'a [u8]], bytes: usize) -> Vec<&'a [u8]> {
    samples.iter().copied().step_by(total_len(samples).div_ceil(bytes)).collect()
}

fn total_len(samples: &[&[u8]]) -> usize {
    samples.iter().map(|sample| sample.len()).sum()
}
