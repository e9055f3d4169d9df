//! The safetensors format: parsing and writing its header, and what a file that fails to be one really is.

mod diagnose;
mod header;
mod write;

pub(crate) use diagnose::diagnose;
pub(crate) use header::{Header, RawHeader, RawTensor, refusal, starts_with_header};
pub(crate) use write::{HeaderEntry, write_header};

/// The format's own limit.
const MAX_HEADER_LEN: u64 = 100_000_000;

/// The one name in a header that is not a tensor's.
pub(crate) const METADATA_NAME: &str = "__metadata__";
