//! The content that a stream keeps for matches to reach into.

use super::Output;
use crate::copy::WIDE;
use crate::format::FrameHeader;

/// A buffer that grows with the content until it holds a window and two blocks, and then starts over.
#[derive(Default)]
pub(super) struct Window {
    buffer: Vec<u8>,
    /// The end of the newest content.
    pub len: usize,
    /// How much of that the caller has taken.
    pub taken: usize,
    /// The end of the content from before the buffer last started over, if it has.
    older_end: Option<usize>,
    ceiling: usize,
}

impl Window {
    pub fn start_frame(&mut self, header: &FrameHeader) {
        // Small windows get some more, so that starting over stays rare.
        let margin = 2 * (header.max_block_size().max(16 << 10) + WIDE);
        let window = header.window_size.min(header.content_size.unwrap_or(u64::MAX));
        self.ceiling = usize::try_from(window).unwrap_or(usize::MAX).saturating_add(margin);
        (self.len, self.taken, self.older_end) = (0, 0, None);
    }

    /// The content that the caller has yet to take.
    pub fn pending(&self) -> &[u8] {
        &self.buffer[self.taken..self.len]
    }

    /// Room for a block of up to `allowance` bytes. Nothing may be pending.
    pub fn output<'a>(&'a mut self, allowance: usize, dictionary: &'a [u8]) -> Output<'a> {
        if self.len + allowance + WIDE > self.ceiling {
            // The content ends more than a block past the window, so no block overwrites what it may need.
            (self.older_end, self.len, self.taken) = (Some(self.len), 0, 0);
        }
        let end = self.len + allowance + WIDE;
        if end > self.buffer.capacity() {
            self.buffer.reserve_exact(end.saturating_mul(2).min(self.ceiling) - self.buffer.len());
        }
        if end > self.buffer.len() {
            self.buffer.resize(end, 0);
        }
        let (buffer, rest) = self.buffer.split_at_mut(end);
        let older = self.older_end.map_or(dictionary, |older_end| &rest[..older_end.saturating_sub(end)]);
        Output { buffer, len: self.len, older }
    }
}
