//! The `.wpk` archive, as `docs/format.md` defines it.

mod chunk;
mod fields;
mod headers;
mod index;
mod read;
mod sections;
mod writer;
#[cfg(target_arch = "x86_64")]
mod xxh3_avx512;

pub(crate) use chunk::{ChunkCodec, Entry, PAYLOAD_ALIGNMENT, checksum};
pub(crate) use headers::{HeaderCopies, HeaderCopy};
pub(crate) use index::{ENTRY_LEN, Index, MAGIC, MAX_CHUNK_LEN, VERSION, source_hash};
pub use sections::Loss;
pub(crate) use sections::{Link, Links};
pub(crate) use writer::{NewChunk, Writer};
