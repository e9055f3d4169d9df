//! Seeded matrices with the structure that the filters use.

use half::{bf16, f16};

use crate::samples::Rng;

/// The types that [`encode`] takes.
pub const DTYPES: [&str; 7] = ["BF16", "F16", "F32", "F8_E5M2", "F8_E4M3", "I8", "I32"];

/// Weights whose rows and columns have scales of their own. With a `lean`, columns have means too.
pub fn weights(rows: usize, columns: usize, lean: f32, seed: u64) -> Vec<f32> {
    let mut rng = Rng(seed);
    let mut scale = || 1.0 + rng.below(300) as f32 / 100.0;
    let (rows, columns) =
        (Vec::from_iter((0..rows).map(|_| scale())), Vec::from_iter((0..columns).map(|_| scale())));
    let cells = rows
        .iter()
        .flat_map(|row| columns.iter().enumerate().map(move |(index, column)| (index, row * column)));
    cells.map(|(index, scale)| (rng.bell() + lean * [1.0, -1.0, 0.5][index % 3]) * scale / 200.0).collect()
}

/// The same weights, each moved by about this much.
pub fn tuned(weights: &[f32], by: f32, seed: u64) -> Vec<f32> {
    let mut rng = Rng(seed);
    weights.iter().map(|weight| weight + by * rng.bell()).collect()
}

/// Weights as a type's bytes. The 8-bit types and the integers are scaled up.
pub fn encode(weights: &[f32], dtype: &str) -> Vec<u8> {
    let (width, convert): (usize, fn(f32) -> u32) = match dtype {
        "BF16" => (2, |weight| bf16::from_f32(weight).to_bits().into()),
        "F16" => (2, |weight| f16::from_f32(weight).to_bits().into()),
        "F32" => (4, f32::to_bits),
        "F8_E5M2" => (1, |weight| u32::from(f16::from_f32(weight * 100.0).to_bits()) >> 8),
        "F8_E4M3" => {
            (1, |weight| u32::from(weight < 0.0) << 7 | u32::from(f16::from_f32(weight.abs()).to_bits()) >> 7)
        }
        "I8" => (1, |weight| (weight * 500.0) as i8 as u32),
        "I32" => (4, |weight| (weight * 5000.0) as i32 as u32),
        _ => panic!("{dtype} is not among the samples' types"),
    };
    weights.iter().flat_map(|&weight| convert(weight).to_le_bytes().into_iter().take(width)).collect()
}

/// Overwrites some values with NaNs, infinities, both zeros, denormals and any bits.
pub fn add_specials(bytes: &mut [u8], width: usize, seed: u64) {
    let (mut rng, top) = (Rng(seed), 1u64 << (8 * width - 1));
    for _ in 0..bytes.len() / width / 500 + 8 {
        let infinities = [0x7f80_0000, 0x7c00_0000].map(|bits| bits >> (32 - 8 * width));
        let magnitude = [0, 1, top - 1, rng.bits() % top, infinities[0], infinities[1]][rng.below(6)];
        let (value, at) = (magnitude | rng.bits() & top, rng.below(bytes.len() / width) * width);
        bytes[at..at + width].copy_from_slice(&value.to_le_bytes()[..width]);
    }
}
