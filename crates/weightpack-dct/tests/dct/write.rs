use half::f16;
use weightpack_dct::Error;
use weightpack_dct::ErrorKind::*;
use weightpack_dct::hct::{self, ReadOptions, WriteOptions};

use crate::support::{assert_error, coefficients, noise, relative_error, widen, with_threads};

#[test]
fn the_largest_are_kept_and_the_lower_position_wins_a_tie() {
    let smooth = noise(90_001, 6);
    let tied: Vec<f32> = smooth.iter().map(|value| (value * 3.0).round()).collect();
    for input in [&smooth[..], &tied, &tied[..13], &[1.0]] {
        let mut order: Vec<usize> = (0..input.len()).collect();
        order.sort_by(|&a, &b| input[b].abs().total_cmp(&input[a].abs()));
        for (retention, fragments) in [(0.01, 1), (0.3, 2), (0.9, 4), (1.0, 100)] {
            let options = WriteOptions::new(retention).fragments(fragments);
            let encode =
                || hct::encode_with(input, &[input.len()], &options, |_, _, _| Ok::<_, Error>(())).unwrap();
            let encoded = with_threads(3, encode);
            assert_eq!(encoded.kept, ((input.len() as f32 * retention) as usize).max(1));
            let mut expected = vec![0.0; input.len()];
            order[..encoded.kept].iter().for_each(|&i| expected[i] = f16::from_f32(input[i]).to_f32());
            assert!(coefficients(&encoded.bytes, &ReadOptions::new()) == expected);
            assert!(with_threads(1, encode) == encoded);
        }
    }
}

#[test]
fn the_reported_error_is_the_real_one() {
    for (shape, retention, scale) in
        [(&[300, 310][..], 0.7, 1.0), (&[3, 10, 35], 1.0, 1.0), (&[101], 0.5, 1e-7)]
    {
        let input: Vec<f32> = noise(shape.iter().product(), 7).iter().map(|value| value * scale).collect();
        let encoded = hct::encode(&input, shape, &WriteOptions::new(retention)).unwrap();
        let output = hct::parse(&encoded.bytes, &ReadOptions::new().shape(shape)).unwrap().decode().unwrap();
        let error = relative_error(&output, &widen(&input));
        assert!(
            (encoded.relative_error / error - 1.0).abs() < 1e-3,
            "{} and {error}",
            encoded.relative_error
        );
        let dot = |a: &[f32], b: &[f32]| widen(a).iter().zip(widen(b)).map(|(a, b)| a * b).sum::<f64>();
        let cosine = dot(&input, &output) / (dot(&input, &input) * dot(&output, &output)).sqrt();
        assert!((encoded.cosine - cosine).abs() < 1e-6);
    }
    for (value, expected) in [(0.0, (0.0, 1.0)), (1e-20, (1.0, 0.0))] {
        let encoded = hct::encode(&[value; 16], &[4, 4], &WriteOptions::new(0.5)).unwrap();
        assert_eq!((encoded.relative_error, encoded.cosine), expected);
    }
}

#[test]
fn an_infinity_is_never_written() {
    let encode = |values: &[f32], shape: &[usize]| hct::encode(values, shape, &WriteOptions::new(0.5));
    assert_error(encode(&[2000.0; 4096], &[64, 64]), InvalidArgument, "65504");
    assert_error(encode(&[f32::MAX; 4096], &[64, 64]), InvalidArgument, "65504");
    assert_error(encode(&[-65520.0], &[]), InvalidArgument, "65504");
    assert_error(encode(&[1.0, f32::NAN], &[2]), InvalidArgument, "an infinity or a NaN");
    assert_eq!(coefficients(&encode(&[-65519.0], &[]).unwrap().bytes, &ReadOptions::new()), [-65504.0]);
}

#[test]
fn bad_arguments_are_named() {
    for retention in [0.0, -1.0, 1.01, f32::NAN] {
        assert_error(hct::encode(&[1.0], &[1], &WriteOptions::new(retention)), InvalidArgument, "retention");
    }
    let options = WriteOptions::new(0.5);
    assert_error(hct::encode(&[1.0], &[1], &options.fragments(0)), InvalidArgument, "fragment");
    assert_error(hct::encode(&[1.0], &[2], &options), WrongShape, "1 values");
    assert_error(hct::encode(&[], &[0, 2], &options), WrongShape, "empty");
    assert_error(hct::encode(&[], &[1 << 16, 1 << 16], &options), TooLarge, "too large");
}
