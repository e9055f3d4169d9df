//! Decoding an archive's Zstandard and LZ4 chunks on the GPU.

use std::sync::Mutex;

use weightpack_cuda::standard::{self, Codec, Format};
use weightpack_cuda::{DeviceBuffer, DeviceSlice, Event, Gpu, Stream};

use super::plan::Item;
use crate::archive::ChunkCodec;
use crate::formats::store::Store;
use crate::workers::lock;
use crate::{Error, Result};

/// It holds two of the largest chunks.
const SPARE_LEN: usize = 2 << 20;
/// Enough for a whole batch from a source that is close by. A remote one has more threads, and gets the least.
const SCRATCH_LIMIT: usize = 6 << 20;

/// What a loader keeps for these chunks. It takes nothing from the GPU until one comes.
#[derive(Debug)]
pub(super) struct LzChunks {
    pub(super) codec: Codec,
    idle: Mutex<Vec<Lane>>,
}

/// What one thread needs while it decodes a batch.
#[derive(Debug)]
struct Lane {
    stream: Stream,
    /// Where a chunk is decoded unless one target wants all of it.
    spare: DeviceBuffer,
}

/// An item and its checked payload.
#[derive(Clone, Copy)]
pub(super) struct LzChunk<'a> {
    pub(super) item: &'a Item<'a, DeviceSlice<'a>>,
    pub(super) payload: &'a [u8],
}

/// The target that wants all of a chunk, if it is the only one.
fn sole_target<'a>(item: &Item<'_, DeviceSlice<'a>>) -> Option<DeviceSlice<'a>> {
    match item.pieces[..] {
        [(0, target)] if target.len() == item.span.len() => Some(target),
        _ => None,
    }
}

impl LzChunks {
    pub(super) fn new(gpu: &Gpu) -> Self {
        Self { codec: Codec::new(gpu), idle: Mutex::default() }
    }

    /// Decodes chunks into their targets once `after` has passed, and waits for that.
    pub(super) fn decode(
        &self,
        store: &Store<'_>,
        chunks: &[LzChunk<'_>],
        after: Option<&Event>,
    ) -> Result<()> {
        if chunks.is_empty() {
            return Ok(());
        }
        let gpu = self.codec.gpu();
        let idle = lock(&self.idle).pop();
        let lane = match idle {
            Some(lane) => lane,
            None => Lane { stream: gpu.new_stream()?, spare: gpu.allocate(SPARE_LEN)? },
        };
        if let Some(event) = after {
            lane.stream.wait(event)?;
        }
        let limit = if store.is_remote() { Codec::MIN_SCRATCH_LIMIT } else { SCRATCH_LIMIT };
        let codec = self.codec.clone().scratch_limit(limit);
        let formats = [(ChunkCodec::Zstd, Format::Zstd), (ChunkCodec::Lz4, Format::Lz4Block)];
        let result = formats.into_iter().try_for_each(|(wanted, format)| {
            lane.decode(
                &codec,
                format,
                store,
                chunks.iter().filter(|chunk| chunk.item.span.codec() == wanted).copied(),
            )
        });
        // Even after an error, nothing may write to the targets later.
        lane.stream.synchronize()?;
        lock(&self.idle).push(lane);
        result
    }

    /// Frees what no load is using.
    pub(super) fn release(&self) {
        lock(&self.idle).clear();
        self.codec.release_scratch();
    }
}

impl Lane {
    /// Decodes in groups that fit the spare buffer.
    fn decode<'a>(
        &self,
        codec: &Codec,
        format: Format,
        store: &Store<'_>,
        chunks: impl Iterator<Item = LzChunk<'a>>,
    ) -> Result<()> {
        let mut chunks = chunks.peekable();
        while chunks.peek().is_some() {
            let mut group = Vec::new();
            let mut inputs = Vec::new();
            let mut used = 0;
            let spare_len =
                |item: &Item<'_, _>| if sole_target(item).is_some() { 0 } else { item.span.len() };
            while let Some(LzChunk { item, payload }) =
                chunks.next_if(|next| used + spare_len(next.item) <= SPARE_LEN)
            {
                let spare = self.spare.slice(used..used + spare_len(item));
                used += spare.len();
                inputs.push(standard::Item::new(payload, sole_target(item).unwrap_or(spare)));
                group.push((item, spare));
            }
            for ((item, spare), result) in
                group.into_iter().zip(codec.decompress(format, &mut inputs, &self.stream)?)
            {
                let name_tensor = |error| store.name_tensor_at(error, item.position());
                if result.map_err(|error| name_tensor(Error::corrupt(error)))? != item.span.len() {
                    return Err(name_tensor(Error::corrupt("a chunk decodes to too few bytes")));
                }
                for &(at, target) in item.pieces.iter().filter(|_| !spare.is_empty()) {
                    self.stream.copy(spare.slice(at..at + target.len()), target)?;
                }
            }
        }
        Ok(())
    }
}
