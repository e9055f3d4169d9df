//! The sparse codec, with every instruction set, against the reference decoder.

use weightpack_rans::filter::digest;
use weightpack_rans::sparse::{Changes, Layout, SparseEncoder};
use weightpack_rans::{Error, Isa};
use weightpack_testkit::reference;
use weightpack_testkit::samples::{BF16, KINDS, NOISE, Rng, stepped};

fn encode(isa: Isa, layout: Layout, old: &[u8], new: &[u8]) -> Vec<u8> {
    let mut payload = Vec::new();
    let mut encoder = SparseEncoder::new(isa);
    encoder.encode(layout, old, new, &mut payload);
    assert!(encoder.holds_last_changes(&payload));
    payload
}

fn apply(isa: Isa, payload: &[u8], old: &[u8]) -> Option<Vec<u8>> {
    let mut bytes = old.to_vec();
    Changes::parse(payload, old.len()).ok()?.apply(isa, &mut bytes);
    Some(bytes)
}

fn round_trip(layout: Layout, old: &[u8], new: &[u8]) -> Vec<u8> {
    let payload = encode(Isa::best(), layout, old, new);
    for isa in Isa::available() {
        assert!(encode(isa, layout, old, new) == payload, "{isa} encodes {layout:?} differently");
        assert!(apply(isa, &payload, old).unwrap() == new, "{isa} decodes {layout:?} wrongly");
    }
    assert!(reference::sparse(&payload, old).unwrap() == new, "the reference decodes {layout:?} differently");
    payload
}

#[test]
fn any_values_round_trip_in_any_layout() {
    for layout in Layout::ALL {
        for (number, kind) in KINDS.iter().enumerate() {
            for (count, rarity) in [(1, 1), (63, 2), (64, 1), (8192, 3), (8192 + 65, 1000), (20_001, 50)] {
                let old = &kind.values(4 * count, number as u64)[..count * layout.width()];
                round_trip(layout, old, &stepped(old, layout.width(), rarity, count as u64));
            }
        }
    }
}

#[test]
fn unrelated_values_round_trip() {
    for layout in Layout::ALL {
        round_trip(layout, &NOISE.values(40_000, 1), &NOISE.values(40_000, 2));
        round_trip(layout, &[0; 40_000], &NOISE.values(40_000, 2));
        round_trip(layout, &[0; 400], &[0xff; 400]);
        round_trip(layout, &[0xff, 0xff, 0xff, 0x7f].repeat(100), &[0xff; 400]);
    }
}

#[test]
fn bunched_changes_round_trip_in_the_longest_chunk() {
    let old = vec![0x38; 1 << 20];
    let mut new = old.clone();
    new[..3000].fill(0x39);
    new[(1 << 20) - 1] = 0xb8;
    for layout in Layout::ALL {
        round_trip(layout, &old, &new);
    }
}

#[test]
fn no_change_takes_no_bytes_and_one_takes_a_few() {
    let old = BF16.values(100_000, 1);
    assert!(round_trip(Layout::Bf16, &old, &old).is_empty());
    let mut new = old.clone();
    new[150_000] ^= 1;
    assert!(round_trip(Layout::Bf16, &old, &new).len() <= 10);
}

#[test]
fn the_bytes_are_those_of_the_format() {
    // Four ones in bf16, which are of class 31. The second rises by one level, and the fourth falls by three.
    let values = |values: [u16; 4]| values.map(u16::to_le_bytes).concat();
    let payload = round_trip(Layout::Bf16, &values([0x3f80; 4]), &values([0x3f80, 0x3f81, 0x3f80, 0x3f7d]));
    assert_eq!(payload, [0, 0, 0, 0, 0x80, 5, 2, 0b1000_0000, 0b1100, 0b0000_0000, 0b0010_1000]);
}

#[test]
fn any_streams_decode_as_the_reference_does() {
    let mut rng = Rng(7);
    let old = BF16.values(10_000, 3);
    for round in 0..600 {
        let layout = Layout::ALL[round % 5];
        let mut payload =
            encode(Isa::best(), layout, &old, &stepped(&old, layout.width(), 1 + round % 90, rng.bits()));
        for _ in 0..1 + rng.below(30) {
            let at = rng.below(payload.len());
            let end = payload.len().min(at + 1 + rng.below(12));
            match rng.below(3) {
                0 => payload[at..end].fill(0),
                _ => payload[at] = rng.bits() as u8,
            }
        }
        let expected = reference::sparse(&payload, &old);
        for isa in Isa::available() {
            assert!(apply(isa, &payload, &old) == expected, "{isa} differs in round {round}");
        }
    }
}

#[test]
fn an_invalid_header_is_refused() {
    let error = |payload: &[u8], len| Changes::parse(payload, len).unwrap_err();
    assert_eq!(error(&[5, 0, 0, 0, 0], 8), Error::TooNew(5));
    assert_eq!(error(&[0, 1, 0, 0, 0, 4, 0], 8), Error::Truncated);
    assert!(matches!(error(&[2, 0, 0, 0, 0], 6), Error::Corrupt(_)));
    assert!(matches!(error(&[0, 1, 0, 0, 0, 2, 0, 0], 8), Error::Corrupt(_)));
    assert!(matches!(error(&[0, 1, 0, 0, 0, 128, 128, 128, 128, 0], 8), Error::Corrupt(_)));
}

#[test]
fn the_encoder_knows_a_payload_with_other_changes() {
    let old = BF16.values(10_000, 3);
    let mut encoder = SparseEncoder::new(Isa::best());
    let mut payload = Vec::new();
    encoder.encode(Layout::Bf16, &old, &stepped(&old, 2, 100, 1), &mut payload);
    assert!(!encoder.holds_last_changes(&[]));
    for at in 0..payload.len() {
        let mut other = payload.clone();
        other[at] ^= 4;
        if apply(Isa::best(), &other, &old) != apply(Isa::best(), &payload, &old) {
            assert!(!encoder.holds_last_changes(&other), "byte {at}");
        }
    }
}

#[test]
fn a_digest_of_any_length_is_the_references() {
    let bytes = NOISE.values(70_000, 1);
    for len in (0..200).chain([70_000]) {
        for isa in Isa::available() {
            assert_eq!(digest(isa, &bytes[..len]) as usize, reference::digest(&bytes[..len]), "{len} bytes");
        }
    }
}
