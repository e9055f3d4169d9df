//! Work that tidies up after a cancel, and so must outlast it for a while.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use super::client::POLL;
use crate::{Progress, Result};

/// How long Ctrl-C waits for what an unfinished write has left in a store to be removed.
pub(crate) const TIDYING: Duration = Duration::from_millis(700);

/// Runs `work`, whose requests are cancelled only `grace` after the current call is, or else once `limit` has passed.
pub(crate) fn with_grace<T>(
    grace: Duration,
    mut limit: Duration,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let (outer, inner) = (Progress::current().unwrap_or_default(), &Progress::default());
    let started = Instant::now();
    let (running, finished) = mpsc::channel::<()>();
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, move || {
            loop {
                if outer.advance(0).is_err() {
                    limit = limit.min(started.elapsed() + grace);
                }
                if started.elapsed() >= limit || finished.recv_timeout(POLL) != Err(RecvTimeoutError::Timeout)
                {
                    return inner.cancel();
                }
            }
        })?;
        let _running = running;
        inner.scope(work)
    })
}
