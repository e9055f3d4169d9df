//! Match finding. Each strategy is in a file of its own.

mod double_fast;
mod fast;
mod table;
mod text;

use super::params::{Params, Strategy};
use super::parse::Parse;
use crate::cpu::{Cpu, dispatch};
use table::{MAX_REACH, Table};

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
        main.reset(params.table_log, 1, params.hash_bytes, start);
        dispatch!(cpu, |_| fast::prime(main, history, start));
        if params.long_log > 0 {
            long.reset(params.long_log, 1, 8, start);
            dispatch!(cpu, |_| fast::prime(long, history, start));
        }
    }

    /// Becomes a copy of `original`. If it was one before it was given `seen`, that is quick.
    pub fn rewind(&mut self, params: &Params, original: &Self, seen: Option<&[u8]>) {
        self.recent = original.recent;
        for (table, original) in self.tables.iter_mut().zip(&original.tables).take(params.tables()) {
            match seen {
                Some(text) => table.restore(original, text),
                None => table.copy_from(original),
            }
        }
    }

    /// Follows the text when its first `dropped` bytes are removed.
    pub fn slide(&mut self, dropped: usize) {
        self.tables.iter_mut().for_each(|table| table.slide(dropped));
    }

    /// Parses the block `data[start..]`. All of `data` before it is history.
    pub fn parse(&mut self, cpu: Cpu, params: &Params, data: &[u8], start: usize, parse: &mut Parse) {
        parse.reset(data.len() - start);
        let anchor = self.find(cpu, params, data, start, parse);
        parse.literals.extend_from_slice(&data[anchor..]);
    }

    fn find(&mut self, cpu: Cpu, params: &Params, data: &[u8], start: usize, parse: &mut Parse) -> usize {
        let usable = 1..=start.min(params.window());
        let recent = self.recent.map(|offset| if usable.contains(&offset) { offset } else { 1 });
        let search = &mut Search { data, start, reach: params.window().min(MAX_REACH), recent };
        let tables = &mut self.tables;
        let anchor = match params.strategy {
            Strategy::Fast { step } => {
                dispatch!(cpu, |simd| fast::find(simd, &mut tables[0], step, search, parse))
            }
            Strategy::DoubleFast => dispatch!(cpu, |simd| double_fast::find(simd, tables, search, parse)),
        };
        self.recent = search.recent;
        anchor
    }
}
