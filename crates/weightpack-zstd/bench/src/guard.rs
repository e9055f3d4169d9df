//! A short run that fails when sizes or speeds have slipped.

use std::time::Duration;

use crate::Result;
use crate::codecs::OURS;
use crate::inputs::Input;
use crate::measure::{self, geometric_mean, size};

const BUDGET: Duration = Duration::from_millis(25);
/// Levels over this are slow, so they get only so many bytes of each input.
const LAST_QUICK_LEVEL: i32 = 12;
const SLOW_LEN: usize = 64 << 10;
/// A speed fails only if it is under its floor this many times running.
const ATTEMPTS: usize = 3;

/// Bounds on ratios to libzstd. Sizes are exact; `docs/contributing.md` gives the noise that the floors allow for.
pub struct Band {
    /// libzstd's level, and ours.
    levels: [i32; 2],
    total_size: f64,
    /// Floors for geometric means over the inputs.
    encode: f64,
    decode: f64,
}

pub const CORPUS_BANDS: [Band; 7] = [
    Band { levels: [-1, -1], total_size: 0.96, encode: 0.9, decode: 1.05 },
    Band { levels: [1, 1], total_size: 0.992, encode: 0.87, decode: 1.05 },
    Band { levels: [3, 3], total_size: 0.997, encode: 0.87, decode: 1.05 },
    Band { levels: [5, 4], total_size: 0.993, encode: 1.12, decode: 1.05 },
    Band { levels: [5, 5], total_size: 0.991, encode: 1.05, decode: 1.05 },
    Band { levels: [9, 9], total_size: 0.995, encode: 1.12, decode: 1.05 },
    Band { levels: [19, 19], total_size: 0.988, encode: 1.3, decode: 0.92 },
];
pub const GENERATED_BANDS: [Band; 7] = [
    Band { levels: [-1, -1], total_size: 0.972, encode: 0.78, decode: 0.95 },
    Band { levels: [1, 1], total_size: 0.999, encode: 0.84, decode: 0.95 },
    Band { levels: [3, 3], total_size: 0.999, encode: 0.82, decode: 0.95 },
    Band { levels: [5, 4], total_size: 0.998, encode: 1.0, decode: 0.95 },
    Band { levels: [5, 5], total_size: 0.993, encode: 0.94, decode: 0.95 },
    Band { levels: [9, 9], total_size: 0.999, encode: 1.0, decode: 0.95 },
    Band { levels: [19, 19], total_size: 0.997, encode: 0.95, decode: 0.95 },
];
/// The most for any one input, beside libzstd at the same level.
const ONE_SIZE: f64 = 1.01;
/// The floors for decoding single inputs at a level, from either source of frames.
const CELLS: [(&str, i32, f64); 2] = [("z000033", -1, 1.0), ("bell.bf16", 1, 1.2)];

/// What one band measures: each figure's name, its value, and whether that is within its bound.
fn check(band: &Band, inputs: &[Input]) -> Vec<(String, f64, bool)> {
    let (mut figures, mut bytes, mut encodes, mut decodes) = (Vec::new(), [0; 2], Vec::new(), Vec::new());
    for input in inputs {
        let (encode, frames) = measure::encode(&OURS, input, band.levels, BUDGET);
        let sizes = frames.each_ref().map(|frames| size(frames));
        let ratio = sizes[1] as f64 / sizes[0] as f64;
        if band.levels[0] == band.levels[1] && ratio > ONE_SIZE {
            figures.push((format!("size of {}", input.name), ratio, false));
        }
        bytes = [bytes[0] + sizes[0], bytes[1] + sizes[1]];
        encodes.push(encode.ratio);
        let cell = CELLS.iter().find(|cell| cell.0 == input.name && cell.1 == band.levels[1]);
        for (frames, source) in frames.iter().zip(["C's", "our"]) {
            let ratio = measure::decode(&OURS, input, frames, BUDGET).ratio;
            decodes.push(ratio);
            figures.extend(cell.map(|&(name, _, floor)| (format!("{source} {name}"), ratio, ratio >= floor)));
        }
    }
    let (total, encode, decode) =
        (bytes[1] as f64 / bytes[0] as f64, geometric_mean(&encodes), geometric_mean(&decodes));
    let mut all = vec![
        ("size".into(), total, total <= band.total_size),
        ("encode".into(), encode, encode >= band.encode),
        ("decode".into(), decode, decode >= band.decode),
    ];
    all.append(&mut figures);
    all
}

pub fn run(mut inputs: Vec<Input>, bands: &[Band]) -> Result<()> {
    inputs.push(Input::bell_bf16());
    let starts = Vec::from_iter(inputs.iter().map(|input| input.start(SLOW_LEN)));
    let holds = |band: &Band| {
        let figures = check(band, if band.levels[1] > LAST_QUICK_LEVEL { &starts } else { &inputs });
        let shown = figures
            .iter()
            .map(|(name, value, ok)| format!("{name} {value:.3}{}", if *ok { "" } else { " OUT OF BAND" }));
        println!("level {:2}: {}", band.levels[1], shown.collect::<Vec<_>>().join(", "));
        figures.iter().all(|&(.., ok)| ok)
    };
    match bands.iter().find(|band| !(0..ATTEMPTS).any(|_| holds(band))) {
        Some(band) => Err(format!("the guard failed at level {}", band.levels[1]).into()),
        None => Ok(()),
    }
}
