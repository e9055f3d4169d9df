//! Where bytes come from and go to: addresses, sources, change stamps and host memory.

mod host_buffer;
pub(crate) mod place;
#[cfg(feature = "remote")]
pub(crate) mod remote;
mod source;
pub(crate) mod tree;
pub(crate) mod version;

pub use host_buffer::HostBuffer;
pub(crate) use host_buffer::grow_to;
pub use source::Source;
