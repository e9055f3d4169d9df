//! Walking frames by their headers, without decoding them.

use std::io::{self, BufReader, Read};

use weightpack_zstd::format::{BlockHeader, Frame, FrameHeader};
use weightpack_zstd::{DecompressOptions, DecompressReader, Error};

/// The starts of gzip, xz, LZMA and LZ4 files. zstd(1) decodes those, so to copy one would give a script wrong data.
const OTHER_FORMATS: [&[u8]; 4] = [b"\x1f\x8b", b"\xfd7zXZ", b"\x5d\0", b"\x04\x22\x4d\x18"];
const CHECKSUM_LEN: usize = 4;
const SKIPPABLE_HEADER_LEN: u64 = 8;

/// What the walker has just read.
pub enum Part {
    FrameHeader(FrameHeader),
    /// A skippable frame's header, and how many bytes follow it.
    Skippable(u64),
    /// A block's header, and how many bytes follow it.
    Block(u64),
    Checksum(u32),
    /// Bytes that start no frame.
    NotAFrame,
    End,
}

#[derive(Clone, Copy, Default)]
enum Expected {
    #[default]
    Frame,
    Block(FrameHeader),
    Checksum,
}

#[derive(Default)]
pub struct Walker {
    expected: Expected,
    /// The bytes of the last part.
    bytes: Vec<u8>,
}

impl Walker {
    /// Reads the next part. The caller must first pass the bytes that follow the last one.
    pub fn next(&mut self, input: &mut impl Read) -> io::Result<Part> {
        self.bytes.clear();
        match self.expected {
            Expected::Frame => self.frame(input),
            Expected::Block(frame) => {
                self.read(input, BlockHeader::LEN)?;
                let block = BlockHeader::parse(&self.bytes, frame.max_block_size())?;
                if block.last {
                    self.expected = if frame.has_checksum { Expected::Checksum } else { Expected::Frame };
                }
                Ok(Part::Block(block.stored_size() as u64))
            }
            Expected::Checksum => {
                self.read(input, CHECKSUM_LEN)?;
                let bytes = self.bytes[..].try_into().map_err(|_| Error::Truncated)?;
                self.expected = Expected::Frame;
                Ok(Part::Checksum(u32::from_le_bytes(bytes)))
            }
        }
    }

    fn frame(&mut self, input: &mut impl Read) -> io::Result<Part> {
        // A header's length shows only as it is read.
        while self.read(input, 1)? == 1 {
            match Frame::parse(&self.bytes) {
                Ok(Frame::Data(header)) => {
                    self.expected = Expected::Block(header);
                    return Ok(Part::FrameHeader(header));
                }
                Ok(Frame::Skippable { len }) => return Ok(Part::Skippable(len - SKIPPABLE_HEADER_LEN)),
                Err(Error::Truncated) => {}
                Err(Error::UnknownMagic) => return Ok(Part::NotAFrame),
                Err(error) => return Err(error.into()),
            }
        }
        match self.bytes.len() {
            0 => Ok(Part::End),
            // That is too short for a magic number.
            1..4 => Ok(Part::NotAFrame),
            _ => Err(Error::Truncated.into()),
        }
    }

    fn read(&mut self, input: &mut impl Read, len: usize) -> io::Result<usize> {
        input.take(len as u64).read_to_end(&mut self.bytes)
    }
}

/// Reads the frames at the start of an input, and ends where they do.
struct LeadingFrames<R> {
    input: BufReader<R>,
    walker: Walker,
    /// How many of the walker's bytes have been passed on.
    passed: usize,
    /// How many bytes of the input still belong to the walker's last part.
    following: u64,
    has_frames: bool,
    has_ended: bool,
}

impl<R: Read> Read for LeadingFrames<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while !self.has_ended {
            if self.passed < self.walker.bytes.len() {
                let len = (&self.walker.bytes[self.passed..]).read(buffer)?;
                self.passed += len;
                return Ok(len);
            }
            if self.following > 0 {
                let len = (&mut self.input).take(self.following).read(buffer)?;
                self.following -= len as u64;
                return Ok(len);
            }
            self.passed = 0;
            match self.walker.next(&mut self.input)? {
                Part::NotAFrame | Part::End => self.has_ended = true,
                Part::Skippable(len) | Part::Block(len) => {
                    self.following = len;
                    self.has_frames = true;
                }
                Part::FrameHeader(_) | Part::Checksum(_) => self.has_frames = true,
            }
        }
        Ok(0)
    }
}

/// Decodes the frames at the start of an input, and then copies whatever is left of it.
pub struct PassThrough<R> {
    decoder: DecompressReader<LeadingFrames<R>>,
    /// Once the frames have ended, the bytes after them that have been read already.
    rest_start: Option<io::Cursor<Vec<u8>>>,
}

impl<R: Read> PassThrough<R> {
    pub fn new(input: R, options: DecompressOptions) -> Self {
        let frames = LeadingFrames {
            input: BufReader::new(input),
            walker: Walker::default(),
            passed: 0,
            following: 0,
            has_frames: false,
            has_ended: false,
        };
        Self { decoder: DecompressReader::with_options(frames, options), rest_start: None }
    }
}

impl<R: Read> Read for PassThrough<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if let Some(start) = &mut self.rest_start {
            return start.chain(&mut self.decoder.get_mut().input).read(buffer);
        }
        let decoded = self.decoder.read(buffer);
        let frames = self.decoder.get_mut();
        // To the decoder, an input that starts with no frame is an empty one, which is an error.
        let is_all_plain = frames.has_ended && !frames.has_frames && !frames.walker.bytes.is_empty();
        if !is_all_plain && !matches!(decoded, Ok(0)) {
            return decoded;
        }
        let mut start = std::mem::take(&mut frames.walker.bytes);
        (&mut frames.input).take(4).read_to_end(&mut start)?;
        if OTHER_FORMATS.iter().any(|magic| start.starts_with(magic)) {
            return Err(io::Error::other("it is compressed, but not with Zstandard"));
        }
        self.rest_start = Some(io::Cursor::new(start));
        self.read(buffer)
    }
}
