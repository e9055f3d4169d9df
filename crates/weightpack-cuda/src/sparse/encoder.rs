//! Coding the changes between two versions of chunks in device memory. Only the payloads cross the bus.
//!
//! One kernel counts and lists each class's changes. From those counts the host chooses the codes and bounds each stream's
//! length, and a second kernel writes the streams. The host joins them into payloads, which go back to be confirmed.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use weightpack_rans::sparse::{self, CLASSES, Changes, Layout, Parameters};

use super::batch::Task;
use super::lists::{ListMemory, Lists};
use super::{Decoder, Values, grid};
use crate::module::{Kernel, Module};
use crate::staging::{Staging, place};
use crate::sums::{Run, Sums};
use crate::{DeviceSlice, Error, Gpu, Result};

const WORKSPACE_LEN: usize = 6 << 20;
/// The most that a payload's header takes.
const MAX_HEADER_LEN: usize = 5 + CLASSES * 8;
/// A stream's mode and parameters, in bits.
const STREAM_HEADER_BITS: u64 = 10;
/// Where the staging memory has the flag that the confirming kernel sets.
const MISMATCH: Range<usize> = 0..1;

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct Pair {
    old: u64,
    new: u64,
    values: Values,
    lists: Lists,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct Statistics {
    members: u32,
    changes: u32,
    large_changes: u32,
    size_bits: u32,
    zigzag_bits: u32,
}

/// How one class is coded, and where. Places are in 4-byte words, and the second stream follows the first's room.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
struct Streams {
    start: u32,
    main_room: u32,
    large_room: u32,
    is_dense: u8,
    k: u8,
    large_k: u8,
    size_k: u8,
}

/// In bytes.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
struct Lengths {
    main: u32,
    large: u32,
}

impl Streams {
    fn for_class(counted: Statistics) -> Self {
        if counted.changes == 0 {
            return Self::default();
        }
        let statistics = sparse::Statistics {
            members: counted.members.into(),
            changes: counted.changes.into(),
            large: counted.large_changes.into(),
            large_bits: counted.size_bits.into(),
            zigzag_bits: counted.zigzag_bits.into(),
        };
        let sparse::Statistics { members, changes, large, large_bits, zigzag_bits } = statistics;
        // Upper bounds on the bits of `count` codes, from the sum of their numbers or of their bit lengths.
        let rice = |k: u32, count: u64, sum: u64| count * u64::from(k + 1) + (sum >> k);
        let exp_golomb = |k: u32, count: u64, bits: u64| count * u64::from(k + 1) + 2 * bits;
        let words = |bits: u64| (STREAM_HEADER_BITS + bits).div_ceil(32) as u32;
        match statistics.parameters() {
            Parameters::Dense { order } => Self {
                main_room: words(exp_golomb(order, members, zigzag_bits)),
                is_dense: 1,
                k: order as u8,
                ..Self::default()
            },
            Parameters::Gaps { gap, large_gap, size } => {
                let sizes = rice(large_gap, large, changes - large) + exp_golomb(size, large, large_bits);
                Self {
                    main_room: words(rice(gap, changes, members - changes) + changes),
                    large_room: if large > 0 { words(sizes) } else { 0 },
                    k: gap as u8,
                    large_k: large_gap as u8,
                    size_k: size as u8,
                    ..Self::default()
                }
            }
        }
    }

    fn words(&self) -> usize {
        (self.main_room + self.large_room) as usize
    }
}

/// Two versions of a chunk, of one length.
#[derive(Clone, Copy, Debug)]
pub struct Versions<'a> {
    /// The base.
    pub old: DeviceSlice<'a>,
    /// What the payload is to make of it.
    pub new: DeviceSlice<'a>,
    /// That of their values.
    pub layout: Layout,
}

/// What the GPU made of a chunk.
#[derive(Clone, Debug)]
pub struct Encoded {
    /// Its payload's place in the output. It has none if that would be too long.
    pub payload: Option<Range<usize>>,
    /// The checksum of the new bytes.
    pub checksum: u64,
    /// The digest of the old bytes.
    pub base_digest: u64,
}

/// The memory and the stream for one call at a time: 6 MiB on the GPU, and as much pinned. If the GPU has room, it grows
/// there by about a thirtieth of the longest call's chunks.
#[derive(Debug)]
pub struct Workspace {
    staging: Staging,
    lists: ListMemory,
}

/// The GPU's check that each payload, as the host has it, turns its old chunk into the new. The host may go on meanwhile.
#[derive(Debug)]
#[must_use = "the payloads are not known to be right until it has been waited for"]
pub struct Confirmation<'a> {
    workspace: Workspace,
    chunks: PhantomData<Versions<'a>>,
}

impl Confirmation<'_> {
    /// Fails unless the payloads are right, and gives the workspace back.
    pub fn wait(mut self) -> Result<Workspace> {
        expect_confirmed(&mut self.workspace.staging)?;
        Ok(self.workspace)
    }
}

fn expect_confirmed(staging: &mut Staging) -> Result<()> {
    if staging.read::<u8>(MISMATCH)? == [0] { Ok(()) } else { Err(Error::Unconfirmed) }
}

/// The kernels, loaded on one GPU.
#[derive(Debug)]
pub struct Encoder {
    count: Kernel,
    write: Kernel,
    decoder: Decoder,
    sums: Sums,
}

/// A chunk that is worth encoding.
struct Job<'a> {
    /// Its place among the call's chunks.
    number: usize,
    versions: Versions<'a>,
    lists: Lists,
    streams: [Streams; CLASSES],
}

impl Job<'_> {
    /// The most of a workspace that it takes, at any step.
    fn room(&self) -> usize {
        let tables = size_of::<Pair>() + CLASSES * (size_of::<Streams>() + size_of::<Lengths>());
        4 * self.streams.iter().map(Streams::words).sum::<usize>() + tables + MAX_HEADER_LEN
    }
}

impl Versions<'_> {
    /// The tensor codec takes two thirds of a bf16 chunk or more, needs no base, and decodes faster.
    fn max_payload_len(&self) -> usize {
        self.new.len() * 5 / 8
    }

    fn pair(&self, lists: Lists) -> Pair {
        assert_eq!(self.old.len(), self.new.len(), "the versions must have one length");
        Pair {
            old: self.old.address(),
            new: self.new.address(),
            values: Values::new(self.layout, self.new.len()),
            lists,
        }
    }
}

impl Encoder {
    /// The most chunks in one call.
    pub const MAX_CHUNKS: usize = 4096;

    /// Loads the kernels.
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let module = Module::load(gpu, include_str!("../../kernels/ptx/sparse_encode.ptx"))?;
        Ok(Self {
            count: module.kernel(c"sparse_count")?,
            write: module.kernel(c"sparse_write")?,
            decoder: Decoder::new(gpu)?,
            sums: Sums::new(gpu)?,
        })
    }

    /// Allocates a workspace. That is slow, so keep it.
    pub fn workspace(&self) -> Result<Workspace> {
        Ok(Workspace {
            staging: Staging::new(self.count.gpu(), WORKSPACE_LEN)?,
            lists: ListMemory::default(),
        })
    }

    /// Appends the chunks' payloads to `out`, but for any that would take over five eighths of its chunk. Nothing may be writing
    /// to the chunks until they are confirmed; if something does, that may fail.
    ///
    /// # Panics
    ///
    /// If there are too many chunks, or one has over 1 MiB, no whole number of values, or versions of two lengths.
    pub fn encode<'a>(
        &self,
        mut workspace: Workspace,
        chunks: &[Versions<'a>],
        out: &mut Vec<u8>,
    ) -> Result<(Vec<Encoded>, Confirmation<'a>)> {
        assert!(chunks.len() <= Self::MAX_CHUNKS, "there are too many chunks");
        for chunk in chunks {
            self.count.gpu().expect_same(chunk.old.gpu)?;
            self.count.gpu().expect_same(chunk.new.gpu)?;
        }
        let lists = workspace.lists.divide(self.count.gpu(), chunks.iter().map(|chunk| chunk.new.len()))?;
        let staging = &mut workspace.staging;
        let (mut encoded, jobs) = self.count(staging, chunks, &lists)?;
        staging.write(MISMATCH.start, &[0u8])?;
        let mut rest = &jobs[..];
        while !rest.is_empty() {
            expect_confirmed(staging)?;
            // Each of the four tables may be padded.
            let mut free = staging.len() - 4 * 32;
            let fitting = rest.iter().take_while(|job| {
                let left = free.checked_sub(job.room());
                free = left.unwrap_or(0);
                left.is_some()
            });
            let (jobs, later) = rest.split_at(fitting.count());
            let payloads = self.write(staging, jobs, out)?;
            self.queue_confirming(staging, jobs, &payloads, out)?;
            for (job, payload) in jobs.iter().zip(payloads) {
                encoded[job.number].payload =
                    Some(payload).filter(|range| range.len() <= job.versions.max_payload_len());
            }
            rest = later;
        }
        Ok((encoded, Confirmation { workspace, chunks: PhantomData }))
    }

    /// Takes each chunk's sums, and plans those that have changes and may gain. An unchanged one gets its empty payload.
    fn count<'a>(
        &self,
        staging: &mut Staging,
        chunks: &[Versions<'a>],
        lists: &[Lists],
    ) -> Result<(Vec<Encoded>, Vec<Job<'a>>)> {
        let pairs = chunks.iter().zip(lists).map(|(chunk, &lists)| chunk.pair(lists));
        let pairs = staging.write(0, &Vec::from_iter(pairs))?;
        let new = staging.write(pairs.end, &Vec::from_iter(chunks.iter().map(|chunk| Run::of(chunk.new))))?;
        let digests = place::<u64>(new.end, chunks.len());
        let statistics = place::<[Statistics; CLASSES]>(digests.end, chunks.len());
        staging.send(0..new.end)?;
        let address = |range: &Range<usize>| staging.on_device(range.clone()).address();
        let arguments = [address(&pairs), chunks.len() as u64, address(&statistics), address(&digests)];
        // SAFETY: the tables have a line for each chunk, each chunk's lists have pages of their own, and the chunks are
        // borrowed until the results have been read.
        unsafe {
            self.count.launch(staging.stream(), grid(chunks.len()), arguments)?;
            self.sums.queue_checksums(staging.stream(), staging.on_device(new.clone()))?;
        }
        staging.receive(new.start..statistics.end)?;

        let digests = staging.read::<u64>(digests)?.to_vec();
        let new = staging.read::<Run>(new)?.to_vec();
        let mut encoded = Vec::with_capacity(chunks.len());
        let mut jobs = Vec::new();
        for (number, classes) in staging.read::<[Statistics; CLASSES]>(statistics)?.iter().enumerate() {
            let versions = chunks[number];
            let is_unchanged = classes.iter().all(|class| class.changes == 0);
            // No code is shorter than its number. This also keeps a job's room within a workspace.
            let least_bits: usize = classes.iter().map(|class| class.zigzag_bits as usize).sum();
            if !is_unchanged && least_bits / 8 <= versions.max_payload_len() {
                jobs.push(Job {
                    number,
                    versions,
                    lists: lists[number],
                    streams: classes.map(Streams::for_class),
                });
            }
            encoded.push(Encoded {
                payload: is_unchanged.then_some(0..0),
                checksum: new[number].checksum(versions.new)?,
                base_digest: digests[number],
            });
        }
        Ok((encoded, jobs))
    }

    /// Appends the jobs' payloads to `out`, and returns their places.
    fn write(&self, staging: &mut Staging, jobs: &[Job<'_>], out: &mut Vec<u8>) -> Result<Vec<Range<usize>>> {
        let mut streams = Vec::from_iter(jobs.iter().map(|job| job.streams));
        let mut words = 0;
        for class in streams.as_flattened_mut() {
            class.start = words as u32;
            words += class.words();
        }
        let pairs = staging.write(0, &Vec::from_iter(jobs.iter().map(|job| job.versions.pair(job.lists))))?;
        let table = staging.write(pairs.end, &streams)?;
        let lengths = place::<[Lengths; CLASSES]>(table.end, jobs.len());
        let output = place::<u32>(lengths.end, words);
        staging.send(0..table.end)?;
        let address = |range: &Range<usize>| staging.on_device(range.clone()).address();
        let arguments =
            [address(&pairs), jobs.len() as u64, address(&table), address(&output), address(&lengths)];
        // SAFETY: as in `count`, and the kernel keeps each stream within its room.
        unsafe { self.write.launch(staging.stream(), grid(jobs.len()), arguments) }?;
        staging.receive(lengths.start..output.end)?;

        let lengths = staging.read::<[Lengths; CLASSES]>(lengths)?.to_vec();
        let output = staging.read::<u8>(output)?;
        let mut payloads = Vec::with_capacity(jobs.len());
        for ((job, streams), lengths) in jobs.iter().zip(&streams).zip(&lengths) {
            let mut written = [[&[][..]; 2]; CLASSES];
            for ((written, streams), lengths) in written.iter_mut().zip(streams).zip(lengths) {
                let room = &output[4 * streams.start as usize..][..4 * streams.words()];
                let (main, large) = room.split_at(4 * streams.main_room as usize);
                let (Some(main), Some(large)) =
                    (main.get(..lengths.main as usize), large.get(..lengths.large as usize))
                else {
                    return Err(Error::Unconfirmed);
                };
                *written = [main, large];
            }
            let start = out.len();
            sparse::write_payload(job.versions.layout, &written, out);
            payloads.push(start..out.len());
        }
        Ok(payloads)
    }

    /// Queues the check whose result [`expect_confirmed`] reads.
    fn queue_confirming(
        &self,
        staging: &mut Staging,
        jobs: &[Job<'_>],
        payloads: &[Range<usize>],
        out: &[u8],
    ) -> Result<()> {
        let mismatch = staging.write(MISMATCH.start, &[0u8])?;
        let mut end = mismatch.end;
        let mut tasks = Vec::with_capacity(jobs.len());
        for (Job { versions, .. }, payload) in jobs.iter().zip(payloads) {
            let payload = &out[payload.clone()];
            let changes = Changes::parse(payload, versions.new.len()).map_err(|_| Error::Unconfirmed)?;
            let staged = staging.write(end, payload)?;
            let mut task = Task::new(&changes, staged.start, versions.old);
            task.expected = versions.new.address();
            tasks.push(task);
            end = staged.end;
        }
        let plan = staging.write(end, &tasks)?;
        staging.send(0..plan.end)?;
        let address = |range: &Range<usize>| staging.on_device(range.clone()).address();
        let arguments = [address(&(0..plan.start)), address(&plan), jobs.len() as u64, address(&mismatch)];
        // SAFETY: the confirmation borrows the chunks and owns the staging memory, which waits for its stream when it is
        // dropped. No byte of a payload can move an access out of its streams or its chunk.
        unsafe { self.decoder.confirm.launch(staging.stream(), grid(jobs.len()), arguments) }?;
        staging.receive(mismatch)
    }
}

#[cfg(test)]
mod tests {
    use weightpack_rans::Isa;
    use weightpack_rans::sparse::SparseEncoder;
    use weightpack_testkit::gpu::on_gpu;
    use weightpack_testkit::samples::{BF16, stepped};

    use super::*;

    #[test]
    fn a_payload_with_a_change_too_few_too_many_or_wrong_is_not_confirmed() {
        on_gpu(|| {
            let gpu = Gpu::open(0).unwrap();
            let old = BF16.values(3000, 1);
            let mut new = stepped(&old, 2, 50, 2);
            new[..4].copy_from_slice(&[old[0] ^ 1, old[1], old[2], old[3]]);
            let buffers = [&old, &new].map(|bytes| gpu.upload(bytes).unwrap());
            let versions =
                Versions { old: buffers[0].slice(..), new: buffers[1].slice(..), layout: Layout::Bf16 };
            let jobs = [Job { number: 0, versions, lists: Lists::default(), streams: Default::default() }];
            let encoder = Encoder::new(&gpu).unwrap();
            let mut staging = encoder.workspace().unwrap().staging;
            for (position, flip) in [(0, 0), (0, 1), (2, 1), (0, 2)] {
                let mut coded = new.clone();
                coded[position] ^= flip;
                let mut payload = Vec::new();
                SparseEncoder::new(Isa::best()).encode(Layout::Bf16, &old, &coded, &mut payload);
                let place = 0..payload.len();
                encoder.queue_confirming(&mut staging, &jobs, &[place], &payload).unwrap();
                let result = expect_confirmed(&mut staging);
                assert_eq!(result, if flip == 0 { Ok(()) } else { Err(Error::Unconfirmed) });
            }
        });
    }
}
