//! What a load did.

use std::fmt;
use std::time::Duration;

/// What a load did. It prints as a one-line summary.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The number of tensors.
    pub tensors: usize,
    /// The bytes read from files.
    pub bytes_in: u64,
    /// The bytes of tensors produced.
    pub bytes_out: u64,
    /// The share of `bytes_out` that a load to the GPU decoded on the CPU.
    pub bytes_decoded_on_cpu: u64,
    /// The time that the call took.
    pub elapsed: Duration,
}

impl Stats {
    /// Bytes of tensors per second.
    pub fn rate(&self) -> f64 {
        self.bytes_out as f64 / self.elapsed.as_secs_f64().max(1e-9)
    }

    pub(super) fn add_bytes(&mut self, other: &Self) {
        self.bytes_in += other.bytes_in;
        self.bytes_out += other.bytes_out;
        self.bytes_decoded_on_cpu += other.bytes_decoded_on_cpu;
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [read, out, on_cpu] =
            [self.bytes_in, self.bytes_out, self.bytes_decoded_on_cpu].map(|n| n as f64 / 1e6);
        let milliseconds = self.elapsed.as_secs_f64() * 1e3;
        let rate = self.rate() / 1e9;
        write!(
            f,
            "{} tensors, {out:.1} MB from {read:.1} MB, in {milliseconds:.1} ms ({rate:.2} GB/s)",
            self.tensors
        )?;
        if self.bytes_decoded_on_cpu > 0 {
            write!(f, "; {on_cpu:.3} MB decoded on the CPU")?;
        }
        Ok(())
    }
}
