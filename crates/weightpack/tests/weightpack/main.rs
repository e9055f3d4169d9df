//! The crate as its users see it.

mod addresses;
mod checkpoints;
mod containers;
mod damage;
mod faults;
mod files;
mod first_release;
mod format;
mod frames;
mod frozen;
mod loading;
mod modes;
#[cfg(feature = "async")]
mod nonblocking;
#[cfg(feature = "remote")]
mod remote;
mod resident;
mod saving;
mod scale;
mod support;
