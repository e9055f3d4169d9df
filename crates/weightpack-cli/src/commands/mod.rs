//! One module for each command or family of commands.

pub mod bench;
pub mod cache;
pub mod conformance;
pub mod diff;
pub mod doctor;
pub mod files;
pub mod in_place;
pub mod info;
pub mod mount;
mod names;
mod picture;
pub mod run;
pub mod zstd;
