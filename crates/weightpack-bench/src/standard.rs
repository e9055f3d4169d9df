//! Loading Zstandard and LZ4 to the GPU, beside decoding the same files to the host.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::time::Instant;

use lz4_flex::frame::{BlockSize, FrameEncoder, FrameInfo};
use weightpack::{Checkpoint, Codec, Contents, Dtype, GpuLoader, Options, TensorData};

use crate::{Result, compare, gb_per_s, median, tile};

const SHAPE: [u64; 2] = [4096, 4096];
const TENSOR: usize = 32 << 20;
const TOTAL: usize = 16 * TENSOR;

/// Writes what `zstd` does by default, and the same frame without its checksum.
fn write_zstd(plain: &[u8], checked: &Path, unchecked: &Path) -> Result<()> {
    let mut compressor = zstd::bulk::Compressor::new(3)?;
    compressor.include_checksum(true)?;
    let mut frame = compressor.compress(plain)?;
    fs::write(checked, &frame)?;
    frame[4] &= !4;
    Ok(fs::write(unchecked, &frame[..frame.len() - 4])?)
}

/// Writes what `lz4` does by default.
fn write_lz4(plain: &[u8], path: &Path) -> Result<()> {
    let info = FrameInfo::new().block_size(BlockSize::Max4MB).content_checksum(true);
    let mut encoder = FrameEncoder::with_frame_info(info, File::create(path)?);
    encoder.write_all(plain)?;
    Ok(encoder.finish().map(drop)?)
}

pub fn run(sample: &[u8], folder: &Path) -> Result<()> {
    let (data, names) =
        (tile(sample, TOTAL)?, Vec::from_iter((0..16).map(|index| format!("layer.{index:02}"))));
    let tensors = names
        .iter()
        .zip(data.chunks(TENSOR))
        .map(|(name, bytes)| TensorData::on_host(name, Dtype::Bf16, &SHAPE, bytes));
    let (contents, mut plain) = (Contents::new("model", tensors, None)?, Vec::new());
    contents.write_plain(&mut plain, &Options::new())?;
    let labels = ["zstd.wpk", "safetensors.zst", "unchecked.zst", "lz4.wpk", "safetensors.lz4"];
    let paths = labels.map(|label| folder.join(format!("bench.{label}")));
    let pack = |codec, path| -> Result<()> {
        Ok(contents.write_packed(File::create(path)?, &Options::new().codec(codec)).map(drop)?)
    };
    let writers: [&(dyn Fn() -> Result<()> + Sync); 4] = [
        &|| pack(Codec::Zstd, &paths[0]),
        &|| write_zstd(&plain, &paths[1], &paths[2]),
        &|| pack(Codec::Lz4, &paths[3]),
        &|| write_lz4(&plain, &paths[4]),
    ];
    std::thread::scope(|scope| {
        let threads = writers.map(|write| scope.spawn(move || write().map_err(|error| error.to_string())));
        threads.into_iter().try_for_each(|thread| thread.join().expect("a writer panicked"))
    })?;

    let (loader, options) = (GpuLoader::new(0)?, Options::new());
    println!("{}: 512 MiB of bf16, in GB/s", loader.gpu().info().name);
    for (label, path) in labels.iter().zip(&paths) {
        let to_gpu = || -> Result<_> {
            let started = Instant::now();
            Ok((loader.load(Checkpoint::open(path)?.tensors(), &options)?.0, started.elapsed()))
        };
        let (buffers, first) = to_gpu()?;
        for (buffer, expected) in buffers.into_iter().zip(data.chunks(TENSOR)) {
            compare(buffer.slice(..), expected)?;
        }
        let warm = median(|| Ok(to_gpu()?.1), 5)?;
        let on_host = weightpack::load(Checkpoint::open(path)?.tensors(), &options)?.1.elapsed;
        let size = 100.0 * fs::metadata(path)?.len() as f64 / TOTAL as f64;
        let [first, warm, on_host] = [first, warm, on_host].map(|time| gb_per_s(TOTAL, time));
        println!(
            "{label:<16} {size:.1}%  to the GPU first {first:.2}, warm {warm:.1}; to the host {on_host:.2}"
        );
        fs::remove_file(path)?;
    }
    Ok(())
}
