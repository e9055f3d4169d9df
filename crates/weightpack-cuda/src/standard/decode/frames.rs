//! The launches that decode Zstandard and LZ4 frames.
//!
//! A survey of the headers says how much scratch each task needs. A round then lists the blocks, measures them,
//! places them in the output, writes their literals, copies their matches and checks their content.

use std::ops::RangeInclusive;

use weightpack_zstd::format::MAX_BLOCK_SIZE;

use super::Call;
use super::checksum::Checksum;
use super::plan::{Capacity, Plan};
use super::records::{BAD_CHECKSUM, CARRY_LEN, GOOD, LongFrame, Outcome, Piece, Survey, Task};
use crate::standard::kernels::{Stages, grid, warps};
use crate::standard::scratch::{Arena, Budget};
use crate::standard::transfer::{receive_vec, send};
use crate::standard::{Format, ItemResult};
use crate::{DeviceSlice, PinnedBuffer, Result};

/// The bytes of records for each task.
pub const RECORDS_LEN: usize =
    size_of::<Task>() + size_of::<Survey>() + size_of::<Piece>() + size_of::<Outcome>();
/// A CPU core hashes about as fast as this many warps, so only a frame that is at least such a part of its
/// wave is worth reading back.
const MAX_LONG_FRAMES: usize = 12;
pub const SHORTEST_LONG_FRAME: usize = 256 << 10;
/// `TEAMS`, `CHASE_THREADS` and `CHASE_DEPTH` in the kernels.
const BLOCKS_A_WARP: usize = 8;
const CHASE_THREADS: u32 = 256;
const CHASE_PART: usize = 8 * CHASE_THREADS as usize;
const STORED_PART: usize = 32 << 10;
/// The least and the most that a block may decode to, in the frames that the usual tools write.
const USUAL_BLOCKS: RangeInclusive<usize> = 64 << 10..=8 << 20;

/// The state of an item before and after a round. A round of whole items starts from zeros, and saves none.
#[derive(Clone, Copy)]
pub struct Carries {
    pub before: u64,
    pub after: u64,
}

pub struct Frames<'a> {
    call: Call<'a>,
    stages: &'a Stages,
    dictionary: u64,
    capacity: Capacity,
    outputs: &'a [DeviceSlice<'a>],
    tasks: DeviceSlice<'a>,
    surveys: DeviceSlice<'a>,
    pieces: DeviceSlice<'a>,
    outcomes: DeviceSlice<'a>,
    carries: DeviceSlice<'a>,
    long_frames: DeviceSlice<'a>,
    /// The longest content that the GPU hashes.
    longest: usize,
    work: &'a mut Arena,
    pinned: &'a mut Vec<PinnedBuffer>,
}

impl<'a> Frames<'a> {
    pub fn new(
        call: Call<'a>,
        outputs: &'a [DeviceSlice<'a>],
        records: &'a mut Arena,
        work: &'a mut Arena,
        pinned: &'a mut Vec<PinnedBuffer>,
    ) -> Result<Self> {
        let total: usize = outputs.iter().map(|output| output.len()).sum();
        let longest = (total / MAX_LONG_FRAMES).clamp(SHORTEST_LONG_FRAME, u32::MAX as usize);
        Ok(Self { outputs, ..Self::sized(call, outputs.len(), total, longest, records, work, pinned)? })
    }

    /// For one round of one task, which fills about `len` bytes of output.
    pub fn for_stream(
        call: Call<'a>,
        len: usize,
        records: &'a mut Arena,
        work: &'a mut Arena,
        pinned: &'a mut Vec<PinnedBuffer>,
    ) -> Result<Self> {
        Self::sized(call, 1, len + USUAL_BLOCKS.end(), SHORTEST_LONG_FRAME, records, work, pinned)
    }

    fn sized(
        call: Call<'a>,
        count: usize,
        total: usize,
        longest: usize,
        records: &'a mut Arena,
        work: &'a mut Arena,
        pinned: &'a mut Vec<PinnedBuffer>,
    ) -> Result<Self> {
        let codec = call.codec;
        let (stages, dictionary) = match call.format {
            Format::Zstd => (&codec.shared.kernels.zstd()?.stages, codec.dictionary_address()?),
            _ => (&codec.shared.kernels.lz4()?.stages, 0),
        };
        let lens = [
            count * size_of::<Task>(),
            count * size_of::<Survey>(),
            count * size_of::<Piece>(),
            count * size_of::<Outcome>(),
            2 * CARRY_LEN,
            (1 + total / longest) * size_of::<LongFrame>(),
        ];
        let [tasks, surveys, pieces, outcomes, carries, long_frames] =
            records.carve(codec.gpu(), lens, codec.budget.records)?;
        let capacity = Capacity::new(Budget::usable(codec.budget.work), total);
        Ok(Self {
            call,
            stages,
            dictionary,
            capacity,
            outputs: &[],
            tasks,
            surveys,
            pieces,
            outcomes,
            carries,
            long_frames,
            longest,
            work,
            pinned,
        })
    }

    /// Decodes tasks whose inputs are wholly on the device.
    pub fn decode(&mut self, tasks: &[Task]) -> Result<Vec<ItemResult>> {
        let format = self.call.format;
        let carries = Carries { after: 0, ..self.start()? };
        let mut results = vec![Ok(0); tasks.len()];
        let (mut whole, mut long) = (Vec::with_capacity(tasks.len()), Vec::new());
        for (index, survey) in self.survey(tasks, carries)?.into_iter().enumerate() {
            match survey.failure() {
                Some(outcome) => results[index] = outcome.result(format, &tasks[index]),
                None if survey.finished != 0 => whole.push((index as u32, survey)),
                None => long.push(index),
            }
        }
        let mut waiting = &whole[..];
        while !waiting.is_empty() {
            let now;
            (now, waiting) = waiting.split_at(self.capacity.take(waiting));
            let plan = Plan::new(format, now, self.capacity, self.call.writes);
            for (piece, outcome) in plan.pieces.iter().zip(self.round(&plan, self.outputs, carries)?) {
                results[piece.task as usize] = outcome.result(format, &tasks[piece.task as usize]);
            }
        }
        for index in long {
            results[index] = self.decode_long(tasks[index], index, None)?;
        }
        Ok(results)
    }

    /// Decodes one task in as many rounds as it takes. A `host` input passes through its window on the device.
    pub fn decode_long(
        &mut self,
        whole: Task,
        index: usize,
        host: Option<(&[u8], DeviceSlice<'_>)>,
    ) -> Result<ItemResult> {
        let (format, len) = (self.call.format, whole.input_left as usize);
        let mut carries = self.start()?;
        let (mut at, mut loaded, mut stalled) = (0, 0..if host.is_some() { 0 } else { len }, false);
        loop {
            if let Some((bytes, window)) = host
                && (stalled || loaded.end < len.min(at + window.len() / 2))
            {
                loaded = at..len.min(at + window.len());
                send(self.call.stream, &bytes[loaded.clone()], window)?;
            }
            let (input_len, input_left) = (loaded.end.saturating_sub(at) as u64, (len - at) as u64);
            let task =
                Task { input: whole.input + (at - loaded.start) as u64, input_len, input_left, ..whole };
            let survey = self.survey(&[task], carries)?[0];
            if let Some(outcome) = survey.failure() {
                return Ok(outcome.result(format, &task));
            }
            let was_stalled = std::mem::replace(&mut stalled, survey.consumed == 0 && survey.finished == 0);
            if stalled && was_stalled {
                return Ok(Err(self.call.over_limit()));
            }
            let plan = Plan::new(format, &[(0, survey)], self.capacity, self.call.writes);
            let outcome = self.round(&plan, &self.outputs[index..], carries)?[0];
            if outcome.status != GOOD || survey.finished != 0 {
                return Ok(outcome.result(format, &task));
            }
            at += survey.consumed as usize;
            carries = Carries { before: carries.after, after: carries.before };
        }
    }

    /// Surveys as many blocks of a task as surely decode to `len` bytes or fewer, and at least one.
    pub fn survey_within(&mut self, task: Task, len: usize, carries: Carries) -> Result<Survey> {
        let mut widest =
            if self.call.format == Format::Zstd { MAX_BLOCK_SIZE } else { *USUAL_BLOCKS.start() };
        loop {
            self.capacity.blocks = self.capacity.blocks.min(len / widest).max(1);
            let survey = self.survey(&[task], carries)?[0];
            if survey.widest as usize <= widest {
                return Ok(survey);
            }
            widest = survey.widest as usize;
        }
    }

    /// Decodes what was last surveyed, now that its task has an output. The long frames that it ends are returned
    /// unchecked.
    pub fn decode_surveyed(
        &mut self,
        task: Task,
        survey: Survey,
        carries: Carries,
    ) -> Result<(Outcome, Vec<LongFrame>)> {
        send(self.call.stream, &[task], self.tasks)?;
        let plan = Plan::new(self.call.format, &[(0, survey)], self.capacity, true);
        self.launch(&plan, carries).map(|(outcomes, long_frames)| (outcomes[0], long_frames))
    }

    fn start(&self) -> Result<Carries> {
        self.call.stream.fill(self.carries, 0)?;
        Ok(Carries { before: self.carries.address(), after: self.carries.address() + CARRY_LEN as u64 })
    }

    /// Walks the headers of `count` tasks, or with `blocks` those of as many pieces.
    fn scan(&self, count: usize, carries: Carries, blocks: Option<u64>) -> Result<()> {
        let arguments = [
            self.tasks.address(),
            count as u64,
            self.dictionary,
            carries.before,
            self.capacity.blocks as u64,
            self.capacity.sequences as u64,
            self.surveys.address(),
            blocks.map_or(0, |_| self.pieces.address()),
            blocks.unwrap_or(0),
            self.outcomes.address(),
            carries.after,
        ];
        // SAFETY: the tasks name memory that the call has borrowed or staged, and each piece has room for its blocks.
        unsafe { self.stages.scan.launch(self.call.stream, warps(count), arguments) }
    }

    fn survey(&self, tasks: &[Task], carries: Carries) -> Result<Vec<Survey>> {
        send(self.call.stream, tasks, self.tasks)?;
        self.scan(tasks.len(), carries, None)?;
        receive_vec(self.call.stream, self.surveys, tasks.len())
    }

    /// Decodes pieces of the tasks last surveyed, whose outputs are `outputs`.
    fn round(&mut self, plan: &Plan, outputs: &[DeviceSlice<'_>], carries: Carries) -> Result<Vec<Outcome>> {
        let (mut outcomes, long_frames) = self.launch(plan, carries)?;
        for frame in long_frames {
            let (outcome, output) = (
                &mut outcomes[frame.piece as usize],
                outputs[plan.pieces[frame.piece as usize].task as usize],
            );
            if outcome.status == GOOD {
                let (start, mut checksum) =
                    (frame.content - output.address(), Checksum::new(self.call.format));
                checksum.add(output.slice(start as usize..).slice(..frame.len as usize), self.pinned)?;
                if checksum.value() != frame.checksum {
                    outcome.status = BAD_CHECKSUM;
                }
            }
        }
        Ok(outcomes)
    }

    /// The GPU's part of a round. It leaves the long frames for the host to check.
    fn launch(&mut self, plan: &Plan, carries: Carries) -> Result<(Vec<Outcome>, Vec<LongFrame>)> {
        let Call { codec, format, writes, stream } = self.call;
        let work = self.work.carve(codec.gpu(), plan.lens(), codec.budget.work)?.map(DeviceSlice::address);
        let ([blocks, lists, _], outcomes) = (work, self.outcomes.address());
        send(stream, &plan.pieces, self.pieces)?;
        self.scan(plan.pieces.len(), carries, Some(blocks))?;

        let measuring = match format {
            Format::Zstd if plan.sequences == 0 => grid(0, 32),
            Format::Zstd => grid(plan.blocks.div_ceil(BLOCKS_A_WARP), 32),
            _ => grid(plan.blocks, 32),
        };
        let (tasks, pieces, count) = (self.tasks.address(), self.pieces.address(), plan.pieces.len() as u64);
        let placing =
            [tasks, pieces, count, blocks, outcomes, self.dictionary, carries.before, carries.after];
        // SAFETY: the scan has listed every block, with room for its sequences.
        unsafe {
            self.stages.measure.launch(stream, measuring, [blocks, plan.blocks as u64, lists, outcomes])?;
            self.stages.place.launch(stream, warps(plan.pieces.len()), placing)?;
        }
        if writes {
            self.write(plan, work)?;
        }
        if writes && codec.verify_checksums {
            return self.check(plan, blocks);
        }
        Ok((receive_vec(stream, self.outcomes, plan.pieces.len())?, Vec::new()))
    }

    /// Writes the content of blocks that have been placed.
    fn write(&mut self, plan: &Plan, [blocks, lists, links]: [u64; 3]) -> Result<()> {
        let Call { codec, format, stream, .. } = self.call;
        let (pieces, outcomes, widest) = (self.pieces.address(), self.outcomes.address(), plan.widest as u64);
        if format == Format::Zstd {
            let kernel = &codec.shared.kernels.zstd()?.literals;
            // SAFETY: placing has abandoned every block that does not lie within its item's output.
            unsafe {
                kernel.launch(
                    stream,
                    grid(plan.blocks, 128),
                    [self.tasks.address(), pieces, blocks, outcomes],
                )
            }?;
            if plan.sequences == 0 {
                return Ok(());
            }
        } else {
            let (kernel, parts) = (&codec.shared.kernels.lz4()?.stored, plan.widest.div_ceil(STORED_PART));
            // SAFETY: as above.
            unsafe {
                kernel.launch(stream, warps(plan.blocks * parts), [blocks, plan.blocks as u64, parts as u64])
            }?;
        }

        let executing =
            [blocks, plan.linked_blocks as u64, plan.blocks as u64, pieces, outcomes, lists, self.dictionary];
        // SAFETY: as above, and the kernel checks each match against its frame's content.
        unsafe { self.stages.execute.launch(stream, grid(plan.blocks - plan.linked_blocks, 32), executing) }?;
        for first in (0..plan.linked_blocks).step_by(plan.span.max(1)) {
            let count = plan.span.min(plan.linked_blocks - first);
            let linking = [
                blocks,
                first as u64,
                (first + count) as u64,
                pieces,
                outcomes,
                lists,
                self.dictionary,
                widest,
                links,
            ];
            let chasing = grid(count * plan.widest.div_ceil(CHASE_PART), CHASE_THREADS);
            // SAFETY: as above, and the work arena has links for a span of the widest blocks.
            unsafe {
                stream.fill(codec.gpu().borrow_memory(links, plan.lens()[2])?, 0)?;
                self.stages.link.launch(stream, grid(count, 32), linking)?;
                self.stages.chase.launch(stream, chasing, [blocks, pieces, first as u64, widest, links])?;
            }
        }
        Ok(())
    }

    /// Verifies the checksums of the short frames that the round has ended, and lists the long ones.
    fn check(&self, plan: &Plan, blocks: u64) -> Result<(Vec<Outcome>, Vec<LongFrame>)> {
        let stream = self.call.stream;
        stream.fill(self.long_frames, 0)?;
        let arguments = [
            blocks,
            plan.blocks as u64,
            self.outcomes.address(),
            self.longest as u64,
            self.long_frames.address(),
        ];
        // SAFETY: the list has room for as many long frames as the outputs can hold.
        unsafe { self.stages.check.launch(stream, warps(plan.blocks), arguments) }?;
        let outcomes: Vec<Outcome> = receive_vec(stream, self.outcomes, plan.pieces.len())?;
        if outcomes.iter().all(|outcome| outcome.len <= self.longest as u64) {
            return Ok((outcomes, Vec::new()));
        }
        let list: Vec<LongFrame> =
            receive_vec(stream, self.long_frames, self.long_frames.len() / size_of::<LongFrame>())?;
        Ok((outcomes, list[1..=list[0].piece as usize].to_vec()))
    }
}
