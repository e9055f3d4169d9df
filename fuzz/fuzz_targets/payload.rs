//! A payload of the tensor codec or of a filter, on every instruction set, against the reference decoder.
//!
//! The input is the decoded length in two bytes, a byte for the codec, and the payload.
#![no_main]

use weightpack_rans::filter::Filtered;
use weightpack_rans::{Chunk, Isa};
use weightpack_testkit::reference;
use weightpack_testkit::samples::BF16;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let &[low, high, codec, ref payload @ ..] = input else { return };
    let len = usize::from(u16::from_le_bytes([low, high])).max(1);
    let base = (codec % 3 == 2).then(|| BF16.values(len, 1)[..len].to_vec());
    let expected = match codec % 3 {
        0 => reference::chunk(payload, len),
        _ => reference::filtered(payload, len, base.as_deref()),
    };
    for isa in Isa::available() {
        let mut out = vec![0; len];
        let result = match codec % 3 {
            0 => Chunk::parse(payload, len).and_then(|chunk| chunk.decode(isa, &mut out)),
            _ => Filtered::parse(payload, len)
                .and_then(|chunk| chunk.decode(isa, base.as_deref().unwrap_or_default(), &mut out)),
        };
        assert!(result.ok().map(|()| out) == expected, "{isa} and the reference differ");
    }
});
