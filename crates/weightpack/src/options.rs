//! Settings that calls share.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use weightpack_dct::hct::ReadOptions;

use crate::{Checkpoint, Error, ErrorKind, Isa, Progress, Result};

/// More threads than this would take the buffers past the documented memory limit.
const MAX_DEFAULT_THREADS: usize = 48;

/// A connection is slow to start and limited in speed, so each carries much and there are many.
const REMOTE: Parallelism = Parallelism { threads: 24, batch_len: 4 << 20 };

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
        device.ok_or_else(|| bad_argument(format_args!("\"{text}\" is not cpu, cuda or cuda:N")))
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

/// Settings for a call. A call refuses one that it cannot honour: a GPU for work that runs on the CPU, or a way of
/// packing for a file that is not packed. Calls that only read pass over the settings for writing, so that one value
/// serves for both saving and loading.
#[derive(Clone, Debug)]
pub struct Options {
    pub(crate) threads: usize,
    pub(crate) force: bool,
    pub(crate) keep_exact: bool,
    pub(crate) follow_links: bool,
    pub(crate) standard_streams: bool,
    pub(crate) accepted: Vec<PathBuf>,
    pub(crate) include: Vec<String>,
    pub(crate) exclude: Vec<String>,
    pub(crate) codec: Codec,
    pub(crate) best: bool,
    pub(crate) base: Option<Arc<Checkpoint>>,
    pub(crate) destination: Option<Destination>,
    pub(crate) bits: Option<f64>,
    pub(crate) hct_retention: Option<f32>,
    pub(crate) hct_reading: Option<ReadOptions>,
    pub(crate) device: Device,
    pub(crate) isa: Isa,
    pub(crate) progress: Progress,
}

/// Where an archive will lie, for the paths to its base.
#[derive(Clone, Debug)]
pub(crate) enum Destination {
    Path(PathBuf),
    /// The base is packed along with the source, so the way between their archives is that between them.
    AsSource,
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self {
            threads: 0,
            force: false,
            keep_exact: false,
            follow_links: false,
            standard_streams: false,
            accepted: Vec::new(),
            include: Vec::new(),
            exclude: Vec::new(),
            codec: Codec::default(),
            best: false,
            base: None,
            destination: None,
            bits: None,
            hct_retention: None,
            hct_reading: None,
            device: Device::default(),
            isa: Isa::best(),
            progress: Progress::default(),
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

    /// Whether to refuse, even with [`force`](Self::force), to replace an exact file with lossy weights. It is for an
    /// output whose name the user did not choose.
    pub fn keep_exact(self, keep_exact: bool) -> Self {
        Self { keep_exact, ..self }
    }

    /// Whether to follow every link that leaves a source folder. Otherwise only those to weights, and those into a hub
    /// cache, are followed, and any other is an error.
    pub fn follow_links(self, follow_links: bool) -> Self {
        Self { follow_links, ..self }
    }

    /// Whether `-` means standard input or output, as it does on the command line, to [`compress`](crate::compress),
    /// [`decompress`](crate::decompress), [`verify`](crate::verify), [`inspect_with`](crate::inspect_with),
    /// [`convert`](crate::convert()) and [`diff`](crate::diff()).
    pub fn standard_streams(self, standard_streams: bool) -> Self {
        Self { standard_streams, ..self }
    }

    /// Files of a source folder, by relative path, that were changed or removed on purpose. They are taken as they are,
    /// whatever its manifest or a shard index says.
    pub fn accept(self, names: impl IntoIterator<Item = impl AsRef<Path>>) -> Self {
        Self { accepted: names.into_iter().map(|name| name.as_ref().to_owned()).collect(), ..self }
    }

    /// Takes only those files of a source folder whose relative path, packed or original, matches one of these
    /// patterns. `*` matches slashes too. With none, all files are taken, but from the Hub only one format of a model.
    pub fn include(self, patterns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { include: patterns.into_iter().map(Into::into).collect(), ..self }
    }

    /// Leaves out the files that match one of these patterns, even if they are [included](Self::include).
    pub fn exclude(self, patterns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { exclude: patterns.into_iter().map(Into::into).collect(), ..self }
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
    /// It may be a difference itself. Where it is a folder, each file also uses its counterpart in that.
    pub fn base(self, base: impl Into<Arc<Checkpoint>>) -> Self {
        Self { base: Some(base.into()), ..self }
    }

    /// The path that an archive will have. It then records where a local base lies from there, and finds that by itself.
    /// [`compress`](crate::compress) knows this already.
    pub fn destination(self, path: impl AsRef<Path>) -> Self {
        Self { destination: Some(Destination::Path(path.as_ref().to_owned())), ..self }
    }

    /// Makes packing **lossy**: large matrices are rounded to this many bits for each weight, from 3 to 8.
    pub fn bits(self, bits: f64) -> Self {
        Self { bits: Some(bits), ..self }
    }

    /// Makes [`compress`](crate::compress) write [HCT](crate::hct), which is **lossy**, with the DCT on the options'
    /// device. Floating-point tensors of two or more dimensions keep the share `retention` of their coefficients. The
    /// others are stored as they are. So, with a warning, is one that HCT's f16 cannot hold.
    pub fn hct(self, retention: f32) -> Self {
        Self { hct_retention: Some(retention), ..self }
    }

    /// How to read HCT. The source must then be HCT, or a folder with some, which is all decoded.
    pub fn hct_reading(self, reading: ReadOptions) -> Self {
        Self { hct_reading: Some(reading), ..self }
    }

    /// Where [`decompress`](crate::decompress) and [`verify`](crate::verify) decode. To load to a GPU, use a
    /// [`GpuLoader`](crate::GpuLoader), which refuses to be given another GPU than its own.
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

    /// The path or address that the archive will have, if it is known.
    pub(crate) fn output(&self) -> Option<&Path> {
        match &self.destination {
            Some(Destination::Path(path)) => Some(path),
            _ => None,
        }
    }

    pub(crate) fn has_filters(&self) -> bool {
        self.best || self.base.is_some() || self.bits.is_some()
    }

    /// The same options with another base, or none.
    pub(crate) fn with_base(&self, base: Option<Arc<Checkpoint>>) -> Self {
        Self { base, ..self.clone() }
    }

    /// The same options, for a step of a call that runs on the CPU whatever the call's device.
    pub(crate) fn on_cpu(&self) -> Self {
        self.clone().device(Device::Cpu)
    }

    /// Fails if a GPU is asked for. `work` names what runs on the CPU.
    pub(crate) fn refuse_gpu(&self, work: &str) -> Result<()> {
        match self.device {
            Device::Cpu => Ok(()),
            device => Err(bad_argument(format_args!("{work} runs on the CPU, and cannot use {device}"))),
        }
    }

    /// Fails if a GPU is asked for, and it is not the one that does the work.
    pub(crate) fn refuse_other_gpu(&self, ordinal: usize) -> Result<()> {
        match self.device {
            Device::Cuda(asked) if asked != ordinal => Err(bad_argument(format_args!(
                "the work runs on cuda:{ordinal}, and cannot use cuda:{asked}"
            ))),
            _ => Ok(()),
        }
    }

    /// Fails if a way of packing is asked for. `output` names what is written in place of an archive.
    pub(crate) fn refuse_packing(&self, output: &str) -> Result<()> {
        let setting = match self {
            Self { hct_retention: Some(_), .. } => return Err(hct_needs_compress()),
            Self { bits: Some(_), .. } => "a bit rate",
            Self { base: Some(_), .. } => "a base",
            Self { best: true, .. } => "the best mode",
            Self { codec: Codec::Zstd | Codec::Lz4, .. } => "a codec",
            _ => return Ok(()),
        };
        Err(bad_argument(format_args!("{setting} is for archives, and cannot be used for {output}")))
    }

    /// Fails unless a file can be packed with these settings.
    pub(crate) fn check_for_packing(&self) -> Result<()> {
        if self.hct_retention.is_some() {
            return Err(hct_needs_compress());
        }
        self.refuse_gpu("packing a file")?;
        let cause = match self.bits {
            Some(bits) if !(3.0..=8.0).contains(&bits) => "the bits for each weight must be from 3 to 8",
            Some(_) if self.base.is_some() => "a lossy archive cannot have a base",
            _ if self.has_filters() && self.codec != Codec::Auto => {
                "the best mode, a base and a bit rate work only with the codec auto"
            }
            _ => return Ok(()),
        };
        Err(bad_argument(cause))
    }

    /// Fails if a way of reading HCT is asked for, since a checkpoint's tensors were listed without it.
    pub(crate) fn refuse_hct_reading(&self) -> Result<()> {
        match self.hct_reading {
            Some(_) => {
                Err(bad_argument("a way of reading HCT is for whole files, and cannot be used for a load"))
            }
            None => Ok(()),
        }
    }

    /// The same options, for loading tensors that were listed with their way of reading HCT.
    pub(crate) fn without_hct_reading(&self) -> Self {
        Self { hct_reading: None, ..self.clone() }
    }

    /// Threads for the DCT, which uses rayon. They last for one call, since the global pool would be dead in a forked
    /// child.
    pub(crate) fn rayon_pool(&self) -> Result<rayon::ThreadPool> {
        let threads = self.parallelism(false, 1, u64::MAX).threads;
        Ok(rayon::ThreadPoolBuilder::new().num_threads(threads).build().map_err(std::io::Error::other)?)
    }

    /// How to share out this many bytes. `batch_len` is the best for a source that is close by.
    pub(crate) fn parallelism(&self, is_remote: bool, batch_len: usize, bytes: u64) -> Parallelism {
        let batch_len = if is_remote { REMOTE.batch_len } else { batch_len };
        let batches = bytes.div_ceil(batch_len as u64) as usize;
        let threads = match self.threads {
            _ if batches <= 1 => 1,
            0 if is_remote => REMOTE.threads,
            0 => std::thread::available_parallelism().map_or(1, usize::from).min(MAX_DEFAULT_THREADS),
            threads => threads,
        };
        Parallelism { threads: threads.min(batches.max(1)), batch_len }
    }
}

fn hct_needs_compress() -> Error {
    bad_argument("HCT is written only by compressing a file or folder")
}

fn bad_argument(cause: impl fmt::Display) -> Error {
    Error::new(ErrorKind::BadArgument, cause)
}

/// How many threads work, and how many bytes each reads at a time.
#[derive(Clone, Copy)]
pub(crate) struct Parallelism {
    pub(crate) threads: usize,
    pub(crate) batch_len: usize,
}
