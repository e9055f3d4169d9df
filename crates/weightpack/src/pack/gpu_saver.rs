//! The kernels and buffers with which one GPU encodes files.

use std::collections::VecDeque;
use std::io::{Seek, Write};
use std::sync::Mutex;

use once_cell::sync::OnceCell;
use weightpack_cuda::rans::{ConfirmingEncoder, ConfirmingSlot};
use weightpack_cuda::{Gpu, sparse};

use super::Contents;
use crate::workers::lock;
use crate::{ErrorKind, Options, Report, Result};

const MAX_IDLE_SLOTS: usize = 16;
const MAX_IDLE_WORKSPACES: usize = 8;
const MAX_IDLE_BUFFERS: usize = 16;
const MAX_KEPT_BUFFER_LEN: usize = 8 << 20;

/// Saves tensors from one GPU's memory. It keeps its kernels and buffers, which are slow to make, from one save to the
/// next: for each thread that encoded at once, up to 16, that is 25 MiB on the device and 16 MiB on the host. With a base on
/// the GPU it is up to 48 MiB more on the host, and about 200 MiB on the device. A GPU that has no room for them leaves tensors without a base to the CPU.
/// Threads may share it.
#[derive(Debug)]
pub struct GpuSaver {
    pub(super) gpu: Gpu,
    rans: OnceCell<ConfirmingEncoder>,
    sparse: OnceCell<sparse::Encoder>,
    idle_slots: Mutex<Vec<ConfirmingSlot>>,
    idle_workspaces: Mutex<Vec<sparse::Workspace>>,
    idle_buffers: Mutex<Vec<Vec<u8>>>,
}

impl GpuSaver {
    /// Opens the CUDA device of this number.
    pub fn new(ordinal: usize) -> Result<Self> {
        Ok(Self {
            gpu: Gpu::open(ordinal)?,
            rans: OnceCell::new(),
            sparse: OnceCell::new(),
            idle_slots: Mutex::default(),
            idle_workspaces: Mutex::default(),
            idle_buffers: Mutex::default(),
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

    /// A slot for the tensor codec, unless there is no memory for one. A trainer's allocator may hold all of it.
    pub(super) fn take_slot(&self) -> Result<Option<(&ConfirmingEncoder, ConfirmingSlot)>> {
        let take = || -> Result<_> {
            let encoder = self.rans.get_or_try_init(|| ConfirmingEncoder::new(&self.gpu))?;
            let idle = lock(&self.idle_slots).pop();
            Ok((encoder, idle.map_or_else(|| encoder.slot(), Ok)?))
        };
        match take() {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => Ok(None),
            taken => taken.map(Some),
        }
    }

    /// Takes back a slot whose work has ended well. Any other is dropped, which waits for its kernels.
    pub(super) fn return_slot(&self, slot: ConfirmingSlot) {
        lock(&self.idle_slots).push(slot);
    }

    /// An empty buffer for payloads. Touching new memory would take longer than encoding an update does.
    pub(super) fn buffer(&self) -> Vec<u8> {
        lock(&self.idle_buffers).pop().unwrap_or_default()
    }

    pub(super) fn keep(&self, mut buffer: Vec<u8>) {
        let mut idle = lock(&self.idle_buffers);
        if (1..=MAX_KEPT_BUFFER_LEN).contains(&buffer.capacity()) && idle.len() < MAX_IDLE_BUFFERS {
            buffer.clear();
            idle.push(buffer);
        }
    }

    /// Frees the buffers that it keeps between saves.
    pub fn release_buffers(&self) {
        lock(&self.idle_slots).clear();
        lock(&self.idle_workspaces).clear();
        lock(&self.idle_buffers).clear();
    }

    /// Frees the idle buffers that it may not keep.
    pub(super) fn trim(&self) {
        lock(&self.idle_slots).truncate(MAX_IDLE_SLOTS);
        lock(&self.idle_workspaces).truncate(MAX_IDLE_WORKSPACES);
    }
}

/// One save's sparse encoding. The GPU confirms payloads while the host writes them, so the archive may be finished only
/// after [`ChangesOnGpu::finish`].
pub(super) struct ChangesOnGpu<'a> {
    pub(super) saver: &'a GpuSaver,
    /// The oldest first. There are no more than threads.
    unconfirmed: Mutex<VecDeque<sparse::Confirmation<'a>>>,
}

impl<'a> ChangesOnGpu<'a> {
    pub(super) fn new(saver: &'a GpuSaver) -> Self {
        Self { saver, unconfirmed: Mutex::default() }
    }

    /// Appends the sparse payloads of those chunks that gain from one to `out`.
    pub(super) fn encode(
        &self,
        chunks: &[sparse::Versions<'a>],
        out: &mut Vec<u8>,
    ) -> Result<Vec<sparse::Encoded>> {
        if chunks.is_empty() {
            return Ok(Vec::new());
        }
        let GpuSaver { gpu, sparse, idle_workspaces, .. } = self.saver;
        let encoder = sparse.get_or_try_init(|| sparse::Encoder::new(gpu))?;
        let oldest = lock(&self.unconfirmed).pop_front();
        let workspace = match oldest {
            Some(confirmation) => confirmation.wait()?,
            None => {
                let idle = lock(idle_workspaces).pop();
                idle.map_or_else(|| encoder.workspace(), Ok)?
            }
        };
        let (encoded, confirmation) = gpu.enter(|| encoder.encode(workspace, chunks, out))??;
        lock(&self.unconfirmed).push_back(confirmation);
        Ok(encoded)
    }

    /// Fails unless all the payloads were right.
    pub(super) fn finish(&self) -> Result<()> {
        for confirmation in std::mem::take(&mut *lock(&self.unconfirmed)) {
            let workspace = confirmation.wait()?;
            lock(&self.saver.idle_workspaces).push(workspace);
        }
        Ok(())
    }
}
