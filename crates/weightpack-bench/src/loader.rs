//! Loading a 4 GiB file to the GPU, beside a copy of its raw bytes from pinned memory.

use std::fs::File;
use std::path::Path;
use std::time::{Duration, Instant};

use weightpack::cuda::{DeviceBuffer, Gpu};
use weightpack::{Checkpoint, Contents, Dtype, GpuLoader, Options, TensorData};

use crate::{Result, compare, gb_per_s, median, tile};

const SHAPE: [u64; 2] = [4096, 4096];
const TENSOR: usize = 32 << 20;
const TOTAL: usize = 128 * TENSOR;

/// Drops a file from the page cache.
#[cfg(target_os = "linux")]
fn evict(path: &Path) -> Result<()> {
    Ok(rustix::fs::fadvise(File::open(path)?, 0, None, rustix::fs::Advice::DontNeed)?)
}

#[cfg(not(target_os = "linux"))]
fn evict(_: &Path) -> Result<()> {
    Err("a cold load can be measured only on Linux".into())
}

/// The memory that the process holds on the host, and that is free on the GPU, in MiB.
fn memory(gpu: &Gpu) -> Result<(i64, i64)> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let resident = status.split("VmRSS:").nth(1).and_then(|rest| rest.split_whitespace().next());
    Ok((
        resident.ok_or("the system gives no resident size")?.parse::<i64>()? >> 10,
        (gpu.free_memory()? >> 20) as i64,
    ))
}

fn pinned_copy(gpu: &Gpu) -> Result<f64> {
    let len = 512 << 20;
    let (mut host, device) = (gpu.allocate_pinned(len)?, gpu.allocate(len)?);
    let copy = || {
        let started = Instant::now();
        host.send(0, device.slice(..))?;
        host.bytes()?;
        Ok(started.elapsed())
    };
    Ok(gb_per_s(len, median(copy, 5)?))
}

/// The time from opening the file until the tensors are in new device buffers.
fn load(loader: &GpuLoader, path: &Path, threads: usize) -> Result<(Vec<DeviceBuffer>, Duration)> {
    let started = Instant::now();
    let (buffers, _) = loader.load(Checkpoint::open(path)?.tensors(), &Options::new().threads(threads))?;
    Ok((buffers, started.elapsed()))
}

pub fn run(sample: &[u8], folder: &Path, thread_counts: &[usize]) -> Result<()> {
    let (data, names) =
        (tile(sample, TOTAL)?, Vec::from_iter((0..128).map(|index| format!("layer.{index:03}.weight"))));
    let tensors = names
        .iter()
        .zip(data.chunks(TENSOR))
        .map(|(name, bytes)| TensorData::on_host(name, Dtype::Bf16, &SHAPE, bytes));
    let contents = Contents::new("model", tensors, None)?;
    let (plain, packed) = (folder.join("bench.safetensors"), folder.join("bench.safetensors.wpk"));
    contents.write_plain(File::create(&plain)?, &Options::new())?;
    let started = Instant::now();
    let report = contents.write_packed(File::create(&packed)?, &Options::new())?;
    let (size, rate) =
        (100.0 * report.stored_bytes as f64 / TOTAL as f64, gb_per_s(TOTAL, started.elapsed()));
    if weightpack::inspect(&packed)?[0].codecs.iter().any(|used| used.codec == "duplicate") {
        return Err("the repeated sample was deduplicated".into());
    }

    // Writing back in the background would disturb the timings.
    File::open(&plain)?.sync_all().and(File::open(&packed)?.sync_all())?;

    let gpu = Gpu::open(0)?;
    let (before, loader) = (memory(&gpu)?, GpuLoader::new(0)?);
    println!("{}: 4 GiB of bf16, packed to {size:.2}% at {rate:.1} GB/s", loader.gpu().info().name);
    println!("raw bytes from pinned memory {:.1} GB/s", pinned_copy(loader.gpu())?);
    for (label, path) in [("packed", &packed), ("plain", &plain)] {
        let (buffers, first) = load(&loader, path, 0)?;
        for (buffer, expected) in buffers.into_iter().zip(data.chunks(TENSOR)) {
            compare(buffer.slice(..), expected)?;
        }
        let warm =
            |threads| median(|| Ok(load(&loader, path, threads)?.1), 7).map(|time| gb_per_s(TOTAL, time));
        print!("{label:<6} first {:.1}, warm {:.1}", gb_per_s(TOTAL, first), warm(0)?);
        for &threads in thread_counts {
            print!(", {threads} threads {:.1}", warm(threads)?);
        }
        evict(path)?;
        println!(", cold {:.2} GB/s", gb_per_s(TOTAL, load(&loader, path, 0)?.1));
    }
    let after = memory(&gpu)?;
    println!(
        "the loader keeps {} MiB on the host and {} MiB on the GPU",
        after.0 - before.0,
        before.1 - after.1
    );
    Ok(std::fs::remove_file(plain).and(std::fs::remove_file(packed))?)
}
