//! Benchmarks of the kernels, the codec and the loader. `benchmarks/run` fetches what they need and runs them.

mod codecs;
mod cpu;
mod dct;
mod hct;
mod kernels;
mod loader;
mod modes;
mod nvcomp;
mod standard;

use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use weightpack::HostBuffer;
use weightpack::cuda::DeviceSlice;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The codec's chunk for values of one and two bytes.
const CHUNK: usize = 256 << 10;

const USAGE: &str = "usage: weightpack-bench kernels SAMPLE.bf16 [LIBNVCOMP]
       weightpack-bench loader SAMPLE.bf16 FOLDER [THREADS...]
       weightpack-bench standard SAMPLE.bf16 FOLDER
       weightpack-bench modes SAMPLE.bf16 FOLDER
       weightpack-bench codecs SAMPLE.bf16 FOLDER_OF_PYTHON_FILES LIBNVCOMP|- [PART_OF_A_NAME...]
       weightpack-bench dct [--files FOLDER] [f32|f64] [auto|specialised|fft|direct|sums] [COUNTx]ROWSxCOLS...
       weightpack-bench hct [bare|zstd] [f32|bf16] [into|new|host] [THREADS] COUNTxROWSxCOLS...
       weightpack-bench cpu SAMPLE.bf16";

fn median(mut measure: impl FnMut() -> Result<Duration>, runs: usize) -> Result<Duration> {
    let mut times = (0..runs).map(|_| measure()).collect::<Result<Vec<_>>>()?;
    times.sort();
    Ok(times[runs / 2])
}

fn gb_per_s(bytes: usize, time: Duration) -> f64 {
    bytes as f64 / time.as_secs_f64() / 1e9
}

/// Repeats a sample of two-byte values, with a period that keeps any two chunks from being equal.
fn tile(sample: &[u8], len: usize) -> Result<HostBuffer> {
    let period = (sample.len() - 2) / 4 * 4 + 2;
    let mut tiled = HostBuffer::new(len)?;
    std::thread::scope(|scope| {
        for share in tiled.chunks_mut(16 * period) {
            scope.spawn(|| {
                share.chunks_mut(period).for_each(|piece| piece.copy_from_slice(&sample[..piece.len()]))
            });
        }
    });
    Ok(tiled)
}

/// Fails unless device memory holds these bytes.
fn compare(found: DeviceSlice<'_>, expected: &[u8]) -> Result<()> {
    const PIECE: usize = 4 << 20;
    let mut host = found.gpu().allocate_pinned(PIECE)?;
    for (index, piece) in expected.chunks(PIECE).enumerate() {
        host.receive(0, found.slice(index * PIECE..).slice(..piece.len()))?;
        if host.bytes()?[..piece.len()] != *piece {
            return Err("the decoded bytes differ".into());
        }
    }
    Ok(())
}

fn run(arguments: &[&str]) -> Result<()> {
    let read = |path: &str| std::fs::read(path).map_err(|error| format!("{path}: {error}"));
    match *arguments {
        ["kernels", sample, ref nvcomp @ ..] => kernels::run(&read(sample)?, nvcomp.first().copied()),
        ["loader", sample, folder, ref threads @ ..] => {
            let threads: Vec<_> =
                threads.iter().map(|count| count.parse()).collect::<std::result::Result<_, _>>()?;
            loader::run(&read(sample)?, Path::new(folder), &threads)
        }
        ["standard", sample, folder] => standard::run(&read(sample)?, Path::new(folder)),
        ["modes", sample, folder] => modes::run(&read(sample)?, Path::new(folder)),
        ["codecs", sample, folder, nvcomp, ref names @ ..] => {
            codecs::run(read(sample)?, Path::new(folder), (nvcomp != "-").then_some(nvcomp), names)
        }
        ["dct", ref arguments @ ..] if !arguments.is_empty() => dct::run(arguments),
        ["hct", ref arguments @ ..] if !arguments.is_empty() => hct::run(arguments),
        ["cpu", sample] => cpu::run(&read(sample)?),
        _ => Err(USAGE.into()),
    }
}

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let outcome = run(&arguments.iter().map(String::as_str).collect::<Vec<_>>());
    outcome.inspect_err(|error| eprintln!("{error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
