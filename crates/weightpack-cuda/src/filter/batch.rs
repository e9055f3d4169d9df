//! Turning parsed filters into the kernel's lists and tasks.

use bytemuck::{Pod, Zeroable};
use weightpack_rans::filter::{Filter, Filtered, Grid, SPAN};

use super::WARPS;
use crate::{DeviceSlice, Result, rans};

/// One target of one chunk.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub(super) struct Task {
    /// Where byte `start` goes.
    out: u64,
    /// What the filter made of the whole chunk.
    source: u64,
    /// The wanted bytes of the chunk, and its length.
    start: u32,
    end: u32,
    len: u32,
    /// The grid's, or the length of a record and the start of its scales.
    columns: u32,
    first: u32,
    /// Positions in the lists.
    row_list: u32,
    column_list: u32,
    /// A lossy chunk's step, or the length of a record's scales.
    step: u32,
    /// A difference's spare bits in the input. The spans' starts follow them.
    spare: u32,
    spare_len: u32,
    kind: u8,
    width: u8,
    mantissa: u8,
    /// The position of the sign, or a difference's number of zero low bits.
    bit: u8,
    unused: u32,
}

/// The filters to undo after a [`rans::Batch`] has been decoded.
#[derive(Debug, Default)]
pub struct Batch {
    tasks: Vec<Task>,
    lists: Vec<i16>,
    /// The blocks of threads that the longest task needs.
    pub(crate) blocks: u32,
}

impl Batch {
    /// Whether it has no work.
    pub fn is_empty(&self) -> bool {
        self.tasks.is_empty()
    }

    /// Empties the batch and keeps its memory.
    pub fn clear(&mut self) {
        self.tasks.clear();
        self.lists.clear();
        self.blocks = 0;
    }

    /// The target that a chunk can be decoded and unfiltered in, if it has one. It then needs no scratch.
    pub fn in_place<'a>(
        chunk: &Filtered<'_>,
        targets: &[(usize, DeviceSlice<'a>)],
    ) -> Option<DeviceSlice<'a>> {
        let is_whole =
            |to: DeviceSlice<'_>| to.len() == chunk.decoded_len() && to.address().is_multiple_of(4);
        match (chunk.filter(), targets) {
            (Filter::Offsets(_) | Filter::Lossy(_), &[(0, to)]) if is_whole(to) => Some(to),
            _ => None,
        }
    }

    /// Adds a chunk whose payload is at `offset` in the input of `inner`, which gets its inner chunks and decodes
    /// them into `scratch`. Targets are as for [`rans::Batch::add_chunk`]. Those of a difference must hold its base.
    ///
    /// # Panics
    ///
    /// As that does; if the scratch is not of the chunk's length or not aligned to 4 bytes; or if the target of a
    /// difference is not the whole chunk.
    pub fn add<'a>(
        &mut self,
        inner: &mut rans::Batch<'a>,
        (chunk, offset): (&Filtered<'_>, usize),
        scratch: DeviceSlice<'a>,
        targets: &[(usize, DeviceSlice<'a>)],
    ) -> Result<()> {
        let (len, mut rest) = (chunk.decoded_len(), scratch);
        assert!(
            scratch.len() == len && scratch.address().is_multiple_of(4),
            "the scratch must fit the chunk"
        );
        for (at, part) in chunk.inner() {
            inner.add_chunk(part, offset + at, [(0, rest.slice(..part.decoded_len()))].into_iter())?;
            rest = rest.slice(part.decoded_len()..);
        }
        let task =
            Task { source: scratch.address(), len: len as u32, ..self.describe(chunk.filter(), offset) };
        for &(start, to) in targets.iter().filter(|(_, to)| !to.is_empty()) {
            scratch.gpu.expect_same(to.gpu)?;
            let end = start.saturating_add(to.len());
            assert!(end <= len, "a target passes its chunk's end");
            assert!(
                to.len() == len || !matches!(chunk.filter(), Filter::Difference(_)),
                "a difference is undone whole"
            );
            let span_len = SPAN * usize::from(task.width);
            self.blocks =
                self.blocks.max(((end.div_ceil(span_len) - start / span_len) as u32).div_ceil(WARPS));
            self.tasks.push(Task { out: to.address(), start: start as u32, end: end as u32, ..task });
        }
        Ok(())
    }

    /// Adds a lossy chunk whose inner chunk is decoded to `place`, which counts from the launch's origin.
    pub(crate) fn add_lossy(&mut self, chunk: &Filtered<'_>, place: u64) {
        assert!(
            matches!(chunk.filter(), Filter::Lossy(_)) && place.is_multiple_of(4),
            "it cannot be done in place"
        );
        let (task, len) = (self.describe(chunk.filter(), 0), chunk.decoded_len());
        let spans = len.div_ceil(SPAN * usize::from(task.width)) as u32;
        self.blocks = self.blocks.max(spans.div_ceil(WARPS));
        self.tasks.push(Task { out: place, source: place, end: len as u32, len: len as u32, ..task });
    }

    fn describe(&mut self, filter: &Filter, offset: usize) -> Task {
        match filter {
            Filter::Offsets(f) => Task { kind: 0, bit: f.sign, ..self.add_grid(f.grid, &f.rows, &f.columns) },
            Filter::Difference(f) => {
                let (spare, spare_len) = ((offset + f.spare.start) as u32, f.spare.len() as u32);
                Task { kind: 1, bit: f.low, spare, spare_len, ..self.add_grid(f.grid, &f.grains, &[]) }
            }
            Filter::Lossy(f) => Task { kind: 2, step: f.step, ..self.add_grid(f.grid, &f.rows, &f.columns) },
            Filter::Records(f) => {
                let [columns, first, step] =
                    [f.len, f.scales.start, f.scales.len()].map(|count| count as u32);
                Task { kind: 3, width: 1, columns, first, step, ..Task::default() }
            }
        }
    }

    fn add_grid(&mut self, grid: Grid, rows: &[i16], columns: &[i16]) -> Task {
        let row_list = self.lists.len() as u32;
        self.lists.extend_from_slice(rows);
        self.lists.extend_from_slice(columns);
        Task {
            columns: grid.columns() as u32,
            first: grid.first() as u32,
            row_list,
            column_list: row_list + rows.len() as u32,
            width: grid.number().width() as u8,
            mantissa: grid.number().mantissa() as u8,
            ..Task::default()
        }
    }

    pub(crate) fn tasks(&self) -> u32 {
        self.tasks.len() as u32
    }

    /// The tasks, then the lists.
    pub(crate) fn plan(&self) -> [&[u8]; 2] {
        [bytemuck::cast_slice(&self.tasks), bytemuck::cast_slice(&self.lists)]
    }
}
