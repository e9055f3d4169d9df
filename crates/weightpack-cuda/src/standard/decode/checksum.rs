//! Checksums of long frames. A hash is one serial chain, which a CPU core runs several times as fast as a warp.

use std::hash::Hasher;

use twox_hash::{XxHash32, XxHash64};

use crate::standard::Format;
use crate::{DeviceSlice, PinnedBuffer, Result};

const CHUNK: usize = 1 << 20;

/// The checksum of content that the GPU has finished writing. One chunk is hashed while the next arrives.
pub fn checksum(format: Format, content: DeviceSlice<'_>, pinned: &mut Vec<PinnedBuffer>) -> Result<u32> {
    while pinned.len() < 2 {
        pinned.push(content.gpu().allocate_pinned(CHUNK)?);
    }
    let mut hasher: Box<dyn Hasher> = match format {
        Format::Zstd => Box::new(XxHash64::with_seed(0)),
        _ => Box::new(XxHash32::with_seed(0)),
    };
    let chunk = |index: usize| {
        content.slice(content.len().min(index * CHUNK)..content.len().min((index + 1) * CHUNK))
    };
    pinned[0].receive(0, chunk(0))?;
    for index in 0..content.len().div_ceil(CHUNK) {
        if !chunk(index + 1).is_empty() {
            pinned[(index + 1) % 2].receive(0, chunk(index + 1))?;
        }
        hasher.write(&pinned[index % 2].bytes()?[..chunk(index).len()]);
    }
    Ok(hasher.finish() as u32)
}
