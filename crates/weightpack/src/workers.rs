//! Sharing a queue of jobs between threads. The threads last for one call, so a forked child has no dead pool.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;

use crate::{Error, Progress, Result};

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
    let progress = Progress::current().unwrap_or_default();
    let work = || {
        if let Err(error) = progress.scope(|| worker(&queue)) {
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

/// Like [`run`], for jobs whose results must be used in order. Each thread keeps a `Work`: `prepare` does a job
/// in it, and then `finish` gets its turn with the `Shared`, which is returned.
pub(crate) fn run_in_order<Job, Work, Shared: Send>(
    threads: usize,
    jobs: impl Iterator<Item = Job> + Send,
    shared: Shared,
    start: impl Fn() -> Work + Sync,
    prepare: impl Fn(&mut Work, Job) -> Result<()> + Sync,
    finish: impl Fn(&mut Shared, &mut Work) -> Result<()> + Sync,
) -> Result<Shared> {
    let turns = Turns { state: Mutex::new((Some(0), shared)), changed: Condvar::new() };
    run(threads, jobs.enumerate(), |jobs| {
        let (mut work, guard) = (start(), EndTurns(&turns));
        for (number, job) in jobs {
            prepare(&mut work, job)?;
            let is_early = |(next, _): &mut (Option<usize>, Shared)| next.is_some_and(|next| next != number);
            let state = turns.changed.wait_while(lock(&turns.state), is_early);
            let (Some(next), shared) = &mut *state.unwrap_or_else(PoisonError::into_inner) else { break };
            finish(shared, &mut work)?;
            *next += 1;
            turns.changed.notify_all();
        }
        std::mem::forget(guard);
        Ok(())
    })?;
    Ok(turns.state.into_inner().unwrap_or_else(PoisonError::into_inner).1)
}

struct Turns<T> {
    /// The next job's number, or `None` once a thread has failed and its turn will never come.
    state: Mutex<(Option<usize>, T)>,
    changed: Condvar,
}

/// Releases the waiting threads when one fails or panics.
struct EndTurns<'a, T>(&'a Turns<T>);

impl<T> Drop for EndTurns<'_, T> {
    fn drop(&mut self) {
        lock(&self.0.state).0 = None;
        self.0.changed.notify_all();
    }
}
