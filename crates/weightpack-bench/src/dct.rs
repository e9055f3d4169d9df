//! Times the DCT on data in GPU memory. `benchmarks/dct.py` runs it beside its peers.
//!
//! Each argument is a size to time, `[COUNTx]ROWSxCOLS`, or a setting for the sizes after it: `f32` or `f64`, and
//! `auto`, `specialised`, `fft`, `direct` or `sums`, which is `Shared` where that fits. With `--files FOLDER`, each
//! size reads `SIZE.TYPE.input` there, and leaves `SIZE.TYPE.KERNELS.forward` and `.inverse` to be checked.

use std::path::Path;
use std::time::Instant;

use weightpack::cuda::dct::{self, Dct, Options};
use weightpack::cuda::{Gpu, Stream};

use crate::Result;

/// The median milliseconds of a call, over rounds of calls queued back to back.
fn time(stream: &Stream, call: impl Fn() -> std::result::Result<(), dct::Error>) -> Result<f64> {
    let round = |calls: u32| -> Result<f64> {
        let start = stream.record()?;
        (0..calls).try_for_each(|_| call())?;
        Ok(stream.record()?.since(&start)?.as_secs_f64() * 1e3 / f64::from(calls))
    };
    let calls = (2.0 / round(2)?).clamp(1.0, 50.0) as u32;
    let mut times = (0..5).map(|_| round(calls)).collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    Ok(times[2])
}

fn measure<T>(gpu: &Gpu, size: &str, kernels: &str, files: Option<&Path>) -> Result<()>
where
    T: dct::Real + bytemuck::Pod + From<i16>,
{
    let sides = size.split('x').map(str::parse).collect::<std::result::Result<Vec<usize>, _>>()?;
    let [.., rows, cols] = sides[..] else { return Err(format!("{size} is not a size").into()) };
    let options = match kernels {
        "fft" => Options::new().fft_threshold(0),
        "sums" => Options::new().fft_threshold(usize::MAX),
        _ => Options::new().direct(kernels == "direct").specialise(kernels == "specialised"),
    };
    let start = Instant::now();
    let dct = Dct::<T>::with_options(gpu, rows, cols, &options)?;
    let (planning, name) = (start.elapsed().as_secs_f64() * 1e3, std::any::type_name::<T>());

    let len = sides.iter().product::<usize>() * size_of::<T>();
    let (from, to, stream) = (gpu.allocate(len)?, gpu.allocate(len)?, gpu.new_stream()?);
    if let Some(folder) = files {
        from.slice(..).write(&std::fs::read(folder.join(format!("{size}.{name}.input")))?)?;
    } else {
        let noise = Vec::from_iter(
            (0..100_003u64).map(|i| T::from(((i * i).wrapping_mul(2_654_435_761) >> 9) as i16)),
        );
        let tile = gpu.upload(bytemuck::cast_slice(&noise))?;
        for at in (0..len).step_by(tile.len()) {
            let part = tile.len().min(len - at);
            stream.copy(tile.slice(..part), from.slice(at..at + part))?;
        }
        stream.synchronize()?;
    }
    print!("{size} {name} {kernels}");
    for (direction, call) in [("forward", Dct::forward as fn(_, _, _, _) -> _), ("inverse", Dct::inverse)] {
        print!(" {direction} {:.4}", time(&stream, || call(&dct, from.slice(..), to.slice(..), &stream))?);
        if let Some(folder) = files {
            std::fs::write(folder.join(format!("{size}.{name}.{kernels}.{direction}")), to.to_vec()?)?;
        }
    }
    println!(" scratch {} planning {planning:.1} {:?}", dct.scratch_len(), dct.methods());
    Ok(())
}

pub fn run(arguments: &[&str]) -> Result<()> {
    let gpu = Gpu::open(0)?;
    // These keep the shipped kernels loaded from one size to the next.
    let _kernels = (Dct::<f32>::new(&gpu, 37, 64)?, Dct::<f64>::new(&gpu, 37, 64)?);
    let (mut double, mut kernels, mut files) = (false, "auto", None);
    let mut arguments = arguments.iter().copied();
    while let Some(argument) = arguments.next() {
        match argument {
            "--files" => files = arguments.next().map(Path::new),
            "f32" | "f64" => double = argument == "f64",
            "auto" | "specialised" | "fft" | "direct" | "sums" => kernels = argument,
            size if double => measure::<f64>(&gpu, size, kernels, files)?,
            size => measure::<f32>(&gpu, size, kernels, files)?,
        }
    }
    println!("{:?}", dct::cache_stats());
    Ok(())
}
