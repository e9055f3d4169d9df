//! The crate as its users see it.

mod addresses;
mod chains;
mod checkpoints;
mod containers;
mod damage;
mod faults;
mod files;
mod first_release;
#[cfg(unix)]
mod folders;
mod format;
mod frames;
mod frozen;
mod layers;
mod loading;
mod lossy_marks;
mod modes;
#[cfg(feature = "async")]
mod nonblocking;
mod refused_options;
#[cfg(feature = "remote")]
mod remote;
#[cfg(feature = "remote")]
mod remote_packing;
mod resident;
mod saving;
mod scale;
mod stored_bytes;
mod support;
mod updates;
