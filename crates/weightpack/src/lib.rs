//! Makes model checkpoints smaller and loads them straight into GPU memory, bit for bit.
//!
//! [`compress`], [`decompress`], [`verify`] and [`inspect`] work on files and folders. A [`Checkpoint`] lists
//! the tensors of a packed or plain one, and [`load`] or a [`GpuLoader`] fetches any of them.
//!
//! ```no_run
//! use weightpack::{Checkpoint, GpuLoader, Options};
//!
//! let options = Options::new();
//! weightpack::compress("model.safetensors", "model.safetensors.wpk", &options)?;
//!
//! let checkpoint = Checkpoint::open("model.safetensors.wpk")?;
//! let (on_gpu, stats) = GpuLoader::new(0)?.load(checkpoint.tensors(), &options)?;
//! println!("{stats}; the first tensor is at {:#x}", on_gpu[0].address());
//!
//! let rows = checkpoint.tensor("lm_head.weight")?.rows(1000..2000)?;
//! let (on_host, _) = weightpack::load([&rows], &options)?;
//! assert_eq!(on_host[0].len(), rows.byte_len());
//! # Ok::<(), weightpack::Error>(())
//! ```

mod address;
mod archive;
mod checkpoint;
mod commands;
mod dtype;
mod error;
mod formats;
mod io;
mod load;
mod options;
mod pack;
mod progress;
mod report;
pub mod resident;
mod workers;

pub use address::Address;
pub use archive::Loss;
pub use checkpoint::{Chain, Checkpoint, CodecUse, Folder, Tensor};
#[cfg(all(feature = "mount", target_os = "linux"))]
pub use commands::mount::Mount;
#[cfg(feature = "async")]
pub use commands::nonblocking;
pub use commands::{
    Diff, DiffKind, FileInfo, TensorDiff, ValueChange, compress, convert, copy, decompress, diff, hct,
    inspect, inspect_with, verify,
};
pub use commands::{cache, check_removable, compress_in_place, decompress_in_place, unlist};
pub use dtype::Dtype;
#[doc(hidden)]
pub use error::printable;
pub use error::{Error, ErrorKind, Hint};
pub use formats::is_packed_name;
#[cfg(feature = "remote")]
#[doc(hidden)]
pub use io::remote::{Listed, Prefix};
#[cfg(all(feature = "remote", fuzzing))]
pub use io::remote::{check_byte_ranges, check_journal};
pub use io::{HostBuffer, InMemory, Output, Sink, Source};
pub use load::{Excerpt, GpuLoader, Stats, apply, check_stored, load, load_into};
pub use options::{Codec, Device, Options};
pub use pack::{Contents, GpuSaver, TensorData, pack};
pub use progress::Progress;
pub use report::Report;
pub use weightpack_cuda as cuda;
pub use weightpack_rans::Isa;

/// The result of a call that can fail.
pub type Result<T> = std::result::Result<T, Error>;

/// What an archive's name ends with, after its source's whole name and a dot.
pub const EXTENSION: &str = "wpk";

#[cfg(doctest)]
#[doc = include_str!("../../../docs/rust.md")]
struct Guide;

const _: () = assert!(usize::BITS >= 64, "tensors and files past 4 GiB need 64-bit sizes");
