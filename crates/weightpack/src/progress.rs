//! Watching and cancelling a call from another thread.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::{Error, ErrorKind, Result};

/// How far calls have come, in uncompressed bytes. Clones share the counts.
#[derive(Clone, Debug, Default)]
pub struct Progress(Arc<Counts>);

#[derive(Debug, Default)]
struct Counts {
    done: AtomicU64,
    total: AtomicU64,
    cancelled: AtomicBool,
    /// Gets the counts too, and can cancel too.
    parent: Option<Progress>,
    /// Can cancel too, and gets no counts.
    canceller: Option<Progress>,
}

thread_local! {
    /// The progress of the call that this thread is working for. A [`Source`](crate::Source) is given no options,
    /// and learns of a cancel from here.
    static CURRENT: RefCell<Option<Progress>> = const { RefCell::new(None) };
}

/// Puts back the thread's earlier progress.
struct Restore(Option<Progress>);

impl Drop for Restore {
    fn drop(&mut self) {
        CURRENT.set(self.0.take());
    }
}

impl Progress {
    /// The bytes finished.
    pub fn done(&self) -> u64 {
        self.0.done.load(Relaxed)
    }

    /// The bytes known to need doing, finished ones included.
    pub fn total(&self) -> u64 {
        self.0.total.load(Relaxed)
    }

    /// Makes the calls stop soon, remove their unfinished files and fail.
    pub fn cancel(&self) {
        self.0.cancelled.store(true, Relaxed);
    }

    /// Runs `work` so that [`cancel`](Self::cancel) also ends its waits for a server. That is for calls that take no
    /// options, such as [`Checkpoint::open`](crate::Checkpoint::open).
    pub fn scope<T>(&self, work: impl FnOnce() -> T) -> T {
        let _restore = Restore(CURRENT.replace(Some(self.clone())));
        work()
    }

    /// The progress of the innermost [`scope`](Self::scope) on this thread.
    pub(crate) fn current() -> Option<Self> {
        CURRENT.with_borrow(Clone::clone)
    }

    /// Fails if the call that this thread is working for is cancelled.
    #[cfg(feature = "remote")]
    pub(crate) fn check_current() -> Result<()> {
        match Self::current() {
            Some(progress) => progress.advance(0),
            None => Ok(()),
        }
    }

    /// A progress that can be cancelled without cancelling this one.
    #[cfg(feature = "async")]
    pub(crate) fn child(&self) -> Self {
        Self(Arc::new(Counts { parent: Some(self.clone()), ..Counts::default() }))
    }

    /// A progress that is cancelled with this one, for the steps of a call that does its own counting.
    pub(crate) fn uncounted(&self) -> Self {
        Self(Arc::new(Counts { canceller: Some(self.clone()), ..Counts::default() }))
    }

    pub(crate) fn expect(&self, bytes: u64) {
        if let Some(parent) = &self.0.parent {
            parent.expect(bytes);
        }
        self.0.total.fetch_add(bytes, Relaxed);
    }

    /// Counts finished bytes, and fails if the call is cancelled.
    pub(crate) fn advance(&self, bytes: usize) -> Result<()> {
        self.0.done.fetch_add(bytes as u64, Relaxed);
        if let Some(parent) = &self.0.parent {
            parent.advance(bytes)?;
        }
        if let Some(canceller) = &self.0.canceller {
            canceller.advance(0)?;
        }
        if self.0.cancelled.load(Relaxed) {
            Err(Error::new(ErrorKind::Cancelled, "cancelled"))
        } else {
            Ok(())
        }
    }
}
