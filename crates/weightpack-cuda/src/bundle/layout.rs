//! Laying out a bundle: its payloads, the decode kernel's tables and tasks, and the filter kernel's tasks and lists.

use std::ops::Range;

use weightpack_rans::Chunk;
use weightpack_rans::filter::Filtered;
use weightpack_rans::layout::ALIGNMENT;

use crate::filter;
use crate::rans::Plan;

/// What PyTorch aligns tensors to. Libraries choose kernels by alignment, and so round differently with less.
const MEMBER_ALIGNMENT: usize = 512;

/// Consecutive chunks of a tensor, in host memory.
#[derive(Clone, Debug, Default)]
pub struct ChunkRun {
    /// The payloads.
    pub bytes: Vec<u8>,
    /// The chunks, in order.
    pub chunks: Vec<ChunkRef>,
}

impl ChunkRun {
    /// Appends the payload of a chunk that decodes to `len` bytes.
    pub fn push(&mut self, form: Form, payload: &[u8], len: usize) {
        let start = self.bytes.len().next_multiple_of(ALIGNMENT);
        self.bytes.resize(start, 0);
        self.bytes.extend_from_slice(payload);
        self.chunks.push(ChunkRef { form, payload: start..self.bytes.len(), len });
    }
}

/// One chunk of a [`ChunkRun`].
#[derive(Clone, Debug)]
pub struct ChunkRef {
    /// What its payload is.
    pub form: Form,
    /// Where its payload is in the run. It starts at a multiple of 32.
    pub payload: Range<usize>,
    /// Its decoded length.
    pub len: usize,
}

/// The payloads that a bundle can hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// The bytes themselves.
    Raw,
    /// The tensor codec.
    Coded,
    /// The lossy filter around the tensor codec. It starts at a multiple of 4 bytes in its tensor.
    Lossy,
}

/// One tensor.
#[derive(Debug)]
pub(super) struct Member {
    /// Its place in the decoded bundle.
    pub(super) place: Range<usize>,
    pub(super) tasks: Range<usize>,
    pub(super) filter_tasks: Range<usize>,
}

/// Where each section starts in a bundle's memory. The payloads come first.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sections {
    pub(super) tables: usize,
    pub(super) tasks: usize,
    pub(super) filter_tasks: usize,
    pub(super) filter_lists: usize,
    /// A byte for each chunk, for the decode kernel's report of damage.
    pub(super) flags: usize,
    pub(super) end: usize,
}

#[derive(Default)]
pub(super) struct BundleLayout<'a> {
    /// Each run's payloads, and their offset in the bundle.
    runs: Vec<(usize, &'a [u8])>,
    payloads_len: usize,
    plan: Plan,
    pub(super) filters: filter::Batch,
    pub(super) members: Vec<Member>,
}

impl<'a> BundleLayout<'a> {
    pub(super) fn new(tensors: &[&'a [ChunkRun]]) -> Self {
        let mut layout = Self::default();
        let mut end = 0usize;
        for runs in tensors {
            let start = end.next_multiple_of(MEMBER_ALIGNMENT);
            let first_task = layout.plan.tasks.len();
            let first_filter = layout.filters.tasks() as usize;
            end = runs.iter().fold(start, |at, run| layout.add(run, at));
            layout.members.push(Member {
                place: start..end,
                tasks: first_task..layout.plan.tasks.len(),
                filter_tasks: first_filter..layout.filters.tasks() as usize,
            });
        }
        layout
    }

    /// Adds a run that decodes from `at` on, and returns where it ends.
    fn add(&mut self, run: &'a ChunkRun, mut at: usize) -> usize {
        for &ChunkRef { form, ref payload, len } in &run.chunks {
            let (offset, payload) = (self.payloads_len + payload.start, &run.bytes[payload.clone()]);
            let target = [(0, at as u64, len)].into_iter();
            match form {
                Form::Raw => {
                    assert_eq!(payload.len(), len, "a raw payload must have its chunk's length");
                    self.plan.add_copy(offset, at as u64, len);
                }
                Form::Coded => {
                    let chunk = Chunk::parse(payload, len).expect("a bundle's payloads must be valid");
                    self.plan.add_chunk(&chunk, offset, target);
                }
                Form::Lossy => {
                    let chunk = Filtered::parse(payload, len).expect("a bundle's payloads must be valid");
                    self.filters.add_lossy(&chunk, at as u64);
                    let (inner_offset, inner) = &chunk.inner()[0];
                    self.plan.add_chunk(inner, offset + inner_offset, target);
                }
            }
            at += len;
        }
        self.runs.push((self.payloads_len, &run.bytes));
        self.payloads_len += run.bytes.len().next_multiple_of(ALIGNMENT);
        at
    }

    pub(super) fn sections(&self) -> Sections {
        let [table_bytes, task_bytes] = self.plan.bytes();
        let [filter_task_bytes, list_bytes] = self.filters.plan();
        let tables = self.payloads_len;
        let tasks = tables + table_bytes.len();
        let filter_tasks = tasks + task_bytes.len();
        let filter_lists = filter_tasks + filter_task_bytes.len();
        let flags = filter_lists + list_bytes.len();
        Sections { tables, tasks, filter_tasks, filter_lists, flags, end: flags + self.plan.chunks }
    }

    /// The bytes to copy, each with its offset.
    pub(super) fn parts(&self) -> impl Iterator<Item = (usize, &[u8])> {
        let at = self.sections();
        let starts = [at.tables, at.tasks, at.filter_tasks, at.filter_lists];
        let plans = self.plan.bytes().into_iter().chain(self.filters.plan());
        self.runs.iter().copied().chain(starts.into_iter().zip(plans)).filter(|(_, bytes)| !bytes.is_empty())
    }
}
