//! One thread's encoding of a run of chunks that lie on a GPU. The CPU's worker takes what the GPU cannot, and gathers
//! the results of both.

use std::ops::Range;

use weightpack_cuda::DeviceSlice;
use weightpack_cuda::rans::{Confirmed, ConfirmingSlot};
use weightpack_cuda::sparse::{self, Versions};

use super::cut::{ChunkSpan, covered_by};
use super::delta::layout;
use super::encoder::may_have_matches;
use super::gpu_saver::ChangesOnGpu;
use super::worker::{Form, Job, Worker};
use crate::archive::ChunkCodec;
use crate::{Result, Tensor};

/// What a thread takes at a time. A run passes that by less than one chunk, so it fits a slot. Shorter runs
/// spend too much of their time in the driver.
pub(super) const RUN_LEN: usize = 6 << 20;
/// The same with a base. One warp takes each chunk, so it needs eight such runs at once to fill a GPU.
pub(super) const RUN_LEN_WITH_BASE: usize = 512 << 20;

pub(super) struct GpuWorker<'w, 'a> {
    pub(super) gpu: &'w ChangesOnGpu<'a>,
    pub(super) job: Job<'a>,
    pub(super) cpu: &'w mut Worker<'a>,
}

/// A group of spans that lies on the GPU, and so does its base.
struct Update<'a> {
    versions: Versions<'a>,
    base: &'a Tensor,
    /// The group's offset in that tensor.
    offset: u64,
}

impl<'a> GpuWorker<'_, 'a> {
    /// A group becomes one sparse chunk if its base is on the GPU and near to it, and else a chunk for each span.
    pub(super) fn encode(&mut self, groups: &[Vec<ChunkSpan>]) -> Result<()> {
        let saver = self.gpu.saver;
        self.cpu.payloads = saver.buffer();
        let mut payloads = saver.buffer();
        for groups in groups.chunks(sparse::Encoder::MAX_CHUNKS) {
            let updates = Vec::from_iter(groups.iter().map(|group| self.update(group)));
            let versions = Vec::from_iter(updates.iter().flatten().map(|update| update.versions));
            payloads.clear();
            let mut results = self.gpu.encode(&versions, &mut payloads)?.into_iter();

            let mut alone = Vec::new();
            for (group, update) in groups.iter().zip(updates) {
                let encoded = update.as_ref().and_then(|_| results.next());
                match (update, encoded) {
                    (
                        Some(update),
                        Some(sparse::Encoded { payload: Some(payload), checksum, base_digest }),
                    ) => {
                        self.encode_alone(&std::mem::take(&mut alone))?;
                        let form =
                            Form::Delta { base: update.base, offset: update.offset, digest: base_digest };
                        let range = covered_by(group);
                        self.cpu.add_from_gpu(&range, ChunkCodec::Sparse, form, checksum, &payloads[payload]);
                    }
                    (None, _) if self.base_of(group).is_some() => {
                        self.encode_alone(&std::mem::take(&mut alone))?;
                        self.cpu.encode(std::slice::from_ref(group))?;
                    }
                    _ => alone.extend_from_slice(group),
                }
            }
            self.encode_alone(&alone)?;
        }
        saver.keep(payloads);
        Ok(())
    }

    fn base_of(&self, group: &[ChunkSpan]) -> Option<&'a Tensor> {
        self.job.choices[group[0].region?].base.as_ref()
    }

    fn on_gpu(&self, range: Range<u64>) -> Option<DeviceSlice<'a>> {
        self.job.input.in_memory(range)?.on(&self.gpu.saver.gpu)
    }

    fn update(&self, group: &[ChunkSpan]) -> Option<Update<'a>> {
        let base = self.base_of(group).filter(|base| base.store.index.is_none())?;
        let region = &self.job.regions[group[0].region?];
        let range = covered_by(group);
        let offset = range.start - region.range.start;
        let new = self.on_gpu(range)?;
        let start = base.entry.range.start + offset;
        let old = base.store.in_memory(start..start + new.len() as u64)?.on(&self.gpu.saver.gpu)?;
        Some(Update { versions: Versions { old, new, layout: layout(region.dtype) }, base, offset })
    }

    /// Adds a chunk with no base for each span, a slot's worth at a time.
    fn encode_alone(&mut self, mut spans: &[ChunkSpan]) -> Result<()> {
        while let Some(first) = spans.first() {
            let end = first.range.start + ConfirmingSlot::MAX_LEN as u64;
            let count = spans.partition_point(|span| span.range.end <= end).min(ConfirmingSlot::MAX_CHUNKS);
            self.encode_batch(&spans[..count])?;
            spans = &spans[count..];
        }
        Ok(())
    }

    /// The GPU gets the spans that lie on it and have one width. The CPU gets the rest, those that Zstandard may suit,
    /// and all of them if the GPU has no room for a slot.
    fn encode_batch(&mut self, spans: &[ChunkSpan]) -> Result<()> {
        let offered =
            Vec::from_iter(spans.iter().map(|span| self.on_gpu(span.range.clone()).zip(span.width)));
        let chunks = Vec::from_iter(offered.iter().flatten().copied());
        let saver = self.gpu.saver;
        let slot = if chunks.is_empty() { None } else { saver.take_slot()? };
        let Some((encoder, mut slot)) = slot else {
            return self.add_spans(spans, vec![None; spans.len()], &[]);
        };
        let mut results = saver.gpu.enter(|| encoder.encode(&mut slot, &chunks))??.into_iter();
        let mut coded = Vec::with_capacity(spans.len());
        for (span, offered) in spans.iter().zip(offered) {
            let result = offered.and_then(|_| results.next().flatten());
            coded.push(result.filter(|chunk| {
                !may_have_matches(span.len() as usize, chunk.payload.len(), chunk.repeated_share)
            }));
        }
        if coded.iter().all(Option::is_some) {
            self.add_spans(spans, coded, slot.payloads()?)?;
            saver.return_slot(slot);
            return Ok(());
        }
        // The CPU takes far longer than this copy, and another thread can have the slot meanwhile.
        let end = coded.iter().flatten().last().map_or(0, |chunk| chunk.payload.end);
        let payloads = slot.payloads()?[..end].to_vec();
        saver.return_slot(slot);
        self.add_spans(spans, coded, &payloads)
    }

    /// Adds a chunk for each span: the one that the GPU has coded, or else the CPU's.
    fn add_spans(
        &mut self,
        spans: &[ChunkSpan],
        coded: Vec<Option<Confirmed>>,
        payloads: &[u8],
    ) -> Result<()> {
        for (span, coded) in spans.iter().zip(coded) {
            match coded {
                Some(Confirmed { payload, checksum, .. }) => {
                    self.cpu.add_from_gpu(
                        &span.range,
                        ChunkCodec::Rans,
                        Form::Exact,
                        checksum,
                        &payloads[payload],
                    );
                }
                None => self.cpu.encode(&[vec![span.clone()]])?,
            }
        }
        Ok(())
    }
}
