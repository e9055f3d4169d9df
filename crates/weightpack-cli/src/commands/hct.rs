//! What `compress`, `decompress`, `verify` and `info` do with HCT.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use weightpack::hct::{self, FileInfo, TensorInfo, TensorLoss};
use weightpack::{Device, Error, ErrorKind, Result};

use super::files::{base_name, needs_output, summarise, with_extension_added};
use crate::arguments::{Codec, Compress, Decompress, HctReading, Info, Verify};
use crate::console::{Console, printable, warn};
use crate::units::{percent, size};

const USUAL_RETENTION: f32 = 0.7;
/// The most tensors to list unless all are asked for.
const SHORT_LIST: usize = 40;

/// Whether the source is to be read as HCT. A `.zst` file is only unwrapped, unless a flag asks for more.
pub fn applies(flags: &HctReading, source: &Path) -> Result<bool> {
    let is_archive = source.extension().is_some_and(|found| found == "zst" || found == weightpack::EXTENSION);
    Ok(flags.shape.is_some() || flags.fragments.is_some() || !is_archive && hct::recognise(source)?)
}

/// Whether to write HCT. Its flags are refused with any other codec.
pub fn is_wanted(arguments: &Compress) -> Result<bool> {
    let needs_hct = |flag| Err(Error::new(ErrorKind::BadArgument, format_args!("{flag} needs --codec hct")));
    match arguments {
        Compress { codec: Codec::Hct, modes, .. } if modes.any() => {
            Err(Error::new(ErrorKind::BadArgument, "--best, --base and --bits do not go with --codec hct"))
        }
        Compress { codec: Codec::Hct, .. } => Ok(true),
        Compress { retention: Some(_), .. } => needs_hct("--retention"),
        Compress { device: Device::Cuda(_), .. } => needs_hct("--device"),
        _ => Ok(false),
    }
}

pub fn compress(arguments: &Compress) -> Result<()> {
    let Compress { source, output, retention, device, force, common, .. } = arguments;
    let usual_output = || base_name(source).map(|name| with_extension_added(&name, hct::EXTENSION));
    let (output, retention) =
        (output.clone().map_or_else(usual_output, Ok)?, retention.unwrap_or(USUAL_RETENTION));
    let console = Console(common);
    let ((report, losses), time) = console.watch("compressing", |options| {
        hct::compress(source, &output, retention, &options.force(*force).device(*device))
    })?;
    report.warnings.iter().for_each(warn);
    let (before, after, overall) = (report.bytes, report.stored_bytes, TensorLoss::overall(&losses));
    let json = || {
        let loss = |loss: &TensorLoss| json!({ "name": loss.tensor, "relative_error": loss.relative_error, "cosine": loss.cosine });
        json!({
            "output": output.to_string_lossy(),
            "files": report.files,
            "bytes": before,
            "stored_bytes": after,
            "bytes_encoded_on_gpu": report.bytes_encoded_on_gpu,
            "seconds": time.as_secs_f64(),
            "warnings": report.warnings,
            "relative_error": overall,
            "tensors": losses.iter().map(loss).collect::<Value>(),
        })
    };
    console.summary(json, || {
        let (name, seconds) = (printable(output.display()), time.as_secs_f64());
        let sizes = format!("{} -> {} ({})", size(before), size(after), percent(after, before));
        let worst = losses.iter().max_by(|a, b| a.relative_error.total_cmp(&b.relative_error));
        let loss = worst.map(|TensorLoss { tensor, relative_error, cosine, .. }| {
            format!(
                "lossy: relative RMS error {overall:.3e} in {}; the worst is {} with {relative_error:.3e}, cosine {cosine:.6}",
                tensors(losses.len()),
                printable(tensor),
            )
        });
        format!("{name}: {sizes} in {seconds:.2} s on {device}\n{}", loss.unwrap_or_default())
    })
}

fn tensors(count: usize) -> String {
    if count == 1 { "1 tensor".into() } else { format!("{count} tensors") }
}

/// `model.safetensors.hct` and `model.hct` both give `model.safetensors`, and a folder loses its extension.
fn decoded_name(source: &Path) -> Result<PathBuf> {
    let name = base_name(source)?;
    let stem = name.with_extension("");
    if name.extension().is_none_or(|found| found != hct::EXTENSION) {
        Err(needs_output(&name))
    } else if source.is_dir() || stem.extension().is_some_and(|found| found == "safetensors") {
        Ok(stem)
    } else {
        Ok(name.with_extension("safetensors"))
    }
}

pub fn decompress(arguments: &Decompress) -> Result<()> {
    let Decompress { source, output, device, force, hct: reading, common, .. } = arguments;
    let output = output.clone().map_or_else(|| decoded_name(source), Ok)?;
    let console = Console(common);
    let (report, time) = console.watch("decompressing", |options| {
        hct::decompress(source, &output, &reading.options(), &options.force(*force).device(*device))
    })?;
    let outcome = format!("{} of HCT -> {} of safetensors", size(report.stored_bytes), size(report.bytes));
    summarise(&console, &report, time, Some(&output), &outcome)
}

pub fn verify(arguments: &Verify) -> Result<()> {
    let Verify { source, device, hct: reading, common, .. } = arguments;
    let console = Console(common);
    let (report, time) = console
        .watch("verifying", |options| hct::verify(source, &reading.options(), &options.device(*device)))?;
    summarise(
        &console,
        &report,
        time,
        None,
        &format!("valid HCT: {}, decoded on {device}", size(report.bytes)),
    )
}

pub fn info(arguments: &Info) -> Result<()> {
    let Info { source, all, hct: reading, common, .. } = arguments;
    let files = hct::inspect(source, &reading.options(), &common.options()?)?;
    let most = if *all { usize::MAX } else { (SHORT_LIST / files.len()).max(1) };
    let json = || {
        json!({
            "bytes": files.iter().map(decoded_bytes).sum::<u64>(),
            "stored_bytes": files.iter().map(|file| file.stored_bytes).sum::<u64>(),
            "files": files.iter().map(file_json).collect::<Value>(),
        })
    };
    Console(common)
        .answer(json, || Vec::from_iter(files.iter().map(|file| file_text(file, most))).join("\n\n"))
}

fn decoded_bytes(file: &FileInfo) -> u64 {
    file.tensors.iter().map(|info| info.tensor.byte_len() as u64).sum()
}

fn file_json(file: &FileInfo) -> Value {
    let tensor = |TensorInfo { tensor, stored_bytes, layout, zstd, fragments, kept, .. }: &TensorInfo| {
        json!({
            "name": tensor.name(),
            "dtype": tensor.dtype().name(),
            "shape": tensor.shape(),
            "bytes": tensor.byte_len(),
            "stored_bytes": stored_bytes,
            "layout": layout.map(|layout| layout.to_string()),
            "zstd": zstd,
            "fragments": fragments,
            "kept": kept,
        })
    };
    json!({
        "path": file.path.to_string_lossy(),
        "format": "HCT",
        "bytes": decoded_bytes(file),
        "stored_bytes": file.stored_bytes,
        "tensors": file.tensors.iter().map(tensor).collect::<Value>(),
    })
}

fn file_text(file: &FileInfo, most: usize) -> String {
    let (path, bytes, stored) = (printable(file.path.display()), decoded_bytes(file), file.stored_bytes);
    let mut lines = vec![
        format!("{path}: {} in {} ({}), HCT", size(bytes), size(stored), percent(stored, bytes)),
        tensors(file.tensors.len()),
    ];
    for TensorInfo { tensor, stored_bytes, layout, zstd, kept, .. } in file.tensors.iter().take(most) {
        let (shape, bytes) = (format!("{:?}", tensor.shape()), tensor.byte_len() as u64);
        let mut how =
            layout.map_or("plain".into(), |layout| format!("{layout}{}", if *zstd { "+zstd" } else { "" }));
        how.extend(
            kept.map(|kept| format!(", {} kept", percent(kept as u64, tensor.shape().iter().product()))),
        );
        let (dtype, share, name) = (tensor.dtype(), percent(*stored_bytes, bytes), printable(tensor.name()));
        lines.push(format!("  {dtype:<8} {shape:<18} {:>9} {share:>8}  {how:<27} {name}", size(bytes)));
    }
    if file.tensors.len() > most {
        lines.push(format!("  and {} more, which --all lists", file.tensors.len() - most));
    }
    lines.join("\n")
}
