//! `bench`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::json;
use weightpack::cuda::DeviceBuffer;
use weightpack::{
    Address, Checkpoint, Device, Error, ErrorKind, GpuLoader, HostBuffer, Options, Result, Stats, Tensor,
};

use super::files::cpu_share;
use super::names::base_name;
use crate::arguments::{Bench, Common};
use crate::console::{Console, printable, warn};
use crate::units::{bytes_per_second, percent, rate, size};

/// Loads after the first. Their median is reported.
const REPEATS: usize = 5;

enum Loaded {
    Host(Vec<HostBuffer>),
    Gpu(Vec<DeviceBuffer>),
}

fn load(gpu: Option<&GpuLoader>, checkpoint: &Checkpoint, options: &Options) -> Result<(Loaded, Stats)> {
    match gpu {
        Some(gpu) => {
            gpu.load(checkpoint.tensors(), options).map(|(buffers, stats)| (Loaded::Gpu(buffers), stats))
        }
        None => weightpack::load(checkpoint.tensors(), options)
            .map(|(buffers, stats)| (Loaded::Host(buffers), stats)),
    }
}

/// The loader to use and, if the GPU was passed over unasked, why.
fn choose_device(device: Option<Device>) -> Result<(Option<GpuLoader>, Option<Error>)> {
    Ok(match device {
        Some(Device::Cuda(ordinal)) => (Some(GpuLoader::new(ordinal)?), None),
        Some(_) => (None, None),
        None => match GpuLoader::new(0) {
            Err(error) if error.kind() == ErrorKind::NoGpu => (None, Some(error)),
            loader => (Some(loader?), None),
        },
    })
}

/// A copy on this machine of the files that hold an address's tensors.
fn download(console: &Console<'_>, address: &Path, scratch: &Path) -> Result<PathBuf> {
    let mut files: Vec<_> =
        Checkpoint::open(address)?.tensors().iter().map(|tensor| tensor.file().to_owned()).collect();
    files.dedup();
    // A repository often holds the same weights in other formats too, so a lone file is fetched alone.
    let is_web = matches!(Address::new(address).scheme(), Some("http" | "https"));
    let source = if files.len() == 1 && !is_web { &files[0] } else { address };
    let copy = scratch.join(base_name(source)?);
    console.watch("downloading", |options| weightpack::copy(source, &copy, &options))?;
    Ok(copy)
}

fn compare(original: &Checkpoint, packed: &[Tensor], loaded: &Loaded, options: &Options) -> Result<()> {
    let differs = |cause: &str| Error::new(ErrorKind::Corrupt, cause);
    if packed.len() != original.tensors().len() {
        return Err(differs("the packed copy has other tensors than the source"));
    }
    for (index, tensor) in packed.iter().enumerate() {
        let (expected, _) = weightpack::load([original.tensor(tensor.name())?], options)?;
        let is_same = match loaded {
            Loaded::Host(buffers) => *buffers[index] == *expected[0],
            Loaded::Gpu(buffers) => buffers[index].to_vec()? == *expected[0],
        };
        if !is_same {
            return Err(differs(&format!("tensor \"{}\" differs from the source", tensor.name())));
        }
    }
    Ok(())
}

pub fn run(arguments: &Bench) -> Result<()> {
    let Bench { source, device, codec, best, base, common } = arguments;
    let console = Console(common);
    let (gpu, no_gpu) = choose_device(*device)?;
    let scratch = tempfile::Builder::new().prefix("weightpack-").tempdir()?;
    let source = &if Address::new(source).is_remote() {
        download(&console, source, scratch.path())?
    } else {
        source.clone()
    };
    let original = Checkpoint::open(source)?;
    if let Some(archive) = weightpack::inspect(source)?.iter().find(|file| file.version.is_some()) {
        return Err(Error::new(ErrorKind::BadArgument, "it is packed already; give the plain model")
            .in_file(&archive.path));
    }

    let archive = scratch.path().join("packed");
    let (report, compress_time) = console.watch("compressing", |options| {
        // The packed copy is thrown away, so a link can leak nothing into it.
        weightpack::compress(
            source,
            &archive,
            &base.apply(options)?.follow_links(true).best(*best).codec((*codec).try_into()?),
        )
    })?;
    report.warnings.iter().for_each(warn);
    let timed_load = |path: &Path| {
        console
            .watch("loading", |options| load(gpu.as_ref(), &Checkpoint::open(path)?, &base.apply(options)?))
    };
    let median_load = |path: &Path| {
        let mut times: Vec<_> = (0..REPEATS).map(|_| Ok(timed_load(path)?.1)).collect::<Result<_>>()?;
        times.sort();
        Ok::<_, Error>(times[REPEATS / 2])
    };
    let ((loaded, stats), first_time) = timed_load(&archive)?;
    let packed = Checkpoint::open(&archive)?;
    console.watch("comparing", |options| {
        compare(&original, packed.tensors(), &loaded, &options).map_err(|e| e.in_file(source))
    })?;
    drop(loaded);
    let (load_time, plain_time) = (median_load(&archive)?, median_load(source)?);

    let (device, hardware) = match gpu.as_ref().map(|gpu| gpu.gpu().info()) {
        Some(info) => (Device::Cuda(info.ordinal), info.name.clone()),
        None => (Device::Cpu, Common::isa()?.to_string()),
    };
    let json = || {
        json!({
            "device": device.to_string(),
            "hardware": hardware,
            "why_no_gpu": no_gpu.as_ref().map(ToString::to_string),
            "tensors": stats.tensors,
            "bytes": report.bytes,
            "stored_bytes": report.stored_bytes,
            "bytes_compared": stats.bytes_out,
            "bytes_decoded_on_cpu": stats.bytes_decoded_on_cpu,
            "compress_bytes_per_second": bytes_per_second(report.bytes, compress_time),
            "first_load_bytes_per_second": bytes_per_second(stats.bytes_out, first_time),
            "load_bytes_per_second": bytes_per_second(stats.bytes_out, load_time),
            "plain_load_bytes_per_second": bytes_per_second(stats.bytes_out, plain_time),
        })
    };
    console.answer(json, || {
        let speed = |time: Duration| rate(stats.bytes_out, time);
        let (before, after) = (report.bytes, report.stored_bytes);
        let no_gpu =
            no_gpu.as_ref().map(|error| format!("; not on a GPU, since {error}")).unwrap_or_default();
        [
            format!(
                "model       {}, {} tensors",
                printable(base_name(&arguments.source).unwrap_or_default().display()),
                stats.tensors
            ),
            format!("size        {} -> {} ({})", size(before), size(after), percent(after, before)),
            format!("compress    {}, to disk", rate(before, compress_time)),
            format!("device      {device} ({hardware}){no_gpu}"),
            format!(
                "load        {} (the first time {}){}",
                speed(load_time),
                speed(first_time),
                cpu_share(stats.bytes_decoded_on_cpu)
            ),
            format!("load plain  {}", speed(plain_time)),
            format!("compared    all {} bytes of tensors are identical", stats.bytes_out),
        ]
        .join("\n")
    })
}
