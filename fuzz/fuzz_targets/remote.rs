//! What a server or a store may send: a reply with several ranges, or the journal of a folder's commit.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    weightpack::check_byte_ranges(input);
    weightpack::check_journal(input);
});
