//! Times the GPU Zstandard and LZ4 codecs beside nvCOMP, with inputs and outputs in device memory.

mod cases;
mod inputs;

use std::io::Write;
use std::path::Path;

use cases::{Bench, Figures, seconds};
use lz4_flex::frame::{BlockMode, BlockSize, FrameEncoder, FrameInfo};
use weightpack::cuda::Gpu;
use weightpack::cuda::standard::{Codec, Format};

use crate::Result;
use crate::kernels::to_int8;
use crate::nvcomp::Nvcomp;

const MIB: usize = 1 << 20;
const BATCH: usize = 1 << 30;

fn report(name: &str, len: usize, (ours, theirs): (Figures, Option<Figures>)) {
    let columns = |figures: &Figures| {
        let (rate, size) = (len as f64 / figures.seconds / 1e9, 100.0 * figures.stored as f64 / len as f64);
        format!("{rate:7.2} {size:7.3}% {:8.1}", figures.scratch as f64 / MIB as f64)
    };
    let peer =
        theirs.map(|theirs| format!(" | {} | {:6.2}x", columns(&theirs), theirs.seconds / ours.seconds));
    println!("{name:38} {}{}", columns(&ours), peer.unwrap_or_default());
}

fn repeated(sample: &[u8], len: usize) -> Vec<u8> {
    let mut content = sample.repeat(len.div_ceil(sample.len()));
    content.truncate(len);
    content
}

/// One libzstd frame. Its window is shorter than the sample, so the repeats do not match each other.
fn long_frame(content: &[u8], level: i32, checksum: bool) -> Result<Vec<u8>> {
    let mut compressor = zstd::bulk::Compressor::new(level)?;
    compressor.include_checksum(checksum)?;
    Ok(compressor.compress(content)?)
}

fn batches(
    bench: &Bench,
    kind: &str,
    sample: &[u8],
    wanted: &impl Fn(String) -> Option<String>,
) -> Result<()> {
    for chunk in [64 << 10, MIB] {
        if let Some(name) = wanted(format!("zstd {} KiB frames, {kind}", chunk >> 10)) {
            let frames = sample
                .chunks(chunk)
                .map(|chunk| zstd::bulk::compress(chunk, 3))
                .collect::<std::io::Result<Vec<_>>>()?;
            report(&name, BATCH, bench.decode(Format::Zstd, &frames, sample, BATCH)?);
        }
    }
    if let Some(name) = wanted(format!("LZ4 64 KiB blocks, {kind}")).filter(|_| kind != "int8") {
        let blocks = Vec::from_iter(sample.chunks(64 << 10).map(lz4_flex::block::compress));
        report(&name, BATCH, bench.decode(Format::Lz4Block, &blocks, sample, BATCH)?);
    }
    if let Some(name) = wanted(format!("encode 64 KiB frames, {kind}")) {
        report(&name, BATCH, bench.encode(sample, 64 << 10, BATCH)?);
    }
    Ok(())
}

fn single(bench: &Bench, name: &str, content: &[u8], level: i32, checksum: bool) -> Result<()> {
    let frames = [long_frame(content, level, checksum)?];
    let (ours, theirs) = bench.decode(Format::Zstd, &frames, content, content.len())?;
    let mut output = vec![0; content.len()];
    let cpu = seconds(|| Ok(zstd::bulk::decompress_to_buffer(&frames[0], &mut output).map(drop)?))?;
    let ratio = cpu / ours.seconds;
    report(name, content.len(), (ours, theirs));
    report("  from host memory", content.len(), (bench.decode_from_host(&frames[0], content)?, None));
    println!("{:38} {:7.2} {:>54.2}x", "  libzstd on one core", content.len() as f64 / cpu / 1e9, ratio);
    Ok(())
}

/// Runs the cases whose names have one of `parts` in them, or all if there are none.
pub fn run(sample: Vec<u8>, folder: &Path, nvcomp: Option<&str>, parts: &[&str]) -> Result<()> {
    let (gpu, nvcomp) = (Gpu::open(0)?, nvcomp.map(Nvcomp::open).transpose()?);
    let bench = Bench { codec: Codec::new(&gpu), nvcomp, stream: gpu.new_stream()? };
    let wanted =
        |name: String| (parts.is_empty() || parts.iter().any(|part| name.contains(part))).then_some(name);

    let bf16 = inputs::whole_mib(sample, "bf16 weights")?;
    let (int8, text) = (inputs::whole_mib(to_int8(&bf16), "int8 weights")?, inputs::text(folder)?);
    println!(
        "{}, libzstd {}; GB/s of content, size, MiB of scratch",
        gpu.info().name,
        zstd::zstd_safe::version_string()
    );
    println!("{:38} {:>25} | {:>25} |", "", "weightpack", "nvCOMP");
    for (kind, sample) in [("bf16", &bf16), ("int8", &int8), ("text", &text)] {
        batches(&bench, kind, sample, &wanted)?;
    }
    let singles = [
        ("one 256 MiB frame, bf16", &bf16, 256, 3, false),
        ("one 256 MiB frame, checksum", &bf16, 256, 3, true),
        ("one 16 MiB layer at level 9, int8", &int8, 16, 9, false),
        ("one 16 MiB frame at level 9, bf16", &bf16, 16, 9, false),
        ("one 16 MiB frame, text", &text, 16, 3, false),
    ];
    for (name, sample, mib, level, checksum) in singles {
        if let Some(name) = wanted(name.into()) {
            single(&bench, &name, &repeated(sample, mib * MIB), level, checksum)?;
        }
    }
    if let Some(name) = wanted("one 64 MiB linked LZ4 frame, text".into()) {
        let content = repeated(&text, 64 * MIB);
        let info = FrameInfo::new().block_mode(BlockMode::Linked).block_size(BlockSize::Max64KB);
        let mut encoder = FrameEncoder::with_frame_info(info, Vec::new());
        encoder.write_all(&content)?;
        let frame = encoder.finish()?;
        report(&name, content.len(), bench.decode(Format::Lz4Frame, &[frame], &content, content.len())?);
    }
    Ok(())
}
