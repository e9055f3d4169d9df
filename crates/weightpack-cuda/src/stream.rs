//! Streams and events.
#![allow(unsafe_code)]

use std::ffi::c_uint;
use std::time::Duration;

use crate::driver::{Handle, output};
use crate::in_flight::NO_TIMING;
use crate::{DeviceSlice, Gpu, Result};

const NON_BLOCKING: c_uint = 1;

/// A queue of work on a GPU.
#[derive(Debug)]
pub struct Stream {
    pub(crate) gpu: Gpu,
    pub(crate) handle: Handle,
    owned: bool,
}

/// A point in a stream.
#[derive(Debug)]
pub struct Event {
    gpu: Gpu,
    handle: Handle,
}

impl Gpu {
    /// Creates a stream that is not ordered with the default one.
    pub fn new_stream(&self) -> Result<Stream> {
        // SAFETY: the pointer is to a local.
        let handle =
            self.with(|driver| output(|stream| unsafe { driver.cuStreamCreate(stream, NON_BLOCKING) }))?;
        // SAFETY: the stream is this context's, and only dropping the result destroys it.
        let mut stream = unsafe { self.borrow_stream(handle) };
        stream.owned = true;
        Ok(stream)
    }

    /// Creates an event for [`Stream::mark`]. It keeps no time, which makes it cheaper.
    pub(crate) fn new_mark(&self) -> Result<Event> {
        // SAFETY: the pointer is to a local.
        let handle = self.with(|driver| output(|event| unsafe { driver.cuEventCreate(event, NO_TIMING) }))?;
        Ok(Event { gpu: self.clone(), handle })
    }

    /// The legacy default stream.
    pub fn default_stream(&self) -> Stream {
        // SAFETY: every context has this stream for as long as it lives.
        unsafe { self.borrow_stream(0) }
    }

    /// Borrows a `CUstream` or `cudaStream_t` that something else created.
    ///
    /// # Safety
    ///
    /// It must be a stream of this GPU's primary context, and outlive the result.
    pub unsafe fn borrow_stream(&self, handle: usize) -> Stream {
        if let Ok(in_flight) = self.in_flight() {
            // SAFETY: the caller's duty.
            unsafe { in_flight.hold(handle) };
        }
        Stream { gpu: self.clone(), handle, owned: false }
    }
}

impl Stream {
    /// The GPU that runs it.
    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    /// The `CUstream`.
    pub fn handle(&self) -> usize {
        self.handle
    }

    /// Waits for all the work queued so far.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        self.gpu.with(|driver| unsafe { driver.cuStreamSynchronize(self.handle) })
    }

    /// Marks the end of the work queued so far.
    pub fn record(&self) -> Result<Event> {
        // SAFETY: the pointer is to a local.
        let handle = self.gpu.with(|driver| output(|event| unsafe { driver.cuEventCreate(event, 0) }))?;
        let event = Event { gpu: self.gpu.clone(), handle };
        self.mark(&event)?;
        Ok(event)
    }

    /// Moves an event to the end of the work queued so far. Waits that are already queued do not move.
    pub(crate) fn mark(&self, event: &Event) -> Result<()> {
        self.gpu.expect_same(&event.gpu)?;
        // SAFETY: the event and the stream are live, and of one context.
        self.gpu.with(|driver| unsafe { driver.cuEventRecord(event.handle, self.handle) })
    }

    /// Queues a copy within the GPU's memory. The ranges must not overlap.
    ///
    /// # Panics
    ///
    /// If the lengths differ.
    pub fn copy(&self, from: DeviceSlice<'_>, to: DeviceSlice<'_>) -> Result<()> {
        assert_eq!(from.len(), to.len(), "a copy needs equal lengths");
        self.gpu.expect_same(from.gpu).and(self.gpu.expect_same(to.gpu))?;
        // SAFETY: both ranges are this GPU's, and freeing them waits for the copy.
        self.gpu.with(|driver| unsafe {
            driver.cuMemcpyDtoDAsync_v2(to.address(), from.address(), to.len(), self.handle)
        })
    }

    /// Queues the filling of device memory with one byte.
    pub fn fill(&self, to: DeviceSlice<'_>, byte: u8) -> Result<()> {
        self.gpu.expect_same(to.gpu)?;
        // SAFETY: the range is this GPU's, and freeing it waits for the work.
        self.gpu.with(|driver| unsafe { driver.cuMemsetD8Async(to.address(), byte, to.len(), self.handle) })
    }

    /// Holds back work queued from now on until the event has passed.
    pub fn wait(&self, event: &Event) -> Result<()> {
        // SAFETY: the event and the stream are live.
        self.gpu.with(|driver| unsafe { driver.cuStreamWaitEvent(self.handle, event.handle, 0) })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _ = self.gpu.with(|driver| self.gpu.in_flight()?.let_go(driver, self.handle));
        if self.owned {
            // SAFETY: the stream is ours. The driver lets queued work finish.
            let _ = self.gpu.with(|driver| unsafe { driver.cuStreamDestroy_v2(self.handle) });
        }
    }
}

impl Event {
    /// Waits for this event, and returns the GPU's time since an earlier one.
    pub fn since(&self, earlier: &Self) -> Result<Duration> {
        // SAFETY: both events are live and recorded.
        let milliseconds = self.gpu.with(|driver| unsafe {
            driver.cuEventSynchronize(self.handle)?;
            output(|time| driver.cuEventElapsedTime(time, earlier.handle, self.handle))
        })?;
        Ok(Duration::from_secs_f64(f64::from(milliseconds.max(0.0)) / 1e3))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours. The driver keeps it until streams have stopped waiting on it.
        let _ = self.gpu.with(|driver| unsafe { driver.cuEventDestroy_v2(self.handle) });
    }
}
