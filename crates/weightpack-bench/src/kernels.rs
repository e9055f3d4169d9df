//! The GPU kernels beside nvCOMP's ANS, from device memory to device memory, timed alike with events.

use std::time::Duration;

use weightpack::cuda::bundle::{Bundler, ChunkRun, Form, Run};
use weightpack::cuda::rans::Encoder;
use weightpack::cuda::{DeviceSlice, Event, Gpu, Home};
use weightpack_rans::Isa;

use crate::nvcomp::{AnsMode, Nvcomp};
use crate::{CHUNK, Result, compare, gb_per_s, median, tile};

const RUNS: usize = 15;
const SIZES: [usize; 2] = [1 << 30, 32 << 20];

pub struct Figures {
    pub stored: usize,
    pub encode: Duration,
    pub decode: Duration,
}

/// The median time of the work that `queue` puts on the default stream, after a run to warm up.
pub fn time(gpu: &Gpu, mut queue: impl FnMut() -> Result<()>) -> Result<Duration> {
    let stream = gpu.default_stream();
    time_between(|| Ok((stream.record()?, queue().and_then(|()| Ok(stream.record()?))?)))
}

fn time_between(mut events: impl FnMut() -> Result<(Event, Event)>) -> Result<Duration> {
    let mut once = || events().and_then(|(start, end)| Ok(end.since(&start)?));
    once()?;
    median(once, RUNS)
}

/// Checks a decoder's output, and spoils it for the next.
pub fn check(out: DeviceSlice<'_>, data: &[u8]) -> Result<()> {
    compare(out, data)?;
    Ok(out.gpu().default_stream().fill(out, 0xa5)?)
}

/// Times the decoding of these payloads, and returns their size in an archive.
fn decode(payloads: &[Vec<u8>], data: &[u8], out: DeviceSlice<'_>) -> Result<(usize, Duration)> {
    let gpu = out.gpu();
    let mut run = ChunkRun::default();
    for payload in payloads {
        run.push(Form::Coded, payload, CHUNK);
    }
    let stored = run.bytes.len().next_multiple_of(32);
    let bundle = Bundler::new(gpu)?.bundle(&[&[Run::Host(run)]], Home::Gpu, |len| gpu.allocate(len))?;
    let time = time(gpu, || Ok(bundle.decode(0, out, &gpu.default_stream())?))?;
    check(out, data)?;
    Ok((stored, time))
}

fn encode_on_gpu(source: DeviceSlice<'_>, width: usize) -> Result<(Vec<Vec<u8>>, Duration)> {
    let mut slot = Encoder::new(source.gpu())?.slot(source.len() / CHUNK, source.len())?;
    let chunks = || (0..source.len()).step_by(CHUNK).map(|start| (source.slice(start..start + CHUNK), width));
    let time = time_between(|| {
        let start = slot.stream().record()?;
        slot.submit(chunks())?;
        Ok((start, slot.stream().record()?))
    })?;
    let fetch = |payload: Option<weightpack::cuda::rans::Payload<'_>>| {
        Ok(payload.ok_or("a chunk was declined")?.bytes.to_vec()?)
    };
    Ok((slot.finish()?.into_iter().map(fetch).collect::<Result<_>>()?, time))
}

fn encode_on_cpu(data: &[u8], width: usize) -> Result<Vec<Vec<u8>>> {
    let encode = |share: &[u8]| {
        let mut encoder = weightpack_rans::Encoder::new(Isa::best());
        share.chunks(CHUNK).map(|chunk| encoder.encode(chunk, width).map(<[u8]>::to_vec)).collect::<Vec<_>>()
    };
    let payloads = std::thread::scope(|scope| {
        let threads: Vec<_> =
            data.chunks(256 * CHUNK).map(|share| scope.spawn(move || encode(share))).collect();
        threads
            .into_iter()
            .flat_map(|thread| thread.join().expect("encoding does not panic"))
            .collect::<Option<_>>()
    });
    Ok(payloads.ok_or("a chunk does not compress")?)
}

/// Scales each row of 512 weights so that its largest magnitude is `largest`, and rounds each weight to a byte.
fn quantise(bf16: &[u8], largest: f32, round: fn(f32) -> u8) -> Vec<u8> {
    let values: Vec<_> = bf16.as_chunks().0.iter().map(|&[a, b]| f32::from_le_bytes([0, 0, a, b])).collect();
    let mut bytes = Vec::with_capacity(values.len());
    for row in values.chunks(512) {
        let scale = largest / row.iter().fold(f32::MIN_POSITIVE, |most, value| most.max(value.abs()));
        bytes.extend(row.iter().map(|value| round(value * scale)));
    }
    bytes
}

pub fn to_int8(bf16: &[u8]) -> Vec<u8> {
    quantise(bf16, 127.0, |value| value.round() as i8 as u8)
}

/// FP8 e4m3, rounded to the nearest and in a tie to even.
fn to_fp8(bf16: &[u8]) -> Vec<u8> {
    quantise(bf16, 448.0, |value| {
        // At this scale an f32 has e4m3's exponent field, and its subnormals too.
        let bits = (value.abs() * 2f32.powi(-120)).to_bits();
        let magnitude = (bits + 0x7_ffff + (bits >> 20 & 1)) >> 20;
        u8::from(value.is_sign_negative()) << 7 | magnitude as u8
    })
}

/// Weights of one type, nvCOMP's modes for them, and the lengths to measure.
struct Case<'a> {
    name: &'a str,
    width: usize,
    sample: &'a [u8],
    modes: &'a [AnsMode],
    lens: &'a [usize],
}

pub fn run(sample: &[u8], nvcomp: Option<&str>) -> Result<()> {
    let (gpu, nvcomp) = (Gpu::open(0)?, nvcomp.map(Nvcomp::open).transpose()?);
    let (source, out) = (gpu.allocate(SIZES[0])?, gpu.allocate(SIZES[0])?);
    let copy = time(&gpu, || Ok(gpu.default_stream().copy(source.slice(..), out.slice(..))?))?;
    println!("{}: a device copy writes {:.0} GB/s", gpu.info().name, gb_per_s(SIZES[0], copy));
    println!(
        "{:<5} {:>5}  {:<28} {:>7} {:>12} {:>12}",
        "data", "MiB", "codec", "size", "encode GB/s", "decode GB/s"
    );
    let (int8, fp8, large) = (to_int8(sample), to_fp8(sample), &SIZES[..1]);
    let cases = [
        Case { name: "bf16", width: 2, sample, modes: &[AnsMode::Float16], lens: &SIZES },
        Case { name: "int8", width: 1, sample: &int8, modes: &[AnsMode::Bytes], lens: large },
        Case { name: "fp8", width: 1, sample: &fp8, modes: &[AnsMode::Bytes, AnsMode::Float8], lens: large },
    ];
    for Case { name, width, sample, modes, lens } in cases {
        let data = tile(sample, SIZES[0])?;
        source.slice(..).write(&data)?;
        let cpu_payloads = encode_on_cpu(&data, width)?;
        for &len in lens {
            let (data, source, out) = (&data[..len], source.slice(..len), out.slice(..len));
            let row = |codec: &str, stored: usize, encode: Option<Duration>, decode: Duration| {
                let encode = encode.map_or("-".into(), |time| format!("{:.0}", gb_per_s(len, time)));
                let (size, decode) = (100.0 * stored as f64 / len as f64, gb_per_s(len, decode));
                println!("{name:<5} {:>5}  {codec:<28} {size:>6.2}% {encode:>12} {decode:>12.0}", len >> 20);
            };
            let (stored, time) = decode(&cpu_payloads[..len / CHUNK], data, out)?;
            row("weightpack, CPU's payloads", stored, None, time);
            let (payloads, encode) = encode_on_gpu(source, width)?;
            let (stored, time) = decode(&payloads, data, out)?;
            row("weightpack", stored, Some(encode), time);
            let Some(nvcomp) = &nvcomp else { continue };
            for &mode in modes {
                for chunk in [64 << 10, 256 << 10, 1 << 20] {
                    let Figures { stored, encode, decode } = nvcomp.round_trip(source, out, chunk, mode)?;
                    check(out, data)?;
                    row(&format!("nvCOMP {mode:?}, {} KiB", chunk >> 10), stored, Some(encode), decode);
                }
            }
        }
    }
    Ok(())
}
