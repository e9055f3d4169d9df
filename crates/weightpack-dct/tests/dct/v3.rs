use weightpack_dct::ErrorKind::*;
use weightpack_dct::hct::{self, Content, Layout, ReadOptions};

use crate::support::{assert_error, assert_holds, assert_refused, envelope, f16s, f32s, u32s, zstd};

/// A 3 x 4 matrix with six kept coefficients.
const DENSE: [f32; 12] = [1.0, 2.0, 0.0, 3.0, 0.0, 0.0, 4.0, 0.0, 0.0, 5.0, 0.0, 6.0];
const BITMAP: [u8; 2] = [0b0100_1011, 0b1010];

/// `fields` are the width, the height, and the kept, first and later counts.
fn first(fields: [usize; 5], bitmap: &[u8], values: &[f32]) -> Vec<u8> {
    [b"3TCH", &u32s(&fields)[..], bitmap, &f16s(values)].concat()
}

fn later(index: usize, total: usize, values: &[f32], store: fn(&[f32]) -> Vec<u8>) -> Vec<u8> {
    [u32s(&[index | total << 16, values.len()]), store(values)].concat()
}

pub fn v3a() -> Vec<Vec<u8>> {
    vec![
        first([4, 3, 6, 1, 3], &BITMAP, &[1.0]),
        later(1, 3, &[2.0, 3.0, 4.0], f16s),
        later(2, 3, &[5.0, 6.0], f16s),
    ]
}

pub fn v2() -> Vec<Vec<u8>> {
    let first = [b"2TCH", &u32s(&[4, 3, 6, 2, 4])[..], &BITMAP, &f32s(&[1.0, 2.0])].concat();
    vec![first, later(1, 2, &[3.0, 4.0, 5.0, 6.0], f32s)]
}

pub fn v1(rows: usize, positions: [usize; 6]) -> Vec<Vec<u8>> {
    let first = [u32s(&[6, 2, 4, 4, rows]), f32s(&[6.0, 5.0]), u32s(&positions)].concat();
    vec![first, later(1, 2, &[4.0, 3.0, 2.0, 1.0], f32s)]
}

pub const POSITIONS: [usize; 6] = [11, 9, 6, 3, 1, 0];

fn layer(bitmap: [u8; 2], values: &[f32]) -> Vec<u8> {
    [&u32s(&[values.len()])[..], &bitmap, &f16s(values)].concat()
}

pub fn v3b() -> Vec<Vec<u8>> {
    vec![layer([0b1011, 0b10], &[1.0, 9.0, 3.0, 9.0]), layer([0b0100_0010, 0b1010], &[2.0, 4.0, 5.0, 6.0])]
}

fn only(values: &[f32]) -> [f32; 12] {
    DENSE.map(|value| if values.contains(&value) { value } else { 0.0 })
}

#[test]
fn every_layout_gives_the_same_matrix_bare_or_wrapped() {
    let (none, shaped) = (ReadOptions::new(), ReadOptions::new().shape(&[3, 4]));
    for (payloads, layout, options) in [
        (v3a(), Layout::V3A, &none),
        (v2(), Layout::V2, &none),
        (v1(3, POSITIONS), Layout::V1, &none),
        (v1(3, POSITIONS), Layout::V1, &shaped),
        (v3b(), Layout::V3B, &shaped),
        (vec![layer(BITMAP, &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0])], Layout::V3B, &shaped),
    ] {
        let stream = envelope(&payloads);
        for (file, wrapped) in [(zstd(&stream), true), (stream, false)] {
            assert!(hct::is_hct(&file));
            assert_holds(&file, options, 3, &DENSE);
            let tensor = hct::parse(&file, options).unwrap();
            let facts = (tensor.shape(), tensor.layout(), tensor.uses_zstd(), tensor.fragments());
            assert_eq!(facts, (&[3, 4][..], layout, wrapped, payloads.len()));
        }
    }
}

#[test]
fn a_frame_of_tiny_blocks_is_read() {
    let mut frame = vec![0x28, 0xb5, 0x2f, 0xfd, 0, 0];
    envelope(&v3a()).into_iter().for_each(|byte| frame.extend([1 << 3, 0, 0, byte]));
    frame.extend([1, 0, 0]);
    assert_holds(&frame, &ReadOptions::new(), 3, &DENSE);
}

#[test]
fn a_bare_stream_is_not_copied() {
    let stream = envelope(&v3a());
    let tensor = hct::parse(&stream, &ReadOptions::new()).unwrap();
    let Content::Spectrum(spectrum) = tensor.content() else { panic!("no coefficients") };
    assert!(
        spectrum
            .values()
            .chain([spectrum.bitmap()])
            .all(|part| stream.as_ptr_range().contains(&part.as_ptr()))
    );
}

#[test]
fn fragments_are_placed_by_their_own_index_and_gaps_are_zero() {
    let mut payloads = v3a();
    payloads.swap(1, 2);
    assert_holds(&envelope(&payloads), &ReadOptions::new(), 3, &DENSE);
    payloads[2] = later(1, 3, &[2.0], f16s);
    assert_holds(&envelope(&payloads), &ReadOptions::new(), 3, &only(&[1.0, 2.0, 5.0, 6.0]));
    assert_holds(&envelope(&payloads[..1]), &ReadOptions::new(), 3, &only(&[1.0]));
}

#[test]
fn leaving_fragments_out_must_be_asked_for() {
    let (whole, short) = (envelope(&v3a()), envelope(&v3a()[..2]));
    let cut = &whole[..whole.len() - 3];
    let take = |count| ReadOptions::new().first_fragments(count);
    for file in [&whole, &zstd(&whole), &short, cut] {
        assert_holds(file, &take(2), 3, &only(&[1.0, 2.0, 3.0, 4.0]));
    }
    assert_holds(&whole, &take(9), 3, &DENSE);
    assert_refused(&short, Truncated, "2 of 3 fragments");
    assert_refused(cut, Truncated, "fragment 2");
    assert_error(hct::parse(&short, &take(3)), Truncated, "2 of 3 fragments");
    assert_error(hct::parse(&whole, &take(0)), InvalidArgument, "at least one");
    let expected = [1.0, 9.0, 0.0, 3.0, 0.0, 0.0, 0.0, 0.0, 0.0, 9.0, 0.0, 0.0];
    assert_holds(&envelope(&v3b()), &take(1).shape(&[3, 4]), 3, &expected);
}

#[test]
fn shapes_must_fit() {
    let (a, b) = (envelope(&v3a()), envelope(&v3b()));
    let read = |file, shape: &[usize]| hct::parse(file, &ReadOptions::new().shape(shape));
    assert_eq!(read(&a, &[3, 2, 2]).unwrap().shape(), [3, 2, 2]);
    assert_error(read(&a, &[4, 3]), WrongShape, "3 x 4");
    assert_refused(&b, MissingShape, "give the shape");
    assert_refused(&zstd(&b), MissingShape, "give the shape");
    assert_error(read(&b, &[2, 4]), WrongShape, "shape is wrong");
    assert_error(read(&b, &[3, 3]), Corrupt, "beyond the shape");
    assert_error(read(&b, &[0, 3]), WrongShape, "empty");
    assert_error(read(&b, &[60_000, 60_000]), WrongShape, "too large for the 14 bytes");
    assert_error(read(&b, &[usize::MAX, 2]), TooLarge, "too large");
    assert_error(hct::parse(&a, &ReadOptions::new().max_values(11)), TooLarge, "limit is 11");
    assert_error(read(&a, &[3, 4]).unwrap().decode_into(&mut [0.0; 11]), WrongShape, "11 values");
}

#[test]
fn inconsistent_payloads_are_named() {
    let huge = u32::MAX as usize;
    let with_later = |payload| vec![v3a()[0].clone(), v3a()[1].clone(), payload];
    for (payloads, kind, words) in [
        (
            vec![first([4, 3, 5, 1, 3], &BITMAP, &[1.0])],
            Corrupt,
            "marks 6 coefficients, but the count says 5",
        ),
        (vec![first([4, 3, 6, 1, 3], &[0b0100_1011, 0b1_0010], &[1.0])], Corrupt, "beyond the shape"),
        (vec![first([huge, huge, 6, 1, 3], &BITMAP, &[1.0])], WrongShape, "too large for the 28 bytes"),
        (vec![first([0, 3, 0, 0, 0], &[], &[])], WrongShape, "empty"),
        (vec![first([4, 3, huge, 1, 3], &BITMAP, &[1.0])], Corrupt, "the shape has 12"),
        (vec![first([4, 3, 6, 7, 0], &BITMAP, &[1.0; 7])], Corrupt, "holds 7 values"),
        (vec![first([4, 3, 6, 2, 3], &BITMAP, &[1.0])], Corrupt, "2 values take 30"),
        (vec![first([4, 3, 6, 1, 3], &BITMAP, &[1e6])], Corrupt, "infinite"),
        (vec![[b"4TCH", &v3a()[0][4..]].concat()], Unsupported, "version 4"),
        (with_later(later(2, 3, &[1.0; 3], f16s)), Corrupt, "room for 2"),
        (with_later(later(2, 3, &[1.0; 2], f32s)), Corrupt, "disagrees with its 8 bytes"),
        (with_later(later(1, 3, &[1.0], f16s)), Corrupt, "twice"),
        (with_later(later(0, 3, &[1.0], f16s)), Corrupt, "fragment 0 of 3"),
        (with_later(later(2, 4, &[1.0], f16s)), Corrupt, "how many"),
        (v1(3, [12, 9, 6, 3, 1, 0]), Corrupt, "position 12 is beyond"),
        (v1(3, [9, 9, 6, 3, 1, 0]), Corrupt, "position 9 is listed twice"),
        (v1(1 << 29, POSITIONS), WrongShape, "too large for the 6 coefficients"),
    ] {
        assert_refused(&envelope(&payloads), kind, words);
        assert_refused(&zstd(&envelope(&payloads)), kind, words);
    }
    let miscounted = envelope(&[layer(BITMAP, &[1.0; 5])]);
    assert_error(hct::parse(&miscounted, &ReadOptions::new().shape(&[3, 4])), Corrupt, "the count says 5");
}

#[test]
fn an_infinity_is_found_anywhere_in_long_fragments() {
    const HALF: usize = 20_004;
    // The bitmap has an odd length, and bytes that would be NaNs if they were values.
    let stream = |values: &[f32]| {
        let head = first([HALF, 2, 2 * HALF, HALF, HALF], &[0xff; HALF / 4], &values[..HALF]);
        envelope(&[head, later(1, 2, &values[HALF..], f16s)])
    };
    let finite = vec![65504.0; 2 * HALF];
    assert_holds(&stream(&finite), &ReadOptions::new(), 2, &finite);
    for at in [0, 8191, 8192, HALF - 1, HALF, 2 * HALF - 1] {
        let mut values = finite.clone();
        values[at] = f32::INFINITY;
        assert_refused(&stream(&values), Corrupt, "infinite");
    }
}

#[test]
fn a_damaged_envelope_is_named() {
    let mut stream = envelope(&v3a());
    assert_refused(&[&stream[..], &[0]].concat(), Corrupt, "1 bytes follow");
    assert_refused(&zstd(&[&stream[..], &[0; 1 << 20]].concat()), Corrupt, "more than the header allows");
    *stream.last_mut().unwrap() ^= 1;
    assert_refused(&stream, Checksum, "fragment 2");
}

#[test]
fn other_files_are_told_apart() {
    let text = b"Not a tensor at all, but long enough to have been the start of one.".to_vec();
    for file in [zstd(&text), text, vec![0; 100], f32s(&[1.0; 100]), u32s(&Vec::from_iter(1..100))] {
        assert!(!hct::is_hct(&file));
        assert_refused(&file, NotHct, "HCT");
    }
    for (file, name) in [(b"IHCT\x01\0\0\0", "IHCT"), (b"\0TCH\x01\0\0\0", "draft specification")] {
        assert!(hct::is_hct(file));
        assert_refused(file, Unsupported, name);
    }
}
