//! The streams that may still be running work of ours, so that memory and modules can wait for it before they go.
//!
//! The driver does not promise to wait when it frees or unloads something. Synchronising the whole context would do,
//! but that invalidates any CUDA graph that the program is capturing, in any thread and whatever the capture mode. So
//! we synchronise each stream that we hold, and leave an event behind in each that we let go of.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::c_uint;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::Result;
use crate::driver::{Driver, Handle, output};

/// The flag for an event that keeps no time, which makes it cheaper.
pub(crate) const NO_TIMING: c_uint = 2;

/// The streams of one context, by handle. A method that takes the driver needs that context to be current.
#[derive(Default)]
pub(crate) struct InFlight(Mutex<BTreeMap<Handle, StreamUse>>);

#[derive(Default)]
struct StreamUse {
    /// How many `Stream`s have this handle. With none, its owner may have destroyed it.
    holders: usize,
    /// An event after the work that earlier holders queued.
    end: Option<Handle>,
}

impl InFlight {
    fn lock(&self) -> MutexGuard<'_, BTreeMap<Handle, StreamUse>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Notes that work may be queued on `stream`.
    ///
    /// # Safety
    ///
    /// The stream must be this context's, and live until the matching [`InFlight::let_go`].
    pub(crate) unsafe fn hold(&self, stream: Handle) {
        self.lock().entry(stream).or_default().holders += 1;
    }

    /// Ends one [`InFlight::hold`], and marks the end of the work that was queued.
    pub(crate) fn let_go(&self, driver: &Driver, stream: Handle) -> Result<()> {
        let mut streams = self.lock();
        let used = streams.get_mut(&stream).expect("the stream is held");
        used.holders -= 1;
        // SAFETY: the stream is held until this returns, and the event is ours.
        unsafe {
            if is_capturing(driver, stream) {
                return Ok(());
            }
            let end = match used.end {
                Some(event) => event,
                None => *used.end.insert(output(|event| driver.cuEventCreate(event, NO_TIMING))?),
            };
            driver.cuEventRecord(end, stream)
        }
    }

    /// Waits for all the work that has been queued through a `Stream`.
    ///
    /// Errors are dropped. One here means that a kernel has faulted, and then nothing runs any more.
    pub(crate) fn synchronize(&self, driver: &Driver) {
        self.lock().retain(|&stream, used| {
            // SAFETY: the lock keeps a held stream from being let go, and the event is ours.
            unsafe {
                if used.holders > 0 && !is_capturing(driver, stream) {
                    let _ = driver.cuStreamSynchronize(stream);
                }
                if let Some(end) = used.end.take() {
                    let _ = driver.cuEventSynchronize(end);
                    let _ = driver.cuEventDestroy_v2(end);
                }
            }
            used.holders > 0
        });
    }

    /// Destroys the events without waiting for them, for a context that has nothing left to free.
    pub(crate) fn clear(&self, driver: &Driver) {
        for end in std::mem::take(&mut *self.lock()).into_values().filter_map(|used| used.end) {
            // SAFETY: the event is ours.
            let _ = unsafe { driver.cuEventDestroy_v2(end) };
        }
    }
}

/// Whether the stream's work goes into a graph and does not run. Waiting for it would invalidate the capture.
///
/// # Safety
///
/// The stream must be live.
unsafe fn is_capturing(driver: &Driver, stream: Handle) -> bool {
    // The call fails for the default stream while one that is ordered with it is captured, which rules out waiting too.
    // SAFETY: the caller's duty.
    output(|status| unsafe { driver.cuStreamIsCapturing(stream, status) }) != Ok(0)
}
