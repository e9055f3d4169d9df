//! Which failures of a request are tried again, when, and for how long.

use std::error::Error as StdError;
use std::hash::{BuildHasher, RandomState};
use std::sync::Mutex;
use std::time::{Duration, Instant, SystemTime};
use std::{fmt, io};

use chrono::DateTime;
use reqwest::StatusCode;
use reqwest::header::{DATE, HeaderMap, RETRY_AFTER};

use crate::workers::lock;
use crate::{Error, ErrorKind, Result};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const MAX_PAUSE: Duration = Duration::from_secs(5);
/// A server may ask one request to wait this often, and this long each time. The Hub's quotas last five minutes.
const MAX_STATED_WAITS: u32 = 10;
const MAX_STATED_WAIT: Duration = Duration::from_secs(600);
/// A reply has stalled if it brings fewer bytes than this in [`Timeouts::stall`].
pub(super) const MIN_PROGRESS: usize = 16 << 10;

#[derive(Clone, Copy)]
pub(super) struct Timeouts {
    pub(super) stall: Duration,
    /// How long failures are tried again while no request has succeeded, so that a wrong address fails soon.
    pub(super) first_contact: Duration,
    /// How long they are tried again after that.
    pub(super) outage: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            stall: Duration::from_secs(30),
            first_contact: Duration::from_secs(5),
            outage: Duration::from_secs(90),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Retry {
    Never,
    /// After a pause that doubles with each failure.
    WithBackoff,
    /// The transfer broke after it had made progress, so earlier failures no longer count.
    Afresh,
    /// When the server says.
    After(Duration),
}

/// The failure of one attempt.
#[derive(Clone, Debug)]
pub(super) struct Failure {
    pub(super) error: Error,
    pub(super) retry: Retry,
}

/// The result of one attempt.
pub(super) type Attempt<T> = std::result::Result<T, Failure>;

impl Failure {
    pub(super) fn transient(kind: io::ErrorKind, cause: impl fmt::Display) -> Self {
        Self { error: Error::new(ErrorKind::Io(kind), cause), retry: Retry::WithBackoff }
    }

    /// A reply that is not a success. Its body is left out, since servers repeat a request's secrets there.
    pub(super) fn refusal(status: StatusCode, headers: &HeaderMap) -> Self {
        let (kind, meaning) = match status.as_u16() {
            401 | 403 => (io::ErrorKind::PermissionDenied, "the server refuses access"),
            404 | 410 => (io::ErrorKind::NotFound, "the server has no such file"),
            416 => (io::ErrorKind::UnexpectedEof, "it is shorter than it was"),
            429 => (io::ErrorKind::Other, "the server limits the rate of requests"),
            _ => (io::ErrorKind::Other, "the request failed"),
        };
        let error = Error::new(ErrorKind::Io(kind), format_args!("{meaning} ({status})"));
        let retry = match (status.as_u16(), stated_wait(status, headers)) {
            (501 | 505, _) => Retry::Never,
            (408 | 429 | 500.., Some(wait)) => Retry::After(wait),
            (408 | 429 | 500.., None) => Retry::WithBackoff,
            _ => Retry::Never,
        };
        Self { error: error.with_http_status(status.as_u16()), retry }
    }

    /// A connection that could not be made, or broke. Only the innermost cause is told: the outer ones name the URL.
    pub(super) fn transport(error: &(dyn StdError + 'static)) -> Self {
        let cause = innermost(error);
        let kind = cause.downcast_ref().map_or(io::ErrorKind::Other, io::Error::kind);
        // Elsewhere these two mean that a file has shrunk, and that standard output was closed.
        let kind = match kind {
            io::ErrorKind::UnexpectedEof | io::ErrorKind::BrokenPipe => io::ErrorKind::ConnectionReset,
            kind => kind,
        };
        Self::transient(kind, format_args!("the connection failed: {cause}"))
    }

    pub(super) fn after_progress(mut self, has_progressed: bool) -> Self {
        if has_progressed && self.retry == Retry::WithBackoff {
            self.retry = Retry::Afresh;
        }
        self
    }
}

pub(super) fn innermost<'a>(mut error: &'a (dyn StdError + 'static)) -> &'a (dyn StdError + 'static) {
    while let Some(source) = error.source() {
        error = source;
    }
    error
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, retry: Retry::Never }
    }
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        let retry = if error.is_builder() { Retry::Never } else { Retry::WithBackoff };
        Self { retry, ..Self::transport(&error.without_url()) }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl StdError for Failure {}

pub(super) fn header(headers: &HeaderMap, name: impl AsRef<str>) -> Option<&str> {
    headers.get(name.as_ref())?.to_str().ok()
}

pub(super) fn date_header(headers: &HeaderMap, name: impl AsRef<str>) -> Option<SystemTime> {
    DateTime::parse_from_rfc2822(header(headers, name)?).ok().map(SystemTime::from)
}

/// How long the server asks us to wait: by the Hub's `RateLimit: "api";r=0;t=55`, or else by `Retry-After`.
fn stated_wait(status: StatusCode, headers: &HeaderMap) -> Option<Duration> {
    if status == StatusCode::TOO_MANY_REQUESTS {
        for limit in header(headers, "ratelimit").unwrap_or_default().split(',') {
            let field =
                |name| limit.split(';').find_map(|field| field.trim().strip_prefix(name)?.parse().ok());
            if let (Some(0), Some(seconds)) = (field("r="), field("t=")) {
                return Some(Duration::from_secs(seconds));
            }
        }
    }
    if let Ok(seconds) = header(headers, RETRY_AFTER)?.parse() {
        return Some(Duration::from_secs(seconds));
    }
    let now = date_header(headers, DATE).unwrap_or_else(SystemTime::now);
    Some(date_header(headers, RETRY_AFTER)?.duration_since(now).unwrap_or_default())
}

/// The attempts so far at one request.
pub(super) struct Backoff {
    patience: Duration,
    failing_since: Instant,
    pause: Duration,
    stated_waits: u32,
}

impl Backoff {
    pub(super) fn new(patience: Duration) -> Self {
        Self { patience, failing_since: Instant::now(), pause: FIRST_PAUSE, stated_waits: 0 }
    }

    /// How long to pause before the next attempt, or the error with which to give up.
    pub(super) fn pause_after(&mut self, failure: &Failure) -> Result<Duration> {
        let error = failure.error.clone();
        match failure.retry {
            Retry::Never => Err(error),
            Retry::After(wait) if wait > MAX_STATED_WAIT || self.stated_waits == MAX_STATED_WAITS => {
                Err(error.and(format_args!("it asks to try again in {} s", wait.as_secs())))
            }
            Retry::After(wait) => {
                // Servers round the wait down to whole seconds.
                let pause = wait + Duration::from_secs(1);
                self.stated_waits += 1;
                self.failing_since = Instant::now() + pause;
                Ok(pause)
            }
            Retry::Afresh => {
                self.failing_since = Instant::now();
                self.pause = FIRST_PAUSE;
                Ok(Duration::ZERO)
            }
            Retry::WithBackoff if self.failing_since.elapsed() >= self.patience => Err(error),
            Retry::WithBackoff => {
                // Jitter keeps parallel requests from coming back together.
                let percent = 50 + (RandomState::new().hash_one(()) % 50) as u32;
                let pause = self.pause * percent / 100;
                self.pause = MAX_PAUSE.min(2 * self.pause);
                Ok(pause.min(self.patience.saturating_sub(self.failing_since.elapsed())))
            }
        }
    }
}

/// A value on which one thread at a time makes requests. If it gives up, the threads that were waiting share its
/// error; otherwise each in turn would sit through all the retries again.
pub(super) struct SingleFlight<T>(Mutex<Flight<T>>);

struct Flight<T> {
    value: T,
    last_failure: Option<(Instant, Error)>,
}

impl<T> SingleFlight<T> {
    pub(super) fn new(value: T) -> Self {
        Self(Mutex::new(Flight { value, last_failure: None }))
    }

    pub(super) fn run<R>(&self, work: impl FnOnce(&mut T) -> Result<R>) -> Result<R> {
        let arrived = Instant::now();
        let mut flight = lock(&self.0);
        if let Some((failed, error)) = &flight.last_failure
            && *failed > arrived
        {
            return Err(error.clone());
        }
        let result = work(&mut flight.value);
        if let Err(error) = &result
            && error.kind() != ErrorKind::Cancelled
        {
            flight.last_failure = Some((Instant::now(), error.clone()));
        }
        result
    }
}
