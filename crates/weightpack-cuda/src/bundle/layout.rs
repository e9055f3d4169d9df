//! Laying out a bundle: its payloads, the decode kernel's tables and tasks, and the filter kernel's tasks and lists.

use std::ops::Range;

use weightpack_rans::Chunk;
use weightpack_rans::filter::Filtered;

use super::runs::{ChunkRef, ChunkRun, Form, Run};
use crate::filter;
use crate::rans::Plan;

/// What PyTorch aligns tensors to. Libraries choose kernels by alignment, and so round differently with less.
const MEMBER_ALIGNMENT: usize = 512;

/// One tensor.
#[derive(Debug)]
pub(super) struct Member {
    /// Its place in the decoded bundle.
    pub(super) place: Range<usize>,
    pub(super) tasks: Range<usize>,
    pub(super) filter_tasks: Range<usize>,
    pub(super) runs: Vec<PlacedRun>,
}

/// A run in a bundle.
#[derive(Debug)]
pub(super) struct PlacedRun {
    /// Where its payloads are in the bundle.
    pub(super) payloads: Range<usize>,
    pub(super) chunks: Vec<ChunkRef>,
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
    /// Each run, and the offset of its payloads in the bundle.
    pub(super) runs: Vec<(usize, &'a Run)>,
    payloads_len: usize,
    plan: Plan,
    pub(super) filters: filter::Batch,
    pub(super) members: Vec<Member>,
}

impl<'a> BundleLayout<'a> {
    pub(super) fn new(tensors: &[&'a [Run]]) -> Self {
        let mut layout = Self::default();
        let mut end = 0usize;
        for runs in tensors {
            let start = end.next_multiple_of(MEMBER_ALIGNMENT);
            let first_task = layout.plan.tasks.len();
            let first_filter = layout.filters.tasks() as usize;
            end = start;
            let mut placed = Vec::new();
            for run in *runs {
                let payloads = layout.payloads_len..layout.payloads_len + run.stored_len();
                match run {
                    Run::Host(run) => layout.add(run, end),
                    Run::Device(run) => layout.plan.append(&run.plan, payloads.start, end as u64),
                }
                end += run.chunks().iter().map(|chunk| chunk.len).sum::<usize>();
                layout.runs.push((payloads.start, run));
                layout.payloads_len = payloads.end;
                placed.push(PlacedRun { payloads, chunks: run.chunks().to_vec() });
            }
            layout.members.push(Member {
                place: start..end,
                tasks: first_task..layout.plan.tasks.len(),
                filter_tasks: first_filter..layout.filters.tasks() as usize,
                runs: placed,
            });
        }
        layout
    }

    /// Plans a run that follows the payloads so far, and decodes from `at` on.
    fn add(&mut self, run: &ChunkRun, mut at: usize) {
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

    /// The bytes to copy from ordinary memory, each with its offset.
    pub(super) fn parts(&self) -> impl Iterator<Item = (usize, &[u8])> {
        let at = self.sections();
        let starts = [at.tables, at.tasks, at.filter_tasks, at.filter_lists];
        let plans = self.plan.bytes().into_iter().chain(self.filters.plan());
        let payloads = self.runs.iter().filter_map(|&(at, run)| match run {
            Run::Host(run) => Some((at, &run.bytes[..])),
            Run::Device(_) => None,
        });
        payloads.chain(starts.into_iter().zip(plans)).filter(|(_, bytes)| !bytes.is_empty())
    }
}
