//! The progress of one frame: its limits, its declared size and its checksum.

use std::hash::Hasher;

use twox_hash::XxHash64;

use super::block::BlockDecoder;
use super::{DecompressOptions, Output, Stop};
use crate::Dictionary;
use crate::bits::little_endian;
use crate::copy::WIDE;
use crate::error::{Error, Result};
use crate::format::{BlockHeader, BlockKind, FrameHeader};

const WRONG_SIZE: Error = Error::Corrupt("the content is not the size that the frame declares");

#[derive(Clone)]
pub(super) struct FrameDecoder {
    pub header: FrameHeader,
    decoded: u64,
    /// The bytes decoded from earlier frames, and the cap on all frames together.
    earlier: u64,
    limit: u64,
    hasher: Option<XxHash64>,
}

impl FrameDecoder {
    pub fn start(
        header: FrameHeader,
        options: &DecompressOptions,
        blocks: &mut BlockDecoder,
        earlier: u64,
        limit: u64,
    ) -> Result<Self> {
        match (header.dictionary_id, options.dictionary.as_ref().map(Dictionary::id)) {
            (0, _) => {}
            (needed, None) => return Err(Error::MissingDictionary { needed }),
            (needed, Some(given)) if given != needed => return Err(Error::WrongDictionary { needed, given }),
            _ => {}
        }
        if let Some(limit) = options.max_window.filter(|&limit| header.window_size > limit) {
            return Err(Error::WindowTooLarge { window: header.window_size, limit });
        }
        if header.content_size.is_some_and(|size| size > limit - earlier) {
            return Err(Error::OutputTooLarge { limit });
        }
        blocks.start_frame(options.dictionary.as_ref());
        let hasher = (header.has_checksum && options.verify_checksums).then(|| XxHash64::with_seed(0));
        Ok(Self { header, decoded: 0, earlier, limit, hasher })
    }

    /// The bytes decoded from this frame and those before it.
    pub fn total(&self) -> u64 {
        self.earlier + self.decoded
    }

    /// The most that the next block may decode to.
    pub fn allowance(&self) -> usize {
        let left = self.header.content_size.unwrap_or(self.limit - self.earlier) - self.decoded;
        left.min(self.header.max_block_size() as u64) as usize
    }

    /// Decodes the block stored at `input[at..]`, which must all be there. `out` must have room for
    /// [`Self::allowance`]. Returns the new length of `out`.
    pub fn decode_block(
        &mut self,
        blocks: &mut BlockDecoder,
        dictionary: Option<&Dictionary>,
        block: BlockHeader,
        (input, at): (&[u8], usize),
        out: Output<'_>,
    ) -> Result<usize> {
        let (start, max_size) = (out.len, self.header.max_block_size());
        let end = start + self.allowance();
        let room = out.buffer.len().min(end + WIDE);
        let mut out = Output { buffer: &mut out.buffer[..room], ..out };
        let stored = at..at + block.stored_size();
        let result = match block.kind {
            BlockKind::Raw => out.append(&input[stored]),
            BlockKind::Run => out.claim(block.size).map(|run| run.fill(input[at])),
            BlockKind::Compressed => {
                blocks.decode(input, stored, max_size, dictionary.and_then(Dictionary::tables), &mut out)
            }
        };
        match result {
            Ok(()) if out.len <= end => {}
            Err(Stop::Invalid(error)) => return Err(error),
            _ if end - start == max_size => return Err(Error::Corrupt("a block decodes to too many bytes")),
            _ if self.header.content_size.is_some() => return Err(WRONG_SIZE),
            _ => return Err(Error::OutputTooLarge { limit: self.limit }),
        }
        self.decoded += (out.len - start) as u64;
        if let Some(hasher) = &mut self.hasher {
            hasher.write(&out.buffer[start..out.len]);
        }
        if block.last && self.header.content_size.is_some_and(|size| size != self.decoded) {
            return Err(WRONG_SIZE);
        }
        Ok(out.len)
    }

    /// The bytes after the last block.
    pub fn trailer_len(&self) -> usize {
        if self.header.has_checksum { 4 } else { 0 }
    }

    pub fn check_trailer(&self, trailer: &[u8]) -> Result<()> {
        let stored = little_endian(trailer) as u32;
        match self.hasher.as_ref().map(|hasher| hasher.finish() as u32) {
            Some(computed) if computed != stored => Err(Error::ChecksumMismatch { stored, computed }),
            _ => Ok(()),
        }
    }
}
