//! Sharing a queue of jobs between threads. The threads last for one call, so a forked child has no dead pool.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, Scope};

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
    thread::scope(|scope| spread(scope, threads, &work));
    queue.0.into_inner().unwrap_or_else(PoisonError::into_inner)?;
    Ok(())
}

/// Runs `work` on this thread and on new ones, `threads` in all. Each new thread starts half of those that remain,
/// since starting them all from one takes longer than a short load.
fn spread<'scope>(scope: &'scope Scope<'scope, '_>, mut threads: usize, work: &'scope (impl Fn() + Sync)) {
    while threads > 1 {
        let half = threads / 2;
        // If the system has no more threads, those that started do the work.
        let builder = thread::Builder::new().name("weightpack".into());
        let _ = builder.spawn_scoped(scope, move || spread(scope, half, work));
        threads -= half;
    }
    work();
}

/// Runs `first` on a thread of its own while this one runs `second`, or after it if the system has no more threads.
pub(crate) fn side_by_side<A: Send, B>(first: impl Fn() -> A + Sync, second: impl FnOnce() -> B) -> (A, B) {
    thread::scope(|scope| {
        let spawned = thread::Builder::new().name("weightpack".into()).spawn_scoped(scope, &first);
        let second = second();
        match spawned {
            Ok(thread) => (thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), second),
            Err(_) => (first(), second),
        }
    })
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
    let turns = Turns { state: Mutex::new(Turn { next: Some(0), shared }), changed: Condvar::new() };
    run(threads, jobs.enumerate(), |jobs| {
        let mut work = start();
        let on_failure = EndTurns(&turns);
        for (number, job) in jobs {
            prepare(&mut work, job)?;
            let is_early = |turn: &mut Turn<Shared>| turn.next.is_some_and(|next| next != number);
            let mut turn = turns
                .changed
                .wait_while(lock(&turns.state), is_early)
                .unwrap_or_else(PoisonError::into_inner);
            if turn.next.is_none() {
                break;
            }
            finish(&mut turn.shared, &mut work)?;
            turn.next = Some(number + 1);
            drop(turn);
            turns.changed.notify_all();
        }
        std::mem::forget(on_failure);
        Ok(())
    })?;
    Ok(turns.state.into_inner().unwrap_or_else(PoisonError::into_inner).shared)
}

struct Turns<T> {
    state: Mutex<Turn<T>>,
    changed: Condvar,
}

struct Turn<T> {
    /// The next job's number, or `None` once a thread has failed and its turn will never come.
    next: Option<usize>,
    shared: T,
}

/// Releases the waiting threads when one fails or panics.
struct EndTurns<'a, T>(&'a Turns<T>);

impl<T> Drop for EndTurns<'_, T> {
    fn drop(&mut self) {
        lock(&self.0.state).next = None;
        self.0.changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    /// Runs 200 jobs on 4 threads, and collects their numbers as they finish.
    fn in_order(prepare: impl Fn(usize) -> Result<()> + Sync) -> Result<Vec<usize>> {
        let prepare = |held: &mut usize, job| {
            *held = job;
            thread::yield_now();
            prepare(job)
        };
        let finish = |finished: &mut Vec<usize>, held: &mut usize| {
            finished.push(*held);
            Ok(())
        };
        run_in_order(4, 0..200, Vec::new(), || 0, prepare, finish)
    }

    #[test]
    fn as_many_threads_run_as_were_asked_for() {
        for threads in 0..12 {
            let seen = Mutex::new(std::collections::HashSet::new());
            run(threads, 0..0, |_| {
                lock(&seen).insert(thread::current().id());
                Ok(())
            })
            .unwrap();
            assert_eq!(lock(&seen).len(), threads.max(1));
        }
    }

    #[test]
    fn jobs_finish_in_order() {
        assert_eq!(in_order(|_| Ok(())).unwrap(), Vec::from_iter(0..200));
    }

    #[test]
    fn a_failure_releases_the_threads_that_wait_for_its_turn() {
        let result = in_order(|job| if job == 7 { Err(Error::corrupt("seven")) } else { Ok(()) });
        assert!(result.unwrap_err().to_string().contains("seven"));
    }

    #[test]
    #[should_panic]
    fn a_panic_releases_them_too() {
        let _ = in_order(|job| if job == 7 { panic!("seven") } else { Ok(()) });
    }

    #[test]
    fn an_endless_queue_stops_at_the_first_error() {
        let result = run(4, 0u64.., |mut jobs| {
            jobs.try_for_each(
                |job| if job == 50 { Err(Error::new(ErrorKind::Cancelled, "")) } else { Ok(()) },
            )
        });
        assert_eq!(result.unwrap_err().kind(), ErrorKind::Cancelled);
    }
}
