//! `doctor`.

use std::io::Cursor;

use serde_json::{Value, json};
use weightpack::cuda::{self, DeviceInfo};
use weightpack::{
    Checkpoint, Contents, Dtype, Error, ErrorKind, GpuLoader, Isa, Options, Result, TensorData,
};

use crate::arguments::Common;
use crate::console::Console;
use crate::units::size;

/// Packs a small tensor and loads it on the GPU.
fn self_test(device: &DeviceInfo) -> Result<()> {
    let loader = GpuLoader::new(device.ordinal)?;
    let value = |index: u64| 0x3c00 + (index.pow(3).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 55) as u16;
    let bytes: Vec<u8> = (0..65536).flat_map(|index| value(index).to_le_bytes()).collect();
    let (mut archive, options) = (Cursor::new(Vec::new()), Options::new());
    Contents::new("test", [TensorData::on_host("w", Dtype::Bf16, &[65536], &bytes)], None)?
        .write_packed(&mut archive, &options)?;
    let (loaded, stats) =
        loader.load(Checkpoint::from_source("test", archive.into_inner())?.tensors(), &options)?;
    let passed = loaded[0].to_vec()? == bytes && stats.bytes_decoded_on_cpu == 0;
    if passed { Ok(()) } else { Err(Error::new(ErrorKind::Gpu, "a test tensor came back wrong")) }
}

pub fn run(common: &Common) -> Result<()> {
    let (isa, cores) = (Common::isa()?, std::thread::available_parallelism().map_or(1, usize::from));
    let paths: Vec<_> = Isa::available().map(Isa::name).collect();
    let driver = cuda::driver_version().map(|(major, minor)| format!("{major}.{minor}"));
    let devices = cuda::devices().unwrap_or_default();
    let tested: Vec<_> = devices.iter().map(|device| (device, self_test(device).err())).collect();
    let missing =
        devices.is_empty().then(|| cuda::Gpu::open(0).err()).flatten().map(|error| error.to_string());
    let capability =
        |device: &DeviceInfo| format!("{}.{}", device.compute_capability.0, device.compute_capability.1);
    let json = || {
        let gpu = |(device, problem): &(&DeviceInfo, Option<Error>)| {
            json!({
                "device": format!("cuda:{}", device.ordinal),
                "name": device.name,
                "compute_capability": capability(device),
                "memory_bytes": device.memory,
                "problem": problem.as_ref().map(ToString::to_string),
            })
        };
        json!({
            "version": env!("CARGO_PKG_VERSION"),
            "cpu": { "path": isa.name(), "paths": paths, "cores": cores },
            "remote": cfg!(feature = "remote"),
            "cuda_driver": driver.as_ref().ok(),
            "gpus": tested.iter().map(gpu).collect::<Value>(),
            "missing": missing,
        })
    };
    Console(common).answer(json, || {
        let mut lines = vec![
            format!("weightpack {}", env!("CARGO_PKG_VERSION")),
            format!("CPU      {isa} path (it has {}), {cores} cores", paths.join(", ")),
        ];
        lines.extend(driver.iter().map(|version| format!("driver   supports CUDA {version}")));
        for (device, problem) in &tested {
            let state = problem.as_ref().map_or("decodes correctly".into(), ToString::to_string);
            let (name, memory) = (&device.name, size(device.memory));
            lines.push(format!(
                "cuda:{:<3} {name}, compute {}, {memory}: {state}",
                device.ordinal,
                capability(device)
            ));
        }
        lines.extend(
            missing.iter().map(|cause| format!("GPU      {cause}\n         Everything works on the CPU.")),
        );
        lines.join("\n")
    })
}
