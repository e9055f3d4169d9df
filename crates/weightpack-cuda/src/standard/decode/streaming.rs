//! Decoding one input of any length in bounded memory.
//!
//! The kernels take an output to be in one piece. So after each round, all content but the open frame's window is
//! let go, and the carried state is rewritten as if the frame had started there.

use weightpack_zstd::DEFAULT_MAX_WINDOW;
use weightpack_zstd::format::MAX_BLOCK_SIZE;

use super::Call;
use super::checksum::Checksum;
use super::frames::{Carries, Frames, SHORTEST_LONG_FRAME};
use super::records::{CARRY_LEN, CarryHead, GOOD, LongFrame, Task};
use super::slide::Slide;
use crate::standard::scratch::Scratch;
use crate::standard::transfer::{receive_vec, send};
use crate::standard::{Codec, Format, ItemError, ItemResult};
use crate::{DeviceBuffer, DeviceSlice, PinnedBuffer, Result, Stream};

/// The most content of a round, unless one block has more or the scratch limit is low.
const MAX_ROUND: usize = 32 << 20;
/// A frame that has lost its start stays too long for the GPU to hash.
const LEAST_WINDOW: u64 = 2 * SHORTEST_LONG_FRAME as u64;

/// Decodes frames whose input arrives in parts, and hands out their content in parts, in device memory.
///
/// Beside the codec's scratch it holds the input that was pushed and not yet decoded, the open frame's window,
/// and up to 32 MiB of content. A frame's checksum is verified after most of its content has been handed out.
#[derive(Debug)]
pub struct StreamDecoder {
    codec: Codec,
    format: Format,
    input_len: u64,
    max_window: u64,
    pushed: u64,
    /// The input that has been decoded. A skippable frame can take it past `pushed`.
    consumed: u64,
    input: Slide,
    content: Slide,
    /// The most content that the open frame will need kept.
    window: usize,
    /// The state before the next round, and room for the state after it.
    carries: [DeviceBuffer; 2],
    /// That of the open frame's content so far.
    checksum: Checksum,
    /// How it has ended, if it has.
    end: Option<std::result::Result<(), ItemError>>,
}

impl StreamDecoder {
    /// Makes a decoder for an input of `input_len` bytes.
    ///
    /// # Panics
    ///
    /// If the format is [`Format::Lz4Block`], which has no parts.
    pub fn new(codec: &Codec, format: Format, input_len: u64) -> Result<Self> {
        assert_ne!(format, Format::Lz4Block, "a bare block cannot be decoded in parts");
        let gpu = codec.gpu();
        Ok(Self {
            codec: codec.clone(),
            format,
            input_len,
            max_window: DEFAULT_MAX_WINDOW,
            pushed: 0,
            consumed: 0,
            input: Slide::new(gpu)?,
            content: Slide::new(gpu)?,
            window: 0,
            carries: [gpu.upload(&[0; CARRY_LEN])?, gpu.allocate(CARRY_LEN)?],
            checksum: Checksum::new(format),
            end: (input_len == 0).then_some(Err(ItemError::Truncated(format))),
        })
    }

    /// Refuses a frame that needs over `bytes` of its content kept from one part to the next. The default is
    /// 128 MiB. More than 2 GiB, which is what `zstd --long=31` needs, acts as 2 GiB.
    #[must_use]
    pub fn max_window(self, bytes: u64) -> Self {
        Self { max_window: bytes.min(1 << 31), ..self }
    }

    /// Copies the next part of the input to the device, and waits for the stream.
    ///
    /// # Panics
    ///
    /// If that makes more than `input_len` bytes.
    pub fn push(&mut self, part: &[u8], stream: &Stream) -> Result<()> {
        assert!(
            part.len() as u64 <= self.input_len - self.pushed,
            "more input was pushed than was announced"
        );
        self.codec.gpu().expect_same(stream.gpu())?;
        let wanted = &part[part.len().min(self.consumed.saturating_sub(self.pushed) as usize)..];
        let (held, left) = (self.input.live().len(), (self.input_len - self.pushed) as usize);
        let room =
            self.input.with_room(wanted.len(), held + left.min(part.len() + MAX_BLOCK_SIZE), stream)?;
        let sent = send(stream, wanted, room.slice(held..));
        stream.synchronize().and(sent)?;
        self.input.grow(wanted.len());
        self.pushed += part.len() as u64;
        Ok(())
    }

    /// Decodes the next part of the content, and waits for the stream. It gives `None` once it has used up what was
    /// pushed; after the last of the input, that means that all was valid. The outer error is the GPU's.
    ///
    /// Work that reads the part must be finished, or queued on `stream`, before the next call.
    pub fn decode(
        &mut self,
        stream: &Stream,
    ) -> Result<std::result::Result<Option<DeviceSlice<'_>>, ItemError>> {
        let codec = self.codec.clone();
        loop {
            if let Some(end) = self.end {
                return Ok(end.map(|()| None));
            }
            let before = self.consumed;
            match codec.call(&mut [], stream, |_, scratch| self.round(&codec, stream, scratch))? {
                Err(error) => self.end = Some(Err(error)),
                Ok(0) if self.consumed == before => return Ok(Ok(None)),
                Ok(0) => {}
                Ok(len) => return Ok(Ok(Some(self.content.latest(len)))),
            }
        }
    }

    /// Returns the length of the new content.
    fn round(&mut self, codec: &Codec, stream: &Stream, scratch: &mut Scratch) -> Result<ItemResult> {
        let Scratch { records, work, pinned, .. } = scratch;
        let (format, most) = (self.format, codec.budget.staging.min(MAX_ROUND));
        let call = Call { codec, format, writes: true, stream };
        let (input, kept) = (self.input.live(), self.content.live().len());
        let mut task = Task {
            input: input.address(),
            input_len: input.len() as u64,
            input_left: self.input_len - self.consumed,
            output: 0,
            output_len: 0,
        };
        let carries = Carries { before: self.carries[0].address(), after: self.carries[1].address() };
        let mut frames = Frames::for_stream(call, kept + most, records, work, pinned)?;
        let survey = frames.survey_within(task, most, carries)?;
        if let Some(outcome) = survey.failure() {
            return Ok(outcome.result(format, &task));
        }
        if survey.consumed == 0 && survey.finished == 0 {
            return Ok(Ok(0));
        }

        let expected = if survey.finished == 0 { self.window + most } else { 0 };
        let output =
            self.content.with_room(survey.blocks as usize * survey.widest as usize, expected, stream)?;
        (task.output, task.output_len) = (output.address(), output.len() as u64);
        let (outcome, ended) = frames.decode_surveyed(task, survey, carries)?;
        if outcome.status != GOOD {
            return Ok(outcome.result(format, &task));
        }
        let mut head: CarryHead = receive_vec(stream, self.carries[1].slice(..), 1)?[0];
        let output = output.slice(..outcome.len as usize);
        if codec.verify_checksums && !check(format, &mut self.checksum, output, kept, &ended, &head, pinned)?
        {
            return Ok(Err(ItemError::ChecksumMismatch(format)));
        }

        if head.is_open() && head.window(format) > self.max_window {
            let (window, limit) = (head.window(format), self.max_window);
            return Ok(Err(ItemError::WindowTooLarge { window, limit }));
        }
        let window = if head.is_open() { head.window(format).max(LEAST_WINDOW) } else { 0 };
        head.keep(window);
        send(stream, &[head], self.carries[1].slice(..))?;
        self.carries.reverse();
        self.window = window as usize;
        let len = output.len() - kept;
        self.content.grow(len);
        self.content.keep(head.produced as usize);
        self.consumed += survey.consumed;
        self.input.keep(self.pushed.saturating_sub(self.consumed) as usize);
        self.end = (survey.finished != 0).then_some(Ok(()));
        Ok(Ok(len))
    }
}

/// Verifies the long frames that a round has ended, and leaves in `running` the checksum of the open one. It came in
/// as that of the frame to which the first `kept` bytes of the output belong.
fn check(
    format: Format,
    running: &mut Checksum,
    output: DeviceSlice<'_>,
    kept: usize,
    ended: &[LongFrame],
    head: &CarryHead,
    pinned: &mut Vec<PinnedBuffer>,
) -> Result<bool> {
    let mut carried = Some(std::mem::replace(running, Checksum::new(format)));
    let mut hash = |start: usize, end: usize| -> Result<Checksum> {
        let mut checksum = carried.take_if(|_| start < kept).unwrap_or_else(|| Checksum::new(format));
        checksum.add(output.slice(start.max(kept)..end), pinned)?;
        Ok(checksum)
    };
    for frame in ended {
        let start = (frame.content - output.address()) as usize;
        if hash(start, start + frame.len as usize)?.value() != frame.checksum {
            return Ok(false);
        }
    }
    if head.is_open() && head.has_checksum() {
        *running = hash(head.frame_start as usize, output.len())?;
    }
    Ok(true)
}
