//! The tensor codec on one core, memory to memory. Prints a JSON line for each instruction set.

use std::time::{Duration, Instant};

use weightpack::HostBuffer;
use weightpack_rans::{Chunk, Encoder, Isa};

use crate::{CHUNK, Result, gb_per_s};

const RUNS: usize = 15;

pub fn run(data: &[u8]) -> Result<()> {
    for isa in Isa::available() {
        let mut encoder = Encoder::new(isa);
        let (mut packed, mut ends, mut out) =
            (Vec::with_capacity(data.len()), Vec::new(), HostBuffer::new(data.len())?);
        let (mut encode, mut decode) = (Duration::MAX, Duration::MAX);
        for _ in 0..RUNS {
            let started = Instant::now();
            packed.clear();
            ends.clear();
            for chunk in data.chunks(CHUNK) {
                packed.extend_from_slice(encoder.encode(chunk, 2).ok_or("the sample does not compress")?);
                ends.push(packed.len());
            }
            encode = encode.min(started.elapsed());

            let (started, mut start) = (Instant::now(), 0);
            for (&end, chunk) in ends.iter().zip(out.chunks_mut(CHUNK)) {
                Chunk::parse(&packed[start..end], chunk.len())?.decode(isa, chunk)?;
                start = end;
            }
            decode = decode.min(started.elapsed());
        }
        if *out != *data {
            return Err("the decoded bytes differ".into());
        }
        let (size, encode, decode) = (
            packed.len() as f64 / data.len() as f64,
            gb_per_s(data.len(), encode),
            gb_per_s(data.len(), decode),
        );
        println!(r#"{{"name": "{isa}", "size": {size:.5}, "encode": {encode:.3}, "decode": {decode:.3}}}"#);
    }
    Ok(())
}
