//! Every cut and every flipped bit of a small file of each kind.

use weightpack_dct::hct::{self, Content, ReadOptions};
use weightpack_dct::{Error, ErrorKind};

use crate::hctn::Hctn;
use crate::support::{coefficients, envelope, noise, zstd};
use crate::{htns, v3};

fn decode(file: &[u8], options: &ReadOptions) -> Result<Vec<f32>, Error> {
    let tensor = hct::parse(file, options)?;
    assert!(hct::is_hct(file));
    if let Content::Spectrum(_) = tensor.content() {
        assert_eq!(coefficients(file, options).len(), tensor.shape().iter().product::<usize>());
    }
    tensor.decode()
}

fn flips(bytes: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    (0..8 * bytes.len()).map(|bit| {
        let mut bytes = bytes.to_vec();
        bytes[bit / 8] ^= 1 << (bit % 8);
        bytes
    })
}

fn streams() -> [Vec<Vec<u8>>; 4] {
    [v3::v3a(), v3::v2(), v3::v1(3, v3::POSITIONS), v3::v3b()]
}

#[test]
fn checksummed_files_never_give_wrong_values() {
    let mut files: Vec<_> =
        streams().iter().flat_map(|parts| [envelope(parts), zstd(&envelope(parts))]).collect();
    for wrap in [false, true] {
        files.push(Hctn { codec: wrap.into(), ..Hctn::new(&[3, 4]) }.build());
        files.push(htns::build(0, 3, &[3, 4], &htns::fragments(&noise(12, 8), 3), wrap));
    }
    let options = ReadOptions::new().shape(&[3, 4]);
    for file in files {
        let expected = decode(&file, &options).unwrap();
        for len in 0..file.len() {
            assert_eq!(decode(&file[..len], &options).unwrap_err().kind(), ErrorKind::Truncated, "at {len}");
        }
        for damaged in flips(&file) {
            assert!(decode(&damaged, &options).map_or(true, |values| values == expected));
        }
    }
}

/// Damage behind a correct checksum, or with none, reaches the checks of the fields themselves.
#[test]
fn unchecked_damage_is_refused_or_well_formed() {
    let mut files = Vec::new();
    for payloads in streams() {
        for (i, payload) in payloads.iter().enumerate() {
            for damaged in flips(payload).chain((0..payload.len()).map(|len| payload[..len].to_vec())) {
                let mut payloads = payloads.clone();
                payloads[i] = damaged;
                files.extend([zstd(&envelope(&payloads)), envelope(&payloads)]);
            }
        }
    }
    for wrap in [false, true] {
        let hctn = Hctn { version: 1, flags: 0, entry_len: 8, codec: wrap.into(), ..Hctn::new(&[3, 4]) };
        files.extend(flips(&hctn.build()));
        files.extend(flips(&htns::build(0, 0, &[3, 4], &htns::fragments(&noise(12, 8), 3), wrap)));
    }
    for file in files {
        for options in [ReadOptions::new(), ReadOptions::new().shape(&[3, 4]).first_fragments(2)] {
            assert!(decode(&file, &options).map_or(true, |values| values.len() <= 1 << 20));
        }
    }
}
