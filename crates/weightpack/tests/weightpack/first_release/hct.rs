//! hct.md.

use weightpack_cuda::dct::{self, Method};
use weightpack_cuda::hct::{Decoder, Dtype, Input, Stats};
use weightpack_cuda::{DeviceSlice, Gpu, Stream};
use weightpack_dct::hct::{self, ReadOptions, Spectrum, Tensor, WriteOptions};
use weightpack_dct::{ErrorKind, conformance};

use super::Outcome;

fn the_commands_as_functions() -> Outcome {
    let (reading, options) = (weightpack::hct::ReadOptions::new(), weightpack::Options::new());
    let (_, _losses): (weightpack::Report, _) = weightpack::hct::compress("a", "a.hct", 0.3, &options)?;
    let _: weightpack::Report = weightpack::hct::decompress("a.hct", "b", &reading, &options)?;
    let _: weightpack::Report = weightpack::hct::verify("a.hct", &reading, &options)?;
    let _: Vec<_> = weightpack::hct::inspect("a.hct", &reading, &options)?;
    Ok(())
}

fn the_transform_on_the_cpu() -> Result<(), weightpack_dct::Error> {
    let (dct, mut data) = (weightpack_dct::Dct::<f32>::new(4, 4)?, [2.0; 16]);
    dct.forward(&mut data)?;
    weightpack_dct::Dct::<f64>::new(1, 4)?.forward(&mut [2.0; 4])?;
    dct.inverse(&mut data)
}

fn the_transform_on_the_gpu(
    from: DeviceSlice,
    to: DeviceSlice,
    on_host: &mut [f32],
    stream: &Stream,
) -> Result<(), dct::Error> {
    let transform = dct::Dct::<f32>::new(stream.gpu(), 576, 576)?;
    transform.forward(from, to, stream)?;
    transform.inverse(to, from, stream)?;
    transform.forward_host(on_host)?;
    transform.inverse_host(on_host)
}

fn choosing_a_method(gpu: &Gpu) -> Outcome {
    let options = dct::Options::new().fft_threshold(64).direct(false).specialise(true);
    let methods: Vec<Method> = dct::Dct::<f64>::with_options(gpu, 576, 576, &options)?.methods();
    let _ = methods == [Method::Shared, Method::Direct, Method::Fft, Method::SpecialisedFft, Method::LongFft];
    let stats = dct::cache_stats();
    let _: [usize; 3] = [stats.compiled, stats.from_disk, stats.from_memory];
    Ok(())
}

fn reading(bytes: &[u8]) -> Result<Vec<f32>, weightpack_dct::Error> {
    let _: bool = hct::is_hct(bytes);
    for entry in hct::entries(bytes, bytes.len())?.unwrap_or_default() {
        println!("{}: {:?}", entry.name, entry.shape);
    }
    let tensor: Tensor<'_> = hct::parse(bytes, &ReadOptions::new().shape(&[2, 3]).first_fragments(1))?;
    if let Some(spectrum) = tensor.spectrum() {
        let _: (usize, usize, &[u8]) = (spectrum.rows(), spectrum.cols(), spectrum.bitmap());
        let _: Vec<&[u8]> = spectrum.values().collect();
    }
    hct::parse(bytes, &ReadOptions::new().max_values(1 << 28))?.decode()
}

fn refusals(on_cpu: &weightpack_dct::Error, on_gpu: &dct::Error) -> bool {
    matches!(
        on_cpu.kind(),
        ErrorKind::Truncated
            | ErrorKind::Checksum
            | ErrorKind::Corrupt
            | ErrorKind::MissingShape
            | ErrorKind::WrongShape
            | ErrorKind::Unsupported
            | ErrorKind::TooLarge
    ) || matches!(on_gpu, dct::Error::InvalidArgument(_))
}

fn batches(gpu: &Gpu, bytes: &[u8], memory: DeviceSlice<'_>) -> Result<(), weightpack_cuda::hct::Error> {
    let mut decoder = Decoder::new(gpu, 0)?;
    let (tensors, stats) = decoder.decode(&[Input::new(bytes), Input::new(bytes)], Dtype::Bf16)?;
    println!("{:?} at {:#x}: {stats}", tensors[0].shape, tensors[0].data.address());
    let (tensors, _) = decoder.decode_to_host(&[Input::new(bytes)], Dtype::F16)?;
    let _: &[u8] = &tensors[0].data;
    let stats: Stats = decoder.decode_into(&[Input::new(bytes)], Dtype::F32, &[memory])?;
    let _: [usize; 2] = [stats.tensors, stats.unwrapped_on_gpu];
    let _: [u64; 3] = [stats.bytes_in, stats.bytes_out, stats.bytes_decoded_on_cpu];
    let _: [f64; 3] = [stats.ratio(), stats.rate(), stats.elapsed.as_secs_f64()];
    decoder.trim();
    Ok(())
}

fn writing(gpu: &Gpu, ramp: &[f32]) -> Outcome {
    let encoded = hct::encode(ramp, &[48, 64], &WriteOptions::new(0.7))?;
    let _: (f64, f64, Vec<u8>) = (encoded.relative_error, encoded.cosine, encoded.bytes);
    weightpack_cuda::hct::encode(gpu, ramp, &[48, 64], &WriteOptions::new(0.7).fragments(1).zstd(false))?;
    Ok(())
}

fn conforming() -> Result<bool, weightpack_dct::Error> {
    let outcomes = conformance::run(|spectrum: &Spectrum<'_>| spectrum.decode())?;
    Ok(outcomes.iter().all(|outcome| outcome.passed))
}
