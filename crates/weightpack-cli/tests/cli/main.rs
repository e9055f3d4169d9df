//! The command, run as its users run it.
#![cfg(unix)]

mod cache;
mod commands;
mod faults;
mod folders;
#[cfg(feature = "remote")]
mod hub;
mod in_place;
mod interrupting;
mod limits;
mod many_shards;
#[cfg(all(feature = "mount", target_os = "linux"))]
mod mount;
mod pipes;
#[cfg(feature = "remote")]
mod remote;
mod support;
mod system;
mod zstd;
mod zstd_scripts;
