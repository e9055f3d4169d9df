//! Compressed blocks, and the tables and offsets that pass from one to the next.

use std::ops::Range;
use std::sync::LazyLock;

use super::sequences::{self, Literals, Stream};
use super::{Output, Stop, literals};
use crate::Dictionary;
use crate::copy::{self, WIDE};
use crate::cpu::{Cpu, dispatch};
use crate::error::Error;
use crate::format::{
    Distribution, Field, HuffmanWeights, INITIAL_OFFSETS, LiteralsHeader, LiteralsKind, MAX_BLOCK_SIZE,
    SequencesHeader, TableMode,
};
use crate::tables::{FseTable, HuffmanTable, PAIR_WIDTHS, PairTable, Tables};

/// For each of [`PAIR_WIDTHS`], in look-ups of single literals: the time to build a [`PairTable`], and that
/// of 256 look-ups in it.
const PAIR_COSTS: [(usize, usize); 2] = [(2000, 300), (6000, 300)];

static PREDEFINED: LazyLock<[FseTable; 3]> =
    LazyLock::new(|| Field::ALL.map(|field| FseTable::of(field.predefined(), field)));

/// Where the table in force is kept.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    /// In the dictionary, if there is a trained one.
    Inherited,
    Predefined,
    Own,
}

pub(super) struct BlockDecoder {
    cpu: Cpu,
    own: Box<Tables>,
    huffman_source: Source,
    field_sources: [Source; 3],
    pairs: PairTable,
    /// Whether `pairs` was built from the Huffman table in force.
    pairs_current: bool,
    recent: [usize; 3],
    literals: Vec<u8>,
}

impl BlockDecoder {
    pub fn new(cpu: Cpu) -> Self {
        Self {
            cpu,
            own: Tables::new(),
            huffman_source: Source::Inherited,
            field_sources: [Source::Inherited; 3],
            pairs: PairTable::default(),
            pairs_current: false,
            recent: [0; 3],
            literals: Vec::new(),
        }
    }

    /// Allocates all that any block could need, which otherwise happens as blocks need it.
    pub fn reserve(&mut self) {
        self.literals.reserve_exact(MAX_BLOCK_SIZE + WIDE);
        self.pairs.entries.reserve_exact(1 << PAIR_WIDTHS[1]);
    }

    pub fn start_frame(&mut self, dictionary: Option<&Dictionary>) {
        self.huffman_source = Source::Inherited;
        self.field_sources = [Source::Inherited; 3];
        self.pairs_current = false;
        self.recent = dictionary.map_or(INITIAL_OFFSETS, Dictionary::offsets).map(|offset| offset as usize);
    }

    /// Decodes `input[block]`. Input on either side of it is not needed, but lets the fast loops run longer.
    pub fn decode(
        &mut self,
        input: &[u8],
        block: Range<usize>,
        max_size: usize,
        inherited: Option<&Tables>,
        out: &mut Output<'_>,
    ) -> Result<(), Stop> {
        let header = LiteralsHeader::parse(&input[block.clone()], max_size)?;
        let stored = block.start + header.header_len..block.start + header.header_len + header.stored_size;
        let sequences = SequencesHeader::parse(&input[stored.end..block.end])?;
        if sequences.count == 0 {
            return Ok(self.decode_literals(&header, input, stored, inherited, out.claim(header.count)?)?);
        }

        let in_place = header.kind == LiteralsKind::Raw && stored.end + WIDE <= input.len();
        if !in_place {
            let mut buffer = std::mem::take(&mut self.literals);
            if buffer.len() < header.count + WIDE {
                buffer.reserve_exact(header.count + WIDE - buffer.len());
                buffer.resize(header.count + WIDE, 0);
            }
            let target = &mut buffer[..header.count];
            let result = self.decode_literals(&header, input, stored.clone(), inherited, target);
            self.literals = buffer;
            result?;
        }

        let tables_start = stored.end + sequences.header_len;
        let tables_len = self.read_tables(sequences.modes, &input[tables_start..block.end])?;
        let table = |i: usize| match self.field_sources[i] {
            Source::Own => Ok(&self.own.fields[i]),
            Source::Predefined => Ok(&PREDEFINED[i]),
            Source::Inherited => inherited
                .map(|tables| &tables.fields[i])
                .ok_or(Error::Corrupt("a block repeats an FSE table that was never given")),
        };
        let stream = Stream {
            input,
            range: tables_start + tables_len..block.end,
            count: sequences.count,
            tables: [table(0)?, table(1)?, table(2)?],
        };
        let padded = if in_place { &input[stored.start..] } else { &self.literals[..] };
        sequences::run(self.cpu, stream, Literals { padded, count: header.count }, &mut self.recent, out)
    }

    fn decode_literals(
        &mut self,
        header: &LiteralsHeader,
        input: &[u8],
        mut stored: Range<usize>,
        inherited: Option<&Tables>,
        out: &mut [u8],
    ) -> Result<(), Error> {
        match header.kind {
            LiteralsKind::Raw => {
                copy::exact(&input[stored], out);
                return Ok(());
            }
            LiteralsKind::Run => {
                out.fill(input[stored.start]);
                return Ok(());
            }
            LiteralsKind::Huffman => {
                stored.start += dispatch!(self.cpu, |_| {
                    let (weights, len) = HuffmanWeights::parse(&input[stored.clone()])?;
                    self.own.huffman.build(&weights);
                    Ok::<_, Error>(len)
                })?;
                self.huffman_source = Source::Own;
                self.pairs_current = false;
            }
            LiteralsKind::Treeless => {}
        }
        let tables = if self.huffman_source == Source::Own { Some(&*self.own) } else { inherited };
        let table =
            &tables.ok_or(Error::Corrupt("a block repeats a Huffman table that was never given"))?.huffman;
        if !header.four_streams {
            return literals::decode_one(self.cpu, table, input, stored, out);
        }
        if !self.pairs_current
            && let Some(width) = pair_width(table, out.len())
        {
            dispatch!(self.cpu, |_| self.pairs.build(table, width));
            self.pairs_current = true;
        }
        let pairs = self.pairs_current.then_some(&self.pairs);
        literals::decode_four(self.cpu, table, pairs, input, stored, out)
    }

    /// Builds the tables that `section` starts with, and returns their length.
    fn read_tables(&mut self, modes: [TableMode; 3], section: &[u8]) -> Result<usize, Error> {
        let mut at = 0;
        for (field, mode) in Field::ALL.into_iter().zip(modes) {
            let (table, source) =
                (&mut self.own.fields[field as usize], &mut self.field_sources[field as usize]);
            match mode {
                TableMode::Repeat => {}
                TableMode::Predefined => *source = Source::Predefined,
                TableMode::Single | TableMode::Described => {
                    at += dispatch!(self.cpu, |_| build_table(table, field, mode, &section[at..]))?;
                    *source = Source::Own;
                }
            }
        }
        Ok(at)
    }
}

#[inline(always)]
fn build_table(table: &mut FseTable, field: Field, mode: TableMode, bytes: &[u8]) -> Result<usize, Error> {
    let (distribution, len) = if mode == TableMode::Single {
        let symbol = *bytes.first().ok_or(Error::Corrupt("an FSE table runs past its section"))?;
        (Distribution::single(symbol, field)?, 1)
    } else {
        Distribution::parse_within(bytes, field.codes().len(), field.max_log())?
    };
    table.build(&distribution, field);
    Ok(len)
}

/// The width of the [`PairTable`] that decodes `count` literals soonest, unless they are quicker with none.
fn pair_width(table: &HuffmanTable, count: usize) -> Option<u32> {
    let worthwhile = PAIR_WIDTHS
        .into_iter()
        .zip(PAIR_COSTS)
        .filter(|&(_, (build, _))| table.is_shallow() && build * 2 < count);
    let times = worthwhile.map(|(width, (build, look_ups))| {
        (build + count * look_ups / (256 + table.pair_share(width)), width)
    });
    times.min().filter(|&(time, _)| time < count).map(|(_, width)| width)
}
