//! Match finding. Each strategy is in a file of its own.

mod double_fast;
mod fast;
mod greedy;
mod lazy;
mod long;
mod rows;
mod table;
mod text;

use super::params::{Params, Strategy};
use super::parse::Parse;
use crate::cpu::{Cpu, dispatch};
pub(super) use long::{LongMatch, LongMatcher, find_cut};
use table::Table;
pub(super) use text::Text;

/// Evaluates `$body` with `$name` as a constant that equals `$ways`.
macro_rules! with_ways {
    ($ways:expr, $name:ident in [$($choice:literal),*], $body:expr) => {
        match $ways {
            $($choice => {
                const $name: usize = $choice;
                $body
            })*
            _ => unreachable!("no level has this many ways"),
        }
    };
}

/// One call of a strategy, which covers `data[start..]` and returns where its last match ends.
struct Search<'a> {
    data: &'a [u8],
    start: usize,
    /// The largest offset to take from a table.
    reach: usize,
    /// The last two offsets, from 1 to `start.max(1)`.
    recent: [usize; 2],
}

/// The tables of a strategy, and the offsets to try first.
#[derive(Default)]
pub(super) struct Matcher {
    tables: [Table; 2],
    recent: [usize; 2],
}

impl Matcher {
    /// Forgets everything, then learns `history[start..]`.
    pub fn reset(&mut self, cpu: Cpu, params: &Params, history: &[u8], start: usize, recent: [u32; 3]) {
        self.recent = [recent[0] as usize, recent[1] as usize];
        let [main, long] = &mut self.tables;
        let ways = match params.strategy {
            Strategy::Fast { .. } | Strategy::DoubleFast => 1,
            Strategy::Greedy { ways } | Strategy::Lazy { ways, .. } => ways,
            Strategy::Optimal(_) => unreachable!("it has a parser of its own"),
        };
        main.reset(params.table_log, ways, params.hash_bytes, start);
        prime(cpu, main, history, start);
        if params.long_log > 0 {
            long.reset(params.long_log, 1, 8, start);
            prime(cpu, long, history, start);
        }
    }

    /// Becomes a copy of `original`, which must be the same at every call. After a short text that is quick.
    pub fn rewind(&mut self, params: &Params, original: &Self) {
        self.recent = original.recent;
        for (table, original) in self.tables.iter_mut().zip(&original.tables).take(params.tables()) {
            table.rewind(original);
        }
    }

    /// Follows the text when its first `dropped` bytes are removed.
    pub fn slide(&mut self, dropped: usize) {
        self.tables.iter_mut().for_each(|table| table.slide(dropped));
    }

    /// Parses the block `data[start..]` around the `long` matches in it, which count from `origin`. All of
    /// `data` before the block is history.
    pub fn parse(
        &mut self,
        cpu: Cpu,
        params: &Params,
        data: &[u8],
        start: usize,
        (long, origin): (&[LongMatch], usize),
        parse: &mut Parse,
    ) {
        parse.reset(data.len() - start);
        let mut start = start;
        for found in long {
            let before = &data[..origin + found.start];
            let anchor = self.find(cpu, params, before, start, parse);
            parse.push(&before[anchor..], found.offset, found.length);
            self.recent = [found.offset as usize, self.recent[0]];
            start = before.len() + found.length as usize;
        }
        let anchor = self.find(cpu, params, data, start, parse);
        if !parse.sequences.is_empty() {
            parse.literals.extend_from_slice(&data[anchor..]);
        }
    }

    fn find(&mut self, cpu: Cpu, params: &Params, data: &[u8], start: usize, parse: &mut Parse) -> usize {
        let usable = 1..=start.min(params.reach);
        let recent = self.recent.map(|offset| if usable.contains(&offset) { offset } else { 1 });
        let search = &mut Search { data, start, reach: params.reach, recent };
        let anchor = match self.tables[0].tracks(data.len() - start) {
            true => run::<true>(cpu, params.strategy, &mut self.tables, search, parse),
            false => run::<false>(cpu, params.strategy, &mut self.tables, search, parse),
        };
        self.recent = search.recent;
        anchor
    }
}

fn run<const TRACK: bool>(
    cpu: Cpu,
    strategy: Strategy,
    tables: &mut [Table; 2],
    search: &mut Search,
    parse: &mut Parse,
) -> usize {
    match strategy {
        Strategy::Fast { step } => {
            dispatch!(cpu, |simd| fast::find::<TRACK>(simd, &mut tables[0], step, search, parse))
        }
        Strategy::DoubleFast => {
            dispatch!(cpu, |simd| double_fast::find::<TRACK>(simd, tables, search, parse))
        }
        Strategy::Greedy { ways } => with_ways!(ways, WAYS in [8, 16], {
            dispatch!(cpu, |simd| greedy::find::<WAYS, TRACK>(simd, &mut tables[0], search, parse))
        }),
        Strategy::Lazy { ways, patience, good } => with_ways!(ways, WAYS in [8, 16, 32, 64], {
            dispatch!(cpu, |simd| lazy::find::<WAYS, TRACK>(simd, &mut tables[0], (patience, good), search, parse))
        }),
        Strategy::Optimal(_) => unreachable!("it has a parser of its own"),
    }
}

/// Enters `history[start..]`: every position as far back as the table could remember them all, and a
/// sample of those before.
fn prime(cpu: Cpu, table: &mut Table, history: &[u8], start: usize) {
    let dense = history.len().saturating_sub(table.entries()).max(start);
    for (history, from, stride) in [(&history[..dense], start, 5), (history, dense, 1)] {
        if from < history.len() {
            match table.ways() {
                1 => fast::prime(table, history, from, stride),
                ways => with_ways!(ways, WAYS in [8, 16, 32, 64], {
                    dispatch!(cpu, |simd| rows::prime(simd, table.slots::<WAYS, false>(), history, from, stride))
                }),
            }
        }
    }
}
