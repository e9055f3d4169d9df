//! Zstandard frames, LZ4 blocks, LZ4 frames and layer blobs, in the kernels against the CPU.
//!
//! The input is a byte for its kind, a byte for the way to decode it, and the data. The kind's third bit keeps the
//! checksums and sizes as they are. With its fourth, Zstandard frames follow a 2-byte length and a dictionary.
#![no_main]

use std::sync::LazyLock;

use half::{bf16, f16};
use weightpack_cuda::blob::{self, Float};
use weightpack_cuda::standard::{Codec, Dictionary, Format, Input, Item, ItemError, StreamDecoder};
use weightpack_fuzz::gpu::{GPU, Guarded};
use weightpack_fuzz::{lz4, mend_blob, mend_zstd};
use weightpack_zstd::{DecompressOptions, Decompressor};

const LIMIT: usize = 80 << 10;

static CODEC: LazyLock<Codec> = LazyLock::new(|| Codec::new(&GPU).scratch_limit(Codec::MIN_SCRATCH_LIMIT));

type Decoded = Result<Vec<u8>, ItemError>;

fn on_device(codec: &Codec, format: Format, input: &[u8], room: usize, skew: usize) -> Decoded {
    let (input, out) = (Guarded::new(input, skew % 5), Guarded::blank(room, skew));
    let result =
        codec.decompress(format, &mut [Item::new(input.slice(), out.slice())], &GPU.default_stream());
    let bytes = out.read();
    result.unwrap()[0].map(|len| bytes[..len].to_vec())
}

/// Decodes two copies in one batch.
fn on_host(codec: &Codec, format: Format, input: &[u8], room: usize) -> Decoded {
    let mut outs = [vec![0; room], vec![0; room]];
    let mut items = outs.each_mut().map(|out| Item::new(input, &mut out[..]));
    let results = codec.decompress(format, &mut items, &GPU.default_stream()).unwrap();
    let [first, second] = [0, 1].map(|index| results[index].map(|len| outs[index][..len].to_vec()));
    assert!(first.as_ref().ok() == second.as_ref().ok(), "two copies differ");
    first
}

fn in_parts(codec: &Codec, format: Format, input: &[u8], parts: usize) -> Decoded {
    let (stream, mut content) = (GPU.default_stream(), Vec::new());
    let mut decoder = StreamDecoder::new(codec, format, input.len() as u64).unwrap().max_window(8 << 20);
    for part in input.chunks(input.len() / parts + 1).chain([&[][..]]) {
        decoder.push(part, &stream).unwrap();
        while let Some(part) = decoder.decode(&stream).unwrap()? {
            content.extend(part.to_vec().unwrap());
        }
    }
    Ok(content)
}

/// `expected` is the CPU's content, if it is valid and within the limit. A stream has no limit, so it is used only
/// if that is not why the CPU refused.
fn compare(
    codec: &Codec,
    format: Format,
    input: &[u8],
    expected: Option<Vec<u8>>,
    may_stream: bool,
    way: usize,
) {
    let room = expected.as_ref().map_or(LIMIT, Vec::len);
    let found = match way % 8 {
        4 => on_host(codec, format, input, room),
        5 if may_stream => match in_parts(codec, format, input, 1 + way / 32) {
            Err(ItemError::WindowTooLarge { .. }) => return,
            found => found,
        },
        6 if expected.is_some() && room > 0 => {
            let found = on_device(codec, format, input, room - 1, way / 8);
            return assert_eq!(found.err(), Some(ItemError::OutputTooLarge { limit: room - 1 }));
        }
        7 => {
            let input = Guarded::new(input, 0);
            let len = codec.decompressed_lens(format, &[Input::Device(input.slice())], &GPU.default_stream());
            return assert!(len.unwrap()[0] == Ok(room) || expected.is_none(), "the measured length differs");
        }
        _ => on_device(codec, format, input, room, way / 8),
    };
    assert!(
        found.as_ref().ok() == expected.as_ref(),
        "the GPU gives {:?}, and the CPU {:?}",
        found.map(|content| content.len()),
        expected.map(|content| content.len())
    );
}

fn zstd(mut data: &mut [u8], has_dictionary: bool, mend: bool, way: usize) -> Option<()> {
    let (mut codec, mut options) = (CODEC.clone(), DecompressOptions::new());
    if has_dictionary {
        let len = u16::from_le_bytes(data.split_off_mut(..2)?.try_into().unwrap());
        let bytes = data.split_off_mut(..len.into())?;
        let (on_gpu, on_cpu) = (Dictionary::new(bytes), weightpack_zstd::Dictionary::new(bytes));
        assert_eq!(on_gpu.as_ref().err(), on_cpu.as_ref().err());
        (codec, options) = (codec.dictionary(&on_gpu.ok()?).unwrap(), options.dictionary(on_cpu.ok()?));
    }
    let decode = |frames: &[u8]| Decompressor::with_options(options.clone()).decompress(frames, LIMIT);
    if mend {
        mend_zstd(data, decode);
    }
    let expected = decode(data);
    let may_stream = !matches!(expected, Err(weightpack_zstd::Error::OutputTooLarge { .. }));
    compare(&codec, Format::Zstd, data, expected.ok(), may_stream, way);
    Some(())
}

fn layer(data: &[u8], way: usize) {
    let (expected, stream) = (blob::decode(data, LIMIT).ok(), GPU.default_stream());
    let (input, room) =
        (Guarded::new(data, way % 5), expected.as_ref().map_or(LIMIT, |(_, values)| values.len()));
    if let Some((header, values)) =
        expected.as_ref().filter(|(header, _)| way % 2 == 1 && header.rows < 1 << 16)
    {
        let scales = Vec::from_iter((0..header.rows).map(|row| (row as f32 - 2.7) * way as f32 / 97.0));
        let (float, out) = ([Float::F16, Float::Bf16][way / 2 % 2], Guarded::blank(2 * room, way / 8 * 2));
        blob::decode_scaled_on_gpu(&CODEC, input.slice(), &scales, float, out.slice(), &stream).unwrap();
        let product =
            |(at, &value): (usize, &u8)| match f32::from(value as i8) * scales[at / header.cols as usize] {
                exact if float == Float::F16 => f16::from_f32(exact).to_le_bytes(),
                exact => bf16::from_f32(exact).to_le_bytes(),
            };
        return assert!(values.iter().enumerate().flat_map(product).eq(out.read()), "scaled values differ");
    }
    let out = Guarded::blank(room, way / 8);
    let found = blob::decode_on_gpu(&CODEC, input.slice(), out.slice(), &stream);
    let (error, bytes) = (found.clone().err(), out.read());
    let found = found.ok().map(|header| (header, bytes[..header.values()].to_vec()));
    assert!(found == expected, "the GPU, whose error is {error:?}, and the CPU differ");
}

libfuzzer_sys::fuzz_target!(init: { LazyLock::force(&GPU); }, |input: &[u8]| {
    let &[kind, way, ref data @ ..] = input else { return };
    let (mut data, mend, way) = (data.to_vec(), kind & 4 == 0, usize::from(way));
    match kind % 4 {
        0 => _ = zstd(&mut data, kind & 8 != 0, mend, way),
        1 => compare(&CODEC, Format::Lz4Block, &data, lz4_flex::block::decompress(&data, LIMIT).ok(), false, way),
        2 => {
            let (content, outcome) = lz4::read(&mut data, mend, LIMIT);
            let may_stream = outcome != Err(lz4::Refusal::OverLimit);
            compare(&CODEC, Format::Lz4Frame, &data, outcome.ok().map(|()| content), may_stream, way);
        }
        _ => {
            if mend {
                mend_blob(&mut data, LIMIT);
            }
            layer(&data, way);
        }
    }
});
