//! Decompression of input that arrives in pieces.

use super::block::BlockDecoder;
use super::frame::FrameDecoder;
use super::window::Window;
use super::{DEFAULT_MAX_WINDOW, DecompressOptions};
use crate::Dictionary;
use crate::cpu::Cpu;
use crate::error::{Error, Result};
use crate::format::{BlockHeader, Frame};

/// The input that is asked for beyond what the next step needs. It is moved when the buffer is refilled.
const READ_AHEAD: usize = 16 << 10;

enum State {
    BetweenFrames,
    Skipping(u64),
    Blocks(FrameDecoder),
    Trailer(FrameDecoder),
    Failed(Error),
}

/// Takes input into [`Self::space`], and gives content from [`Self::pending`].
pub(crate) struct StreamDecoder {
    options: DecompressOptions,
    blocks: BlockDecoder,
    window: Window,
    state: State,
    /// `input[start..end]` has yet to be decoded, and the next step needs `needed` bytes of it.
    input: Vec<u8>,
    start: usize,
    end: usize,
    needed: usize,
    /// The content of the finished frames, if any frame has started.
    total: Option<u64>,
}

impl StreamDecoder {
    pub fn new(mut options: DecompressOptions) -> Self {
        options.max_window.get_or_insert(DEFAULT_MAX_WINDOW);
        Self {
            blocks: BlockDecoder::new(Cpu::select(options.portable)),
            options,
            window: Window::default(),
            state: State::BetweenFrames,
            input: Vec::new(),
            start: 0,
            end: 0,
            needed: 0,
            total: None,
        }
    }

    /// Room for input, which is not empty. Only for when [`Self::advance`] has returned false.
    pub fn space(&mut self) -> &mut [u8] {
        if self.start > 0 {
            self.input.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        let wanted = self.needed + READ_AHEAD;
        if wanted > self.input.len() {
            self.input.reserve_exact(wanted - self.input.len());
            self.input.resize(wanted, 0);
        }
        &mut self.input[self.end..wanted]
    }

    /// Counts `len` bytes of [`Self::space`] as input.
    pub fn filled(&mut self, len: usize) {
        self.end += len;
    }

    pub fn pending(&self) -> &[u8] {
        self.window.pending()
    }

    pub fn consume(&mut self, len: usize) {
        self.window.taken += len.min(self.pending().len());
    }

    /// Decodes until content is pending, or returns false if that takes more input. An error is final.
    pub fn advance(&mut self) -> Result<bool> {
        while self.pending().is_empty() {
            match self.step() {
                Ok(()) => {}
                Err(Error::Truncated) => return Ok(false),
                Err(error) => {
                    self.state = State::Failed(error.clone());
                    return Err(error);
                }
            }
        }
        Ok(true)
    }

    /// Checks that the input may end here.
    pub fn check_end(&self) -> Result<()> {
        let between = matches!(self.state, State::BetweenFrames) && self.start == self.end;
        if between && self.total.is_some() { Ok(()) } else { Err(Error::Truncated) }
    }

    /// Takes one item off the input. [`Error::Truncated`] changes nothing but `needed`.
    fn step(&mut self) -> Result<()> {
        let input = &self.input[self.start..self.end];
        self.needed = Frame::MAX_HEADER_LEN;
        match &mut self.state {
            State::Failed(error) => return Err(error.clone()),
            State::BetweenFrames => {
                let frame = Frame::parse(input)?;
                let earlier = *self.total.get_or_insert(0);
                self.state = match frame {
                    Frame::Skippable { len } => State::Skipping(len),
                    Frame::Data(header) => {
                        let limit = self.options.max_output;
                        let frame =
                            FrameDecoder::start(header, &self.options, &mut self.blocks, earlier, limit)?;
                        self.window.start_frame(&header);
                        self.start += header.header_len;
                        State::Blocks(frame)
                    }
                };
            }
            State::Skipping(0) => self.state = State::BetweenFrames,
            State::Skipping(_) if input.is_empty() => return Err(Error::Truncated),
            State::Skipping(left) => {
                let len = (*left).min(input.len() as u64);
                *left -= len;
                self.start += len as usize;
            }
            State::Blocks(frame) => {
                let block = BlockHeader::parse(input, frame.header.max_block_size())?;
                self.needed = BlockHeader::LEN + block.stored_size();
                if input.len() < self.needed {
                    return Err(Error::Truncated);
                }
                let dictionary = self.options.dictionary.as_ref();
                let out = self.window.output(frame.allowance(), dictionary.map_or(&[], Dictionary::content));
                let stored = (&self.input[..], self.start + BlockHeader::LEN);
                self.window.len = frame.decode_block(&mut self.blocks, dictionary, block, stored, out)?;
                self.start += self.needed;
                if block.last {
                    self.state = State::Trailer(frame.clone());
                }
            }
            State::Trailer(frame) => {
                frame.check_trailer(input.get(..frame.trailer_len()).ok_or(Error::Truncated)?)?;
                self.start += frame.trailer_len();
                self.total = Some(frame.total());
                self.state = State::BetweenFrames;
            }
        }
        Ok(())
    }
}
