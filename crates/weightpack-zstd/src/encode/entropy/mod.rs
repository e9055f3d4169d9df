//! Entropy coding: from a parse to blocks.
//!
//! The parse is counted a piece at a time. Where a piece would cost more under the tables of the pieces
//! before it than under its own, a new block starts. The optimal levels weigh all the pieces first.

mod block;
mod codes;
mod dictionary;
mod fse;
mod histogram;
mod huffman;
mod literals;
mod sequences;
mod split;
mod writer;

pub(super) use block::Tables;
pub(super) use codes::{length_symbol, offset_field};
pub(super) use dictionary::describe_tables;
pub(super) use histogram::{Histogram, log2};

use super::params::{Params, Strategy};
use super::parse::{Parse, Sequence};
use crate::cpu::{Baseline, Cpu, Simd, dispatch};
use block::Content;
use codes::Coded;
use histogram::Spread;
use split::Part;

/// A sequence counts as this many literals towards the size of a piece.
const SEQUENCE_WEIGHT: usize = 4;

/// A place in a parse, which may lie among the literals of a sequence but never at the end of them.
#[derive(Clone, Copy, Default)]
struct Cursor {
    sequence: usize,
    /// The first literal of that sequence.
    run_start: usize,
    literal: usize,
    /// The bytes that the matches so far cover.
    matched: usize,
    recent: [u32; 3],
}

pub(super) struct EntropyCoder {
    tables: Tables,
    /// The decoder's recent offsets; 0 where they are not known.
    recent: [u32; 3],
    coded: Vec<Coded>,
}

impl EntropyCoder {
    pub fn new() -> Self {
        Self { tables: Tables::new(), recent: [0; 3], coded: Vec::new() }
    }

    pub fn reset(&mut self, tables: Option<&Tables>, recent: [u32; 3]) {
        self.tables.reset(tables);
        self.recent = recent;
    }

    /// The decoder's recent offsets; 0 where they are not known.
    pub fn recent(&self) -> [u32; 3] {
        self.recent
    }

    /// Appends one or more blocks for `source`, of which `parse` is the parse.
    pub fn write(
        &mut self,
        cpu: Cpu,
        params: &Params,
        source: &[u8],
        parse: &mut Parse,
        last: bool,
        out: &mut Vec<u8>,
    ) {
        if self.coded.len() < parse.sequences.len() {
            self.coded.reserve_exact(parse.sequences.len() - self.coded.len());
            self.coded.resize(parse.sequences.len(), Coded::default());
        }
        let literals = if parse.sequences.is_empty() { source } else { &parse.literals[..] };
        let literals_counted =
            params.huffman && !dispatch!(cpu, |_| looks_random(literals, parse.sequences.len()));
        let count = |coded: &mut [Coded],
                     sequences: &[Sequence],
                     from: Cursor,
                     size: usize,
                     histogram: &mut Histogram| {
            let to = dispatch!(cpu, |_| cut_piece(sequences, literals.len(), from, size, coded));
            let range = from.sequence..to.sequence;
            dispatch!(cpu, |simd| code_all(
                simd,
                &sequences[range.clone()],
                &mut coded[range],
                &mut histogram.fields
            ));
            if literals_counted {
                dispatch!(cpu, |_| histogram::count_bytes(
                    &literals[from.literal..to.literal],
                    &mut histogram.literals
                ));
            }
            to
        };
        let cost = |histogram: &Histogram| dispatch!(cpu, |_| histogram.cost(literals_counted));
        let position = |cursor: Cursor| cursor.literal + cursor.matched;

        let mut start = Cursor { recent: self.recent, ..Cursor::default() };
        let planned_ends = matches!(params.strategy, Strategy::Optimal(_)).then(|| {
            let (mut parts, mut end) = (Vec::new(), start);
            while position(end) < source.len() {
                let mut histogram = Histogram::EMPTY;
                end = count(&mut self.coded, &parse.sequences, end, params.split_every, &mut histogram);
                parts.push(Part { end: position(end), histogram });
            }
            split::block_ends(parts, params.split_price, cost)
        });
        let mut histogram = Histogram::EMPTY;
        let mut end = count(&mut self.coded, &parse.sequences, start, params.split_every, &mut histogram);
        let mut known_cost = None;
        loop {
            let (mut next, mut size) = (None, params.split_every);
            while position(end) < source.len() {
                let mut piece = Histogram::EMPTY;
                let piece_end = count(&mut self.coded, &parse.sequences, end, size, &mut piece);
                let (before, alone) = (known_cost.unwrap_or_else(|| cost(&histogram)), cost(&piece));
                let joined = dispatch!(cpu, |_| histogram.plus(&piece));
                let together = cost(&joined);
                let splits = match &planned_ends {
                    Some(ends) => {
                        ends.iter().any(|&planned| position(start) < planned && planned <= position(end))
                    }
                    None => before + alone + params.split_price < together,
                };
                if splits {
                    next = Some((piece, piece_end, alone));
                    break;
                }
                // Content that shows no change at all is looked at less closely.
                let steady = planned_ends.is_none() && together < before + alone;
                size = if steady { 2 * params.split_every } else { params.split_every };
                (histogram, end, known_cost) = (joined, piece_end, Some(together));
            }

            let content = Content {
                source: &source[position(start)..position(end)],
                literals: &literals[start.literal..end.literal],
                sequences: &self.coded[start.sequence..end.sequence],
                histogram: &histogram,
                literals_counted,
                last: last && next.is_none(),
            };
            if self.tables.write_block(cpu, &content, out) {
                self.recent = end.recent;
            }
            let Some((piece, piece_end, alone)) = next else { return };
            if let Some(cut) = parse.sequences.get_mut(end.sequence) {
                cut.literals -= (end.literal - end.run_start) as u32;
            }
            let offsets_hold = self.recent == end.recent;
            start = Cursor { run_start: end.literal, recent: self.recent, ..end };
            (histogram, known_cost) = (piece, Some(alone));
            end = Cursor { run_start: piece_end.run_start.max(start.literal), ..piece_end };
            if !offsets_hold {
                histogram.fields = Histogram::EMPTY.fields;
                end = count(&mut self.coded, &parse.sequences, start, params.split_every, &mut histogram);
            } else if start.sequence < end.sequence {
                // Only the sequence that lost literals to the last block must be coded again.
                let (cut, coded) = (parse.sequences[start.sequence], &mut self.coded[start.sequence]);
                histogram.fields[0][usize::from(coded.bytes[0])] -= 1;
                *coded = codes::code(Baseline, cut, codes::offset_field(cut, &mut { start.recent }));
                histogram.fields[0][usize::from(coded.bytes[0])] += 1;
            }
        }
    }
}

/// Finds the end of the piece that starts at `from`, and takes its sequences through the first step of coding.
#[inline(always)]
fn cut_piece(
    sequences: &[Sequence],
    literals: usize,
    from: Cursor,
    size: usize,
    coded: &mut [Coded],
) -> Cursor {
    let sequences = &sequences[from.sequence..];
    let left = literals - from.literal + sequences.len() * SEQUENCE_WEIGHT;
    let size = if left < size + size / 2 { left } else { size };
    let mut budget = (from.literal - from.run_start + size) as isize;
    let (mut matched, mut recent, mut done) = (from.matched as u32, from.recent, 0);
    for (&sequence, coded) in sequences.iter().zip(&mut coded[from.sequence..]) {
        if sequence.literals as isize > budget {
            break;
        }
        budget -= sequence.literals as isize + SEQUENCE_WEIGHT as isize;
        matched += sequence.length;
        coded.extra = codes::offset_field(sequence, &mut recent).into();
        done += 1;
    }
    let run_start = ((from.literal + size) as isize - budget) as usize - done * SEQUENCE_WEIGHT;
    let literal = (run_start + budget.max(0) as usize).min(literals);
    Cursor { sequence: from.sequence + done, run_start, literal, matched: matched as usize, recent }
}

/// Takes sequences through the second step of coding, and counts their symbols.
#[inline(always)]
fn code_all(simd: impl Simd, sequences: &[Sequence], coded: &mut [Coded], counts: &mut [[u32; 64]; 3]) {
    for (&sequence, coded) in sequences.iter().zip(coded) {
        *coded = codes::code(simd, sequence, coded.extra as u32);
        for (counts, symbol) in counts.iter_mut().zip(coded.bytes) {
            counts[usize::from(symbol & 63)] += 1;
        }
    }
}

/// Whether samples from all over a long run of literals show that counting them would be wasted.
#[inline(always)]
fn looks_random(literals: &[u8], sequences: usize) -> bool {
    const STRIPS: usize = 32;
    const STRIP_LEN: usize = 128;
    if literals.len() < 32 << 10 || sequences > literals.len() / 1024 {
        return false;
    }
    let mut counts = [0; 256];
    for part in literals.chunks_exact(literals.len() / STRIPS) {
        for &literal in &part[..STRIP_LEN] {
            counts[usize::from(literal)] += 1;
        }
    }
    // A sample of this size from random bytes shows 7.955 bits each, give or take 0.004.
    let spread = Spread::of(&counts);
    spread.entropy > 7.93 * spread.total
}
