//! The dictionary trainer.

use std::fs;

use proptest::prelude::*;
use weightpack_zstd::{CompressOptions, Dictionary, Error, TrainOptions, decompress, train_dictionary};

use crate::support::{Random, compress_with, config, oracle, sample, shared, sizes};

/// What libzstd makes of the messages with a dictionary.
fn size_with(dictionary: &[u8], messages: &[&[u8]]) -> usize {
    let mut peer = zstd::bulk::Compressor::with_dictionary(3, dictionary).unwrap();
    messages.iter().map(|message| peer.compress(message).unwrap().len()).sum()
}

#[test]
fn new_messages_come_out_as_small_as_with_libzstds_trainer() {
    let Some(folder) = shared() else { return };
    for name in ["alice29.txt", "silesia-xml"] {
        let content =
            decompress(&fs::read(folder.join(format!("corpus/{name}.zst"))).unwrap(), usize::MAX).unwrap();
        let messages = Vec::from_iter(content.chunks(500).take(600));
        let [samples, new] = [0, 1].map(|first| Vec::from_iter(messages[first..].iter().copied().step_by(2)));
        let ours = size_with(&train_dictionary(&samples, &TrainOptions::new(8000)).unwrap(), &new);
        let theirs = size_with(&zstd::dict::from_samples(&samples, 8000).unwrap(), &new);
        assert!(ours * 100 <= theirs * 101, "{name}: {ours} against {theirs}");
    }
}

#[test]
fn the_id_is_the_one_given_or_outside_the_reserved_ones() {
    let samples = Vec::from_iter((0..8).map(|seed| sample(seed, 300)));
    let id =
        |options: TrainOptions| Dictionary::new(&train_dictionary(&samples, &options).unwrap()).unwrap().id();
    assert_eq!(id(TrainOptions::default().id(7)), 7);
    assert!((1 << 15..1 << 31).contains(&id(TrainOptions::default())));
    assert_ne!(id(TrainOptions::default()), id(TrainOptions::new(300)));
}

#[test]
fn too_little_is_refused() {
    let samples = ["long enough", "long enough", "short", "", "long enough", "long enough"];
    assert_eq!(
        train_dictionary(&samples, &TrainOptions::default()),
        Err(Error::TooFewSamples { needed: 5, given: 4 })
    );
    assert!(matches!(
        train_dictionary(&[samples[0]; 5], &TrainOptions::new(255)),
        Err(Error::InvalidOption(_))
    ));
    assert!(train_dictionary(&[samples[0]; 5], &TrainOptions::new(usize::MAX)).is_ok());
}

proptest! {
    #![proptest_config(config(60))]

    #[test]
    fn any_samples_give_a_dictionary_that_libzstd_loads(
        seed: u64, count in 5..30usize, len in sizes(12), extra in sizes(15), level in -3..=14, kind in 0..4,
    ) {
        let mut random = Random(seed);
        let samples = Vec::from_iter((0..count).map(|_| {
            let len = 8 + random.below(len + 1);
            match kind {
                0 => random.bytes(len),
                1 => vec![seed as u8; len],
                _ => sample(seed.wrapping_add(random.below(3) as u64), len),
            }
        }));
        let bytes = train_dictionary(&samples, &TrainOptions::new(256 + extra).level(level)).unwrap();
        prop_assert!(bytes.len() <= 256 + extra);
        let options = CompressOptions::new(level).dictionary(Dictionary::new(&bytes).unwrap());
        for message in [&samples[0], &sample(!seed, 3000)] {
            prop_assert!(oracle(&compress_with(&options, message), &bytes).unwrap() == *message);
            let frame = zstd::bulk::Compressor::with_dictionary(level, &bytes).unwrap().compress(message).unwrap();
            prop_assert!(oracle(&frame, &bytes).unwrap() == *message);
        }
    }
}
