//! Encoding resident weights that are in GPU memory, so that only their payloads cross the bus.

use weightpack_cuda::rans::{EncodeSlot, Encoder, SourceChecksum};
use weightpack_cuda::{DeviceSlice, PinnedBuffer};

use crate::Result;

/// What one thread needs to encode batches of chunks on a GPU.
#[derive(Debug)]
pub(crate) struct GpuEncoder {
    slot: EncodeSlot,
    host: PinnedBuffer,
}

/// A chunk as it comes back from the GPU. `ChunkEncoder::accept` makes a confirmed payload of it.
pub(crate) enum FromGpu<'a> {
    Encoded {
        payload: &'a [u8],
        source_checksum: SourceChecksum,
    },
    /// The chunk's own bytes, which the kernel does not take or cannot shrink.
    Declined(&'a [u8]),
}

impl GpuEncoder {
    /// Allocates for batches of up to this many chunks and bytes.
    pub(crate) fn new(encoder: &Encoder, max_chunks: usize, max_len: usize) -> Result<Self> {
        Ok(Self { slot: encoder.slot(max_chunks, max_len)?, host: encoder.gpu().allocate_pinned(max_len)? })
    }

    /// Encodes chunks, each with the width of its values, and fetches the results.
    pub(crate) fn encode(&mut self, chunks: &[(DeviceSlice<'_>, usize)]) -> Result<Vec<FromGpu<'_>>> {
        self.slot.submit(chunks.iter().copied())?;
        let mut fetched = Vec::new();
        let mut end = 0;
        for (&(source, _), payload) in chunks.iter().zip(self.slot.finish()?) {
            let payload = payload.filter(|payload| payload.bytes.len() < source.len());
            let bytes = payload.map_or(source, |payload| payload.bytes);
            self.host.receive(end, bytes)?;
            fetched.push((end..end + bytes.len(), payload.map(|payload| payload.source_checksum)));
            end += bytes.len();
        }
        let host = &*self.host.bytes()?;
        let results = fetched.into_iter().map(|(range, checksum)| match checksum {
            Some(source_checksum) => FromGpu::Encoded { payload: &host[range], source_checksum },
            None => FromGpu::Declined(&host[range]),
        });
        Ok(results.collect())
    }
}
