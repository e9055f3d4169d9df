//! `compress`, `decompress`, `verify` and `convert`.

use std::io;
use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};
use weightpack::hct::TensorLoss;
use weightpack::{Error, ErrorKind, Options, Report, Result};

use super::names::{compressed_name, restored_name};
use crate::arguments::{Codec, Compress, Convert, Decompress, Verify};
use crate::console::{Console, printable, warn};
use crate::modes::{Base, loss_json};
use crate::units::{count, percent, rate, size};

const DEFAULT_RETENTION: f32 = 0.7;

pub fn compress(arguments: &Compress) -> Result<()> {
    let Compress {
        source,
        output,
        force,
        follow_links,
        accept,
        patterns,
        modes,
        codec,
        retention,
        device,
        common,
        ..
    } = arguments;
    let is_hct = matches!(codec, Codec::Hct);
    if retention.is_some() && !is_hct {
        return Err(Error::new(ErrorKind::BadArgument, "--retention needs --codec hct"));
    }
    let path = match output {
        Some(output) => output.clone(),
        None if is_stream(source) => source.clone(),
        None => compressed_name(source, is_hct)?,
    };
    let console = Console(common);
    let (report, time) = console.watch("compressing", |options| {
        let options = for_writing(modes.apply(options)?, *force, output.is_some());
        let options = patterns.apply(options).follow_links(*follow_links).accept(accept).device(*device);
        let options = match codec {
            Codec::Hct => options.hct(retention.unwrap_or(DEFAULT_RETENTION)),
            codec => options.codec((*codec).try_into()?),
        };
        weightpack::compress(source, &path, &options)
    })?;
    let Report { bytes, stored_bytes, .. } = report;
    let mut outcome = format!("{} -> {} ({})", size(bytes), size(stored_bytes), percent(stored_bytes, bytes));
    if report.bytes_encoded_on_gpu > 0 {
        outcome += &format!(" on {device}");
    }
    summarise(&console, &report, time, Some(&path), &outcome)
}

pub fn decompress(arguments: &Decompress) -> Result<()> {
    let Decompress {
        source, output, force, follow_links, accept, patterns, base, device, hct, common, ..
    } = arguments;
    let path = match output {
        Some(output) => output.clone(),
        None if is_stream(source) => source.clone(),
        None => restored_name(source)?,
    };
    let console = Console(common);
    let (report, time) = console.watch("decompressing", |options| {
        let options = for_writing(hct.apply(base.apply(options)?), *force, output.is_some());
        weightpack::decompress(
            source,
            &path,
            &patterns.apply(options).follow_links(*follow_links).accept(accept).device(*device),
        )
    })?;
    let from = if report.hct_files > 0 { " of HCT" } else { "" };
    let outcome = format!("{}{from} -> {}", size(report.stored_bytes), size(report.bytes));
    summarise(&console, &report, time, Some(&path), &outcome)
}

pub fn verify(arguments: &Verify) -> Result<()> {
    let Verify { source, accept, base, device, hct, common } = arguments;
    let console = Console(common);
    let (report, time) = console.watch("verifying", |options| {
        weightpack::verify(
            source,
            &hct.apply(base.apply(options)?).standard_streams(true).accept(accept).device(*device),
        )
    })?;
    // HCT has no hash of its source, so a file that decodes is only known to be well formed.
    let verdict = if report.hct_files > 0 { "valid HCT" } else { "intact" };
    let outcome =
        format!("{verdict}: {}, {}, decoded on {device}", count(report.files, "file"), size(report.bytes));
    summarise(&console, &report, time, None, &outcome)
}

pub fn convert(arguments: &Convert) -> Result<()> {
    let Convert { source, output, only, force, best, base, common } = arguments;
    let only: Vec<_> = only.iter().map(String::as_str).collect();
    let console = Console(common);
    let (report, time) = console.watch("converting", |options| {
        let options = Base { base: base.clone() }.apply(options.best(*best))?;
        weightpack::convert(source, output, &only, &for_writing(options, *force, true))
    })?;
    let Report { bytes, stored_bytes, .. } = report;
    let mut outcome = format!("{} of safetensors", size(bytes));
    if stored_bytes != bytes {
        outcome += &format!(" -> {} ({})", size(stored_bytes), percent(stored_bytes, bytes));
    }
    summarise(&console, &report, time, Some(output), &outcome)
}

fn is_stream(path: &Path) -> bool {
    path.as_os_str() == "-"
}

/// Lossy weights replace an exact file only if the user has named the output.
fn for_writing(options: Options, force: bool, is_output_named: bool) -> Options {
    options.force(force).keep_exact(!is_output_named).standard_streams(true)
}

pub(super) fn summarise(
    console: &Console<'_>,
    report: &Report,
    time: Duration,
    output: Option<&Path>,
    outcome: &str,
) -> Result<()> {
    report.warnings.iter().for_each(warn);
    let output = output.map(weightpack::Address::new);
    let output = output.as_ref().map(weightpack::Address::name);
    let json = || report_json(report, time, output);
    let text = || report_text(report, time, output, outcome);
    if output.is_some_and(is_stream) {
        console.summary_to(io::stderr(), json, text)
    } else {
        console.summary(json, text)
    }
}

fn report_json(report: &Report, time: Duration, output: Option<&Path>) -> Value {
    let mut json = json!({
        "output": output.map(Path::to_string_lossy),
        "files": report.files,
        "files_resumed": report.files_resumed,
        "bytes": report.bytes,
        "stored_bytes": report.stored_bytes,
        "bytes_decoded_on_cpu": report.bytes_decoded_on_cpu,
        "bytes_encoded_on_gpu": report.bytes_encoded_on_gpu,
        "bytes_from_base": report.bytes_from_base,
        "loss": report.loss.map(loss_json),
        "seconds": time.as_secs_f64(),
        "warnings": report.warnings,
    });
    if !report.tensor_losses.is_empty() {
        let tensor = |loss: &TensorLoss| json!({ "name": loss.tensor, "relative_error": loss.relative_error, "cosine": loss.cosine });
        json["relative_error"] = TensorLoss::overall(&report.tensor_losses).into();
        json["tensors"] = report.tensor_losses.iter().map(tensor).collect();
    }
    json
}

fn report_text(report: &Report, time: Duration, output: Option<&Path>, outcome: &str) -> String {
    let mut text = output.map(|output| format!("{}: ", printable(output.display()))).unwrap_or_default();
    if report.files == 0 {
        return text + outcome;
    }
    let speed = match report.files_resumed {
        0 => rate(report.bytes, time),
        resumed => format!("with {resumed} of {} files from an earlier run", report.files),
    };
    text += &format!(
        "{outcome} in {:.2} s, {speed}{}",
        time.as_secs_f64(),
        cpu_share(report.bytes_decoded_on_cpu)
    );
    if let Some(loss) = report.loss {
        text += &format!("\nlossy: {loss}");
    }
    let losses = &report.tensor_losses;
    if let Some(worst) = losses.iter().max_by(|a, b| a.relative_error.total_cmp(&b.relative_error)) {
        text += &format!(
            "\nlossy: relative RMS error {:.3e} in {}; the worst is {} with {:.3e}, cosine {:.6}",
            TensorLoss::overall(losses),
            count(losses.len(), "tensor"),
            printable(&worst.tensor),
            worst.relative_error,
            worst.cosine,
        );
    }
    text
}

/// A note of the bytes that were meant for the GPU and decoded on the CPU, if there are any.
pub fn cpu_share(bytes: u64) -> String {
    if bytes == 0 { String::new() } else { format!("; {} of it was decoded on the CPU", size(bytes)) }
}
