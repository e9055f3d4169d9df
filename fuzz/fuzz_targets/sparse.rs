//! The sparse codec, on every instruction set, against the reference decoder. The input is a payload, and is also taken
//! for changes to encode.
#![no_main]

use weightpack_fuzz::payload::base;
use weightpack_rans::Isa;
use weightpack_rans::sparse::{Changes, Layout, SparseEncoder};
use weightpack_testkit::reference;

fn apply(isa: Isa, payload: &[u8], old: &[u8]) -> Option<Vec<u8>> {
    let mut bytes = old.to_vec();
    Changes::parse(payload, old.len()).ok()?.apply(isa, &mut bytes);
    Some(bytes)
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let &[low, high, ref payload @ ..] = input else { return };
    let old = base(usize::from(u16::from_le_bytes([low, high])).max(1));
    let expected = reference::sparse(payload, old);
    for isa in Isa::available() {
        assert!(apply(isa, payload, old) == expected, "{isa} and the reference differ");
    }

    let layout = Layout::ALL[usize::from(low) % Layout::ALL.len()];
    let old = &old[..old.len() / 4 * 4];
    let mut new = old.to_vec();
    for &[low, high, flips] in payload.as_chunks().0 {
        if let Some(byte) = new.get_mut(usize::from(u16::from_le_bytes([low, high]))) {
            *byte ^= flips;
        }
    }
    for isa in Isa::available() {
        let mut encoded = Vec::new();
        SparseEncoder::new(isa).encode(layout, old, &new, &mut encoded);
        assert!(apply(isa, &encoded, old).as_ref() == Some(&new), "{isa} does not round-trip");
    }
});
