//! Blobs on the GPU. Each call queues its work on the stream that it is given, and waits for it.
#![allow(unsafe_code)]

use super::header::{SHORT_LEN, check_shape, short_header};
use super::{Error, Header};
use crate::module::Grid;
use crate::standard::{Codec, Format, Input, Item, ItemError, Output, compress_bound, receive_vec, send};
use crate::{DeviceSlice, Stream};

/// The threads of a block of the scale kernel, and the values that it does.
const THREADS: u32 = 256;
const TILE: usize = 4096;

/// What scaled values are written as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Float {
    /// IEEE half precision.
    F16,
    /// Brain floating point.
    Bf16,
}

/// Makes a blob with the short header from values in host or device memory.
pub fn encode_on_gpu<'a>(
    codec: &Codec,
    values: impl Into<Input<'a>>,
    rows: u32,
    cols: u32,
    stream: &Stream,
) -> Result<Vec<u8>, Error> {
    let values = values.into();
    check_shape(rows, cols, values.len())?;
    let mut blob = vec![0; SHORT_LEN + compress_bound(values.len())];
    let len = codec.compress(&mut [Item::new(values, &mut blob[SHORT_LEN..])], stream)?[0]
        .map_err(Error::GpuPayload)?;
    blob[..SHORT_LEN].copy_from_slice(&short_header(rows, cols, len)?);
    blob.truncate(SHORT_LEN + len);
    Ok(blob)
}

/// Decodes a blob to the start of `output`. Either may be in host or device memory.
pub fn decode_on_gpu<'a>(
    codec: &Codec,
    blob: impl Into<Input<'a>>,
    output: impl Into<Output<'a>>,
    stream: &Stream,
) -> Result<Header, Error> {
    let (blob, mut output) = (blob.into(), output.into());
    let header = read_header(blob, stream)?;
    check_room(header.values(), output.len())?;
    decode_payload(codec, blob, &header, output.slice(0..header.values()), stream)?;
    Ok(header)
}

/// Decodes a blob, and writes each value times its row's scale to the start of `output`.
///
/// A product is taken in f32 and rounded once, to the nearest even. For scales that are f16 numbers, that
/// equals a multiplication in f16.
pub fn decode_scaled_on_gpu<'a>(
    codec: &Codec,
    blob: impl Into<Input<'a>>,
    scales: &[f32],
    float: Float,
    output: DeviceSlice<'_>,
    stream: &Stream,
) -> Result<Header, Error> {
    let blob = blob.into();
    let header = read_header(blob, stream)?;
    let count = header.values();
    check_room(2 * count, output.len())?;
    if scales.len() != header.rows as usize {
        return Err(Error::WrongLength { what: "scales", needed: header.rows as usize, given: scales.len() });
    }
    if !output.address().is_multiple_of(2) {
        return Err(Error::Misaligned);
    }
    // The values are decoded into the output's upper half. Each launch widens as many as fit below the rest.
    let values = output.slice(count..2 * count);
    decode_payload(codec, blob, &header, values.into(), stream)?;
    codec.with_scale_kernel(size_of_val(scales), stream, |kernel, room| {
        send(stream, scales, room)?;
        let mut first = 0;
        while first < count {
            let end = if count - first <= TILE { count } else { first + (count - first) / 2 };
            let grid = Grid { blocks: (end - first).div_ceil(TILE) as u32, threads: THREADS, shared: 0 };
            let (cols, is_bf16) = (header.cols.into(), (float == Float::Bf16).into());
            let arguments =
                [values.address(), first as u64, end as u64, cols, room.address(), is_bf16, output.address()];
            // SAFETY: there is a scale for each row, and the aligned output has two bytes for each value.
            unsafe { kernel.launch(stream, grid, arguments) }?;
            first = end;
        }
        Ok(())
    })?;
    Ok(header)
}

fn check_room(needed: usize, given: usize) -> Result<(), Error> {
    if given >= needed { Ok(()) } else { Err(Error::WrongLength { what: "bytes of output", needed, given }) }
}

fn read_header(blob: Input<'_>, stream: &Stream) -> Result<Header, Error> {
    match blob {
        Input::Host(bytes) => Header::parse(bytes, bytes.len() as u64),
        Input::Device(slice) => {
            stream.gpu().expect_same(slice.gpu())?;
            Header::parse(
                &receive_vec(stream, slice, slice.len().min(Header::MAX_START_LEN))?,
                slice.len() as u64,
            )
        }
    }
}

fn decode_payload(
    codec: &Codec,
    blob: Input<'_>,
    header: &Header,
    values: Output<'_>,
    stream: &Stream,
) -> Result<(), Error> {
    let item = Item::new(blob.slice(header.header_len..blob.len()), values);
    match codec.decompress(Format::Zstd, &mut [item], stream)?[0] {
        Ok(len) => header.check_content(len as u64),
        Err(ItemError::OutputTooLarge { limit: len }) => Err(Error::LongContent { stated: len }),
        Err(other) => Err(Error::GpuPayload(other)),
    }
}
