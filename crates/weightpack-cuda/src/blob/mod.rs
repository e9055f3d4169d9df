//! CodecLLM's layer blobs: a header, and one Zstandard frame of int8 values in row order.
//!
//! Values are passed as bytes. The functions without `gpu` in their name need no GPU and no driver.
//!
//! ```
//! use weightpack_cuda::blob;
//!
//! let packed = blob::encode(&[1, 2, 3, 4, 5, 6], 2, 3, 3)?;
//! let (header, values) = blob::decode(&packed, 1 << 30)?;
//! assert_eq!((header.rows, header.cols, values), (2, 3, vec![1, 2, 3, 4, 5, 6]));
//! # Ok::<(), blob::Error>(())
//! ```

mod error;
mod gpu;
mod header;

pub use error::Error;
pub use gpu::{Float, decode_on_gpu, decode_scaled_on_gpu, encode_on_gpu};
pub use header::{Header, is_blob};

/// Makes a blob with the short header, on the CPU, at a Zstandard level.
pub fn encode(values: &[u8], rows: u32, cols: u32, level: i32) -> Result<Vec<u8>, Error> {
    header::check_shape(rows, cols, values.len())?;
    let payload = weightpack_zstd::compress(values, level);
    Ok([header::short_header(rows, cols, payload.len())?, payload].concat())
}

/// Decodes a blob on the CPU, unless it has over `max_size` values.
pub fn decode(blob: &[u8], max_size: usize) -> Result<(Header, Vec<u8>), Error> {
    let header = Header::parse(blob, blob.len() as u64)?;
    if header.values() > max_size {
        return Err(Error::OutputTooLarge { stated: header.values(), limit: max_size });
    }
    let values = weightpack_zstd::decompress(&blob[header.header_len..], header.values()).map_err(
        |error| match error {
            weightpack_zstd::Error::OutputTooLarge { .. } => Error::LongContent { stated: header.values() },
            other => Error::Payload(other),
        },
    )?;
    header.check_content(values.len() as u64)?;
    Ok((header, values))
}
