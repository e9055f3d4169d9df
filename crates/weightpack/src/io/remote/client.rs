//! Making requests from ordinary threads: connections, waiting, retrying and cancelling.

use std::io;
use std::pin::pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use reqwest::redirect;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls_platform_verifier::Verifier;
use tokio::runtime::{Builder, Runtime};

use super::retry::{Attempt, Backoff, Failure, MIN_PROGRESS, Retry, Timeouts};
use crate::workers::lock;
use crate::{Error, ErrorKind, Progress, Result};

/// How long a cancel may go unnoticed.
pub(super) const POLL: Duration = Duration::from_millis(50);
/// A pause of this length is logged, so that the user knows why nothing moves.
const LONG_PAUSE: Duration = Duration::from_secs(2);

pub(super) struct Client {
    /// It follows no redirects, since each kind of server has its own rule for them.
    pub(super) http: reqwest::Client,
    pub(super) timeouts: Timeouts,
    /// It drives the connections. It is our own, so that callers may be on another runtime's threads or on none.
    /// `None` only while dropping.
    runtime: Option<Runtime>,
    process: u32,
    has_succeeded: AtomicBool,
    /// The end of the last pause that was logged. Parallel requests pause together, and make one line.
    logged_until: Mutex<Instant>,
}

/// Uses the program's cryptography if it has chosen one, and never makes that choice for it.
fn tls_config(
    authorities: Vec<CertificateDer<'static>>,
) -> std::result::Result<rustls::ClientConfig, rustls::Error> {
    // rustls deprecates ring for its lack of post-quantum key exchange. The alternative takes ten times as long to
    // build.
    #[allow(deprecated)]
    let ring = || Arc::new(rustls::crypto::ring::default_provider());
    let provider = CryptoProvider::get_default().cloned().unwrap_or_else(ring);
    let verifier = Verifier::new_with_extra_roots(authorities, provider.clone())?;
    let builder =
        rustls::ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions()?;
    let mut config =
        builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier)).with_no_client_auth();
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(config)
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl Client {
    pub(super) fn new(timeouts: Timeouts) -> Result<Arc<Self>> {
        Self::trusting(timeouts, Vec::new())
    }

    /// A client that trusts these certificate authorities as well as the system's.
    pub(super) fn trusting(
        timeouts: Timeouts,
        authorities: Vec<CertificateDer<'static>>,
    ) -> Result<Arc<Self>> {
        let http = reqwest::Client::builder()
            .tls_backend_preconfigured(tls_config(authorities).map_err(io::Error::other)?)
            .user_agent(concat!("weightpack/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            // Parallel requests are fast only on separate connections.
            .http1_only()
            .no_gzip()
            .connect_timeout(Duration::from_secs(5))
            .build()
            .map_err(|error| Failure::from(error).error)?;
        let threads = thread::available_parallelism().map_or(2, |count| count.get().min(8));
        let runtime = Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
        Ok(Arc::new(Self {
            http,
            timeouts,
            runtime: Some(runtime),
            process: std::process::id(),
            has_succeeded: AtomicBool::new(false),
            logged_until: Mutex::new(Instant::now()),
        }))
    }

    /// Fails in a forked child, which has the parent's connections and locks and none of its threads.
    pub(super) fn runtime(&self) -> Result<&Runtime> {
        match &self.runtime {
            Some(runtime) if self.process == std::process::id() => Ok(runtime),
            _ => Err(Error::new(ErrorKind::BadArgument, "a forked process must open the address again")),
        }
    }

    /// Polls a future on this thread until it is ready, `limit` has passed, or the call is cancelled. The runtime's
    /// own `block_on` would panic on a thread of another runtime.
    pub(super) fn wait<T>(&self, limit: Duration, future: impl Future<Output = T>) -> Attempt<T> {
        self.poll(limit, || 0, future)
    }

    /// Waits for a request that may have a long body. It has stalled when the count of bytes sent stands still.
    pub(super) fn wait_while<T>(
        &self,
        sent: impl Fn() -> u64,
        future: impl Future<Output = T>,
    ) -> Attempt<T> {
        self.poll(self.timeouts.stall, sent, future)
    }

    fn poll<T>(
        &self,
        limit: Duration,
        sent: impl Fn() -> u64,
        future: impl Future<Output = T>,
    ) -> Attempt<T> {
        let _entered = self.runtime()?.enter();
        let mut deadline = Instant::now() + limit;
        let mut sent_by_then = sent();
        let waker = Waker::from(Arc::new(Unpark(thread::current())));
        // Within another runtime's task, that task's budget would run out and never be refilled.
        let mut future = pin!(tokio::task::coop::unconstrained(future));
        loop {
            Progress::check_current()?;
            if let Poll::Ready(value) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
                return Ok(value);
            }
            if sent() >= sent_by_then + MIN_PROGRESS as u64 {
                (deadline, sent_by_then) = (Instant::now() + limit, sent());
            }
            if Instant::now() >= deadline {
                return Err(Failure::transient(io::ErrorKind::TimedOut, "the server has stalled"));
            }
            thread::park_timeout(POLL);
        }
    }

    /// Makes attempts until one succeeds or [`Backoff`] gives up.
    pub(super) fn retry<T>(&self, mut attempt: impl FnMut() -> Attempt<T>) -> Result<T> {
        let has_succeeded = self.has_succeeded.load(Relaxed);
        let mut backoff =
            Backoff::new(if has_succeeded { self.timeouts.outage } else { self.timeouts.first_contact });
        loop {
            match attempt() {
                Ok(value) => {
                    self.has_succeeded.store(true, Relaxed);
                    return Ok(value);
                }
                Err(failure) => self.pause(backoff.pause_after(&failure)?, &failure, has_succeeded)?,
            }
        }
    }

    /// Makes one attempt that has a fallback. Only a wait that the server asks for is sat out, and followed by another.
    pub(super) fn try_once<T>(&self, mut attempt: impl FnMut() -> Attempt<T>) -> Attempt<T> {
        self.retry(|| match attempt() {
            Err(failure) if matches!(failure.retry, Retry::After(_)) => Err(failure),
            outcome => Ok(outcome),
        })?
    }

    /// Like [`Client::retry`] for an upload, whose first attempt may take longer than an outage is waited for.
    pub(super) fn retry_from_first_failure<T>(&self, mut attempt: impl FnMut() -> Attempt<T>) -> Result<T> {
        let mut first = Some(attempt());
        self.retry(|| first.take().unwrap_or_else(&mut attempt))
    }

    fn pause(&self, pause: Duration, failure: &Failure, has_succeeded: bool) -> Result<()> {
        let end = Instant::now() + pause;
        let is_stated = matches!(failure.retry, Retry::After(_));
        if pause >= LONG_PAUSE && (has_succeeded || is_stated) {
            let mut logged_until = lock(&self.logged_until);
            if *logged_until <= Instant::now() {
                *logged_until = end;
                log::warn!("{failure}; trying again in {} s", pause.as_secs());
            }
        }
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            Progress::check_current()?;
            thread::sleep(left.min(POLL));
        }
        Ok(())
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        match self.runtime.take() {
            Some(runtime) if self.process == std::process::id() => runtime.shutdown_background(),
            // Its threads exist only in the parent.
            inherited => std::mem::forget(inherited),
        }
    }
}
