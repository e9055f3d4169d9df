//! LZ4 frames. lz4_flex decodes the blocks; its own frame reader takes a cut between blocks for the end.

use std::hash::Hasher;
use std::io::{self, BufRead, Read};
use std::ops::ControlFlow;

use twox_hash::XxHash32;

use super::is_skippable;
use crate::io::grow_to;
use crate::{Error, ErrorKind, Result};

pub(super) const MAGIC: u32 = 0x184d_2204;
pub(super) const LEGACY_MAGIC: u32 = 0x184c_2102;
const WINDOW: usize = 64 << 10;
const LEGACY_BLOCK: usize = 8 << 20;
const STORED: u32 = 1 << 31;

fn cut_short() -> Error {
    Error::new(ErrorKind::Truncated, "the LZ4 data is cut short")
}

fn check(holds: bool, fault: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::corrupt(format_args!("an LZ4 {fault}"))) }
}

fn bytes(input: &mut impl Read, len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(len);
    if input.take(len as u64).read_to_end(&mut bytes)? == len { Ok(bytes) } else { Err(cut_short()) }
}

fn word(input: &mut impl Read) -> Result<u32> {
    Ok(u32::from_le_bytes(bytes(input, 4)?.try_into().expect("four were read")))
}

pub(super) fn decode(
    input: &mut impl BufRead,
    take: &mut impl FnMut(&[u8]) -> Result<ControlFlow<()>>,
) -> Result<ControlFlow<()>> {
    // A legacy frame has no end: its blocks go on until something else starts.
    let mut is_legacy = false;
    // All the frames share one buffer, or a file of empty ones would spend megabytes on each.
    let mut buffer = Vec::new();
    while !input.fill_buf()?.is_empty() {
        match word(input)? {
            MAGIC => {
                is_legacy = false;
                if frame(input, &mut buffer, take)?.is_break() {
                    return Ok(ControlFlow::Break(()));
                }
            }
            LEGACY_MAGIC => is_legacy = true,
            magic if is_skippable(magic) => {
                is_legacy = false;
                let len = word(input)?.into();
                if io::copy(&mut input.take(len), &mut io::sink())? != len {
                    return Err(cut_short());
                }
            }
            len => {
                let is_block = is_legacy && len as usize <= LEGACY_BLOCK + LEGACY_BLOCK / 255 + 16;
                check(is_block, "frame is followed by something else")?;
                let block = bytes(input, len as usize)?;
                let out = grow_to(&mut buffer, LEGACY_BLOCK);
                let len = lz4_flex::block::decompress_into(&block, out).map_err(Error::corrupt)?;
                if take(&out[..len])?.is_break() {
                    return Ok(ControlFlow::Break(()));
                }
            }
        }
    }
    Ok(ControlFlow::Continue(()))
}

fn frame(
    input: &mut impl Read,
    buffer: &mut Vec<u8>,
    take: &mut impl FnMut(&[u8]) -> Result<ControlFlow<()>>,
) -> Result<ControlFlow<()>> {
    let mut descriptor = bytes(input, 2)?;
    let flags = descriptor[0];
    let size_code = descriptor[1];
    let [independent, block_checksums, sized, content_checksum, dictionary] =
        [5, 4, 3, 2, 0].map(|bit| flags >> bit & 1 == 1);
    descriptor.extend(bytes(input, 8 * usize::from(sized) + 4 * usize::from(dictionary))?);
    let is_valid = flags & 0xc2 == 0x40 && size_code & 0xcf == 0x40;
    check(
        is_valid && bytes(input, 1)? == [(XxHash32::oneshot(0, &descriptor) >> 8) as u8],
        "frame's header is invalid",
    )?;
    if dictionary {
        return Err(Error::new(ErrorKind::WrongFormat, "the LZ4 frame needs a dictionary"));
    }

    let out = grow_to(buffer, 1 << (8 + 2 * (size_code >> 4)));
    let mut history = Vec::new();
    let mut hasher = XxHash32::with_seed(0);
    let mut total = 0u64;
    while let header @ 1.. = word(input)? {
        let len = (header & !STORED) as usize;
        check(len <= out.len(), "block is too long")?;
        let block = bytes(input, len)?;
        check(!block_checksums || word(input)? == XxHash32::oneshot(0, &block), "block fails its checksum")?;
        let content = if header & STORED != 0 {
            &block[..]
        } else {
            let len =
                lz4_flex::block::decompress_into_with_dict(&block, out, &history).map_err(Error::corrupt)?;
            &out[..len]
        };
        if take(content)?.is_break() {
            return Ok(ControlFlow::Break(()));
        }
        if content_checksum {
            hasher.write(content);
        }
        total += content.len() as u64;
        if !independent {
            history.extend_from_slice(&content[content.len().saturating_sub(WINDOW)..]);
            history.drain(..history.len().saturating_sub(WINDOW));
        }
    }
    check(!sized || descriptor[2..10] == total.to_le_bytes(), "frame does not have its stated size")?;
    check(!content_checksum || word(input)? == hasher.finish_32(), "frame fails its checksum")?;
    Ok(ControlFlow::Continue(()))
}
