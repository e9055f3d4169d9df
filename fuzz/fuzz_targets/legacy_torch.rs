//! What follows the magic number and the version in PyTorch's form from before version 1.6.
#![no_main]

const START: &[u8] = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.\x80\x02M\xe9\x03.";

libfuzzer_sys::fuzz_target!(|input: &[u8]| weightpack_fuzz::file::check(&[START, input].concat()));
