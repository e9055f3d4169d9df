//! Encoding chunks for a file, with the GPU also doing the checks that would cost the host a pass over the raw bytes.
//!
//! The payloads come to the host, and from there go back to be decoded. What they decode to must have the source's
//! checksum, which covers the bus as well as the encoder.

use std::ops::Range;

use weightpack_rans::Chunk;
use weightpack_rans::layout::ALIGNMENT;

use super::{Decoder, EncodeSlot, Encoder, Launch, Plan};
use crate::staging::{Staging, place};
use crate::sums::{Run, Sums};
use crate::{DeviceSlice, Error, Gpu, Result};

/// Room for a batch's tables, tasks and sums, beside its payloads.
const PLAN_LEN: usize = 512 << 10;

/// The kernels, loaded on one GPU.
#[derive(Debug)]
pub struct ConfirmingEncoder {
    encoder: Encoder,
    decoder: Decoder,
    sums: Sums,
}

/// The memory and the streams for one batch at a time: 25 MiB on the GPU, and under 8 MiB pinned.
#[derive(Debug)]
pub struct ConfirmingSlot {
    slot: EncodeSlot,
    staging: Staging,
}

/// A chunk whose payload decodes to it.
#[derive(Clone, Debug)]
pub struct Confirmed {
    /// The payload's place in [`ConfirmingSlot::payloads`].
    pub payload: Range<usize>,
    /// The checksum of the chunk's own bytes.
    pub checksum: u64,
    /// The share of a sample of its 8-byte words that repeat an earlier one.
    pub repeated_share: f32,
}

/// A chunk that has a payload.
struct Coded<'a> {
    /// Its place in the batch.
    number: usize,
    source: DeviceSlice<'a>,
    /// Where the staging memory has the payload.
    payload: Range<usize>,
}

impl ConfirmingSlot {
    /// The most chunks in a batch.
    pub const MAX_CHUNKS: usize = 128;
    /// The most bytes in a batch.
    pub const MAX_LEN: usize = 7 << 20;

    /// The last batch's payloads.
    pub fn payloads(&mut self) -> Result<&[u8]> {
        self.staging.read(0..self.staging.len())
    }
}

impl ConfirmingEncoder {
    /// Loads the kernels.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        Ok(Self { encoder: Encoder::new(gpu)?, decoder: Decoder::new(gpu)?, sums: Sums::new(gpu)? })
    }

    /// Allocates a slot. That is slow, so keep it.
    pub fn slot(&self) -> Result<ConfirmingSlot> {
        Ok(ConfirmingSlot {
            slot: self.encoder.slot(ConfirmingSlot::MAX_CHUNKS, ConfirmingSlot::MAX_LEN)?,
            staging: Staging::new(self.encoder.gpu(), ConfirmingSlot::MAX_LEN + PLAN_LEN)?,
        })
    }

    /// Encodes chunks, each with the width of its values. Those that [`EncodeSlot::finish`] names get no payload.
    /// Nothing may be writing to the chunks; if something does, the call may fail.
    ///
    /// # Panics
    ///
    /// If the batch is too large for a slot.
    pub fn encode(
        &self,
        slot: &mut ConfirmingSlot,
        chunks: &[(DeviceSlice<'_>, usize)],
    ) -> Result<Vec<Option<Confirmed>>> {
        let coded = self.encode_to_host(slot, chunks)?;
        let mut results = vec![None; chunks.len()];
        for (chunk, confirmed) in coded.iter().zip(self.confirm(slot, &coded)?) {
            results[chunk.number] = Some(confirmed);
        }
        Ok(results)
    }

    /// Queues the payloads' way to the start of the staging memory. They are gathered first, since a copy for each
    /// would cost more in the driver than on the bus.
    fn encode_to_host<'a>(
        &self,
        ConfirmingSlot { slot, staging }: &mut ConfirmingSlot,
        chunks: &[(DeviceSlice<'a>, usize)],
    ) -> Result<Vec<Coded<'a>>> {
        let output = slot.output().address();
        slot.submit(chunks.iter().copied())?;
        let mut gathering = Plan::default();
        let mut coded = Vec::new();
        let mut end = 0;
        for (number, (&(source, _), payload)) in chunks.iter().zip(slot.finish()?).enumerate() {
            let Some(payload) = payload.filter(|payload| payload.bytes.len() < source.len()) else {
                continue;
            };
            let staged = place::<u8>(end, payload.bytes.len());
            let offset = (payload.bytes.address() - output) as usize;
            gathering.add_copy(offset, staging.on_device(staged.clone()).address(), staged.len());
            end = staged.end;
            coded.push(Coded { number, source, payload: staged });
        }
        let tasks = staging.write(end, &gathering.tasks)?;
        staging.send(tasks.clone())?;
        let tasks = staging.on_device(tasks).address();
        let launch = Launch {
            input: output,
            tables: 0,
            tasks,
            count: gathering.tasks.len() as u32,
            failed: 0,
            origin: 0,
        };
        // SAFETY: copies use no table and set no flag. Each is from a payload to its place, and the slot owns both.
        unsafe { self.decoder.launch(staging.stream(), &launch) }?;
        staging.receive(0..end)?;
        Ok(coded)
    }

    /// Decodes the host's copy of each payload, over the encoder's output.
    fn confirm(
        &self,
        ConfirmingSlot { slot, staging }: &mut ConfirmingSlot,
        coded: &[Coded<'_>],
    ) -> Result<Vec<Confirmed>> {
        let Some(last) = coded.last() else { return Ok(Vec::new()) };
        let payloads = staging.read::<u8>(0..last.payload.end)?;
        let mut plan = Plan::default();
        let mut decoded = Vec::new();
        let mut free = slot.output();
        for Coded { source, payload, .. } in coded {
            let chunk =
                Chunk::parse(&payloads[payload.clone()], source.len()).map_err(|_| Error::Unconfirmed)?;
            plan.add_chunk(&chunk, payload.start, [(0, free.address(), source.len())].into_iter());
            decoded.push(free.slice(..source.len()));
            free = free.slice(source.len().next_multiple_of(ALIGNMENT)..);
        }

        let sources = Vec::from_iter(coded.iter().map(|chunk| Run::of(chunk.source)));
        let both = Vec::from_iter(sources.iter().copied().chain(decoded.iter().copied().map(Run::of)));
        let [tables, tasks] = plan.bytes();
        let tables = staging.write(last.payload.end, tables)?;
        let tasks = staging.write(tables.end, tasks)?;
        let checksums = staging.write(tasks.end, &both)?;
        let repeats = staging.write(checksums.end, &sources)?;
        let failed = staging.write(repeats.end, &vec![0u8; coded.len()])?;
        staging.send(0..failed.end)?;
        let address = |range: &Range<usize>| staging.on_device(range.clone()).address();
        let launch = Launch {
            input: address(&(0..tables.start)),
            tables: address(&tables),
            tasks: address(&tasks),
            count: plan.tasks.len() as u32,
            failed: address(&failed),
            origin: 0,
        };
        // SAFETY: the tasks stay within the staging memory and the slot's output. The sources are borrowed until the
        // results have been read, and the encoder takes only aligned ones.
        unsafe {
            self.decoder.launch(staging.stream(), &launch)?;
            self.sums.queue_checksums(staging.stream(), staging.on_device(checksums.clone()))?;
            self.sums.queue_repeats(staging.stream(), staging.on_device(repeats.clone()))?;
        }
        staging.receive(checksums.start..failed.end)?;

        if staging.read::<u8>(failed)?.iter().any(|&flag| flag != 0) {
            return Err(Error::Unconfirmed);
        }
        let repeats = staging.read::<Run>(repeats)?.to_vec();
        let (of_sources, of_decoded) = staging.read::<Run>(checksums)?.split_at(coded.len());
        let mut confirmed = Vec::with_capacity(coded.len());
        for (index, chunk) in coded.iter().enumerate() {
            let checksum = of_sources[index].checksum(chunk.source)?;
            if of_decoded[index].checksum(decoded[index])? != checksum {
                return Err(Error::Unconfirmed);
            }
            let repeated_share = repeats[index].repeated_share();
            confirmed.push(Confirmed { payload: chunk.payload.clone(), checksum, repeated_share });
        }
        Ok(confirmed)
    }
}

#[cfg(test)]
mod tests {
    use weightpack_testkit::gpu::on_gpu;
    use weightpack_testkit::samples::BF16;

    use super::*;

    #[test]
    fn a_payload_that_is_damaged_on_its_way_to_the_host_is_not_confirmed() {
        on_gpu(|| {
            let gpu = Gpu::open(0).unwrap();
            let source = gpu.upload(&BF16.values(20_000, 1)).unwrap();
            let encoder = ConfirmingEncoder::new(&gpu).unwrap();
            let mut slot = encoder.slot().unwrap();
            for flip in [0, 1] {
                let coded = encoder.encode_to_host(&mut slot, &[(source.slice(..), 2)]).unwrap();
                // Raw bits lie at the end, and only the checksum covers those.
                let at = (coded[0].payload.end - 2000) / ALIGNMENT * ALIGNMENT;
                let byte = slot.payloads().unwrap()[at] ^ flip;
                slot.staging.write(at, &[byte]).unwrap();
                let error = encoder.confirm(&mut slot, &coded).err();
                assert_eq!(error, (flip == 1).then_some(Error::Unconfirmed));
            }
        });
    }

    #[test]
    fn repeated_rows_are_told_from_weights() {
        on_gpu(|| {
            let gpu = Gpu::open(0).unwrap();
            let sources = [BF16.values(16_384, 1), BF16.values(2048, 1).repeat(8)]
                .map(|bytes| gpu.upload(&bytes).unwrap());
            let encoder = ConfirmingEncoder::new(&gpu).unwrap();
            let chunks = sources.each_ref().map(|source| (source.slice(..), 2));
            let confirmed = encoder.encode(&mut encoder.slot().unwrap(), &chunks).unwrap();
            let shares = Vec::from_iter(confirmed.into_iter().flatten().map(|chunk| chunk.repeated_share));
            assert!(shares[0] == 0.0 && shares[1] > 0.75, "{shares:?}");
        });
    }
}
