//! Encoding the chunks of tensors that are in GPU memory, so that only their payloads cross the bus.

use std::ops::Range;

use weightpack_cuda::rans::{EncodeSlot, Encoder, Witness};
use weightpack_cuda::{DeviceSlice, PinnedBuffer};

use super::cut::Cut;
use crate::Result;

/// What a thread takes at a time. A run passes that by less than one chunk.
pub(super) const RUN_LEN: usize = 3 << 20;
const SLOT_LEN: usize = 4 << 20;
/// The sink takes one thread's output at a time, and this many keep it busy.
pub(super) const MOST_THREADS: usize = 8;
const MOST_CHUNKS: usize = 1024;

/// The GPU's part in packing a source.
pub(crate) struct GpuPart<'a> {
    pub(crate) encoder: Encoder,
    /// Where these bytes of the source are on that GPU, if they are there in one piece.
    pub(crate) locate: &'a (dyn Fn(&Range<u64>) -> Option<DeviceSlice<'a>> + Sync),
}

pub(super) struct GpuWorker<'a> {
    part: &'a GpuPart<'a>,
    slot: EncodeSlot,
    host: PinnedBuffer,
}

/// A payload from the GPU, which has yet to be confirmed.
pub(super) type Draft<'a> = (&'a [u8], Witness);

impl<'a> GpuWorker<'a> {
    pub(super) fn new(part: &'a GpuPart<'a>) -> Result<Self> {
        Ok(Self {
            part,
            slot: part.encoder.slot(MOST_CHUNKS, SLOT_LEN)?,
            host: part.encoder.gpu().allocate_pinned(SLOT_LEN)?,
        })
    }

    /// For each cut, the GPU's payload if it made one.
    pub(super) fn encode(&mut self, cuts: &[Cut]) -> Result<Vec<Option<Draft<'_>>>> {
        let found = cuts
            .iter()
            .enumerate()
            .filter_map(|(index, cut)| Some((index, ((self.part.locate)(&cut.range)?, cut.width?))));
        let (indices, chunks): (Vec<_>, Vec<_>) = found.take(MOST_CHUNKS).unzip();
        self.slot.submit(chunks)?;
        let (mut places, mut end) = (vec![None; cuts.len()], 0);
        for (index, payload) in indices.into_iter().zip(self.slot.finish()?) {
            if let Some(payload) = payload {
                self.host.receive(end, payload.bytes)?;
                places[index] = Some((end..end + payload.bytes.len(), payload.witness));
                end += payload.bytes.len();
            }
        }
        let bytes = &*self.host.bytes()?;
        Ok(places.into_iter().map(|place| place.map(|(range, witness)| (&bytes[range], witness))).collect())
    }
}
