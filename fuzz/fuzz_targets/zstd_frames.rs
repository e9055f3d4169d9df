//! Zstandard frames, at once and as a stream, against libzstd; and the same bytes as content for our encoder
//! and as samples for our trainer.
#![no_main]

use std::io::Read;

use weightpack_zstd::{
    CompressOptions, Compressor, DecompressReader, Dictionary, TrainOptions, train_dictionary,
};

const LIMIT: usize = 1 << 20;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (ours, mut streamed) = (weightpack_zstd::decompress(input, LIMIT), Vec::new());
    let is_streamed = DecompressReader::new(input).take(LIMIT as u64 + 1).read_to_end(&mut streamed).is_ok();
    // The decoders differ in which invalid frames they notice, so only what both accept is compared.
    if let Ok(ours) = ours {
        assert!(!is_streamed || streamed == ours, "the stream differs");
        assert!(
            zstd::bulk::decompress(input, LIMIT).ok().is_none_or(|theirs| theirs == ours),
            "libzstd differs"
        );
    }
    let level = input.last().map_or(3, |&byte| i32::from(byte % 26) - 3);
    let frame = weightpack_zstd::compress(input, level);
    assert!(
        zstd::bulk::decompress(&frame, input.len()).is_ok_and(|content| content == input),
        "level {level} is wrong"
    );
    // Training is slow, so only some inputs get it.
    if input.len().is_multiple_of(16) && input.len() <= 1 << 14 {
        train_and_use(input, level);
    }
});

fn train_and_use(input: &[u8], level: i32) {
    let samples = Vec::from_iter(input.chunks(1 + input.len() / 9));
    let Ok(bytes) = train_dictionary(&samples, &TrainOptions::new(256 + input.len() / 4).level(level)) else {
        return;
    };
    let options =
        CompressOptions::new(level).dictionary(Dictionary::new(&bytes).expect("we read the dictionary"));
    let mut ours = Compressor::with_options(options).expect("the options are valid");
    let mut theirs = zstd::bulk::Decompressor::with_dictionary(&bytes).expect("libzstd reads the dictionary");
    for content in [samples[0], input] {
        let frame = ours.compress(content);
        assert!(
            theirs.decompress(&frame, content.len()).is_ok_and(|read| read == content),
            "level {level} is wrong"
        );
    }
}
