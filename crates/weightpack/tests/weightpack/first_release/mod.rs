//! A use of every Rust item that the first release's README and manual name, and of what it takes to call those.
//!
//! Programs that follow those pages must keep building, so the check is that this module compiles. Nothing calls it.
//! An edit here breaks such programs: make one only where users gain, and give the upgrade step in the changelog.
#![allow(dead_code, unsafe_code)]
// This makes it an error for a Cargo feature that is named here to be gone.
#![deny(unexpected_cfgs)]

mod checkpoints;
mod gpu_codecs;
mod hct;
mod zstd;

type Outcome = Result<(), Box<dyn std::error::Error + Send + Sync>>;

fn is_shared_between_threads<T: Send + Sync>() {}
