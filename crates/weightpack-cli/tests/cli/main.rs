//! The command, run as its users run it.
#![cfg(unix)]

mod commands;
#[cfg(feature = "remote")]
mod remote;
mod support;
mod system;
mod zstd;
