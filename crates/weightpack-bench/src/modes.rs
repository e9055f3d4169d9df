//! Loading to the GPU in each mode, beside the default one, from the page cache into memory that is already there.

use std::fs::File;
use std::path::Path;
use std::time::Instant;

use weightpack::{Checkpoint, Contents, Dtype, GpuLoader, HostBuffer, Options, TensorData};

use crate::{Result, compare, gb_per_s, median, tile};

const SHAPE: [u64; 2] = [4096, 4096];
const TENSOR: usize = 32 << 20;
const COUNT: usize = 64;

/// Moves each weight by a tenth of another, which is about as far as instruction tuning does.
fn fine_tune(sample: &[u8]) -> Vec<u8> {
    let weights = || sample.as_chunks().0.iter().map(|&[a, b]| f32::from_le_bytes([0, 0, a, b]));
    let tuned = weights().zip(weights().rev()).map(|(weight, other)| weight + other / 10.0);
    tuned.flat_map(|weight| (((weight.to_bits() + 0x8000) >> 16) as u16).to_le_bytes()).collect()
}

fn write(data: &HostBuffer, path: &Path, options: &Options) -> Result<f64> {
    let names = Vec::from_iter((0..COUNT).map(|index| format!("layer.{index:03}.weight")));
    let tensors = names.iter().zip(data.chunks(TENSOR));
    let tensors = tensors.map(|(name, bytes)| TensorData::on_host(name, Dtype::Bf16, &SHAPE, bytes));
    let report = Contents::new(path, tensors, None)?.write_packed(File::create(path)?, options)?;
    File::open(path)?.sync_all()?;
    if weightpack::inspect(path)?[0].codecs.iter().any(|used| used.codec == "duplicate") {
        return Err("the repeated sample was deduplicated".into());
    }
    Ok(100.0 * report.stored_bytes as f64 / report.bytes as f64)
}

pub fn run(sample: &[u8], folder: &Path) -> Result<()> {
    let (base_path, path) = (folder.join("bench-base.wpk"), folder.join("bench.wpk"));
    write(&tile(sample, COUNT * TENSOR)?, &base_path, &Options::new())?;
    let (base, data) = (Checkpoint::open(&base_path)?, tile(&fine_tune(sample), COUNT * TENSOR)?);
    let loader = GpuLoader::new(0)?;
    let (memory, stream) = (loader.gpu().allocate(data.len())?, loader.gpu().default_stream());
    let targets = || (0..COUNT).map(|index| memory.slice(index * TENSOR..).slice(..TENSOR));
    println!("{}: 2 GiB of bf16", loader.gpu().info().name);

    let mut default_rate = None;
    for (label, options, is_base_loaded) in [
        ("default", Options::new(), false),
        ("best", Options::new().best(true), false),
        ("4.5 bits", Options::new().bits(4.5), false),
        ("over a loaded base", Options::new().base(base.clone()), true),
        ("with its base from a file", Options::new().base(base.clone()), false),
    ] {
        let size = write(&data, &path, &options)?;
        let load = || {
            if is_base_loaded {
                loader.load_into(base.tensors().iter().zip(targets()), &stream, &options)?;
            }
            let (started, checkpoint) = (Instant::now(), Checkpoint::open(&path)?);
            let pairs = checkpoint.tensors().iter().zip(targets());
            match is_base_loaded {
                true => loader.apply(pairs, &stream, &options)?,
                false => loader.load_into(pairs, &stream, &options)?,
            };
            Ok(started.elapsed())
        };
        let rate = gb_per_s(data.len(), median(load, 9)?);
        let (on_cpu, _) = weightpack::load(Checkpoint::open(&path)?.tensors(), &options)?;
        for ((target, on_cpu), exact) in targets().zip(&on_cpu).zip(data.chunks(TENSOR)) {
            compare(target, if label.ends_with("bits") { on_cpu } else { exact })?;
        }
        println!(
            "{label:<26} {size:5.2}% {rate:5.1} GB/s ({:.2}x)",
            rate / *default_rate.get_or_insert(rate)
        );
    }
    Ok(std::fs::remove_file(base_path).and(std::fs::remove_file(path))?)
}
