//! Whole tensors that stay in the tensor codec, on the GPU or in pinned memory.
//!
//! A [`Bundle`] holds some and decodes them to any address, and a [`Prefetcher`] does that ahead of their use.
#![allow(unsafe_code)]

mod layout;
mod prefetch;
mod tensors;

pub use layout::{ChunkRef, ChunkRun, Form};
pub use prefetch::Prefetcher;
pub use tensors::{Bundle, Bundler};
