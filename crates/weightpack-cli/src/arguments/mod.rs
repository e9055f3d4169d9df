//! The command line's grammar and help.

mod disk;
mod zstd;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};
use weightpack::hct::ReadOptions;
use weightpack::{Device, Error, ErrorKind, Isa, Options, Result};

use crate::modes::{Base, Modes};
pub use disk::{Cache, CachedModels, Mount};
pub use zstd::{Zstd, respell_zstd_flags};

const EXAMPLES: &str = "\
A SRC is a file, a folder, hf://owner/name[@revision][/path], https://host/file, or an address in a store:
s3://bucket/key, gs://bucket/key or az://container/key. A DST may be in a store too.
A - is standard input or output.

Examples:
  weightpack compress model.safetensors          writes model.safetensors.wpk
  weightpack compress hf://openai/whisper-tiny   writes the folder whisper-tiny.wpk
  weightpack decompress model.safetensors.wpk    gives back the same bytes
  weightpack bench model.safetensors             packs, loads, compares, and prints size and speeds";

/// Makes model checkpoints smaller and loads them straight into GPU memory, bit for bit
#[derive(Parser)]
#[command(name = "weightpack", bin_name = "weightpack", version, after_help = EXAMPLES)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Pack a file, or the weight files of a folder
    Compress(Compress),
    /// Restore the original bytes from an archive, a packed folder, or a .zst or .lz4 file; or decode HCT
    Decompress(Decompress),
    /// Decode and check everything, and write nothing
    Verify(Verify),
    /// List tensors, codecs and sizes
    Info(Info),
    /// Say which tensors of two checkpoints differ, and by how much
    Diff(Diff),
    /// Write any checkpoint as one safetensors file, plain or packed
    Convert(Convert),
    /// Run a program so that its Python libraries open packed models, as after weightpack.enable()
    Run {
        /// The program and its arguments
        #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
        program: Vec<OsString>,
    },
    /// Compress or restore the models in the Hugging Face cache, in place
    #[command(subcommand)]
    Cache(Cache),
    /// Show a packed folder as its original files, read-only, for any program; runs until stopped
    Mount(Mount),
    /// Compress, load, compare every byte, and print size and speeds
    Bench(Bench),
    /// Show the CPU path, the driver, the GPUs, and what is missing
    Doctor(Common),
    /// Compress or decompress Zstandard files and pipes, with the flags of zstd(1)
    Zstd(Box<Zstd>),
    /// Print a script that completes these commands and flags in a shell
    Completions {
        /// The shell to write it for
        shell: clap_complete::Shell,
    },
    /// Run HCT's six conformance vectors
    Conformance(Conformance),
}

#[derive(Args, Default)]
pub struct Common {
    /// Print no progress or summary
    #[arg(short, long)]
    pub quiet: bool,
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
    /// Use at most N threads [default: from the number of cores]
    #[arg(long, value_name = "N")]
    pub threads: Option<usize>,
}

impl Common {
    /// The instruction set that `WEIGHTPACK_ISA` names, or the fastest.
    pub fn isa() -> Result<Isa> {
        let Ok(name) = std::env::var("WEIGHTPACK_ISA") else { return Ok(Isa::best()) };
        Isa::named(&name).ok_or_else(|| {
            let known: Vec<_> = Isa::available().map(Isa::name).collect();
            Error::new(
                ErrorKind::BadArgument,
                format!("WEIGHTPACK_ISA is {name}, but this processor has {}", known.join(", ")),
            )
        })
    }

    pub fn options(&self) -> Result<Options> {
        Ok(Options::new().threads(self.threads.unwrap_or(0)).isa(Self::isa()?))
    }
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Codec {
    /// The tensor codec, and zstd where matches pay
    Auto,
    /// Zstandard frames
    Zstd,
    /// LZ4 blocks
    Lz4,
    /// Lossy: the largest DCT coefficients. For smooth data, not for language-model weights
    Hct,
}

impl TryFrom<Codec> for weightpack::Codec {
    type Error = Error;

    fn try_from(codec: Codec) -> Result<Self> {
        match codec {
            Codec::Auto => Ok(Self::Auto),
            Codec::Zstd => Ok(Self::Zstd),
            Codec::Lz4 => Ok(Self::Lz4),
            Codec::Hct => Err(Error::new(ErrorKind::BadArgument, "hct is lossy, and only compress takes it")),
        }
    }
}

#[derive(Args)]
pub struct Patterns {
    /// Take only the files that match, such as '*.json' or 'unet/'. May be repeated [default: all, but from the Hub
    /// one format of each model]
    #[arg(long, value_name = "PATTERN", help_heading = "Folders")]
    pub include: Vec<String>,
    /// Leave out the files that match. May be repeated
    #[arg(long, value_name = "PATTERN", help_heading = "Folders")]
    pub exclude: Vec<String>,
}

impl Patterns {
    pub fn apply(&self, options: Options) -> Options {
        options.include(&self.include).exclude(&self.exclude)
    }
}

#[derive(Args)]
pub struct Compress {
    /// The file, folder or address to pack
    #[arg(value_name = "SRC")]
    pub source: PathBuf,
    /// Where to write [default: SRC.wpk]
    #[arg(short, long, value_name = "DST")]
    pub output: Option<PathBuf>,
    /// Replace each weight file by its archive, once that is on the disk and verified
    #[arg(long, conflicts_with_all = ["output", "follow_links", "include", "exclude"])]
    pub in_place: bool,
    /// Replace existing output
    #[arg(short, long)]
    pub force: bool,
    #[command(flatten)]
    pub common: Common,
    #[command(flatten, next_help_heading = "Smaller files")]
    pub modes: Modes,
    #[command(flatten)]
    pub patterns: Patterns,
    /// Follow all links that leave the folder, and not only those to weights or into a hub cache
    #[arg(long, help_heading = "Folders")]
    pub follow_links: bool,
    /// Keep this dead link as a link, though weights should be behind it. May be repeated
    #[arg(long, value_name = "NAME", help_heading = "Folders")]
    pub accept: Vec<PathBuf>,
    /// How to compress
    #[arg(long, value_enum, default_value = "auto", help_heading = "Other codecs")]
    pub codec: Codec,
    /// The share of the coefficients that --codec hct keeps [default: 0.7]
    #[arg(long, value_name = "R", help_heading = "Other codecs")]
    pub retention: Option<f32>,
    /// Where --codec hct runs its DCT: cpu, cuda or cuda:N
    #[arg(long, default_value = "cpu", help_heading = "Other codecs")]
    pub device: Device,
}

#[derive(Args)]
pub struct HctReading {
    /// The shape of an HCT tensor whose file stores none
    #[arg(long, value_name = "R,C", value_delimiter = ',', help_heading = "HCT files")]
    pub shape: Option<Vec<usize>>,
    /// Decode only the first N fragments of each HCT tensor
    #[arg(long, value_name = "N", help_heading = "HCT files")]
    pub fragments: Option<usize>,
}

impl HctReading {
    pub fn apply(&self, options: Options) -> Options {
        if self.shape.is_none() && self.fragments.is_none() {
            return options;
        }
        let mut reading = ReadOptions::new();
        if let Some(shape) = &self.shape {
            reading = reading.shape(shape);
        }
        if let Some(count) = self.fragments {
            reading = reading.first_fragments(count);
        }
        options.hct_reading(reading)
    }
}

#[derive(Args)]
pub struct Decompress {
    /// The file, folder or address to restore
    #[arg(value_name = "SRC")]
    pub source: PathBuf,
    /// Where to write [default: SRC without its extension]
    #[arg(short, long, value_name = "DST")]
    pub output: Option<PathBuf>,
    /// Replace each archive by its original, once that is on the disk and verified
    #[arg(long, conflicts_with_all = ["output", "follow_links", "include", "exclude"])]
    pub in_place: bool,
    /// Replace existing output
    #[arg(short, long)]
    pub force: bool,
    #[command(flatten)]
    pub base: Base,
    /// Where to decode: cpu, cuda or cuda:N
    #[arg(long, default_value = "cpu")]
    pub device: Device,
    /// Take this file as it is, though it was edited or removed after packing. May be repeated
    #[arg(long, value_name = "NAME", help_heading = "Folders")]
    pub accept: Vec<PathBuf>,
    #[command(flatten)]
    pub patterns: Patterns,
    /// Follow all links that leave the folder, and not only those to weights or into a hub cache
    #[arg(long, help_heading = "Folders")]
    pub follow_links: bool,
    #[command(flatten)]
    pub hct: HctReading,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
pub struct Verify {
    /// The file, folder or address to check
    #[arg(value_name = "SRC")]
    pub source: PathBuf,
    #[command(flatten)]
    pub base: Base,
    /// Where to decode: cpu, cuda or cuda:N
    #[arg(long, default_value = "cpu")]
    pub device: Device,
    /// Take this file as it is, though it was edited or removed after packing. May be repeated
    #[arg(long, value_name = "NAME", help_heading = "Folders")]
    pub accept: Vec<PathBuf>,
    #[command(flatten)]
    pub hct: HctReading,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
pub struct Info {
    /// The file, folder or address to describe
    #[arg(value_name = "SRC")]
    pub source: PathBuf,
    /// List every tensor, however many there are
    #[arg(long)]
    pub all: bool,
    #[command(flatten)]
    pub hct: HctReading,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
#[command(
    after_help = "The exit status is 0 if all tensors are the same, 1 if any differs, and 2 if that is not known."
)]
pub struct Diff {
    /// A file, folder or address that holds one model, plain or packed
    #[arg(value_name = "A")]
    pub a: PathBuf,
    /// Another. If either is stored as a difference from the other, no --base is needed
    #[arg(value_name = "B")]
    pub b: PathBuf,
    #[command(flatten)]
    pub base: Base,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
pub struct Convert {
    /// A file, folder or address that holds one model, plain or packed
    #[arg(value_name = "SRC")]
    pub source: PathBuf,
    /// Where to write. It is packed if it ends in .wpk
    #[arg(short, long, value_name = "DST")]
    pub output: PathBuf,
    /// Take only the tensors whose whole names match, as in 'model.layers.0.*'. May be repeated
    #[arg(long, value_name = "PATTERN")]
    pub only: Vec<String>,
    /// Replace existing output
    #[arg(short, long)]
    pub force: bool,
    /// Take longer for a smaller archive that is still exact
    #[arg(long)]
    pub best: bool,
    /// The model that SRC is stored as a difference from
    #[arg(long, value_name = "MODEL")]
    pub base: Option<PathBuf>,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
pub struct Bench {
    /// A safetensors file, or a folder or address that holds one model. Its packed copy goes in TMPDIR
    #[arg(value_name = "SRC")]
    pub source: PathBuf,
    /// Where to load: cpu, cuda or cuda:N [default: the GPU if there is one]
    #[arg(long)]
    pub device: Option<Device>,
    /// How to compress
    #[arg(long, value_enum, default_value = "auto")]
    pub codec: Codec,
    /// Take longer for a smaller archive that is still exact
    #[arg(long)]
    pub best: bool,
    #[command(flatten)]
    pub base: Base,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
#[command(after_help = "The exit status is 0 if all pass, 1 if any fails, and 2 if the GPU did not start.")]
pub struct Conformance {
    /// Where to decode: cpu, cuda or cuda:N
    #[arg(long, default_value = "cuda")]
    pub device: Device,
    #[command(flatten)]
    pub common: Common,
}
