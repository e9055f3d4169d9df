//! Times the DCT of a raw file of floats, for `versus_scipy.py`.
//!
//! `time_dct f32|f64 forward|inverse ROWS COLS REPEATS INPUT OUTPUT` writes the result and prints the best
//! time in seconds. `RAYON_NUM_THREADS` sets the number of threads.

use std::error::Error;
use std::time::Instant;
use std::{env, fs};

use weightpack_dct::{Dct, Real};

fn time<T: Real + bytemuck::Pod>(args: &[String]) -> Result<f64, Box<dyn Error>> {
    let [direction, rows, cols, repeats, input, output] = args else {
        return Err("usage: time_dct f32|f64 forward|inverse ROWS COLS REPEATS INPUT OUTPUT".into());
    };
    let dct = Dct::<T>::new(rows.parse()?, cols.parse()?)?;
    let input: Vec<T> = bytemuck::pod_collect_to_vec(&fs::read(input)?);
    let mut data = input.clone();
    let mut best = f64::INFINITY;
    for _ in 0..repeats.parse()? {
        data.copy_from_slice(&input);
        let start = Instant::now();
        if direction == "inverse" { dct.inverse(&mut data) } else { dct.forward(&mut data) }?;
        best = best.min(start.elapsed().as_secs_f64());
    }
    fs::write(output, bytemuck::cast_slice(&data))?;
    Ok(best)
}

fn main() -> Result<(), Box<dyn Error>> {
    let args: Vec<String> = env::args().skip(1).collect();
    let seconds = match args.split_first() {
        Some((dtype, rest)) if dtype == "f32" => time::<f32>(rest)?,
        Some((dtype, rest)) if dtype == "f64" => time::<f64>(rest)?,
        _ => return Err("the first argument is f32 or f64".into()),
    };
    println!("{seconds}");
    Ok(())
}
