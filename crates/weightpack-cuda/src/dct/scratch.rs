//! Device memory that streams take turns to use.

use std::sync::{Mutex, PoisonError};

use crate::{DeviceBuffer, DeviceSlice, Error, Event, Stream};

/// A buffer that grows to the largest size asked for, and the end of the last work that used it.
#[derive(Debug, Default)]
pub(crate) struct Scratch(Mutex<Option<(DeviceBuffer, Event)>>);

impl Scratch {
    pub(crate) fn len(&self) -> usize {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).as_ref().map_or(0, |(buffer, _)| buffer.len())
    }

    /// Lends `len` bytes to the work that `queue` puts on `stream`.
    pub(crate) fn with<E: From<Error>>(
        &self,
        stream: &Stream,
        len: usize,
        queue: impl FnOnce(DeviceSlice<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        // A buffer that is too small is freed first, which waits for its users.
        let buffer = match state.take().filter(|(buffer, _)| buffer.len() >= len) {
            Some((buffer, last_use)) => stream.wait(&last_use).map(|()| buffer)?,
            None => stream.gpu().allocate(len)?,
        };
        queue(buffer.slice(..len))?;
        *state = Some((buffer, stream.record()?));
        Ok(())
    }
}
