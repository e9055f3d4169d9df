//! Laying out one round: where each piece's blocks go, and how its matches are resolved.

use std::ops::RangeInclusive;

use super::records::{BLOCK_LEN, LINK_LEN, Piece, SEQUENCE_LEN, Survey};
use crate::standard::Format;

/// Links may take twice the length of the outputs, within these bounds.
const LINKS_LEN: RangeInclusive<usize> = 4 << 20..=256 << 20;
/// Links pay only if this many blocks are done side by side.
const FEWEST_LINKED: usize = 4;

/// The most that a round holds.
#[derive(Clone, Copy)]
pub struct Capacity {
    pub blocks: usize,
    pub sequences: usize,
    links_len: usize,
    len: usize,
}

impl Capacity {
    /// Links must fit in what the blocks and sequences leave, which is at least a quarter.
    pub fn new(len: usize, outputs_len: usize) -> Self {
        let links_len = outputs_len.saturating_mul(2).clamp(*LINKS_LEN.start(), *LINKS_LEN.end());
        Self { blocks: len / 16 / BLOCK_LEN, sequences: len / 16 * 11 / SEQUENCE_LEN, links_len, len }
    }

    /// How many of the tasks, from the first, fit.
    pub fn take(self, tasks: &[(u32, Survey)]) -> usize {
        let (mut blocks, mut sequences) = (0, 0);
        let fits = |(_, survey): &&(u32, Survey)| {
            blocks += survey.blocks as usize;
            sequences += survey.sequences as usize;
            blocks <= self.blocks && sequences <= self.sequences
        };
        tasks.iter().take_while(fits).count()
    }
}

/// A round's pieces. Those whose matches are resolved by links come first.
#[derive(Default)]
pub struct Plan {
    pub pieces: Vec<Piece>,
    pub blocks: usize,
    pub sequences: usize,
    /// The most that any block decodes to.
    pub widest: usize,
    pub linked_blocks: usize,
    /// How many blocks have their links at a time.
    pub span: usize,
}

/// Rough nanoseconds for a piece's matches: with one warp for the whole piece, and with links and the whole GPU.
fn costs(format: Format, survey: &Survey) -> (u64, u64) {
    let kib = u64::from(survey.widest >> 10);
    let (blocks, chained) = (u64::from(survey.blocks), u64::from(survey.chained));
    // LZ4's sequences are not counted in advance.
    let sequences = if format == Format::Zstd { survey.sequences.into() } else { chained * kib * 64 };
    (sequences * 80 + chained * kib * 200, sequences / 3 + blocks * kib * 5)
}

impl Plan {
    /// A warp for each frame is the least work, but takes as long as the longest frame. So a frame is linked if
    /// on its own it would outlast linking everything.
    pub fn new(format: Format, tasks: &[(u32, Survey)], capacity: Capacity, writes: bool) -> Self {
        let mut plan = Self::default();
        let (mut all_linked, mut used) = (0, 0);
        for (_, survey) in tasks {
            all_linked += costs(format, survey).1;
            used += survey.blocks as usize * BLOCK_LEN + survey.sequences as usize * SEQUENCE_LEN;
            plan.widest = plan.widest.max(survey.widest as usize);
        }
        let span = (capacity.len - used).min(capacity.links_len) / (LINK_LEN * plan.widest.max(1));
        let is_linked = |survey: &Survey| {
            writes
                && span.min(survey.chained as usize) >= FEWEST_LINKED
                && costs(format, survey).0 > all_linked
        };
        plan.pieces.reserve(tasks.len());
        tasks.iter().filter(|(_, survey)| is_linked(survey)).for_each(|task| plan.push(task));
        plan.linked_blocks = plan.blocks;
        plan.span = plan.blocks.div_ceil(plan.blocks.div_ceil(span.max(1)).max(1));
        tasks.iter().filter(|(_, survey)| !is_linked(survey)).for_each(|task| plan.push(task));
        plan
    }

    fn push(&mut self, &(task, Survey { blocks, sequences, .. }): &(u32, Survey)) {
        let (first_block, first_sequence) = (self.blocks as u32, self.sequences as u32);
        self.pieces.push(Piece { task, first_block, blocks, first_sequence, sequences });
        self.blocks += blocks as usize;
        self.sequences += sequences as usize;
    }

    /// The lengths of the round's blocks, sequences and links.
    pub fn lens(&self) -> [usize; 3] {
        [self.blocks * BLOCK_LEN, self.sequences * SEQUENCE_LEN, self.span * self.widest * LINK_LEN]
    }
}
