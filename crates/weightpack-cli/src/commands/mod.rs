//! One module for each command or family of commands.

pub mod bench;
pub mod doctor;
pub mod files;
pub mod info;
pub mod zstd;
