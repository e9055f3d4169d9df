//! Entropy coding: from a parse to blocks.
//!
//! The parse is counted a piece at a time. Where a piece would cost more under the tables of the pieces
//! before it than under its own, a new block starts.

mod block;
mod codes;
mod fse;
mod histogram;
mod huffman;
mod literals;
mod sequences;
mod writer;

pub(super) use block::Tables;

use super::params::Params;
use super::parse::Parse;
use crate::cpu::{Cpu, dispatch};
use block::Content;
use codes::Coded;
use histogram::{Histogram, Spread};

/// A sequence counts as this many literals towards the size of a piece.
const SEQUENCE_WEIGHT: usize = 4;
/// What a split must save, in bits. It pays for the headers and for the decoder's time with new tables.
const SPLIT_PRICE: f32 = 400.0;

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
        let literals_counted = params.huffman && !dispatch!(cpu, |_| looks_random(parse));
        let count = |coded: &mut [Coded], parse: &Parse, from: Cursor, histogram: &mut Histogram| {
            let to =
                dispatch!(cpu, |_| code_piece(parse, from, params.split_every, coded, &mut histogram.fields));
            if literals_counted {
                let literals = &parse.literals[from.literal..to.literal];
                dispatch!(cpu, |_| histogram::count_bytes(literals, &mut histogram.literals));
            }
            to
        };
        let cost = |histogram: &Histogram| dispatch!(cpu, |_| histogram.cost());
        let position = |cursor: Cursor| cursor.literal + cursor.matched;

        let mut start = Cursor { recent: self.recent, ..Cursor::default() };
        let mut histogram = Histogram::EMPTY;
        loop {
            let mut end = count(&mut self.coded, parse, start, &mut histogram);
            let mut known_cost = None;
            while position(end) < source.len() {
                let mut piece = Histogram::EMPTY;
                let piece_end = count(&mut self.coded, parse, end, &mut piece);
                let apart = known_cost.unwrap_or_else(|| cost(&histogram)) + cost(&piece);
                dispatch!(cpu, |_| piece.add(&histogram));
                let together = cost(&piece);
                if apart + SPLIT_PRICE < together {
                    break;
                }
                (histogram, end, known_cost) = (piece, piece_end, Some(together));
            }

            let finished = position(end) == source.len();
            let content = Content {
                source: &source[position(start)..position(end)],
                literals: &parse.literals[start.literal..end.literal],
                sequences: &self.coded[start.sequence..end.sequence],
                histogram: &histogram,
                literals_counted,
                last: last && finished,
            };
            if self.tables.write_block(cpu, &content, out) {
                self.recent = end.recent;
            }
            if finished {
                return;
            }
            if let Some(cut) = parse.sequences.get_mut(end.sequence) {
                cut.literals -= (end.literal - end.run_start) as u32;
            }
            start = Cursor { run_start: end.literal, recent: self.recent, ..end };
            histogram.fields = Histogram::EMPTY.fields;
        }
    }
}

/// Codes and counts the sequences of the piece that starts at `from`, and returns where it ends.
#[inline(always)]
fn code_piece(
    parse: &Parse,
    from: Cursor,
    size: usize,
    coded: &mut [Coded],
    counts: &mut [[u32; 64]; 3],
) -> Cursor {
    let sequences = &parse.sequences[from.sequence..];
    let left = parse.literals.len() - from.literal + sequences.len() * SEQUENCE_WEIGHT;
    let size = if left < size + size / 2 { left } else { size };
    let mut budget = (from.literal - from.run_start + size) as isize;
    let (mut matched, mut recent, mut done) = (from.matched, from.recent, 0);
    for (&sequence, coded) in sequences.iter().zip(&mut coded[from.sequence..]) {
        if sequence.literals as isize > budget {
            break;
        }
        budget -= sequence.literals as isize + SEQUENCE_WEIGHT as isize;
        matched += sequence.length as usize;
        let symbols = codes::code(sequence, &mut recent);
        *coded = symbols;
        for (counts, symbol) in counts.iter_mut().zip(symbols.symbols) {
            counts[usize::from(symbol & 63)] += 1;
        }
        done += 1;
    }
    let run_start = ((from.literal + size) as isize - budget) as usize - done * SEQUENCE_WEIGHT;
    let literal = (run_start + budget.max(0) as usize).min(parse.literals.len());
    Cursor { sequence: from.sequence + done, run_start, literal, matched, recent }
}

/// Whether samples from all over a long run of literals show that counting them would be wasted.
#[inline(always)]
fn looks_random(parse: &Parse) -> bool {
    const STRIPS: usize = 32;
    const STRIP_LEN: usize = 128;
    let literals = &parse.literals;
    if literals.len() < 32 << 10 || parse.sequences.len() > literals.len() / 1024 {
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
