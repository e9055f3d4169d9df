//! An HCT tensor of any variant, with its checksums mended from what the errors say of them.
#![no_main]

use weightpack_dct::hct::{ReadOptions, parse};

/// The bytes of the stored and of the computed checksum in a message.
fn checksums(message: &str) -> Option<[[u8; 8]; 2]> {
    let after =
        |word| Some(u64::from_str_radix(message.split_once(word)?.1.get(..16)?, 16).ok()?.to_le_bytes());
    Some([after("stored ")?, after("computed ")?])
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (mut input, options) = (input.to_vec(), ReadOptions::new().max_values(1 << 14));
    for _ in 0..8 {
        let Err(error) = parse(&input, &options).and_then(|tensor| tensor.decode()) else { return };
        let Some([stored, computed]) = checksums(&error.to_string()) else { return };
        let Some(at) = input.windows(8).position(|window| window == stored) else { return };
        input[at..at + 8].copy_from_slice(&computed);
    }
});
