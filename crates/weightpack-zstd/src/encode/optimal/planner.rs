//! Which prices a block is parsed with.
//!
//! Prices follow the parse and the parse follows the prices, so the two can settle where matches are dear only for
//! being rare, or cheap only for being common. On model weights either costs 1 or 2% of the size. So now and then a
//! block is also parsed after a push one way or the other, and the smaller result is kept, with its statistics.

use super::path::{Block, Paths};
use super::prices::{BIT, Statistics};
use crate::cpu::{Cpu, dispatch};
use crate::encode::parse::Sequence;
use crate::format::DictionaryHeader;

/// What is taken off the price of each match, or added to it.
const PUSH: i32 = 2 * BIT;
/// The prices of a shorter block have no time to settle.
const SHORTEST_TRIAL: usize = 32 << 10;

pub(super) struct Planner {
    paths: Paths,
    /// Unknown before a job's first block, unless a dictionary has them.
    statistics: Option<Statistics>,
    /// The job's blocks so far that were long enough for a trial.
    blocks: usize,
    sequences: Vec<Sequence>,
}

impl Planner {
    pub fn new() -> Self {
        Self { paths: Paths::new(), statistics: None, blocks: 0, sequences: Vec::new() }
    }

    /// Starts a job, with the tables of a trained dictionary if it has one.
    pub fn reset(&mut self, header: Option<&DictionaryHeader>) {
        (self.statistics, self.blocks) = (header.map(Statistics::of_dictionary), 0);
    }

    /// Starts a job as `original` did.
    pub fn rewind(&mut self, original: &Self) {
        (self.statistics, self.blocks) = (original.statistics.clone(), 0);
    }

    /// The block's sequences, last first.
    pub fn plan(&mut self, cpu: Cpu, block: &Block) -> &[Sequence] {
        let bytes = &block.text[block.start..];
        let statistics = self.statistics.get_or_insert_with(|| eager(cpu, &mut self.paths, block));
        find(cpu, &mut self.paths, block, statistics, 0);
        self.paths.trace(bytes.len(), &mut self.sequences);
        if bytes.len() < SHORTEST_TRIAL {
            return &self.sequences;
        }

        self.blocks += 1;
        if self.blocks.is_multiple_of(block.effort.trial_every) {
            let bits = self.paths.bits(bytes);
            let mut pushed = match self.blocks / block.effort.trial_every % 2 {
                0 => eager(cpu, &mut self.paths, block),
                _ => sparing(cpu, &mut self.paths, block, statistics.clone()),
            };
            find(cpu, &mut self.paths, block, &mut pushed, 0);
            if self.paths.bits(bytes) < bits {
                self.paths.trace(bytes.len(), &mut self.sequences);
                *statistics = pushed;
            }
        }
        &self.sequences
    }
}

/// The statistics of a parse that starts from a guess, and favours matches.
fn eager(cpu: Cpu, paths: &mut Paths, block: &Block) -> Statistics {
    let mut statistics = Statistics::guess(&block.text[block.start..], block.matches);
    find(cpu, paths, block, &mut statistics, PUSH);
    statistics
}

/// The statistics of a parse that starts from those given, and favours literals.
fn sparing(cpu: Cpu, paths: &mut Paths, block: &Block, mut statistics: Statistics) -> Statistics {
    find(cpu, paths, block, &mut statistics, -PUSH);
    statistics
}

fn find(cpu: Cpu, paths: &mut Paths, block: &Block, statistics: &mut Statistics, discount: i32) {
    dispatch!(cpu, |simd| paths.find(simd, block, statistics, discount));
}
