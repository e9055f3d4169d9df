//! The chunks of a tensor before they go into a bundle.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use weightpack_rans::layout::ALIGNMENT;

use crate::rans::Plan;
use crate::{DeviceBuffer, DeviceSlice, Result};

/// Consecutive chunks of a tensor.
#[derive(Clone, Debug)]
pub enum Run {
    /// In ordinary memory.
    Host(ChunkRun),
    /// On the GPU that encoded them.
    Device(DeviceRun),
}

impl Run {
    /// The chunks, in order.
    pub fn chunks(&self) -> &[ChunkRef] {
        match self {
            Self::Host(run) => &run.chunks,
            Self::Device(run) => &run.chunks,
        }
    }

    /// The size of the payloads, with their padding.
    pub fn stored_len(&self) -> usize {
        let len = match self {
            Self::Host(run) => run.bytes.len(),
            Self::Device(run) => run.range.len(),
        };
        len.next_multiple_of(ALIGNMENT)
    }

    /// The run in ordinary memory, to which it is copied if it is on a GPU.
    pub fn on_host(&self) -> Result<Cow<'_, ChunkRun>> {
        Ok(match self {
            Self::Host(run) => Cow::Borrowed(run),
            Self::Device(run) => {
                Cow::Owned(ChunkRun { bytes: run.bytes().to_vec()?, chunks: run.chunks.clone() })
            }
        })
    }
}

/// Consecutive chunks of a tensor, in a GPU's memory. A [`RunEncoder`](super::RunEncoder) makes them.
#[derive(Clone, Debug)]
pub struct DeviceRun {
    /// Memory that other runs may share, and where the payloads are in it.
    pub(super) memory: Arc<DeviceBuffer>,
    pub(super) range: Range<usize>,
    pub(super) chunks: Vec<ChunkRef>,
    /// Decodes the payloads, from offset 0 to address 0.
    pub(super) plan: Plan,
}

impl DeviceRun {
    pub(super) fn bytes(&self) -> DeviceSlice<'_> {
        self.memory.slice(self.range.clone())
    }
}

/// Consecutive chunks of a tensor, in host memory.
#[derive(Clone, Debug, Default)]
pub struct ChunkRun {
    /// The payloads.
    pub bytes: Vec<u8>,
    /// The chunks, in order.
    pub chunks: Vec<ChunkRef>,
}

impl ChunkRun {
    /// Appends the payload of a chunk that decodes to `len` bytes.
    pub fn push(&mut self, form: Form, payload: &[u8], len: usize) {
        let start = self.bytes.len().next_multiple_of(ALIGNMENT);
        self.bytes.resize(start, 0);
        self.bytes.extend_from_slice(payload);
        self.chunks.push(ChunkRef { form, payload: start..self.bytes.len(), len });
    }
}

/// One chunk of a [`Run`].
#[derive(Clone, Debug)]
pub struct ChunkRef {
    /// What its payload is.
    pub form: Form,
    /// Where its payload is in the run. It starts at a multiple of 32.
    pub payload: Range<usize>,
    /// Its decoded length.
    pub len: usize,
}

/// The payloads that a bundle can hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// The bytes themselves.
    Raw,
    /// The tensor codec.
    Coded,
    /// The lossy filter around the tensor codec. It starts at a multiple of 4 bytes in its tensor.
    Lossy,
}
