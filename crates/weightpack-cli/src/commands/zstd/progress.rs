//! The count of the bytes read, on standard error.

use std::io::{self, Read, Write};
use std::time::{Duration, Instant};

use crate::units::size;

const INTERVAL: Duration = Duration::from_millis(200);
const LINE_WIDTH: usize = 32;

/// Counts what is read through it. It is plain text, since `--progress` asks for it in a log too.
pub struct Counter<R> {
    input: R,
    pub read: u64,
    total: Option<u64>,
    is_shown: bool,
    last_shown: Option<Instant>,
}

impl<R> Counter<R> {
    pub fn new(input: R, total: Option<u64>, is_shown: bool) -> Self {
        Self { input, read: 0, total, is_shown, last_shown: None }
    }
}

impl<R: Read> Read for Counter<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.input.read(buffer)?;
        self.read += len as u64;
        if self.is_shown && self.last_shown.is_none_or(|then| then.elapsed() >= INTERVAL) {
            self.last_shown = Some(Instant::now());
            let mut line = format!("read {}", size(self.read));
            if let Some(total) = self.total {
                line += &format!(" of {}", size(total));
            }
            let _ = write!(io::stderr(), "\r{line:LINE_WIDTH$}");
        }
        Ok(len)
    }
}

impl<R> Drop for Counter<R> {
    fn drop(&mut self) {
        if self.last_shown.is_some() {
            let _ = write!(io::stderr(), "\r{:LINE_WIDTH$}\r", "");
        }
    }
}
