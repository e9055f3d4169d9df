//! The safetensors format: its element types, its header, and what a file that fails to be one really is.

mod diagnose;
mod dtype;
mod header;

pub(crate) use diagnose::recognise;
pub use dtype::Dtype;
pub(crate) use header::{Header, MAX_HEADER_LEN, TensorEntry};
