//! Running work without the interpreter lock, while the calling thread watches for signals.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use pyo3::prelude::*;
use weightpack::{Options, Progress, Result};

use crate::errors::OrRaise;

/// How long Ctrl-C may go unnoticed.
const POLL: Duration = Duration::from_millis(20);

/// Waits until the sender is dropped, or a signal handler raises.
fn watch(finished: &Receiver<()>) -> PyResult<()> {
    while finished.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
        // An interpreter that is shutting down has no signals to report.
        Python::try_attach(|py| py.check_signals()).unwrap_or(Ok(()))?;
    }
    Ok(())
}

/// Runs work that a signal cancels. The work has ended when this returns, so it may borrow.
pub(crate) fn cancellable<T: Send>(
    py: Python<'_>,
    options: Options,
    work: impl FnOnce(&Options) -> Result<T> + Send,
) -> PyResult<T> {
    let progress = Progress::default();
    let options = options.progress(&progress);
    let result = py.detach(|| {
        let (running, finished) = mpsc::channel();
        thread::scope(|scope| -> PyResult<_> {
            let worker = thread::Builder::new().spawn_scoped(scope, || {
                let _running = running;
                progress.scope(|| work(&options))
            })?;
            watch(&finished).inspect_err(|_| progress.cancel())?;
            Ok(worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    });
    result?.or_raise(py)
}

/// Runs work that changes nothing. After a signal it stops waiting for servers, and is left to finish alone.
pub(crate) fn abandonable<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> PyResult<T> {
    let result = py.detach(|| -> PyResult<_> {
        let (running, finished) = mpsc::channel();
        let progress = Progress::default();
        let scope = progress.clone();
        let worker = thread::Builder::new().spawn(move || {
            let _running = running;
            scope.scope(work)
        })?;
        watch(&finished).inspect_err(|_| progress.cancel())?;
        Ok(worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    });
    result?.or_raise(py)
}
