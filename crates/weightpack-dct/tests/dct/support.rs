//! Reference transforms, test data, and builders of files that share no code with the crate.

use std::f64::consts::PI;
use std::fmt::Debug;

use half::f16;
use twox_hash::XxHash3_64;
use weightpack_dct::hct::{self, Content, ReadOptions};
use weightpack_dct::{Error, ErrorKind};

/// Repeatable values between -1 and 1.
pub fn noise(len: usize, seed: u64) -> Vec<f32> {
    let hash = |i: usize| XxHash3_64::oneshot_with_seed(seed, &i.to_le_bytes());
    (0..len).map(|i| (hash(i) >> 40) as f32 / (1 << 23) as f32 - 1.0).collect()
}

pub fn widen<T: Copy + Into<f64>>(values: &[T]) -> Vec<f64> {
    values.iter().map(|&value| value.into()).collect()
}

/// The 2-D transform by its definition.
pub fn direct(values: &[f64], rows: usize, cols: usize, inverse: bool) -> Vec<f64> {
    // Transforms the rows and transposes.
    let pass = |values: &[f64], n: usize| -> Vec<f64> {
        let cosines: Vec<f64> = (0..4 * n).map(|i| (PI * i as f64 / (2 * n) as f64).cos()).collect();
        let basis = |k: usize, i: usize| {
            cosines[k * (2 * i + 1) % (4 * n)] * (if k == 0 { 1.0 } else { 2.0 } / n as f64).sqrt()
        };
        let mut output = Vec::new();
        for j in 0..n {
            let weights: Vec<f64> = (0..n).map(|i| if inverse { basis(i, j) } else { basis(j, i) }).collect();
            output.extend(
                values.chunks(n).map(|row| row.iter().zip(&weights).map(|(x, w)| x * w).sum::<f64>()),
            );
        }
        output
    };
    pass(&pass(values, cols), rows)
}

pub fn relative_error<T: Copy + Into<f64>>(actual: &[T], expected: &[f64]) -> f64 {
    assert_eq!(actual.len(), expected.len());
    let error: f64 = actual.iter().zip(expected).map(|(&a, b)| (a.into() - b).powi(2)).sum();
    (error / expected.iter().map(|b| b * b).sum::<f64>()).sqrt()
}

pub fn with_threads<T: Send>(threads: usize, work: impl FnOnce() -> T + Send) -> T {
    rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(work)
}

#[track_caller]
pub fn assert_error<T: Debug>(result: Result<T, Error>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

#[track_caller]
pub fn assert_refused(file: &[u8], kind: ErrorKind, words: &str) {
    assert_error(hct::parse(file, &ReadOptions::new()), kind, words);
}

/// Expands a file's description as a GPU decoder would, and checks the facts that it may rely on.
pub fn coefficients(file: &[u8], options: &ReadOptions) -> Vec<f32> {
    let tensor = hct::parse(file, options).unwrap();
    let Content::Spectrum(spectrum) = tensor.content() else { panic!("no coefficients") };
    let (len, bitmap, size) =
        (spectrum.rows() * spectrum.cols(), spectrum.bitmap(), spectrum.precision().bytes());
    assert_eq!(bitmap.len(), len.div_ceil(8));
    assert_eq!(bitmap.iter().map(|byte| byte.count_ones() as usize).sum::<usize>(), spectrum.kept());
    let mut list = spectrum.values().collect::<Vec<_>>().concat();
    assert!(list.len() <= spectrum.kept() * size);
    list.resize(spectrum.kept() * size, 0);
    let mut copied = vec![0xaa; list.len()];
    copied.chunks_mut(7).enumerate().for_each(|(i, piece)| spectrum.copy_values(7 * i, piece));
    assert_eq!(copied, list);

    let mut values = list.chunks(size).map(|value| match *value {
        [a, b] => f16::from_le_bytes([a, b]).to_f32(),
        _ => f32::from_le_bytes(value.try_into().unwrap()),
    });
    let dense = (0..len)
        .map(|i| if bitmap[i / 8] >> (i % 8) & 1 == 1 { values.next().unwrap() } else { 0.0 })
        .collect();
    assert_eq!(values.next(), None);
    dense
}

/// Checks a file's coefficients, and that it decodes to their inverse DCT.
#[track_caller]
pub fn assert_holds(file: &[u8], options: &ReadOptions, rows: usize, expected: &[f32]) {
    assert_eq!(coefficients(file, options), expected);
    let mut decoded = vec![f32::NAN; expected.len()];
    hct::parse(file, options).unwrap().decode_into(&mut decoded).unwrap();
    assert!(relative_error(&decoded, &direct(&widen(expected), rows, expected.len() / rows, true)) < 1e-6);
}

pub fn hash(bytes: &[u8]) -> [u8; 8] {
    XxHash3_64::oneshot(bytes).to_le_bytes()
}

pub fn u32s(values: &[usize]) -> Vec<u8> {
    values.iter().flat_map(|&value| (value as u32).to_le_bytes()).collect()
}

pub fn f16s(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect()
}

pub fn f32s(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

pub fn envelope(payloads: &[Vec<u8>]) -> Vec<u8> {
    let mut stream = (payloads.len() as u16).to_le_bytes().to_vec();
    for (index, payload) in payloads.iter().enumerate() {
        stream.extend([&u32s(&[index])[..], &hash(payload), &u32s(&[payload.len()]), payload].concat());
    }
    stream
}

pub fn zstd(bytes: &[u8]) -> Vec<u8> {
    weightpack_zstd::compress(bytes, 1)
}
