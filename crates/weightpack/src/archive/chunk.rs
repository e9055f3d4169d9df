//! A chunk: a range of the source, its payload, and how one becomes the other.

use twox_hash::XxHash3_64;
use weightpack_rans::filter::Filtered;
use weightpack_rans::sparse::Changes;
use weightpack_rans::{Chunk, Isa};

use crate::{Error, Result};

pub(crate) const PAYLOAD_ALIGNMENT: usize = weightpack_rans::layout::ALIGNMENT;

pub(crate) fn checksum(bytes: &[u8]) -> u64 {
    #[cfg(target_arch = "x86_64")]
    if let Some(hash) = super::xxh3_avx512::hash(bytes) {
        return hash;
    }
    XxHash3_64::oneshot(bytes)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum ChunkCodec {
    Stored = 0,
    Rans = 1,
    Zstd = 2,
    Lz4 = 3,
    Filtered = 5,
    Sparse = 6,
}

impl ChunkCodec {
    pub(crate) fn from_number(number: u8) -> Option<Self> {
        [Self::Stored, Self::Rans, Self::Zstd, Self::Lz4, Self::Filtered, Self::Sparse]
            .into_iter()
            .find(|&codec| codec as u8 == number)
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Stored => "stored",
            Self::Rans => "rans",
            Self::Zstd => "zstd",
            Self::Lz4 => "lz4",
            Self::Filtered => "filtered",
            Self::Sparse => "sparse",
        }
    }

    /// Decodes a payload, which must fill `out` exactly.
    pub(crate) fn decode(self, isa: Isa, payload: &[u8], out: &mut [u8]) -> Result<()> {
        self.decode_over(isa, payload, &[], out)
    }

    /// The same, given the bytes of the base if the chunk is linked to one.
    pub(crate) fn decode_over(self, isa: Isa, payload: &[u8], base: &[u8], out: &mut [u8]) -> Result<()> {
        let len = match self {
            Self::Stored => {
                out.copy_from_slice(payload);
                out.len()
            }
            Self::Rans => {
                Chunk::parse(payload, out.len())?.decode(isa, out)?;
                out.len()
            }
            Self::Filtered => {
                Filtered::parse(payload, out.len())?.decode(isa, base, out)?;
                out.len()
            }
            Self::Sparse => {
                // The index has been checked to have a link for each such chunk.
                out.copy_from_slice(base);
                Changes::parse(payload, out.len())?.apply(isa, out);
                out.len()
            }
            Self::Zstd => weightpack_zstd::decompress_into(payload, out).map_err(Error::corrupt)?,
            Self::Lz4 => lz4_flex::block::decompress_into(payload, out).map_err(Error::corrupt)?,
        };
        if len == out.len() { Ok(()) } else { Err(Error::corrupt("a chunk decodes to too few bytes")) }
    }

    /// Turns the bytes of a linked chunk's base into the chunk's own.
    pub(crate) fn decode_in_place(self, isa: Isa, payload: &[u8], bytes: &mut [u8]) -> Result<()> {
        if self == Self::Sparse {
            Changes::parse(payload, bytes.len())?.apply(isa, bytes);
            return Ok(());
        }
        let base = bytes.to_vec();
        self.decode_over(isa, payload, &base, bytes)
    }

    /// Fails if a payload's layout is invalid or too new. Its streams are not decoded.
    pub(crate) fn check_layout(self, payload: &[u8], len: usize, is_linked: bool) -> Result<()> {
        match self {
            Self::Stored | Self::Zstd | Self::Lz4 => {}
            Self::Rans => _ = Chunk::parse(payload, len)?,
            Self::Filtered => Filtered::parse(payload, len)?.expect_base(is_linked)?,
            Self::Sparse => _ = Changes::parse(payload, len)?,
        }
        Ok(())
    }
}

/// A chunk's line in the index. That of a duplicate points at the original's payload.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    pub(crate) codec: ChunkCodec,
    pub(crate) is_duplicate: bool,
    /// Its place in the source.
    pub(crate) start: u64,
    pub(crate) len: u32,
    /// Its payload's place in the file.
    pub(crate) offset: u64,
    pub(crate) payload_len: u32,
    pub(crate) checksum: u64,
}

impl Entry {
    pub(crate) fn end(&self) -> u64 {
        self.start + u64::from(self.len)
    }

    pub(crate) fn padded_len(&self) -> usize {
        (self.payload_len as usize).next_multiple_of(PAYLOAD_ALIGNMENT)
    }

    /// The bytes of the file that it takes, apart from its line in the index.
    pub(crate) fn footprint(&self) -> u64 {
        if self.is_duplicate { 0 } else { self.padded_len() as u64 }
    }

    /// Checks the padded payload at the start of `bytes`, and returns it without the padding.
    pub(crate) fn check<'a>(&self, bytes: &'a [u8]) -> Result<&'a [u8]> {
        if checksum(&bytes[..self.padded_len()]) != self.checksum {
            return Err(Error::corrupt(format_args!("the chunk at byte {} fails its checksum", self.offset)));
        }
        Ok(&bytes[..self.payload_len as usize])
    }
}
