//! The optimal strategy: find the matches at every position, then the cheapest path through them.

mod matches;
mod path;
mod planner;
mod prices;
mod tree;

use super::matchers::LongMatch;
use super::params::{Effort, Params};
use super::parse::Parse;
use crate::cpu::{Cpu, dispatch};
use crate::format::DictionaryHeader;
use matches::Matches;
use path::{Block, FarMatch};
use planner::Planner;
use tree::Trees;

pub(super) struct OptimalParser {
    effort: Effort,
    trees: Trees,
    matches: Matches,
    far: Vec<FarMatch>,
    planner: Planner,
}

impl OptimalParser {
    pub fn new(effort: Effort) -> Self {
        let (trees, matches, far) = Default::default();
        Self { effort, trees, matches, far, planner: Planner::new() }
    }

    /// Forgets everything, then learns `history[start..]` and the tables of a trained dictionary.
    pub fn reset(
        &mut self,
        cpu: Cpu,
        params: &Params,
        history: &[u8],
        start: usize,
        header: Option<&DictionaryHeader>,
    ) {
        self.planner.reset(header);
        self.trees.reset(params, start);
        self.matches.reset(history.len(), 0);
        self.search(cpu, history, history.len());
    }

    /// Becomes a copy of `original`, which must be the same at every call.
    pub fn rewind(&mut self, original: &Self) {
        self.planner.rewind(&original.planner);
        self.trees.rewind(&original.trees);
    }

    /// Follows the text when its first `dropped` bytes are removed.
    pub fn slide(&mut self, dropped: usize) {
        self.trees.slide(dropped);
    }

    fn search(&mut self, cpu: Cpu, text: &[u8], end: usize) {
        dispatch!(cpu, |simd| self.trees.search(simd, &self.effort, text, end, &mut self.matches));
    }

    /// Parses the block `text[start..]`, before which the decoder has the `recent` offsets. The `long` matches in
    /// it count from `origin`.
    pub fn parse(
        &mut self,
        cpu: Cpu,
        params: &Params,
        (text, start): (&[u8], usize),
        (long, origin): (&[LongMatch], usize),
        recent: [u32; 3],
        parse: &mut Parse,
    ) {
        let bytes = &text[start..];
        self.matches.reset(start, bytes.len());
        self.trees.pass_to(start);
        self.far.clear();
        for found in long {
            let (first, end) = (origin + found.start, origin + found.start + found.length as usize);
            self.far.push(FarMatch { start: first - start, end: end - start, offset: found.offset });
            // The trees need only the ends of a very long match.
            if end - first >= tree::very_long(&self.effort) {
                self.search(cpu, text, first + self.effort.compared());
                self.trees.pass_to(end - self.effort.compared());
            }
        }
        self.search(cpu, text, text.len());

        let (matches, far, effort) = (&self.matches, &self.far[..], self.effort);
        let block = Block { text, start, matches, far, reach: params.reach, recent, effort };
        let sequences = self.planner.plan(cpu, &block);

        parse.reset(bytes.len());
        let mut rest = bytes;
        for sequence in sequences.iter().rev() {
            parse.push(&rest[..sequence.literals as usize], sequence.offset, sequence.length);
            rest = &rest[(sequence.literals + sequence.length) as usize..];
        }
        if !parse.sequences.is_empty() {
            parse.literals.extend_from_slice(rest);
        }
    }
}
