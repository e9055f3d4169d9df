//! Decompression of input that is all in memory.

use std::fmt;

use super::block::BlockDecoder;
use super::frame::FrameDecoder;
use super::{DecompressOptions, Output};
use crate::Dictionary;
use crate::cpu::Cpu;
use crate::error::{Error, Result};
use crate::format::{BlockHeader, Frame};

/// Decodes all the frames of `input` to the start of `output`, and returns the size of their content.
///
/// Bytes of `output` past that size may be overwritten.
pub fn decompress_into(input: &[u8], output: &mut [u8]) -> Result<usize> {
    Decompressor::unreserved(DecompressOptions::new()).decompress_into(input, output)
}

/// Decodes all the frames of `input`, unless their content is over `max_size` bytes.
///
/// Memory grows with the content that has been decoded, not with the size that a header claims.
pub fn decompress(input: &[u8], max_size: usize) -> Result<Vec<u8>> {
    Decompressor::unreserved(DecompressOptions::new()).decompress(input, max_size)
}

/// A reusable context for decompression. It can be used again after an error.
pub struct Decompressor {
    options: DecompressOptions,
    blocks: BlockDecoder,
}

/// A buffer that may be able to grow.
trait Sink {
    /// The buffer, of at least `needed` bytes. It is not worth growing past `ceiling`.
    fn at_least(&mut self, needed: usize, ceiling: usize) -> &mut [u8];
}

impl Sink for [u8] {
    fn at_least(&mut self, _: usize, _: usize) -> &mut [u8] {
        self
    }
}

impl Sink for Vec<u8> {
    fn at_least(&mut self, needed: usize, ceiling: usize) -> &mut [u8] {
        if needed > self.capacity() {
            self.reserve_exact(needed.saturating_mul(2).min(ceiling) - self.len());
        }
        if needed > self.len() {
            self.resize(needed, 0);
        }
        self
    }
}

impl Decompressor {
    /// A context with the default options.
    pub fn new() -> Self {
        Self::with_options(DecompressOptions::new())
    }

    /// A context with the given options.
    pub fn with_options(options: DecompressOptions) -> Self {
        let mut context = Self::unreserved(options);
        context.blocks.reserve();
        context
    }

    fn unreserved(options: DecompressOptions) -> Self {
        Self { blocks: BlockDecoder::new(Cpu::select(options.portable)), options }
    }

    /// As [`decompress_into`]. It never allocates.
    pub fn decompress_into(&mut self, input: &[u8], output: &mut [u8]) -> Result<usize> {
        self.decode(input, output.len(), output)
    }

    /// As [`decompress`].
    pub fn decompress(&mut self, input: &[u8], max_size: usize) -> Result<Vec<u8>> {
        let mut output = Vec::new();
        let len = self.decode(input, max_size, &mut output)?;
        output.truncate(len);
        output.shrink_to_fit();
        Ok(output)
    }

    fn decode(&mut self, input: &[u8], limit: usize, sink: &mut (impl Sink + ?Sized)) -> Result<usize> {
        let limit = self.options.max_output.min(limit as u64);
        let dictionary = self.options.dictionary.as_ref();
        let older = dictionary.map_or(&[][..], Dictionary::content);
        let (mut at, mut total) = (0, 0);
        loop {
            match Frame::parse(&input[at..])? {
                Frame::Skippable { len } if len > (input.len() - at) as u64 => return Err(Error::Truncated),
                Frame::Skippable { len } => at += len as usize,
                Frame::Data(header) => {
                    let mut frame =
                        FrameDecoder::start(header, &self.options, &mut self.blocks, total as u64, limit)?;
                    // Many small frames must still grow the output geometrically.
                    let ceiling = header.content_size.filter(|_| total == 0).unwrap_or(limit) as usize;
                    at += header.header_len;
                    let mut len = 0;
                    loop {
                        let block = BlockHeader::parse(&input[at..], header.max_block_size())?;
                        at += BlockHeader::LEN;
                        if block.stored_size() > input.len() - at {
                            return Err(Error::Truncated);
                        }
                        let buffer = &mut sink.at_least(total + len + frame.allowance(), ceiling)[total..];
                        let out = Output { buffer, len, older };
                        len = frame.decode_block(&mut self.blocks, dictionary, block, (input, at), out)?;
                        at += block.stored_size();
                        if block.last {
                            break;
                        }
                    }
                    frame.check_trailer(input.get(at..at + frame.trailer_len()).ok_or(Error::Truncated)?)?;
                    at += frame.trailer_len();
                    total = frame.total() as usize;
                }
            }
            if at == input.len() {
                return Ok(total);
            }
        }
    }
}

impl Default for Decompressor {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Decompressor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Decompressor").field("options", &self.options).finish_non_exhaustive()
    }
}
