//! The tensor codec on one core, memory to memory. Prints a JSON line for each instruction set, and for whole
//! archives.

use std::io::Cursor;
use std::time::{Duration, Instant};

use weightpack::{Checkpoint, Contents, Dtype, HostBuffer, Options, TensorData};
use weightpack_rans::filter::{FilterEncoder, Filtered, Grid, Number};
use weightpack_rans::{Chunk, Encoder, Isa};

use crate::{CHUNK, Result, gb_per_s};

const RUNS: usize = 15;

/// The row length of most of the sample's matrices.
const COLUMNS: usize = 576;

pub fn run(data: &[u8]) -> Result<()> {
    for isa in Isa::available() {
        let mut encoder = Encoder::new(isa);
        let encode = |chunk: &[u8], _, out: &mut Vec<u8>| {
            out.extend_from_slice(encoder.encode(chunk, 2).unwrap_or_default())
        };
        codec(isa.name(), data, CHUNK, encode, |payload, out| {
            Chunk::parse(payload, out.len())?.decode(isa, out)
        })?;
    }
    let (isa, mut encoder) = (Isa::best(), FilterEncoder::new(Isa::best()));
    let encode = |chunk: &[u8], start: usize, out: &mut Vec<u8>| {
        let grid =
            Grid::new(Number::BF16, COLUMNS as u64, start as u64 / 2..(start + chunk.len()) as u64 / 2);
        out.extend_from_slice(encoder.offsets(chunk, grid));
    };
    let decode = |payload: &[u8], out: &mut [u8]| Filtered::parse(payload, out.len())?.decode(isa, &[], out);
    codec(&format!("{isa}, best"), data, 1 << 20, encode, decode)?;
    whole("whole archive", data, Options::new())?;
    whole("whole archive, best", data, Options::new().best(true))
}

/// `encode` gets a chunk and its start, and appends its payload.
fn codec(
    name: &str,
    data: &[u8],
    chunk_len: usize,
    mut encode: impl FnMut(&[u8], usize, &mut Vec<u8>),
    decode: impl Fn(&[u8], &mut [u8]) -> std::result::Result<(), weightpack_rans::Error>,
) -> Result<()> {
    let (mut packed, mut ends, mut out) =
        (Vec::with_capacity(data.len()), Vec::new(), HostBuffer::new(data.len())?);
    let (mut encoding, mut decoding) = (Duration::MAX, Duration::MAX);
    for _ in 0..RUNS {
        let started = Instant::now();
        packed.clear();
        ends.clear();
        for (index, chunk) in data.chunks(chunk_len).enumerate() {
            encode(chunk, index * chunk_len, &mut packed);
            ends.push(packed.len());
        }
        encoding = encoding.min(started.elapsed());

        let (started, mut start) = (Instant::now(), 0);
        for (&end, chunk) in ends.iter().zip(out.chunks_mut(chunk_len)) {
            decode(&packed[start..end], chunk)?;
            start = end;
        }
        decoding = decoding.min(started.elapsed());
    }
    if *out != *data {
        return Err("the decoded bytes differ".into());
    }
    print(name, data.len(), packed.len(), encoding, decoding);
    Ok(())
}

fn print(name: &str, len: usize, stored: usize, encode: Duration, decode: Duration) {
    let (size, encode, decode) = (stored as f64 / len as f64, gb_per_s(len, encode), gb_per_s(len, decode));
    println!(r#"{{"name": "{name}", "size": {size:.5}, "encode": {encode:.3}, "decode": {decode:.3}}}"#);
}

/// With checksums, and with each payload decoded again before it is written.
fn whole(name: &str, data: &[u8], options: Options) -> Result<()> {
    let (rows, options) = (data.len() / 2 / COLUMNS, options.threads(1));
    let (shape, data) = ([rows as u64, COLUMNS as u64], &data[..2 * rows * COLUMNS]);
    let contents = Contents::new(name, [TensorData::on_host("w", Dtype::Bf16, &shape, data)], None)?;
    let (mut packed, mut out) = (Vec::new(), HostBuffer::new(data.len())?);
    let (mut encode, mut decode) = (Duration::MAX, Duration::MAX);
    for _ in 0..RUNS {
        let started = Instant::now();
        contents.write_packed(Cursor::new(&mut packed), &options)?;
        encode = encode.min(started.elapsed());
    }
    let (stored, checkpoint) = (packed.len(), Checkpoint::from_source(name, packed)?);
    for _ in 0..RUNS {
        decode = decode.min(weightpack::load_into([(checkpoint.tensor("w")?, &mut *out)], &options)?.elapsed);
    }
    if *out != *data {
        return Err("the decoded bytes differ".into());
    }
    print(name, data.len(), stored, encode, decode);
    Ok(())
}
