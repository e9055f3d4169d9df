//! Zstandard frames, at once and as a stream, against libzstd; and the same bytes as content for our encoder.
#![no_main]

use std::io::Read;

use weightpack_zstd::DecompressReader;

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
    let level = input.last().map_or(3, |&byte| i32::from(byte % 16) - 3);
    let frame = weightpack_zstd::compress(input, level);
    assert!(
        zstd::bulk::decompress(&frame, input.len()).is_ok_and(|content| content == input),
        "level {level} is wrong"
    );
});
