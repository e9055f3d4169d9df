//! The `.wpk` container, as `docs/format.md` defines it.

mod chunk;
mod index;
mod writer;

pub(crate) use chunk::{ChunkCodec, Entry, PAYLOAD_ALIGNMENT, checksum};
pub(crate) use index::{Index, MAGIC, VERSION, source_hash};
pub(crate) use writer::Writer;
