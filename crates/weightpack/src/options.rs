//! Settings that calls share.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use crate::{Checkpoint, Error, ErrorKind, Isa, Progress, Result};

/// More threads than this would take the buffers past the documented memory limit.
const MOST_DEFAULT_THREADS: usize = 48;

/// A connection is slow to start and limited in speed, so each carries much and there are many.
const DISTANT: Pace = Pace { threads: 24, batch_len: 4 << 20 };

/// How chunks are compressed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Codec {
    /// The tensor codec, and Zstandard where matches pay.
    #[default]
    Auto,
    /// Zstandard frames.
    Zstd,
    /// LZ4 blocks.
    Lz4,
}

/// Where decoding runs. It parses from, and prints as, `cpu`, `cuda` or `cuda:N`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The processor.
    #[default]
    Cpu,
    /// The CUDA device of this number.
    Cuda(usize),
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let device = match text {
            "cpu" => Some(Self::Cpu),
            "cuda" => Some(Self::Cuda(0)),
            _ => text.strip_prefix("cuda:").and_then(|number| number.parse().ok()).map(Self::Cuda),
        };
        device.ok_or_else(|| {
            Error::new(ErrorKind::BadArgument, format!("\"{text}\" is not cpu, cuda or cuda:N"))
        })
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

/// Settings for a call. Each call uses those that apply to it.
#[derive(Clone, Debug)]
pub struct Options {
    pub(crate) threads: usize,
    pub(crate) force: bool,
    pub(crate) codec: Codec,
    pub(crate) best: bool,
    pub(crate) base: Option<Arc<Checkpoint>>,
    pub(crate) bits: Option<f64>,
    pub(crate) device: Device,
    pub(crate) isa: Isa,
    pub(crate) progress: Progress,
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        let (codec, device, progress) = Default::default();
        Self {
            threads: 0,
            force: false,
            codec,
            best: false,
            base: None,
            bits: None,
            device,
            isa: Isa::best(),
            progress,
        }
    }

    /// The most threads to use. The default, 0, chooses from the number of cores.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// Whether existing output may be replaced. The source and the base never are.
    pub fn force(self, force: bool) -> Self {
        Self { force, ..self }
    }

    /// How to compress.
    pub fn codec(self, codec: Codec) -> Self {
        Self { codec, ..self }
    }

    /// Whether to pack for the smallest size, which takes longer. It is still exact.
    pub fn best(self, best: bool) -> Self {
        Self { best, ..self }
    }

    /// A model to store differences from. Decoding such an archive needs the same weights, in any container or shards.
    pub fn base(self, base: impl Into<Arc<Checkpoint>>) -> Self {
        Self { base: Some(base.into()), ..self }
    }

    /// Makes packing **lossy**: large matrices are rounded to this many bits for each weight, from 3 to 8.
    pub fn bits(self, bits: f64) -> Self {
        Self { bits: Some(bits), ..self }
    }

    /// Where [`decompress`](crate::decompress) and [`verify`](crate::verify) decode.
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// The instruction set of the tensor codec. The default is the fastest, and the bytes are the same.
    pub fn isa(self, isa: Isa) -> Self {
        Self { isa, ..self }
    }

    /// Lets another thread watch or cancel the call.
    pub fn progress(self, progress: &Progress) -> Self {
        Self { progress: progress.clone(), ..self }
    }

    pub(crate) fn has_filters(&self) -> bool {
        self.best || self.base.is_some() || self.bits.is_some()
    }

    /// How to share out this many bytes. `batch_len` is the best for a source that is close by.
    pub(crate) fn pace(&self, is_distant: bool, batch_len: usize, bytes: u64) -> Pace {
        let batch_len = if is_distant { DISTANT.batch_len } else { batch_len };
        let batches = bytes.div_ceil(batch_len as u64) as usize;
        let threads = match self.threads {
            _ if batches <= 1 => 1,
            0 if is_distant => DISTANT.threads,
            0 => std::thread::available_parallelism().map_or(1, usize::from).min(MOST_DEFAULT_THREADS),
            threads => threads,
        };
        Pace { threads: threads.min(batches.max(1)), batch_len }
    }
}

/// How many threads work, and how many bytes each reads at a time.
#[derive(Clone, Copy)]
pub(crate) struct Pace {
    pub(crate) threads: usize,
    pub(crate) batch_len: usize,
}
