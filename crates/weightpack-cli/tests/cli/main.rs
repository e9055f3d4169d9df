//! The command, run as its users run it.
#![cfg(unix)]

mod commands;
mod faults;
mod folders;
#[cfg(feature = "remote")]
mod hub;
mod limits;
mod many_shards;
#[cfg(feature = "remote")]
mod remote;
mod support;
mod system;
mod zstd;
mod zstd_scripts;
