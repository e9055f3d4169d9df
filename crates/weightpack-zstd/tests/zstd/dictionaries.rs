//! Raw and trained dictionaries.

use std::fs;

use weightpack_zstd::{
    CompressOptions, Compressor, DecompressOptions, Decompressor, Dictionary, Error, compress, decompress,
};

use crate::support::{Random, assert_decodes, compress_with, oracle, sample, shared};

/// Records that have much in common.
fn messages() -> Vec<Vec<u8>> {
    let mut random = Random(1);
    let keys = ["layer", "shape", "offsets", "checksum", "attention.query", "normalisation"];
    let mut message = |_| {
        let fields = 1 + random.scaled(9);
        (0..fields)
            .flat_map(|_| format!("\"{}\": {}, ", keys[random.below(6)], random.scaled(20)).into_bytes())
            .collect()
    };
    (0..200).map(&mut message).collect()
}

/// Checks every message in both directions, and returns the size of our frames.
fn exchange(bytes: &[u8], level: i32, messages: &[Vec<u8>]) -> usize {
    let dictionary = Dictionary::new(bytes).unwrap();
    let reading = DecompressOptions::new().dictionary(dictionary.clone());
    let options = CompressOptions::new(level).dictionary(dictionary);
    let mut ours = Compressor::with_options(options.clone()).unwrap();
    let mut theirs = zstd::bulk::Compressor::with_dictionary(level, bytes).unwrap();
    let sizes = messages.iter().map(|message| {
        let frame = ours.compress(message);
        assert!(frame == compress_with(&options, message), "a used context differs at level {level}");
        assert!(oracle(&frame, bytes).unwrap() == *message);
        assert_decodes(&frame, &reading, message);
        assert_decodes(&theirs.compress(message).unwrap(), &reading, message);
        frame.len()
    });
    sizes.sum()
}

#[test]
fn dictionaries_work_both_ways_and_help() {
    let messages = messages();
    let trained = zstd::dict::from_samples(&messages, 8000).unwrap();
    for level in [-3, 1, 3, 4, 5, 9, 12, 16] {
        let plain: usize = messages.iter().map(|message| compress(message, level).len()).sum();
        for bytes in [&trained, &messages[..30].concat()] {
            assert!(exchange(bytes, level, &messages) < plain * 9 / 10, "level {level}");
        }
    }
}

#[test]
fn dictionaries_of_any_size_work_on_content_of_any_size() {
    let data = sample(5, 900_000);
    let messages = [0, 1, 9, 5000, 40, 300_000, 700].map(|len| data[data.len() - len..].to_vec());
    for level in [1, 3, 4, 7] {
        for len in [0, 1, 7, 8, 1000, 800_000] {
            exchange(&data[..len], level, &messages);
        }
    }
    let messages = [0, 1, 9, 5000, 40, 30_000, 700].map(|len| data[data.len() - len..].to_vec());
    for len in [0, 1, 7, 8, 1000, 100_000] {
        exchange(&data[..len], 19, &messages);
    }
}

#[test]
fn a_dictionary_with_gaps_and_long_codes_works() {
    let Some(folder) = shared() else { return };
    let bytes = fs::read(folder.join("golden/http-dict-missing-symbols")).unwrap();
    assert_eq!(Dictionary::new(&bytes).unwrap().header().unwrap().weights.max_bits(), 12);
    for level in [-1, 1, 3, 6, 19] {
        exchange(&bytes, level, &messages());
    }
}

#[test]
fn a_missing_wrong_or_damaged_dictionary_is_named() {
    let messages = messages();
    let mut bytes = zstd::dict::from_samples(&messages, 8000).unwrap();
    let dictionary = Dictionary::new(&bytes).unwrap();
    let (needed, header_len) = (dictionary.id(), dictionary.header().unwrap().header_len);
    let frame = compress_with(&CompressOptions::new(3).checksum(true).dictionary(dictionary), &messages[0]);
    let read = |bytes: &[u8]| {
        Decompressor::with_options(DecompressOptions::new().dictionary(Dictionary::new(bytes)?))
            .decompress(&frame, 1 << 20)
    };
    assert_eq!(decompress(&frame, 1 << 20), Err(Error::MissingDictionary { needed }));
    assert_eq!(read(b"raw"), Err(Error::WrongDictionary { needed, given: 0 }));
    for len in 8..=header_len {
        assert!(matches!(read(&bytes[..len]), Err(Error::BadDictionary(_))), "cut at {len}");
    }
    for bit in 64..8 * header_len {
        bytes[bit / 8] ^= 1 << (bit % 8);
        assert!(!read(&bytes).is_ok_and(|content| content != messages[0]));
        // Whatever is taken as a dictionary must also be usable as one.
        if let Ok(dictionary) = Dictionary::new(&bytes) {
            let frame = compress_with(&CompressOptions::new(3).dictionary(dictionary.clone()), &messages[1]);
            assert_decodes(&frame, &DecompressOptions::new().dictionary(dictionary), &messages[1]);
        }
        bytes[bit / 8] ^= 1 << (bit % 8);
    }
}
