//! Zstandard frames: the one around a V3 stream, and those inside HCTN and HTNS.

use weightpack_zstd::Error as ZstdError;
use weightpack_zstd::format::{BlockHeader, Frame, MAGIC, MAX_BLOCK_SIZE};

use super::ReadOptions;
use super::envelope::Head;
use super::v3_header::{Header, starts_stream};
use crate::Error;
use crate::error::{Result, ensure, error, zeroed};

/// The most that a stored byte can decode to: a run block of four bytes stands for a whole block.
pub(super) const MAX_EXPANSION: usize = MAX_BLOCK_SIZE / 4;

/// Decodes the frame around a V3 stream, and stops where the stream's own header says it must end.
pub(super) fn unwrap(frame: &[u8], options: &ReadOptions, mut buffer: Vec<u8>) -> Result<Vec<u8>> {
    let start = head(frame)?;
    ensure!(starts_stream(&start), NotHct, "this Zstandard frame does not hold an HCT stream");
    let head = Head::parse(&start)?;
    let limit = Header::parse(&head, options)?.max_stream_len(&head);
    // With some slack, a slightly long stream gets as far as the error that names its fault.
    let limit = limit.saturating_add(MAX_BLOCK_SIZE);
    if buffer.capacity() < limit {
        drop(buffer);
        // A frame this large bears out its header, so the memory can be taken at once.
        if limit / 4 > frame.len() + MAX_BLOCK_SIZE {
            return weightpack_zstd::decompress(frame, limit).map_err(convert);
        }
        buffer = zeroed(limit)?;
    }
    buffer.resize(limit, 0);
    let len = weightpack_zstd::decompress_into(frame, &mut buffer).map_err(convert)?;
    buffer.truncate(len);
    Ok(buffer)
}

/// The first [`Head::LEN`] bytes of the content or more, or all that there is, without decoding the rest.
///
/// The first blocks are decoded as a frame of their own, with no size or checksum to satisfy.
pub(super) fn head(frame: &[u8]) -> Result<Vec<u8>> {
    const NO_SIZE_8_MIB_WINDOW: [u8; 2] = [0, 0x68];
    let Frame::Data(header) = Frame::parse(frame).map_err(convert)? else {
        return Err(convert(ZstdError::UnknownMagic));
    };
    let mut short = [&MAGIC[..], &NO_SIZE_8_MIB_WINDOW].concat();
    let mut rest = &frame[header.header_len..];
    let mut content = Vec::new();
    for _ in 0..Head::LEN {
        let block = BlockHeader::parse(rest, header.max_block_size()).map_err(convert)?;
        let split = rest.split_at_checked(BlockHeader::LEN + block.stored_size());
        let (stored, after) = split.ok_or_else(|| convert(ZstdError::Truncated))?;
        let last_flag = short.len();
        short.extend_from_slice(stored);
        short[last_flag] |= 1;
        content = weightpack_zstd::decompress(&short, Head::LEN + MAX_BLOCK_SIZE).map_err(convert)?;
        if block.last || content.len() >= Head::LEN {
            break;
        }
        short[last_flag] &= !1;
        rest = after;
    }
    Ok(content)
}

/// Decodes a frame that must fill `output` exactly.
pub(super) fn decompress_exact(frame: &[u8], output: &mut [u8]) -> Result<()> {
    let len = weightpack_zstd::decompress_into(frame, output).map_err(convert)?;
    ensure!(len == output.len(), Corrupt, "it decodes to {len} bytes, not {}", output.len());
    Ok(())
}

fn convert(error: ZstdError) -> Error {
    match error {
        ZstdError::Truncated => error!(Truncated, "{error}"),
        ZstdError::ChecksumMismatch { .. } => error!(Checksum, "{error}"),
        ZstdError::WindowTooLarge { .. } => error!(TooLarge, "{error}"),
        ZstdError::OutputTooLarge { .. } => {
            error!(Corrupt, "the Zstandard data holds more than the header allows")
        }
        _ => error!(Corrupt, "{error}"),
    }
}
