//! HCT's six conformance vectors, for testing any decoder.
//!
//! ```
//! let outcomes = weightpack_dct::conformance::run(|spectrum| spectrum.decode())?;
//! assert!(outcomes.iter().all(|outcome| outcome.passed));
//! # Ok::<(), weightpack_dct::Error>(())
//! ```

use crate::Error;
use crate::hct::{self, ReadOptions, Spectrum, WriteOptions};

/// How far a measured cosine may be from the expected one.
pub const TOLERANCE: f64 = 1e-4;

/// A cosine is blind to scale, so the output's length is checked too, to this share of the input's. Rounding
/// to f16 moves it by at most half as much.
const LENGTH_TOLERANCE: f64 = 1e-3;

/// The result of one vector.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Outcome {
    /// The vector's name.
    pub name: &'static str,
    /// Its rows and columns.
    pub shape: [usize; 2],
    /// The cosine between its input and the decoder's output. It is NaN if the output has the wrong size.
    pub measured: f64,
    /// The published cosine.
    pub expected: f64,
    /// Whether the cosine is within [`TOLERANCE`] and the output has the right scale.
    pub passed: bool,
}

struct Vector {
    name: &'static str,
    side: usize,
    retention: f32,
    cosine: f64,
    /// The input at a position.
    value: fn(usize) -> f32,
}

const VECTORS: [Vector; 6] = [
    Vector { name: "sequential_4x4", side: 4, retention: 0.5, cosine: 1.0, value: |i| (i + 1) as f32 },
    Vector {
        name: "identity_4x4",
        side: 4,
        retention: 0.5,
        cosine: 1.0,
        value: |i| f32::from(i / 4 == i % 4),
    },
    Vector {
        name: "gaussian_8x8",
        side: 8,
        retention: 0.7,
        cosine: 0.999_998,
        value: |i| 0.5 * (0.1 * i as f32).sin() * (0.073 * i as f32).cos(),
    },
    Vector {
        name: "low_rank_8x8",
        side: 8,
        retention: 0.3,
        cosine: 0.934_903,
        value: |i| 0.5f32.powi(i as i32 / 8) * (-0.5f32).powi(i as i32 % 8),
    },
    Vector { name: "zeros_4x4", side: 4, retention: 0.5, cosine: 1.0, value: |_| 0.0 },
    Vector { name: "constant_4x4", side: 4, retention: 0.25, cosine: 1.0, value: |_| 42.0 },
];

/// Encodes each vector as V3, parses it, and compares what `decode` makes of it with the input.
///
/// # Errors
/// The decoder's first error.
pub fn run<E: From<Error>>(
    mut decode: impl FnMut(&Spectrum<'_>) -> Result<Vec<f32>, E>,
) -> Result<Vec<Outcome>, E> {
    let mut outcomes = Vec::new();
    for Vector { name, side, retention, cosine: expected, value } in VECTORS {
        let shape = [side, side];
        let input: Vec<f32> = (0..side * side).map(value).collect();
        let stream = hct::encode(&input, &shape, &WriteOptions::new(retention).zstd(false))?.bytes;
        let tensor = hct::parse(&stream, &ReadOptions::new())?;
        let spectrum = tensor.spectrum().expect("V3 holds coefficients");
        let output = decode(spectrum)?;

        let (input_length, output_length) = (dot(&input, &input).sqrt(), dot(&output, &output).sqrt());
        let measured = match (input_length == 0.0, output_length == 0.0) {
            _ if output.len() != input.len() => f64::NAN,
            (true, true) => 1.0,
            (false, false) => dot(&input, &output) / (input_length * output_length),
            _ => 0.0,
        };
        // Dropping coefficients is a projection, which shortens the input by the cosine.
        let scaled = (output_length - expected * input_length).abs() <= LENGTH_TOLERANCE * input_length;
        let passed = scaled && (measured - expected).abs() <= TOLERANCE;
        outcomes.push(Outcome { name, shape, measured, expected, passed });
    }
    Ok(outcomes)
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}
