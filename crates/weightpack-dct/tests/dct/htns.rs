use weightpack_dct::ErrorKind::*;
use weightpack_dct::hct::{self, ReadOptions};

use crate::support::{assert_holds, assert_refused, coefficients, f32s, hash, noise, u32s, zstd};

pub fn fragments(values: &[f32], total: usize) -> Vec<Vec<u8>> {
    let fragment = |start| {
        let lane: Vec<f32> = values.iter().copied().skip(start).step_by(total).collect();
        [b"SV03", &u32s(&[values.len(), total, start, lane.len()])[..], &f32s(&lane)].concat()
    };
    (0..total).map(fragment).collect()
}

pub fn build(encoding: u8, flags: u8, shape: &[usize], fragments: &[Vec<u8>], wrap: bool) -> Vec<u8> {
    let mut file = [b"HTNS\x01\0\0\0", &[encoding, 0, flags, 0][..], &u32s(&[fragments.len()])].concat();
    file.resize(33, 0);
    file.push(shape.len() as u8);
    file.extend(shape.iter().flat_map(|&side| (side as u64).to_le_bytes()));
    file.resize(88, 0);
    file.extend(hash(&file));
    let mut data = Vec::new();
    for (index, payload) in fragments.iter().enumerate() {
        let stored = if wrap { zstd(payload) } else { payload.clone() };
        file.extend(u32s(&[index | usize::from(wrap) << 16, data.len(), stored.len(), payload.len()]));
        file.extend(hash(&stored));
        data.extend(stored);
    }
    [file, data].concat()
}

#[test]
fn the_first_dimension_gives_the_rows() {
    for (shape, rows) in [(&[30][..], 1), (&[5, 6], 5), (&[2, 3, 5], 2)] {
        for (total, wrap) in [(1, false), (4, true), (40, false)] {
            let values = noise(30, 5);
            let file = build(0, 3, shape, &fragments(&values, total), wrap);
            assert_holds(&file, &ReadOptions::new(), rows, &values);
            assert_eq!(hct::parse(&file, &ReadOptions::new()).unwrap().shape(), shape);
        }
    }
}

#[test]
fn a_large_tensor_is_interleaved_across_pieces() {
    let values = noise(400 * 250, 5);
    let file = build(0, 3, &[400, 250], &fragments(&values, 7), false);
    assert!(coefficients(&file, &ReadOptions::new()) == values);
}

#[test]
fn the_first_fragments_can_be_read_alone() {
    let file = build(0, 3, &[2, 3], &fragments(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0], 3), false);
    assert_holds(&file, &ReadOptions::new().first_fragments(2), 2, &[1.0, 2.0, 0.0, 4.0, 5.0, 0.0]);
}

#[test]
fn faults_are_named() {
    let good = fragments(&noise(6, 5), 2);
    assert_refused(&build(1, 3, &[6], &good, false), Unsupported, "random projection");
    assert_refused(&build(2, 3, &[6], &good, false), Unsupported, "low-rank");
    assert_refused(&build(0, 3, &[6], &[[b"SV02", &good[0][4..]].concat()], false), Unsupported, "SV02");
    assert_refused(&build(0, 3, &[7], &good, false), WrongShape, "belongs to 6 values");
    assert_refused(&build(0, 3, &[1 << 15, 1 << 15], &good, false), WrongShape, "too large for the 64 bytes");
    assert_refused(&build(0, 3, &[6], &[good[0].clone(), good[0].clone()], false), Corrupt, "two fragments");
    assert_refused(&build(0, 3, &[1], &fragments(&[f32::NAN], 1), false), Corrupt, "NaN");
    let file = build(0, 3, &[6], &good, false);
    for (at, words) in [(34, "HTNS header"), (file.len() - 1, "fragment 1")] {
        let mut file = file.clone();
        file[at] ^= 1;
        assert_refused(&file, Checksum, words);
    }
}
