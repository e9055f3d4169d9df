use weightpack_dct::{Dct, ErrorKind, Real};

use crate::support::{assert_error, direct, noise, relative_error, widen, with_threads};

fn transform<T: Real>(values: &[T], rows: usize, cols: usize, inverse: bool) -> Vec<T> {
    let (dct, mut data) = (Dct::new(rows, cols).unwrap(), values.to_vec());
    if inverse { dct.inverse(&mut data) } else { dct.forward(&mut data) }.unwrap();
    data
}

fn check(rows: usize, cols: usize) {
    let input = noise(rows * cols, 1);
    for inverse in [false, true] {
        let expected = direct(&widen(&input), rows, cols, inverse);
        let single = relative_error(&transform(&input, rows, cols, inverse), &expected);
        let double = relative_error(&transform(&widen(&input), rows, cols, inverse), &expected);
        assert!(
            single < 1e-6 && double < 1e-14,
            "{rows} x {cols}, inverse {inverse}: {single:e}, {double:e}"
        );
    }
}

#[test]
fn every_small_matrix_matches_the_definition() {
    for rows in 1..=20 {
        (1..=44).for_each(|cols| check(rows, cols));
    }
}

#[test]
fn lines_of_every_kind_match_the_definition() {
    for len in (21..300).chain([576, 719, 1009, 1024, 1438, 2879, 4096]) {
        check(1, len);
        check(len, 3);
    }
}

#[test]
fn threads_change_nothing() {
    with_threads(3, || check(301, 331));
    for (rows, cols, count) in [(576, 576, 1), (1031, 75, 2), (2, 40_001, 1), (40_001, 2, 1), (8, 8, 3001)] {
        let input = noise(rows * cols * count, 2);
        for inverse in [false, true] {
            let run = |threads| with_threads(threads, || transform(&input, rows, cols, inverse));
            assert!(run(1) == run(5), "{count} of {rows} x {cols}");
        }
    }
}

#[test]
fn members_of_a_batch_do_not_mix() {
    for (rows, cols) in [(1, 40), (1, 37), (40, 1), (5, 6)] {
        let size = rows * cols;
        let mut batch = noise(4 * size, 3);
        batch[size] = f32::NAN;
        let together = transform(&batch, rows, cols, false);
        for member in [0, 2, 3] {
            let range = member * size..(member + 1) * size;
            assert_eq!(together[range.clone()], transform(&batch[range], rows, cols, false));
        }
    }
}

#[test]
fn wrong_sizes_are_errors() {
    assert_error(Dct::<f32>::new(0, 4), ErrorKind::InvalidArgument, "empty");
    assert_error(Dct::<f32>::new(usize::MAX, 2), ErrorKind::TooLarge, "limit of 536870912");
    assert_error(Dct::<f64>::new(1 << 29, 1 << 29), ErrorKind::TooLarge, "memory");
    let dct = Dct::<f32>::new(2, 3).unwrap();
    assert_error(dct.forward(&mut [0.0; 7]), ErrorKind::WrongShape, "7 values");
    assert_eq!(dct.inverse(&mut []), Ok(()));
}
