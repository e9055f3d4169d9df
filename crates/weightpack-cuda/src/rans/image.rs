//! Laying out a bundle: its payloads, the decode kernel's tables and tasks, and the filter kernel's tasks and lists.

use std::ops::Range;

use weightpack_rans::Chunk;
use weightpack_rans::filter::Filtered;
use weightpack_rans::layout::ALIGNMENT;

use super::multiply::BLOCK_LEN;
use super::plan::Plan;
use crate::filter;

/// What PyTorch aligns tensors to. Libraries choose kernels by alignment, and so round differently with less.
const MEMBER_ALIGNMENT: usize = 512;

/// Consecutive chunks of a tensor, in host memory.
#[derive(Clone, Debug, Default)]
pub struct Run {
    /// The payloads.
    pub bytes: Vec<u8>,
    /// The chunks, in order.
    pub pieces: Vec<Piece>,
}

/// One chunk of a [`Run`].
#[derive(Clone, Debug)]
pub struct Piece {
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
    /// Whether the multiplying kernel can take it.
    pub(super) is_float_blocks: bool,
}

#[derive(Default)]
pub(super) struct Image<'a> {
    runs: Vec<(usize, &'a [u8])>,
    payloads_len: usize,
    pub(super) plan: Plan,
    pub(super) filters: filter::Batch,
    pub(super) members: Vec<Member>,
}

impl<'a> Image<'a> {
    pub(super) fn new(tensors: &[&'a [Run]]) -> Self {
        let (mut image, mut end) = (Self::default(), 0usize);
        for runs in tensors {
            let start = end.next_multiple_of(MEMBER_ALIGNMENT);
            let (first_task, first_filter) = (image.plan.tasks.len(), image.filters.tasks() as usize);
            end = runs.iter().fold(start, |at, run| image.add(run, at));
            let tasks = first_task..image.plan.tasks.len();
            let filter_tasks = first_filter..image.filters.tasks() as usize;
            let blocks = (start..end).step_by(BLOCK_LEN).map(|at| at..end.min(at + BLOCK_LEN));
            let is_float_blocks = filter_tasks.is_empty()
                && tasks.len() == blocks.len()
                && image.plan.tasks[first_task..]
                    .iter()
                    .zip(blocks)
                    .all(|(task, block)| task.is_float_block(block));
            image.members.push(Member { place: start..end, tasks, filter_tasks, is_float_blocks });
        }
        image
    }

    /// Adds a run that decodes from `at` on, and returns where it ends.
    fn add(&mut self, run: &'a Run, mut at: usize) -> usize {
        for &Piece { form, ref payload, len } in &run.pieces {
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

    fn sections(&self) -> [&[u8]; 4] {
        let ([tables, tasks], [filter_tasks, lists]) = (self.plan.bytes(), self.filters.plan());
        [tables, tasks, filter_tasks, lists]
    }

    /// Where each of the four sections after the payloads starts, and then the image's length.
    pub(super) fn starts(&self) -> [usize; 5] {
        let mut starts = [self.payloads_len; 5];
        for (index, section) in self.sections().iter().enumerate() {
            starts[index + 1] = starts[index] + section.len();
        }
        starts
    }

    /// The bytes to copy, each with its offset.
    pub(super) fn parts(&self) -> impl Iterator<Item = (usize, &[u8])> {
        let sections = self.starts().into_iter().zip(self.sections());
        self.runs.iter().copied().chain(sections).filter(|(_, bytes)| !bytes.is_empty())
    }
}
