//! What a batch did.

use std::fmt;
use std::time::Duration;

/// The sizes and the time of a batch. It displays as a one-line summary.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The tensors decoded.
    pub tensors: usize,
    /// Those whose Zstandard frame the GPU decoded. The CPU unwraps any others.
    pub unwrapped_on_gpu: usize,
    /// The bytes of the inputs.
    pub bytes_in: u64,
    /// The bytes of the outputs.
    pub bytes_out: u64,
    /// The share of those that came from HCTN, which has no DCT. The CPU decompresses it.
    pub bytes_decoded_on_cpu: u64,
    /// The device scratch that the decoder has needed so far, and keeps.
    pub scratch_bytes: u64,
    /// The time from the call to the end of the GPU's work.
    pub elapsed: Duration,
}

impl Stats {
    pub(super) fn count(&mut self, input: &super::Input<'_>, len: usize) {
        self.tensors += 1;
        self.bytes_in += input.bytes.len() as u64;
        self.bytes_out += len as u64;
    }

    /// Output bytes for each input byte.
    pub fn ratio(&self) -> f64 {
        self.bytes_out as f64 / self.bytes_in.max(1) as f64
    }

    /// Output bytes a second.
    pub fn rate(&self) -> f64 {
        self.bytes_out as f64 / self.elapsed.as_secs_f64().max(1e-9)
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [input, output] = [self.bytes_in, self.bytes_out].map(|bytes| bytes as f64 / 1e6);
        let (ratio, time, rate) = (self.ratio(), self.elapsed.as_secs_f64() * 1e3, self.rate() / 1e9);
        write!(f, "{} tensor{}, ", self.tensors, if self.tensors == 1 { "" } else { "s" })?;
        write!(f, "{input:.2} MB to {output:.2} MB ({ratio:.2}x) in {time:.2} ms, {rate:.1} GB/s")?;
        if self.bytes_decoded_on_cpu > 0 {
            write!(f, "; {:.2} MB of HCTN decoded on the CPU", self.bytes_decoded_on_cpu as f64 / 1e6)?;
        }
        Ok(())
    }
}
