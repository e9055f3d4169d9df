//! Decoding one bundle while another is in use.

use std::sync::Arc;

use super::Bundle;
use crate::{DeviceBuffer, DeviceSlice, Event, Result, Stream};

/// A buffer, and the stream that fills it.
#[derive(Debug)]
struct Lane<'a> {
    buffer: DeviceSlice<'a>,
    staging: DeviceBuffer,
    stream: Stream,
    filled: Event,
    holds: Option<Arc<Bundle>>,
}

impl<'a> Lane<'a> {
    fn new(buffer: DeviceSlice<'a>, staging_len: usize) -> Result<Self> {
        let gpu = buffer.gpu();
        let (staging, stream, filled) = (gpu.allocate(staging_len)?, gpu.new_stream()?, gpu.new_mark()?);
        Ok(Self { buffer, staging, stream, filled, holds: None })
    }

    fn has(&self, bundle: &Arc<Bundle>) -> bool {
        self.holds.as_ref().is_some_and(|held| Arc::ptr_eq(held, bundle))
    }

    fn fill(&mut self, bundle: &Arc<Bundle>, released: &Event) -> Result<()> {
        self.stream.gpu.expect_same(bundle.decoder.gpu())?;
        self.holds = None;
        // The copy need not wait for the buffer's readers, so the bus stays busy.
        let image = bundle.stage(&self.staging, &self.stream)?;
        self.stream.wait(released)?;
        // SAFETY: dropping the bundle waits for the kernels, and only this stream writes the staging memory.
        unsafe { bundle.decode_from(image, 0..bundle.members.len(), self.buffer, &self.stream) }?;
        self.stream.mark(&self.filled)?;
        self.holds = Some(bundle.clone());
        Ok(())
    }
}

impl Drop for Lane<'_> {
    /// A decoding that no one has waited for must not outlast the loan of the buffer.
    fn drop(&mut self) {
        let _ = self.stream.synchronize();
    }
}

/// Two buffers that take turns: while one bundle is in use, the next is decoded on another stream. It allocates
/// nothing after it is made, and never makes the host wait.
#[derive(Debug)]
pub struct Prefetcher<'a> {
    lanes: [Lane<'a>; 2],
    current: usize,
    /// The end of the work that reads what the buffers held until now.
    released: Event,
}

impl<'a> Prefetcher<'a> {
    /// The buffers must be aligned to 4 bytes, and nothing else may write to them.
    /// `staging_len` is the greatest [`Bundle::stored_len`] of the bundles
    /// on the host, and is allocated twice.
    pub fn new([first, second]: [DeviceSlice<'a>; 2], staging_len: usize) -> Result<Self> {
        first.gpu.expect_same(second.gpu)?;
        let lanes = [Lane::new(first, staging_len)?, Lane::new(second, staging_len)?];
        Ok(Self { lanes, current: 0, released: first.gpu.new_mark()? })
    }

    /// Returns the number of the buffer in which `bundle` is, for work queued on `stream` from now until the next
    /// call. It also starts on `next`. A stream other than the last call's must first wait for that one.
    ///
    /// # Panics
    ///
    /// If a bundle is too long for the buffers, or for the staging memory.
    pub fn acquire(
        &mut self,
        bundle: &Arc<Bundle>,
        next: Option<&Arc<Bundle>>,
        stream: &Stream,
    ) -> Result<usize> {
        stream.gpu.enter(|| {
            stream.mark(&self.released)?;
            let found = self.lanes.iter().position(|lane| lane.has(bundle));
            self.current = found.unwrap_or(1 - self.current);
            if found.is_none() {
                self.lanes[self.current].fill(bundle, &self.released)?;
            }
            stream.wait(&self.lanes[self.current].filled)?;
            if let Some(next) = next.filter(|next| !self.lanes.iter().any(|lane| lane.has(next))) {
                self.lanes[1 - self.current].fill(next, &self.released)?;
            }
            Ok(self.current)
        })?
    }
}
