//! The safetensors format: its header, and what a file that fails to be one really is.

mod diagnose;
mod header;

pub(crate) use diagnose::recognise;
pub(crate) use header::{Header, MAX_HEADER_LEN, TensorEntry};
