//! One module for each command or family of commands.

pub mod bench;
pub mod conformance;
pub mod doctor;
pub mod files;
pub mod info;
mod names;
mod picture;
pub mod run;
pub mod zstd;
