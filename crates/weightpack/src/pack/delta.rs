//! Comparing a chunk with its base, and coding its changes with the sparse codec.

use std::borrow::Cow;

use weightpack_rans::filter::digest;
use weightpack_rans::sparse::{Layout, SparseEncoder};

use super::encoder::{ChunkEncoder, mismatch};
use crate::archive::ChunkCodec;
use crate::checkpoint::base::{BaseBytes, read_content};
use crate::{Checkpoint, Dtype, InMemory, Isa, Result, Tensor};

/// A sparse payload of no more than this share of its chunk is taken without trying anything else.
const DECISIVE_SHARE: usize = 16;
/// A chunk under this length has no room for the tables of the other codecs.
pub(super) const MIN_FILTERED_LEN: usize = 4 << 10;

/// Values that are not floats take a layout of their width, which is as exact.
pub(super) fn layout(dtype: Dtype) -> Layout {
    match dtype {
        Dtype::F16 => Layout::F16,
        Dtype::F8E5M2 | Dtype::F8E5M2Fnuz => Layout::E5M2,
        _ => match dtype.value_width() {
            1 => Layout::E4M3,
            2 => Layout::Bf16,
            _ => Layout::F32,
        },
    }
}

/// The bytes of the base that a chunk may become a difference from.
pub(super) struct Old<'a> {
    pub(super) tensor: &'a Tensor,
    /// Their offset in the tensor.
    pub(super) offset: u64,
    pub(super) bytes: Cow<'a, [u8]>,
}

impl<'a> Old<'a> {
    /// Reads them, unless they lie in host memory. `base` is the whole base, which may have been given its own.
    pub(super) fn read(
        tensor: &'a Tensor,
        offset: u64,
        len: usize,
        base: &Checkpoint,
        isa: Isa,
    ) -> Result<Self> {
        let store = &*tensor.store;
        let start = tensor.entry.range.start + offset;
        let bytes = match store.in_memory(start..start + len as u64) {
            Some(InMemory::Host(bytes)) if store.index.is_none() => Cow::Borrowed(bytes),
            _ => {
                let mut bytes = vec![0; len];
                read_content(BaseBytes { store, start, base: base.base.as_deref() }, isa, &mut bytes)?;
                Cow::Owned(bytes)
            }
        };
        Ok(Self { tensor, offset, bytes })
    }

    pub(super) fn digest(&self, isa: Isa) -> u64 {
        digest(isa, &self.bytes)
    }
}

/// What the sparse codec made of a chunk.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Outcome {
    /// Most values changed, so it was not tried.
    Dense,
    /// Its payload must be compared with the others.
    Candidate,
    /// Its payload is too small for another to be worth trying.
    Decisive,
}

pub(super) struct ChangeEncoder {
    encoder: SparseEncoder,
    pub(super) payload: Vec<u8>,
}

impl ChangeEncoder {
    pub(super) fn new(isa: Isa) -> Self {
        Self { encoder: SparseEncoder::new(isa), payload: Vec::new() }
    }

    pub(super) fn encode(&mut self, dtype: Dtype, old: &Old<'_>, new: &[u8]) -> Outcome {
        let layout = layout(dtype);
        if new.len() >= MIN_FILTERED_LEN && has_mostly_changed(&old.bytes, new, layout.width()) {
            return Outcome::Dense;
        }
        self.payload.clear();
        self.encoder.encode(layout, &old.bytes, new, &mut self.payload);
        if self.payload.len() <= new.len() / DECISIVE_SHARE { Outcome::Decisive } else { Outcome::Candidate }
    }

    /// Fails unless the last payload is right. With a base in memory, the time of each step of training counts, so its
    /// streams are only decoded and compared with the changes that were found.
    pub(super) fn confirm(&self, old: &Old<'_>, new: &[u8], decoder: &mut ChunkEncoder) -> Result<()> {
        match old.bytes {
            Cow::Borrowed(_) if self.encoder.holds_last_changes(&self.payload) => Ok(()),
            Cow::Borrowed(_) => Err(mismatch(ChunkCodec::Sparse)),
            Cow::Owned(_) => decoder.confirm(ChunkCodec::Sparse, &self.payload, &old.bytes, new),
        }
    }
}

/// Whether more than three quarters of a sample of the values differ.
fn has_mostly_changed(old: &[u8], new: &[u8], width: usize) -> bool {
    const SAMPLES: usize = 64;
    // An odd step meets every column of a matrix whose width is a power of two.
    let step = ((new.len() / width / SAMPLES).saturating_sub(1) | 1) * width;
    let places = (0..SAMPLES).map(|sample| sample * step..sample * step + width);
    places.filter(|place| old[place.clone()] != new[place.clone()]).count() > SAMPLES * 3 / 4
}
