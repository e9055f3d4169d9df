//! File by level by frame source.

use std::time::Duration;

use crate::codecs::Codec;
use crate::inputs::Input;
use crate::measure::{self, geometric_mean, size};

/// libzstd's first greedy level, which level 4 is shown beside too.
const FIRST_GREEDY: i32 = 5;

#[derive(Default)]
struct Summary {
    sizes: Vec<f64>,
    bytes: [usize; 2],
    encode: Vec<f64>,
    decode: Vec<f64>,
}

fn spread(values: &[f64]) -> String {
    let (least, most) = values.iter().fold((f64::MAX, 0f64), |(a, b), &value| (a.min(value), b.max(value)));
    format!("{:.3} ({least:.3} to {most:.3})", geometric_mean(values))
}

pub fn run(codec: &Codec, inputs: &[Input], levels: &[i32], budget: Duration) {
    println!("{} over libzstd {}; MB/s are libzstd's", codec.name, zstd_safe::version_string());
    println!("level  input                bytes    size    encode  MB/s  decode C's  MB/s  its own  MB/s");
    let pairs =
        levels.iter().flat_map(|&level| [Some([level; 2]), (level == 4).then_some([FIRST_GREEDY, 4])]);
    let (mut lines, mut all_decodes) = (Vec::new(), Vec::new());
    for pair in pairs.flatten() {
        let label = if pair[0] == pair[1] { pair[0].to_string() } else { format!("{}:{}", pair[1], pair[0]) };
        let mut summary = Summary::default();
        for input in inputs {
            let (encode, frames) = measure::encode(codec, input, pair, budget);
            let sizes = frames.each_ref().map(|frames| size(frames));
            let ratio = sizes[1] as f64 / sizes[0] as f64;
            print!(
                "{label:>5}  {:<16} {:>9}  {ratio:.4}  {:8.2} {:5.0}",
                input.name, sizes[1], encode.ratio, encode.reference
            );
            summary.sizes.push(ratio);
            summary.bytes = [0, 1].map(|i| summary.bytes[i] + sizes[i]);
            summary.encode.push(encode.ratio);
            if pair[0] == pair[1] {
                for (frames, width) in frames.iter().zip([11, 8]) {
                    let decode = measure::decode(codec, input, frames, budget);
                    print!(" {:width$.2} {:5.0}", decode.ratio, decode.reference);
                    summary.decode.push(decode.ratio);
                }
            }
            println!();
        }
        let total = summary.bytes[1] as f64 / summary.bytes[0] as f64;
        let decode = if summary.decode.is_empty() { "-".into() } else { spread(&summary.decode) };
        lines.push(format!(
            "{label:>5}  {total:.4}  {}  {}  {decode}",
            spread(&summary.sizes),
            spread(&summary.encode)
        ));
        all_decodes.extend(summary.decode);
    }
    for input in inputs {
        if let Some(frame) = &input.original {
            let decode = measure::decode(codec, input, std::slice::from_ref(frame), budget);
            println!(
                "given  {:<16} {:>9} {:35.2} {:5.0}",
                input.name,
                frame.len(),
                decode.ratio,
                decode.reference
            );
            all_decodes.push(decode.ratio);
        }
    }
    println!("\nlevel  total   size: mean (range)      encode                  decode");
    println!("{}", lines.join("\n"));
    println!("decode, all {} cells: {}", all_decodes.len(), spread(&all_decodes));
}
