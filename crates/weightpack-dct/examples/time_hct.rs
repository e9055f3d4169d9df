//! Times writing, parsing and decoding HCT V3 at 70% retention.
//!
//! `time_hct ROWS COLS` prints the best of five runs on uniform noise, as GB/s of f32 values.
//! `RAYON_NUM_THREADS` sets the number of threads.

use std::error::Error;
use std::time::Instant;

use twox_hash::XxHash3_64;
use weightpack_dct::hct::{self, ReadOptions, WriteOptions};

fn time<T, E>(name: &str, values: usize, mut work: impl FnMut() -> Result<T, E>) -> Result<T, E> {
    let mut result = work()?;
    let mut best = f64::INFINITY;
    for _ in 0..5 {
        let start = Instant::now();
        let next = work()?;
        best = best.min(start.elapsed().as_secs_f64());
        result = next;
    }
    println!("  {name:6} {:8.2} ms {:6.2} GB/s", best * 1e3, 4e-9 * values as f64 / best);
    Ok(result)
}

fn main() -> Result<(), Box<dyn Error>> {
    let shape: Vec<usize> = std::env::args().skip(1).map(|side| side.parse()).collect::<Result<_, _>>()?;
    let [rows, cols] = shape[..] else { return Err("usage: time_hct ROWS COLS".into()) };
    let len = rows * cols;
    let noise = |i: usize| XxHash3_64::oneshot(&i.to_le_bytes()) as i32 as f32 / i32::MAX as f32;
    let input: Vec<f32> = (0..len).map(noise).collect();
    let mut output = vec![0.0; len];

    for zstd in [false, true] {
        println!("{}", if zstd { "in a zstd frame" } else { "bare" });
        let encoded = time("write", len, || hct::encode(&input, &shape, &WriteOptions::new(0.7).zstd(zstd)))?;
        let tensor = time("parse", len, || hct::parse(&encoded.bytes, &ReadOptions::new()))?;
        time("decode", len, || tensor.decode_into(&mut output))?;

        let energy: f64 = input.iter().map(|&x| f64::from(x).powi(2)).sum();
        let error: f64 = input.iter().zip(&output).map(|(&x, &y)| f64::from(x - y).powi(2)).sum();
        let (error, bits) = ((error / energy).sqrt(), 8.0 * encoded.bytes.len() as f64 / len as f64);
        println!("  {bits:.2} bits a value, relative error {error:.4}");
        if (error - encoded.relative_error).abs() > 1e-5 {
            return Err(format!("the encoder reported an error of {}", encoded.relative_error).into());
        }
    }
    Ok(())
}
