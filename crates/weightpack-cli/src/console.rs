//! Results, warnings, progress bars and Ctrl-C.

use std::io::{self, Write};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, mpsc};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use serde_json::Value;
use signal_hook::consts::{SIGINT, SIGTERM};
pub use weightpack::printable;
use weightpack::{Error, ErrorKind, Options, Progress, Result};

use crate::arguments::Common;
use crate::messages::describe;

/// Whether a signal has asked the command to stop. The first asking lets it remove its unfinished output, and
/// the second ends it at once. Signals keep their usual effect until this is first called.
pub fn interrupted() -> bool {
    static FLAG: LazyLock<Arc<AtomicBool>> = LazyLock::new(|| {
        let flag = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM] {
            let _ = signal_hook::flag::register_conditional_shutdown(signal, 130, flag.clone());
            let _ = signal_hook::flag::register(signal, flag.clone());
        }
        flag
    });
    FLAG.load(Relaxed)
}

/// JSON has its own escapes for the codes that its writer lets through.
fn printable_json(json: &Value) -> String {
    let mut out = String::new();
    for c in json.to_string().chars() {
        if c.is_ascii_graphic() || printable(c).starts_with(c) {
            out.push(c);
        } else {
            out.push_str(&format!("\\u{:04x}", u32::from(c)));
        }
    }
    out
}

pub fn warn(warning: impl std::fmt::Display) {
    let _ = writeln!(io::stderr(), "weightpack: warning: {warning}");
}

/// Prints an error, and returns the exit status for it.
pub fn complain(error: &Error) -> u8 {
    // The statuses are those of a program that the signal has killed.
    let status = match error.kind() {
        ErrorKind::Io(io::ErrorKind::BrokenPipe) => return 141,
        ErrorKind::Cancelled => 130,
        _ => 1,
    };
    let _ = writeln!(io::stderr(), "weightpack: {}", describe(error));
    status
}

pub struct Console<'a>(pub &'a Common);

impl Console<'_> {
    /// Prints a command's answer, in the form that was asked for.
    pub fn answer(&self, json: impl FnOnce() -> Value, text: impl FnOnce() -> String) -> Result<()> {
        self.write(io::stdout(), json, text)
    }

    /// The same for a summary, which `--quiet` leaves out.
    pub fn summary(&self, json: impl FnOnce() -> Value, text: impl FnOnce() -> String) -> Result<()> {
        self.summary_to(io::stdout(), json, text)
    }

    /// For a command whose standard output may be taken by a file's bytes.
    pub fn summary_to(
        &self,
        to: impl Write,
        json: impl FnOnce() -> Value,
        text: impl FnOnce() -> String,
    ) -> Result<()> {
        if self.0.quiet && !self.0.json { Ok(()) } else { self.write(to, json, text) }
    }

    fn write(
        &self,
        mut to: impl Write,
        json: impl FnOnce() -> Value,
        text: impl FnOnce() -> String,
    ) -> Result<()> {
        let answer = if self.0.json { printable_json(&json()) } else { text() };
        Ok(writeln!(to, "{}", answer.trim_end())?)
    }

    /// Runs and times a long call, with a bar if there is a terminal, and cancels it on a signal.
    pub fn watch<T>(
        &self,
        label: &'static str,
        call: impl FnOnce(Options) -> Result<T>,
    ) -> Result<(T, Duration)> {
        let progress = &Progress::default();
        let options = self.0.options()?.progress(progress);
        let bar = if self.0.quiet { ProgressBar::hidden() } else { ProgressBar::no_length() };
        let style =
            ProgressStyle::with_template("{msg} {wide_bar} {decimal_bytes}/{decimal_total_bytes} {eta}");
        let bar = bar.with_message(label).with_style(style.expect("the template is valid"));
        if interrupted() {
            progress.cancel();
        }
        let (running, done) = mpsc::channel::<()>();
        std::thread::scope(|scope| {
            scope.spawn(move || {
                while done.recv_timeout(Duration::from_millis(50)) == Err(mpsc::RecvTimeoutError::Timeout) {
                    bar.set_length(progress.total());
                    bar.set_position(progress.done());
                    if interrupted() {
                        progress.cancel();
                    }
                }
                bar.finish_and_clear();
            });
            let (_running, started) = (running, Instant::now());
            Ok((progress.scope(|| call(options))?, started.elapsed()))
        })
    }
}
