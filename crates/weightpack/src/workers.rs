//! Sharing a queue of jobs between threads. The threads last for one call, so a forked child has no dead pool.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;

use crate::{Error, Result};

/// A panic is passed on when its thread is joined, so the poison adds nothing.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Jobs, which stop coming once a worker has failed.
pub(crate) struct Queue<I>(Mutex<std::result::Result<I, Error>>);

impl<I: Iterator> Iterator for &Queue<I> {
    type Item = I::Item;

    fn next(&mut self) -> Option<I::Item> {
        lock(&self.0).as_mut().ok()?.next()
    }
}

/// Runs `worker` on up to `threads` threads, the caller's among them, and returns the first error.
pub(crate) fn run<I: Iterator + Send>(
    threads: usize,
    jobs: I,
    worker: impl Fn(&Queue<I>) -> Result<()> + Sync,
) -> Result<()> {
    let queue = Queue(Mutex::new(Ok(jobs)));
    let work = || {
        if let Err(error) = worker(&queue) {
            let mut state = lock(&queue.0);
            if state.is_ok() {
                *state = Err(error);
            }
        }
    };
    thread::scope(|scope| {
        for _ in 1..threads {
            // If the system has no more threads, those that started do the work.
            let _ = thread::Builder::new().name("weightpack".into()).spawn_scoped(scope, work);
        }
        work();
    });
    queue.0.into_inner().unwrap_or_else(PoisonError::into_inner).map(drop)
}

/// Gives numbered callers a value one after another.
pub(crate) struct Turns<T> {
    /// The next number, or `None` once a caller has failed and its turn will never come.
    state: Mutex<(Option<usize>, T)>,
    changed: Condvar,
}

impl<T> Turns<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { state: Mutex::new((Some(0), value)), changed: Condvar::new() }
    }

    /// Does nothing if another caller has failed, since that one's error ends the job.
    pub(crate) fn take(&self, number: usize, work: impl FnOnce(&mut T) -> Result<()>) -> Result<()> {
        let state =
            self.changed.wait_while(lock(&self.state), |(next, _)| next.is_some_and(|next| next != number));
        if let (Some(next), value) = &mut *state.unwrap_or_else(PoisonError::into_inner) {
            work(value)?;
            *next += 1;
            self.changed.notify_all();
        }
        Ok(())
    }

    pub(crate) fn into_inner(self) -> T {
        self.state.into_inner().unwrap_or_else(PoisonError::into_inner).1
    }
}

/// Ends all turns when dropped. A caller that succeeds forgets it.
pub(crate) struct StopOnFailure<'a, T>(pub(crate) &'a Turns<T>);

impl<T> Drop for StopOnFailure<'_, T> {
    fn drop(&mut self) {
        lock(&self.0.state).0 = None;
        self.0.changed.notify_all();
    }
}
