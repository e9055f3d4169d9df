//! Every instruction set against the reference decoder, on good and damaged payloads.

use std::collections::BTreeSet;

use weightpack_rans::layout::Part;
use weightpack_rans::{Chunk, Encoder, Isa};
use weightpack_testkit::samples::{BF16, KINDS, NOISE, Rng};
use weightpack_testkit::{reference, skip_for_hardware};

fn encode(isa: Isa, data: &[u8], width: usize) -> Option<Vec<u8>> {
    Encoder::new(isa).encode(data, width).map(<[u8]>::to_vec)
}

fn decode(isa: Isa, payload: &[u8], len: usize) -> Option<Vec<u8>> {
    let mut out = vec![0xa5; len];
    Chunk::parse(payload, len).and_then(|chunk| chunk.decode(isa, &mut out)).ok().map(|()| out)
}

fn round_trips_with(name: &str) {
    let Some(isa) = Isa::named(name) else {
        return skip_for_hardware("this processor lacks the instruction set");
    };
    let portable = Isa::named("portable").unwrap();
    let mut encoder = Encoder::new(isa);
    for kind in &KINDS {
        for count in [0, 1, 1023, 1024, 1025, 8192, 9 * 1024 + 5, 41 * 1024, 131_072, 140_001] {
            let data = kind.values(count, count as u64);
            let payload = encoder.encode(&data, kind.1).map(<[u8]>::to_vec);
            assert!(payload == encode(portable, &data, kind.1), "{count} of {} differ by processor", kind.0);
            let Some(payload) = payload else {
                assert!(count < 2000 || kind.0 == "noise", "{count} of {} do not compress", kind.0);
                continue;
            };
            assert!(payload.len() < data.len());
            assert!(reference::chunk(&payload, data.len()).as_ref() == Some(&data), "{count} of {}", kind.0);
            assert!(decode(isa, &payload, data.len()) == Some(data), "{count} of {}", kind.0);
        }
    }
}

#[test]
fn portable_round_trips() {
    round_trips_with("portable");
}

#[test]
fn avx2_round_trips() {
    round_trips_with("avx2");
}

#[test]
fn avx512_round_trips() {
    round_trips_with("avx512");
}

#[test]
fn neon_round_trips() {
    round_trips_with("neon");
}

#[test]
fn the_samples_reach_every_form() {
    let mut forms = BTreeSet::new();
    for kind in &KINDS {
        let data = kind.values(131_072, 1);
        let Some(payload) = encode(Isa::best(), &data, kind.1) else { continue };
        let chunk = Chunk::parse(&payload, data.len()).unwrap();
        forms.extend((chunk.parts().len() > 1).then_some("planes"));
        for part in chunk.parts() {
            match part {
                Part::Stored(_) => forms.extend(["stored"]),
                Part::Constant(_) => forms.extend(["constant"]),
                Part::Coded(coded) => {
                    let split = coded.split;
                    let found = [
                        ("wide", coded.table.buckets().len() == 256),
                        ("dropped bits", split.low > 0),
                        ("flip", split.flip != 0),
                        ("six raw bits", split.width == 2 && split.sign && split.shift == 6),
                        ("seven raw bits", split.width == 2 && split.sign && split.shift == 7),
                        ("no raw bits", split.shift == split.low && !split.sign),
                        ("patches", coded.blocks.iter().any(|block| !block.patches.is_empty())),
                    ];
                    forms.extend(found.into_iter().filter(|form| form.1).map(|form| form.0));
                }
            }
        }
    }
    assert_eq!(forms.len(), 10, "only {forms:?}");
}

#[test]
fn dropped_bits_cost_nothing() {
    let narrow = BF16.values(131_072, 5);
    let widened: Vec<u8> = narrow.chunks(2).flat_map(|value| [0, 0, value[0], value[1]]).collect();
    let [narrow, widened] =
        [(narrow, 2), (widened, 4)].map(|(data, w)| encode(Isa::best(), &data, w).unwrap().len());
    assert!(narrow < 262_144 * 2 / 3 && widened < narrow + narrow / 500, "{narrow} and {widened}");
}

#[test]
fn mixtures_round_trip() {
    let mut rng = Rng(7);
    let mut encoder = Encoder::new(Isa::best());
    for case in 0..300 {
        let mut data = Vec::new();
        for _ in 0..=rng.below(4) {
            data.extend(KINDS[rng.below(KINDS.len())].values(rng.below(20_000) / 8 * 8, case));
        }
        if let Some(payload) = encoder.encode(&data, 1 << rng.below(4)) {
            assert!(
                Isa::available().all(|isa| decode(isa, payload, data.len()).as_ref() == Some(&data)),
                "{case}"
            );
        }
    }
}

#[test]
fn damage_has_the_same_outcome_in_every_decoder() {
    let mut rng = Rng(11);
    for kind in KINDS.iter().filter(|kind| kind.0 != NOISE.0) {
        let data = kind.values(4 * 1024 + 3, 2);
        let payload = encode(Isa::best(), &data, kind.1).unwrap();
        let header_bits = 8 * payload.len().min(80);
        let others: Vec<_> = (0..200).map(|_| rng.below(8 * payload.len())).collect();
        for bit in (0..header_bits).chain(others) {
            let mut damaged = payload.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            let expected = reference::chunk(&damaged, data.len());
            for isa in Isa::available() {
                assert!(decode(isa, &damaged, data.len()) == expected, "{isa}, {}, bit {bit}", kind.0);
            }
        }
        assert!((0..payload.len()).all(|len| Chunk::parse(&payload[..len], data.len()).is_err()));
    }
}
