//! The rANS steps, in one version for each instruction set, and the choice between them.
//!
//! A state lies in `[2^16, 2^32)`. A decoding step takes a symbol from each of the 32 lanes; the lanes that
//! fall below the range then take the stream's next words, in lane order.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod masks;
mod portable;

use std::fmt;

pub(crate) use masks::{BLOCK, HALF, MaskWork, Masks};

use crate::Error;
use crate::chunk::{Block, GROUP, LANES};
use crate::rows::Symbols;
#[cfg(target_arch = "x86_64")]
use crate::table::NARROW;
use crate::table::{SLOTS, Table, WIDE};

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa(Kind);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
}

impl Isa {
    /// The instruction sets that this processor has, slowest first.
    pub fn available() -> impl Iterator<Item = Self> {
        [
            Some(Kind::Portable),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Kind::Avx2),
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(Kind::Avx512),
        ]
        .into_iter()
        .flatten()
        .map(Self)
    }

    /// The fastest instruction set that this processor has.
    pub fn best() -> Self {
        Self::available().last().unwrap_or(Self(Kind::Portable))
    }

    /// The instruction set of this name, if this processor has it.
    pub fn named(name: &str) -> Option<Self> {
        Self::available().find(|isa| isa.name() == name)
    }

    /// Its name, such as `portable`, `avx2` or `avx512`.
    pub fn name(self) -> &'static str {
        match self.0 {
            Kind::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512(_) => "avx512",
        }
    }

    /// Runs `work`, which must be inlined, compiled for this instruction set.
    #[inline(always)]
    pub(crate) fn vectorise<T>(self, work: impl FnOnce() -> T) -> T {
        match self.0 {
            Kind::Portable => work(),
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2(cpu) => cpu.run(work),
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512(cpu) => cpu.run(work),
        }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Asks for memory that will soon be used. The address need not be valid.
#[inline(always)]
pub(crate) fn prefetch(start: *const u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    avx2::prefetch(start, len);
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (start, len);
}

/// Memory that will be needed after a group's symbols are decoded.
/// Each step asks for a share of it, since asking for
/// it all at once would stall the processor until most of it had come.
#[derive(Clone, Copy)]
pub(crate) struct Upcoming {
    start: *const u8,
    share: usize,
}

impl Upcoming {
    pub(crate) fn new(start: &[u8], len: usize) -> Self {
        Self { start: start.as_ptr(), share: len / (GROUP / LANES) }
    }
}

/// A block's states and its place in the stream. The states are kept as 16-bit halves, because 32 of those
/// fit one 512-bit register.
pub(crate) struct Reader<'a> {
    low: [u16; LANES],
    high: [u16; LANES],
    /// The payload from the next word on. Damaged data may read on past the block's own words.
    rest: &'a [u8],
    payload_len: usize,
    /// The group's raw rows, its output, and some words of later blocks.
    pub(crate) upcoming: [Upcoming; 3],
}

impl<'a> Reader<'a> {
    pub(crate) fn new(payload: &'a [u8], block: &Block) -> Self {
        let halves = payload[block.fixed.clone()].as_chunks::<2>().0;
        Self {
            low: std::array::from_fn(|lane| u16::from_le_bytes(halves[2 * lane])),
            high: std::array::from_fn(|lane| u16::from_le_bytes(halves[2 * lane + 1])),
            rest: &payload[block.words.start..],
            payload_len: payload.len(),
            upcoming: [Upcoming::new(payload, 0); 3],
        }
    }

    #[inline(always)]
    fn prefetch(&self, step: usize) {
        for Upcoming { start, share } in self.upcoming {
            prefetch(start.wrapping_add(step * share), 64);
        }
    }

    /// Checks the end of a block, and returns the 16 bits that each lane started from.
    pub(crate) fn finish(&self, block: &Block) -> Result<[u16; LANES], Error> {
        let used_up = self.payload_len - self.rest.len() == block.words.end;
        if used_up && self.high == [1; LANES] { Ok(self.low) } else { Err(Error::BAD_STREAM) }
    }
}

/// For each slot, `frequency << 20 | rank << 8 | symbol`.
type SlotTable = Box<[u32; SLOTS]>;

fn slot_table(table: &Table) -> SlotTable {
    let mut slots = Box::new([0; SLOTS]);
    table.for_each_slot(|slot, symbol, rank| {
        slots[slot] = u32::from(table.buckets()[symbol].frequency) << 20 | (rank << 8 | symbol) as u32;
    });
    slots
}

/// A table in the form that one decoder wants.
pub(crate) struct DecodeTable(DecodeForm);

enum DecodeForm {
    Portable(SlotTable),
    #[cfg(target_arch = "x86_64")]
    Gathered(avx2::Avx2, SlotTable),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2, avx2::ByteTables),
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512, avx512::WordTables),
}

impl DecodeTable {
    pub(crate) fn new(isa: Isa, table: &Table) -> Self {
        Self(match (isa.0, table.buckets().len()) {
            (Kind::Portable, _) => DecodeForm::Portable(slot_table(table)),
            #[cfg(target_arch = "x86_64")]
            (Kind::Avx2(cpu), NARROW) => DecodeForm::Avx2(cpu, avx2::ByteTables::new(table)),
            #[cfg(target_arch = "x86_64")]
            (Kind::Avx512(cpu), NARROW) => DecodeForm::Avx512(cpu, avx512::WordTables::new(table)),
            #[cfg(target_arch = "x86_64")]
            (Kind::Avx2(cpu) | Kind::Avx512(avx512::Avx512 { avx2: cpu, .. }), _) => {
                DecodeForm::Gathered(cpu, slot_table(table))
            }
        })
    }

    /// Decodes the next group of each block.
    pub(crate) fn decode_group<const N: usize>(
        &self,
        readers: &mut [Reader<'_>; N],
        symbols: &mut [Symbols; N],
    ) -> Result<(), Error> {
        match &self.0 {
            DecodeForm::Portable(slots) => {
                readers.iter_mut().zip(symbols).try_for_each(|(r, s)| portable::decode(slots, r, s))
            }
            #[cfg(target_arch = "x86_64")]
            DecodeForm::Gathered(cpu, slots) => {
                readers.iter_mut().zip(symbols).try_for_each(|(r, s)| cpu.decode_gathered(slots, r, s))
            }
            #[cfg(target_arch = "x86_64")]
            DecodeForm::Avx2(cpu, tables) => cpu.decode(tables, readers, symbols),
            #[cfg(target_arch = "x86_64")]
            DecodeForm::Avx512(cpu, tables) => cpu.decode(tables, readers, symbols),
        }
        .ok_or(Error::BAD_STREAM)
    }
}

/// A block's symbols, its states, and its stream, which grows from the end of the buffer towards the start.
pub(crate) struct Writer<'a> {
    symbols: &'a [[u8; LANES]],
    states: [u32; LANES],
    /// Room for a word from every symbol, and for one step more, so that a wide store always fits.
    words: &'a mut [u16],
    start: usize,
}

impl<'a> Writer<'a> {
    pub(crate) fn new(seeds: [u16; LANES], symbols: &'a [Symbols], words: &'a mut Vec<u16>) -> Self {
        words.resize(symbols.len() * GROUP + LANES, 0);
        let states = seeds.map(|seed| 1 << 16 | u32::from(seed));
        Self { symbols: symbols.as_flattened(), states, start: words.len(), words }
    }

    /// The states to store, and where the stream starts in the buffer.
    pub(crate) fn finish(self) -> ([u32; LANES], usize) {
        (self.states, self.start)
    }
}

/// A table with every slot listed.
struct SlotList {
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    symbol_count: usize,
    /// For each symbol, `first << 16 | frequency`, where its slots start at `slots[first]`.
    entries: [u32; WIDE],
    /// Slots by symbol and rank. The spare one lets a gather read 32 bits at the last.
    slots: [u16; SLOTS + 1],
}

impl SlotList {
    fn new(table: &Table) -> Box<Self> {
        let (mut entries, mut slots, mut first) = ([0; WIDE], [0; SLOTS + 1], 0);
        for (entry, bucket) in entries.iter_mut().zip(table.buckets()) {
            *entry = first << 16 | u32::from(bucket.frequency);
            first += u32::from(bucket.frequency);
        }
        table.for_each_slot(|slot, symbol, rank| {
            slots[(entries[symbol] >> 16) as usize + rank] = slot as u16;
        });
        Box::new(Self { symbol_count: table.buckets().len(), entries, slots })
    }
}

/// A table in the form that one encoder wants.
pub(crate) struct EncodeTable(EncodeForm);

enum EncodeForm {
    Portable(Box<SlotList>),
    #[cfg(target_arch = "x86_64")]
    Gathered(avx2::Avx2, Box<SlotList>),
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512, Box<avx512::SearchTables>),
}

impl EncodeTable {
    pub(crate) fn new(isa: Isa, table: &Table) -> Self {
        Self(match (isa.0, table.buckets().len()) {
            (Kind::Portable, _) => EncodeForm::Portable(SlotList::new(table)),
            #[cfg(target_arch = "x86_64")]
            (Kind::Avx512(cpu), NARROW) => EncodeForm::Avx512(cpu, avx512::SearchTables::new(table).into()),
            #[cfg(target_arch = "x86_64")]
            (Kind::Avx2(cpu) | Kind::Avx512(avx512::Avx512 { avx2: cpu, .. }), _) => {
                EncodeForm::Gathered(cpu, SlotList::new(table))
            }
        })
    }

    /// Encodes all symbols of blocks of equal length. Each symbol must have a frequency.
    pub(crate) fn encode<const N: usize>(&self, writers: &mut [Writer<'_>; N]) {
        match &self.0 {
            EncodeForm::Portable(list) => {
                writers.iter_mut().for_each(|writer| portable::encode(list, writer))
            }
            #[cfg(target_arch = "x86_64")]
            EncodeForm::Gathered(cpu, list) => {
                // Two blocks' states fill the registers.
                let (pairs, odd) = writers.as_chunks_mut::<2>();
                pairs.iter_mut().for_each(|pair| cpu.encode(list, pair));
                odd.iter_mut().for_each(|writer| cpu.encode(list, std::array::from_mut(writer)));
            }
            #[cfg(target_arch = "x86_64")]
            EncodeForm::Avx512(cpu, tables) => cpu.encode(tables, writers),
        }
    }
}
