//! Times batches of HCT tensors at 70% retention, from host bytes to decoded values, and checks them.
//!
//! Each argument is a batch to time, `COUNTxROWSxCOLS`, or a setting for the batches after it: `bare` or `zstd`;
//! `f32` or `bf16`; `into`, `new` or `host`, for the caller's device memory, new device memory or host memory; or
//! a number of threads. Each tensor has its own copy of the bytes. The median of five runs is printed.

use weightpack::cuda::Gpu;
use weightpack::cuda::hct::{self, Decoder, Dtype, Input, ReadOptions, WriteOptions};
use weightpack_testkit::samples::Rng;

use crate::Result;

#[derive(Debug)]
struct Settings {
    zstd: bool,
    dtype: Dtype,
    target: String,
    threads: usize,
}

/// Values that are each a sum of eight uniform ones, with about the spread of a model's weights.
fn weights(count: usize) -> Vec<f32> {
    let mut rng = Rng(1);
    let mut weight = |_| {
        let parts: [i16; 8] = bytemuck::cast([rng.bits(), rng.bits()]);
        parts.into_iter().map(f32::from).sum::<f32>() * 4e-7
    };
    (0..count).map(&mut weight).collect()
}

fn floats(bytes: &[u8], dtype: Dtype) -> impl Iterator<Item = f64> {
    bytes.chunks(dtype.bytes()).map(|value| match *value {
        [a, b, c, d] => f32::from_le_bytes([a, b, c, d]).into(),
        _ => f32::from_le_bytes([0, 0, value[0], value[1]]).into(),
    })
}

fn measure(gpu: &Gpu, batch: &str, settings: &Settings) -> Result<()> {
    let sides = batch.split('x').map(str::parse).collect::<std::result::Result<Vec<usize>, _>>()?;
    let [count @ (1..), rows, cols] = sides[..] else { return Err(format!("{batch} is not a batch").into()) };
    let (dtype, values) = (settings.dtype, weights(rows * cols));
    let stream = hct::encode(gpu, &values, &[rows, cols], &WriteOptions::new(0.7).zstd(settings.zstd))?.bytes;
    let streams = vec![stream; count];
    let inputs = Vec::from_iter(streams.iter().map(|stream| Input::new(stream)));
    let buffers = gpu.allocate_many(&vec![values.len() * dtype.bytes(); count])?;
    let outputs = Vec::from_iter(buffers.iter().map(|buffer| buffer.slice(..)));

    let mut decoder = Decoder::new(gpu, settings.threads)?;
    let (mut runs, mut last) = (Vec::new(), Vec::new());
    for run in 0..6 {
        let stats = match settings.target.as_str() {
            "into" => decoder.decode_into(&inputs, dtype, &outputs)?,
            "new" => {
                let (tensors, stats) = decoder.decode(&inputs, dtype)?;
                gpu.default_stream().copy(tensors[count - 1].data.slice(..), outputs[count - 1])?;
                stats
            }
            _ => {
                let (mut tensors, stats) = decoder.decode_to_host(&inputs, dtype)?;
                last = tensors.swap_remove(count - 1).data;
                stats
            }
        };
        runs.push(stats);
        if run == 5 && last.is_empty() {
            last = outputs[count - 1].to_vec()?;
        }
    }
    let expected = weightpack_dct::hct::parse(&streams[0], &ReadOptions::new())?.decode()?;
    let change: f64 = floats(&last, dtype).zip(&expected).map(|(a, &b)| (a - f64::from(b)).powi(2)).sum();
    let error = (change / expected.iter().map(|&b| f64::from(b).powi(2)).sum::<f64>()).sqrt();
    let first = runs.remove(0).elapsed;
    runs.sort_by_key(|stats| stats.elapsed);
    let Settings { zstd, target, threads, .. } = settings;
    let (wrapping, scratch) = (if *zstd { "zstd" } else { "bare" }, runs[2].scratch_bytes);
    print!("{batch} {wrapping} {} {target} threads {threads}: {}; ", dtype.name(), runs[2]);
    println!(
        "first run {first:.0?}, scratch {scratch}, {} unwrapped on the GPU, error {error:.1e}",
        runs[2].unwrapped_on_gpu
    );
    if error < if dtype == Dtype::F32 { 1e-6 } else { 4e-3 } {
        Ok(())
    } else {
        Err("the values are wrong".into())
    }
}

pub fn run(arguments: &[&str]) -> Result<()> {
    let gpu = Gpu::open(0)?;
    let mut settings = Settings { zstd: false, dtype: Dtype::F32, target: "into".into(), threads: 0 };
    for &argument in arguments {
        match argument {
            "bare" | "zstd" => settings.zstd = argument == "zstd",
            "f32" => settings.dtype = Dtype::F32,
            "bf16" => settings.dtype = Dtype::Bf16,
            "into" | "new" | "host" => settings.target = argument.into(),
            batch if batch.contains('x') => measure(&gpu, batch, &settings)?,
            threads => settings.threads = threads.parse()?,
        }
    }
    Ok(())
}
