//! Checksums of long frames. A hash is one serial chain, which a CPU core runs several times as fast as a warp.

use std::hash::Hasher;

use twox_hash::{XxHash32, XxHash64};

use crate::standard::Format;
use crate::{DeviceSlice, PinnedBuffer, Result};

const CHUNK: usize = 1 << 20;

#[derive(Debug)]
pub enum Checksum {
    Zstd(XxHash64),
    Lz4(XxHash32),
}

impl Checksum {
    pub fn new(format: Format) -> Self {
        match format {
            Format::Zstd => Self::Zstd(XxHash64::with_seed(0)),
            _ => Self::Lz4(XxHash32::with_seed(0)),
        }
    }

    /// Adds content that the GPU has finished writing. One chunk is hashed while the next arrives.
    pub fn add(&mut self, content: DeviceSlice<'_>, pinned: &mut Vec<PinnedBuffer>) -> Result<()> {
        while pinned.len() < 2 {
            pinned.push(content.gpu().allocate_pinned(CHUNK)?);
        }
        let chunk = |index: usize| content.slice(index * CHUNK..content.len().min((index + 1) * CHUNK));
        let count = content.len().div_ceil(CHUNK);
        for next in 0..=count {
            if next < count {
                pinned[next % 2].receive(0, chunk(next))?;
            }
            if let Some(index) = next.checked_sub(1) {
                let bytes = &pinned[index % 2].bytes()?[..chunk(index).len()];
                match self {
                    Self::Zstd(hasher) => hasher.write(bytes),
                    Self::Lz4(hasher) => hasher.write(bytes),
                }
            }
        }
        Ok(())
    }

    pub fn value(&self) -> u32 {
        match self {
            Self::Zstd(hasher) => hasher.finish() as u32,
            Self::Lz4(hasher) => hasher.finish_32(),
        }
    }
}
