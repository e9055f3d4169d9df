//! `compress`, `decompress` and `verify`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::json;
use weightpack::{Address, EXTENSION, Error, ErrorKind, Hint, Report, Result};

use crate::arguments::{Compress, Decompress, Verify};
use crate::console::{Console, printable, warn};
use crate::modes::loss_json;
use crate::units::{percent, rate, size};

/// What the output's name is made from: the source's path or, for an address, its last name alone.
pub fn base_name(source: &Path) -> Result<PathBuf> {
    let address = Address::new(source);
    let name = if address.is_remote() {
        address.file_name().unwrap_or(Path::new("")).to_owned()
    } else if source.file_name().is_some() {
        source.components().collect()
    } else {
        source.canonicalize().map_err(|error| Error::from(error).in_file(source))?
    };
    if name.file_name().is_some() { Ok(name) } else { Err(needs_output(&name)) }
}

pub fn needs_output(name: &Path) -> Error {
    Error::new(ErrorKind::BadArgument, "the output's name does not follow from it")
        .with_hint(Hint::NameOutput)
        .in_file(name)
}

pub fn with_extension_added(path: &Path, extension: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(format!(".{extension}"));
    name.into()
}

pub fn compress(arguments: &Compress) -> Result<()> {
    let Compress { source, output, codec, modes, force, common, .. } = arguments;
    let output = output
        .clone()
        .map_or_else(|| base_name(source).map(|name| with_extension_added(&name, EXTENSION)), Ok)?;
    let console = Console(common);
    let (report, time) = console.watch("compressing", |options| {
        weightpack::compress(
            source,
            &output,
            &modes.apply(options)?.force(*force).codec((*codec).try_into()?),
        )
    })?;
    let (before, after) = (report.bytes, report.stored_bytes);
    let outcome = format!("{} -> {} ({})", size(before), size(after), percent(after, before));
    summarise(&console, &report, time, Some(&output), &outcome)
}

pub fn decompress(arguments: &Decompress) -> Result<()> {
    let Decompress { source, output, base, device, force, common, .. } = arguments;
    let usual_output = || {
        let name = base_name(source)?;
        let is_known = name
            .extension()
            .is_some_and(|found| [EXTENSION, "zst", "lz4"].iter().any(|known| found == *known));
        if is_known {
            return Ok(name.with_extension(""));
        }
        match weightpack::inspect(source).as_deref() {
            Ok([file]) if file.format == Some("layer blob") && !source.is_dir() => {
                Ok(name.with_extension("safetensors"))
            }
            Err(error) if error.kind() == ErrorKind::Corrupt => Err(error.clone()),
            _ => Err(needs_output(&name)),
        }
    };
    let output = output.clone().map_or_else(usual_output, Ok)?;
    let console = Console(common);
    let (report, time) = console.watch("decompressing", |options| {
        weightpack::decompress(source, &output, &base.apply(options)?.force(*force).device(*device))
    })?;
    summarise(
        &console,
        &report,
        time,
        Some(&output),
        &format!("{} -> {}", size(report.stored_bytes), size(report.bytes)),
    )
}

pub fn verify(arguments: &Verify) -> Result<()> {
    let Verify { source, base, device, common, .. } = arguments;
    let console = Console(common);
    let (report, time) = console
        .watch("verifying", |options| weightpack::verify(source, &base.apply(options)?.device(*device)))?;
    let files = if report.files == 1 { "1 file".into() } else { format!("{} files", report.files) };
    summarise(
        &console,
        &report,
        time,
        None,
        &format!("intact: {files}, {}, decoded on {device}", size(report.bytes)),
    )
}

pub fn summarise(
    console: &Console<'_>,
    report: &Report,
    time: Duration,
    output: Option<&Path>,
    outcome: &str,
) -> Result<()> {
    report.warnings.iter().for_each(warn);
    let json = || {
        json!({
            "output": output.map(Path::to_string_lossy),
            "files": report.files,
            "files_resumed": report.files_resumed,
            "bytes": report.bytes,
            "stored_bytes": report.stored_bytes,
            "bytes_decoded_on_cpu": report.bytes_decoded_on_cpu,
            "bytes_from_base": report.bytes_from_base,
            "loss": report.loss.map(loss_json),
            "seconds": time.as_secs_f64(),
            "warnings": report.warnings,
        })
    };
    console.summary(json, || {
        let output = output.map(|output| format!("{}: ", printable(output.display()))).unwrap_or_default();
        let (seconds, rate) = (time.as_secs_f64(), rate(report.bytes, time));
        let loss = report.loss.map(|loss| format!("\nlossy: {loss}")).unwrap_or_default();
        let rate = match report.files_resumed {
            0 => rate,
            count => format!("with {count} of {} files from an earlier run", report.files),
        };
        format!("{output}{outcome} in {seconds:.2} s, {rate}{}{loss}", cpu_share(report.bytes_decoded_on_cpu))
    })
}

/// Owns up to the bytes that were meant for the GPU and decoded on the CPU.
pub fn cpu_share(bytes: u64) -> String {
    if bytes == 0 { String::new() } else { format!("; {} of it was decoded on the CPU", size(bytes)) }
}
