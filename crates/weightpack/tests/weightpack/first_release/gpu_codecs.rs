//! gpu-codecs.md.

use weightpack_cuda::standard::{
    Codec, Dictionary, Format, Input, Item, ItemError, StreamDecoder, compress_bound,
};
use weightpack_cuda::{DeviceSlice, Gpu, Stream, blob};

use super::{Outcome, is_shared_between_threads};

fn the_example(
    (frame, tensor): (&[u8], DeviceSlice),
    (resident, bytes): (DeviceSlice, &mut [u8]),
    stream: &Stream,
) -> Result<(), Box<dyn std::error::Error>> {
    let mut items = [Item::new(frame, tensor), Item::new(resident, bytes)];
    for result in Codec::new(stream.gpu()).decompress(Format::Zstd, &mut items, stream)? {
        println!("{} bytes", result?);
    }
    Ok(())
}

fn batches(bytes: &[u8]) -> Outcome {
    is_shared_between_threads::<Codec>();
    let gpu: weightpack::cuda::Gpu = Gpu::open(0)?;
    let stream = gpu.new_stream()?;
    let codec = Codec::new(&gpu)
        .verify_checksums(false)
        .scratch_limit(4 << 20)
        .dictionary(&Dictionary::new(bytes)?)?;
    let _: Vec<Result<usize, ItemError>> =
        codec.decompressed_lens(Format::Lz4Frame, &[Input::from(bytes)], &stream)?;
    let frame = gpu.allocate(compress_bound(bytes.len()))?;
    let _: Vec<Result<usize, ItemError>> =
        codec.compress(&mut [Item::new(bytes, frame.slice(..))], &stream)?;
    let _: (usize, Format) = (codec.scratch_len(), Format::Lz4Block);
    codec.release_scratch();
    Ok(())
}

fn streams(codec: &Codec, bytes: &[u8], stream: &Stream) -> Outcome {
    let mut decoder = StreamDecoder::new(codec, Format::Zstd, bytes.len() as u64)?.max_window(2 << 30);
    decoder.push(bytes, stream)?;
    let _: Option<DeviceSlice<'_>> = decoder.decode(stream)??;
    Ok(())
}

fn layer_blobs(codec: &Codec, values: &mut [u8], memory: DeviceSlice<'_>, stream: &Stream) -> Outcome {
    let _: Vec<u8> = blob::encode(values, 2, 3, 9)?;
    let bytes: Vec<u8> = blob::encode_on_gpu(codec, &*values, 2, 3, stream)?;
    let (header, _): (blob::Header, Vec<u8>) = blob::decode(&bytes, 6)?;
    let _: [u32; 2] = [header.rows, header.cols];
    blob::decode_on_gpu(codec, &bytes[..], values, stream)?;
    blob::decode_on_gpu(codec, &bytes[..], memory, stream)?;
    for float in [blob::Float::F16, blob::Float::Bf16] {
        blob::decode_scaled_on_gpu(codec, &bytes[..], &[1.0, 2.0], float, memory, stream)?;
    }
    Ok(())
}

fn limits(item: ItemError, blob: blob::Error) -> bool {
    matches!(
        item,
        ItemError::OutputTooLarge { .. } | ItemError::ScratchLimit { .. } | ItemError::WindowTooLarge { .. }
    ) || matches!(
        blob,
        blob::Error::WrongLength { .. } | blob::Error::OutputTooLarge { .. } | blob::Error::TooLarge
    )
}
