//! A queue of bytes on the device that stays in one piece.

use std::ops::Range;

use crate::{DeviceBuffer, DeviceSlice, Gpu, Result, Stream};

/// Bytes move to the front in steps that do not overlap. Spare room keeps the steps to this many.
const MAX_STEPS: usize = 16;

#[derive(Debug)]
pub struct Slide {
    buffer: DeviceBuffer,
    live: Range<usize>,
}

impl Slide {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        Ok(Self { buffer: gpu.allocate(0)?, live: 0..0 })
    }

    pub fn live(&self) -> DeviceSlice<'_> {
        self.buffer.slice(self.live.clone())
    }

    /// Returns the live bytes and `room` more after them. If the buffer must grow, it grows enough to hold
    /// `expected` bytes from then on.
    pub fn with_room(&mut self, room: usize, expected: usize, stream: &Stream) -> Result<DeviceSlice<'_>> {
        let len = self.live.len();
        if self.live.end + room > self.buffer.len() {
            if len + len / MAX_STEPS + room <= self.buffer.len() {
                for at in (0..len).step_by(self.live.start) {
                    let step = at..len.min(at + self.live.start);
                    stream.copy(self.live().slice(step.clone()), self.buffer.slice(step))?;
                }
            } else {
                let most = expected.max(len + room);
                let larger = stream.gpu().allocate(most + most / MAX_STEPS)?;
                if len > 0 {
                    stream.copy(self.live(), larger.slice(..len))?;
                }
                stream.synchronize()?;
                self.buffer = larger;
            }
            self.live = 0..len;
        }
        Ok(self.buffer.slice(self.live.start..self.live.end + room))
    }

    /// Takes in bytes that were written to the room.
    pub fn grow(&mut self, len: usize) {
        self.live.end += len;
    }

    /// Lets go of all but the last `len` bytes.
    pub fn keep(&mut self, len: usize) {
        self.live.start = self.live.end - len;
    }

    /// The last `len` bytes that were taken in, live or not. They last until room is next asked for.
    pub fn latest(&self, len: usize) -> DeviceSlice<'_> {
        self.buffer.slice(self.live.end - len..self.live.end)
    }
}
