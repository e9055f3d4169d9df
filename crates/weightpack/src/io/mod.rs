//! Where bytes come from and go to: addresses, sources, change stamps and host memory.

pub(crate) mod access;
pub(crate) mod fingerprint;
mod host_buffer;
mod local_file;
pub(crate) mod location;
mod names;
pub(crate) mod output;
mod pages;
#[cfg(feature = "remote")]
pub(crate) mod remote;
mod sink;
mod source;
mod spool;
pub(crate) mod tree;
pub(crate) mod work_folder;

pub use host_buffer::HostBuffer;
pub(crate) use host_buffer::{Scratch, grow_to};
pub(crate) use names::{HUB_CACHE_MARKS, is_contained, packed_name, without_dots};
pub use output::Output;
pub(crate) use pages::prepare_to_fill;
#[cfg(feature = "remote")]
pub(crate) use remote::{expect_reads, opening, scanning};
pub use sink::Sink;
pub use source::{InMemory, Source};
pub(crate) use source::{Opened, last_write, write_at};
pub(crate) use spool::Spool;

/// Runs a parser. Only a remote source reads any differently for one.
#[cfg(not(feature = "remote"))]
pub(crate) fn scanning<T>(parse: impl FnOnce() -> T) -> T {
    parse()
}

/// The same for one that opens the file.
#[cfg(not(feature = "remote"))]
pub(crate) fn opening<T>(_name: &std::path::Path, parse: impl FnOnce() -> T) -> T {
    parse()
}

/// Says what a parser will read. Only a remote source fetches that ahead.
#[cfg(not(feature = "remote"))]
pub(crate) fn expect_reads(_ranges: impl Iterator<Item = std::ops::Range<u64>>) {}
