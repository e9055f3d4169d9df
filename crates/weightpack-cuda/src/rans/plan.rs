//! Turning parsed chunks into the kernel's tables and tasks.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use weightpack_rans::Chunk;
use weightpack_rans::layout::{ALIGNMENT, Coded, GROUP, LANES, Part, Table};

const COPY: u8 = 0;
const FILL: u8 = 1;
const CODED: u8 = 2;
/// The most bytes that one warp copies or fills.
const PLAIN_RUN: usize = 16 << 10;

/// One warp's work. Offsets count from the start of the batch's input.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub(crate) struct Task {
    /// Where byte `start` goes, counted from the launch's origin.
    out: u64,
    /// The stored bytes, the constant, or the block's states and raw rows.
    source: u32,
    /// The wanted bytes of the block or, if it is not coded, of the part.
    start: u32,
    end: u32,
    /// The chunk's number in the batch.
    item: u32,
    kind: u8,
    /// The distance between output bytes: the number of byte planes.
    stride: u8,
    width: u8,
    shift: u8,
    low: u8,
    sign: u8,
    /// Whether there are 256 symbols.
    wide: u8,
    groups: u8,
    words: u32,
    /// Also the start of the patches.
    words_end: u32,
    /// The index of the table's first bucket.
    table: u32,
    /// The split's `base` and `flip`, repeated across a word.
    base: u32,
    flip: u32,
    /// The number of patches.
    patches: u32,
}

/// A range of the input, and the XXH3-64 that it must have.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub(super) struct Check {
    pub(super) offset: u32,
    pub(super) len: u32,
    pub(super) checksum: u64,
}

/// The bytes `range` of one part, and the address of the first.
struct Target {
    range: Range<usize>,
    address: u64,
}

/// What a launch needs to know of a plan that is on the device, with its input.
#[derive(Debug)]
pub(crate) struct Launch {
    pub(crate) input: u64,
    pub(crate) tables: u64,
    pub(crate) tasks: u64,
    pub(crate) count: u32,
    /// A byte for each chunk, which the kernel sets if the chunk is damaged.
    pub(crate) failed: u64,
    /// Added to each task's address.
    pub(crate) origin: u64,
}

/// The kernel's work for one input buffer. It checks no address.
#[derive(Clone, Debug, Default)]
pub(crate) struct Plan {
    tables: Vec<[u32; 2]>,
    pub(crate) tasks: Vec<Task>,
    pub(super) input_len: usize,
    pub(crate) chunks: usize,
}

impl Plan {
    pub(super) fn clear(&mut self) {
        self.tables.clear();
        self.tasks.clear();
        (self.input_len, self.chunks) = (0, 0);
    }

    pub(crate) fn add_copy(&mut self, offset: usize, address: u64, len: usize) {
        self.claim_input(offset, len);
        let task = Task { kind: COPY, source: offset as u32, stride: 1, ..Task::default() };
        self.add_runs(task, &Target { range: 0..len, address });
    }

    /// Each target is a position in the decoded chunk, an address and a length.
    pub(crate) fn add_chunk(
        &mut self,
        chunk: &Chunk<'_>,
        offset: usize,
        targets: impl Iterator<Item = (usize, u64, usize)> + Clone,
    ) {
        assert!(offset.is_multiple_of(ALIGNMENT), "a payload must be aligned");
        assert!(u32::try_from(chunk.decoded_len()).is_ok(), "a chunk is too long");
        for (start, _, len) in targets.clone() {
            assert!(start.saturating_add(len) <= chunk.decoded_len(), "a target passes its chunk's end");
        }
        self.claim_input(offset, chunk.payload().len());
        let planes = chunk.parts().len();
        let common = Task { item: self.chunks as u32, stride: planes as u8, ..Task::default() };
        self.chunks += 1;
        for (plane, part) in chunk.parts().iter().enumerate() {
            let targets = targets.clone().filter_map(|(start, address, len)| {
                let index_from = |byte: usize| byte.saturating_sub(plane).div_ceil(planes);
                let range = index_from(start)..index_from(start + len);
                let address = address + (range.start * planes + plane - start) as u64;
                (!range.is_empty()).then_some(Target { range, address })
            });
            let (kind, bytes) = match part {
                Part::Stored(bytes) => (COPY, bytes),
                Part::Constant(value) => (FILL, value),
                Part::Coded(coded) => {
                    self.add_coded(common, coded, offset, targets);
                    continue;
                }
            };
            let task =
                Task { kind, source: (offset + bytes.start) as u32, width: bytes.len() as u8, ..common };
            targets.for_each(|target| self.add_runs(task, &target));
        }
    }

    /// Adds the work of another plan, with its input `offset` bytes further on and its output `address` bytes.
    pub(crate) fn append(&mut self, other: &Self, offset: usize, address: u64) {
        assert!(offset.is_multiple_of(ALIGNMENT), "a payload must be aligned");
        self.claim_input(offset, other.input_len);
        let (offset, tables, chunks) = (offset as u32, self.tables.len() as u32, self.chunks as u32);
        self.tasks.extend(other.tasks.iter().map(|&task| Task {
            out: task.out + address,
            source: task.source + offset,
            item: task.item + chunks,
            words: task.words + offset,
            words_end: task.words_end + offset,
            table: task.table + tables,
            ..task
        }));
        self.tables.extend(&other.tables);
        self.chunks += other.chunks;
    }

    pub(super) fn claim_input(&mut self, offset: usize, len: usize) {
        self.input_len = self.input_len.max(offset.saturating_add(len));
        assert!(u32::try_from(self.input_len).is_ok(), "a batch's input is too long");
    }

    fn add_runs(&mut self, task: Task, target: &Target) {
        for start in target.range.clone().step_by(PLAIN_RUN) {
            self.add_task(task, target, start..target.range.end.min(start + PLAIN_RUN), 0);
        }
    }

    /// Adds the share of a target that lies in `span`, for a task that counts bytes from `origin`.
    fn add_task(&mut self, task: Task, target: &Target, span: Range<usize>, origin: usize) {
        let (start, end) = (span.start.max(target.range.start), span.end.min(target.range.end));
        if start < end {
            let out = target.address + ((start - target.range.start) * usize::from(task.stride)) as u64;
            self.tasks.push(Task { out, start: (start - origin) as u32, end: (end - origin) as u32, ..task });
        }
    }

    fn add_coded(
        &mut self,
        common: Task,
        coded: &Coded,
        offset: usize,
        targets: impl Iterator<Item = Target>,
    ) {
        let (split, at) = (coded.split, |position: usize| (offset + position) as u32);
        let part = Task {
            kind: CODED,
            width: split.width,
            shift: split.shift,
            low: split.low,
            sign: split.sign.into(),
            wide: (coded.table.buckets().len() > LANES).into(),
            table: self.tables.len() as u32,
            base: split.spread(split.base.into()),
            flip: split.spread(split.flip),
            ..common
        };
        self.add_table(&coded.table);
        let group_len = GROUP * usize::from(split.width);
        let block_len = coded.blocks.first().map_or(1, |block| block.groups) * group_len;
        let tail_start = coded.blocks.iter().map(|block| block.groups * group_len).sum();
        for target in targets {
            let reached = coded.blocks.iter().enumerate().take(target.range.end.div_ceil(block_len));
            for (index, block) in reached.skip(target.range.start / block_len) {
                let task = Task {
                    source: at(block.fixed.start),
                    groups: block.groups as u8,
                    words: at(block.words.start),
                    words_end: at(block.words.end),
                    patches: (block.patches.len() / (2 + usize::from(split.width))) as u32,
                    ..part
                };
                let start = index * block_len;
                self.add_task(task, &target, start..start + block.groups * group_len, start);
            }
            let tail = Task { kind: COPY, source: at(coded.tail.start), ..common };
            self.add_task(tail, &target, tail_start..tail_start + coded.tail.len(), tail_start);
        }
    }

    /// The kernel's `entry_in` describes the two words of a bucket.
    fn add_table(&mut self, table: &Table) {
        let buckets = table.buckets();
        let rank_shift = buckets.len().ilog2();
        let entry = |symbol: usize| u32::from(buckets[symbol].frequency) << 20 | symbol as u32;
        self.tables.extend(buckets.iter().enumerate().map(|(number, bucket)| {
            let alias =
                entry(bucket.alias.into()).wrapping_add_signed(i32::from(bucket.adjust) << rank_shift);
            [entry(number) | u32::from(bucket.own) << rank_shift, alias.wrapping_sub(entry(number))]
        }));
    }

    /// The tables, then the tasks.
    pub(crate) fn bytes(&self) -> [&[u8]; 2] {
        [bytemuck::cast_slice(&self.tables), bytemuck::cast_slice(&self.tasks)]
    }
}
