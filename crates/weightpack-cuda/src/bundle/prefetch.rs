//! Decoding one bundle while another is in use.

use std::sync::Arc;

use super::tensors::Bundle;
use crate::{DeviceBuffer, DeviceSlice, Event, Home, Result, Stream};

/// What the staging memory is aligned to, after a buffer.
const ALIGNMENT: usize = 512;

/// A buffer, and the stream that fills it.
#[derive(Debug)]
struct Lane {
    /// The buffer, and then room for a bundle on its way from the host.
    memory: DeviceBuffer,
    buffer_len: usize,
    stream: Stream,
    filled: Event,
    /// The number of the bundle that the buffer holds.
    holds: Option<usize>,
}

impl Lane {
    fn new(memory: DeviceBuffer, buffer_len: usize) -> Result<Self> {
        let gpu = memory.slice(..).gpu();
        let stream = gpu.new_stream()?;
        let filled = gpu.new_mark()?;
        Ok(Self { memory, buffer_len, stream, filled, holds: None })
    }

    fn fill(&mut self, number: usize, bundle: &Bundle, released: &Event) -> Result<()> {
        self.holds = None;
        // The copy need not wait for the buffer's readers, so the bus stays busy.
        let staged = bundle.stage(self.memory.slice(self.buffer_len..), &self.stream)?;
        self.stream.wait(released)?;
        // SAFETY: dropping the bundle waits for the kernels, and only this stream writes the staging memory.
        unsafe { bundle.decode_all(staged, self.memory.slice(..self.buffer_len), &self.stream) }?;
        self.stream.mark(&self.filled)?;
        self.holds = Some(number);
        Ok(())
    }
}

/// Two buffers that take turns: while one bundle is in use, the one that followed it last time is decoded on another
/// stream. It allocates nothing after it is made, and never makes the host wait.
#[derive(Debug)]
pub struct Prefetcher {
    lanes: [Lane; 2],
    bundles: Vec<Arc<Bundle>>,
    /// For each bundle, the one that was asked for next.
    successors: Vec<usize>,
    /// The lane that is in use.
    current: usize,
    /// The end of the work that reads what the buffers held until now.
    released: Event,
}

impl Prefetcher {
    /// Takes its memory from two calls of `allocate`.
    pub fn new(
        bundles: Vec<Arc<Bundle>>,
        mut allocate: impl FnMut(usize) -> Result<DeviceBuffer>,
    ) -> Result<Self> {
        let longest = bundles.iter().map(|bundle| bundle.decoded_len()).max().unwrap_or(0);
        let buffer_len = longest.next_multiple_of(ALIGNMENT);
        let on_host = bundles.iter().filter(|bundle| bundle.home() == Home::Host);
        let len = buffer_len + on_host.map(|bundle| bundle.stored_len()).max().unwrap_or(0);
        let lanes = [Lane::new(allocate(len)?, buffer_len)?, Lane::new(allocate(len)?, buffer_len)?];
        let released = lanes[0].stream.gpu.new_mark()?;
        let successors = (1..=bundles.len()).map(|next| next % bundles.len()).collect();
        Ok(Self { lanes, bundles, successors, current: 0, released })
    }

    /// The buffer of this number, which is the start of what that call of `allocate` gave.
    pub fn buffer(&self, number: usize) -> DeviceSlice<'_> {
        let lane = &self.lanes[number];
        lane.memory.slice(..lane.buffer_len)
    }

    /// Returns the number of the buffer that holds a bundle, for work queued on `stream` from now until the next
    /// call. A stream other than the last call's must first wait for that one.
    ///
    /// # Panics
    ///
    /// If there is no such bundle.
    pub fn acquire(&mut self, bundle: usize, stream: &Stream) -> Result<usize> {
        assert!(bundle < self.bundles.len(), "there is no such bundle");
        if let Some(last) = self.lanes[self.current].holds.filter(|&last| last != bundle) {
            self.successors[last] = bundle;
        }
        stream.gpu.enter(|| {
            stream.mark(&self.released)?;
            let found = self.lane_of(bundle);
            self.current = found.unwrap_or(1 - self.current);
            if found.is_none() {
                self.lanes[self.current].fill(bundle, &self.bundles[bundle], &self.released)?;
            }
            stream.wait(&self.lanes[self.current].filled)?;
            let next = self.successors[bundle];
            if self.lane_of(next).is_none() {
                self.lanes[1 - self.current].fill(next, &self.bundles[next], &self.released)?;
            }
            Ok(self.current)
        })?
    }

    fn lane_of(&self, bundle: usize) -> Option<usize> {
        self.lanes.iter().position(|lane| lane.holds == Some(bundle))
    }
}
