//! Whole tensors that stay in the tensor codec, on the GPU or in pinned memory.
//!
//! A [`Bundle`] holds some and decodes them to any address, and a [`Prefetcher`] does that ahead of their use.
#![allow(unsafe_code)]

mod encoding;
mod layout;
mod prefetch;
mod runs;
mod tensors;

pub use encoding::{RunEncoder, Stretch};
pub use prefetch::Prefetcher;
pub use runs::{ChunkRef, ChunkRun, DeviceRun, Form, Run};
pub use tensors::{Bundle, Bundler};
