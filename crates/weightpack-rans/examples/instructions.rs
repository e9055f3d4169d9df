//! Encodes and decodes one chunk with each instruction set, for `benchmarks/neon.py` to count the instructions.
//!
//!     instructions FILE WIDTH

use std::error::Error;
use std::hint::black_box;

use weightpack_rans::{Chunk, Encoder, Isa};

/// Shows in an emulator's trace where the counted work starts and ends.
#[inline(never)]
fn trace_mark() {
    black_box("mark");
}

fn main() -> Result<(), Box<dyn Error>> {
    let [_, file, width] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: instructions FILE WIDTH".into());
    };
    let (data, width) = (std::fs::read(file)?, width.parse()?);
    for isa in Isa::available() {
        let mut encoder = Encoder::new(isa);
        // The first chunk also allocates the encoder's buffers.
        let payload = encoder.encode(&data, width).ok_or("the data does not compress")?.to_vec();
        let mut decoded = vec![0; data.len()];

        trace_mark();
        black_box(encoder.encode(&data, width));
        trace_mark();
        println!("{isa} encode");

        trace_mark();
        Chunk::parse(&payload, data.len())?.decode(isa, &mut decoded)?;
        trace_mark();
        println!("{isa} decode");

        if decoded != data {
            return Err("the decoded bytes differ".into());
        }
    }
    Ok(())
}
