//! Compresses a 256 × 256 int8 layer on the GPU, decodes it to host and to device memory, and checks every bit.

use std::error::Error;

use weightpack_cuda::standard::Codec;
use weightpack_cuda::{Gpu, blob};

const SIDE: u32 = 256;

/// Bell-shaped values, as quantised weights are.
fn layer() -> Vec<u8> {
    let mut state = 1u64;
    let mut next = move || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 59) as i8
    };
    (0..SIDE * SIDE).map(|_| (next() + next() - next() - next()) as u8).collect()
}

fn run() -> Result<(), Box<dyn Error>> {
    let gpu = Gpu::open(0)?;
    let (codec, stream, values) = (Codec::new(&gpu), gpu.new_stream()?, layer());
    let packed = blob::encode_on_gpu(&codec, &values[..], SIDE, SIDE, &stream)?;
    println!("{}: {} bytes became a blob of {}", gpu.info().name, values.len(), packed.len());

    let mut on_host = vec![0; values.len()];
    blob::decode_on_gpu(&codec, &packed[..], &mut on_host[..], &stream)?;
    let on_device = gpu.allocate(values.len())?;
    blob::decode_on_gpu(&codec, &packed[..], on_device.slice(..), &stream)?;

    let (_, by_cpu) = blob::decode(&packed, values.len())?;
    for (way, decoded) in
        [("to host memory", on_host), ("to device memory", on_device.to_vec()?), ("by the CPU", by_cpu)]
    {
        if decoded != values {
            return Err(format!("decoded {way}, the layer differs").into());
        }
        println!("decoded {way}: every bit matches");
    }
    Ok(())
}

fn main() {
    if let Err(error) = run() {
        eprintln!("error: {error}");
        std::process::exit(1);
    }
}
