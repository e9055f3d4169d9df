//! The kernels and buffers with which one GPU encodes files.

use std::io::{Seek, Write};
use std::sync::{Mutex, OnceLock};

use weightpack_cuda::rans::{ConfirmingEncoder, ConfirmingSlot};
use weightpack_cuda::{DeviceSlice, Gpu, sparse};

use super::Contents;
use crate::workers::{loaded, lock};
use crate::{InMemory, Options, Report, Result};

const MAX_IDLE_SLOTS: usize = 12;
const MAX_IDLE_WORKSPACES: usize = 8;

/// Saves tensors from one GPU's memory. It keeps its kernels and buffers, which are slow to make, from one save to the
/// next: at most 180 MiB on the device and 54 MiB pinned, and 48 MiB more of each once it has had a base there.
/// Threads may share it.
#[derive(Debug)]
pub struct GpuSaver {
    gpu: Gpu,
    rans: OnceLock<ConfirmingEncoder>,
    sparse: OnceLock<sparse::Encoder>,
    idle_slots: Mutex<Vec<ConfirmingSlot>>,
    idle_workspaces: Mutex<Vec<sparse::Workspace>>,
}

impl GpuSaver {
    /// Opens the CUDA device of this number.
    pub fn new(ordinal: usize) -> Result<Self> {
        Ok(Self {
            gpu: Gpu::open(ordinal)?,
            rans: OnceLock::new(),
            sparse: OnceLock::new(),
            idle_slots: Mutex::default(),
            idle_workspaces: Mutex::default(),
        })
    }

    /// As [`Contents::write_packed`], with this GPU encoding the tensors that it holds.
    pub fn write_packed(
        &self,
        contents: &Contents<'_>,
        sink: impl Write + Seek + Send,
        options: &Options,
    ) -> Result<Report> {
        contents.write_packed_with(Some(self), sink, options)
    }

    pub(super) fn ordinal(&self) -> usize {
        self.gpu.info().ordinal
    }

    /// The bytes, if they are on this GPU.
    pub(super) fn own<'a>(&self, bytes: Option<InMemory<'a>>) -> Option<DeviceSlice<'a>> {
        match bytes {
            Some(InMemory::Gpu(slice)) if slice.gpu().info().ordinal == self.ordinal() => Some(slice),
            _ => None,
        }
    }

    /// Lends a slot for the tensor codec. One whose work fails is freed, which waits for its kernels.
    pub(super) fn with_slot<T>(
        &self,
        work: impl FnOnce(&ConfirmingEncoder, &mut ConfirmingSlot) -> Result<T>,
    ) -> Result<T> {
        let encoder = loaded(&self.rans, || ConfirmingEncoder::new(&self.gpu))?;
        let idle = lock(&self.idle_slots).pop();
        let mut slot = idle.map_or_else(|| encoder.slot(), Ok)?;
        let result = self.gpu.enter(|| work(encoder, &mut slot))??;
        lock(&self.idle_slots).push(slot);
        Ok(result)
    }

    /// Appends the sparse payloads of those chunks that gain from one to `out`.
    pub(super) fn encode_changes(
        &self,
        chunks: &[sparse::Versions<'_>],
        out: &mut Vec<u8>,
    ) -> Result<Vec<sparse::Encoded>> {
        if chunks.is_empty() {
            return Ok(Vec::new());
        }
        let encoder = loaded(&self.sparse, || sparse::Encoder::new(&self.gpu))?;
        let idle = lock(&self.idle_workspaces).pop();
        let mut workspace = idle.map_or_else(|| encoder.workspace(), Ok)?;
        let encoded = self.gpu.enter(|| encoder.encode(&mut workspace, chunks, out))??;
        lock(&self.idle_workspaces).push(workspace);
        Ok(encoded)
    }

    /// Frees the idle buffers that it may not keep.
    pub(super) fn trim(&self) {
        lock(&self.idle_slots).truncate(MAX_IDLE_SLOTS);
        lock(&self.idle_workspaces).truncate(MAX_IDLE_WORKSPACES);
    }
}
