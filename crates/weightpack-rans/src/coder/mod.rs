//! The rANS steps, in one version for each instruction set, and the choice between them.
//!
//! A state lies in `[2^16, 2^32)`. A decoding step takes a symbol from each of the 32 lanes; the lanes that
//! fall below the range then take the stream's next words, in lane order.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod masks;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod moves;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod vectors;

use std::fmt;

pub(crate) use masks::{BLOCK, HALF, MaskWork, Masks};

use crate::Error;
use crate::chunk::{Block, Coded, GROUP, LANES, Split};
use crate::rows::{Packing, Row, Symbols};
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
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon),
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
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().map(Kind::Neon),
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

    /// Its name, such as `portable`, `avx2`, `avx512` or `neon`.
    pub fn name(self) -> &'static str {
        match self.0 {
            Kind::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512(_) => "avx512",
            #[cfg(target_arch = "aarch64")]
            Kind::Neon(_) => "neon",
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
            // All code for this target is compiled for it.
            #[cfg(target_arch = "aarch64")]
            Kind::Neon(_) => work(),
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

/// Memory that will be needed after a group's symbols are decoded, for blocks that lie `stride` apart. Each step asks
/// for a share of it, since asking for it all at once would stall the processor until most of it had come.
#[derive(Clone, Copy)]
pub(crate) struct Upcoming {
    start: *const u8,
    stride: usize,
    share: usize,
}

impl Upcoming {
    /// The first block's `len` bytes are at `start`, which need not be valid.
    pub(crate) fn new(start: *const u8, stride: usize, len: usize) -> Self {
        Self { start, stride, share: len / (GROUP / LANES) }
    }
}

/// The place in the payload of `N` blocks that are decoded side by side.
pub(crate) struct Readers<'a, const N: usize> {
    /// Damaged data may read on past a block's own words.
    payload: &'a [u8],
    blocks: [Reader; N],
    /// The groups' raw rows, their output, and some words of later blocks.
    pub(crate) upcoming: [Upcoming; 3],
}

/// A block's states, and the offset of its next word. The states are kept as 16-bit halves, because 32 of those fit
/// one 512-bit register.
#[repr(C, align(64))]
struct Reader {
    low: [u16; LANES],
    high: [u16; LANES],
    at: usize,
}

impl<'a, const N: usize> Readers<'a, N> {
    pub(crate) fn new(payload: &'a [u8], blocks: &[Block; N]) -> Self {
        let blocks = blocks.each_ref().map(|block| {
            let states = &payload[block.fixed.start..].as_chunks::<4>().0[..LANES];
            Reader {
                low: std::array::from_fn(|lane| u32::from_le_bytes(states[lane]) as u16),
                high: std::array::from_fn(|lane| (u32::from_le_bytes(states[lane]) >> 16) as u16),
                at: block.words.start,
            }
        });
        Self { payload, blocks, upcoming: [Upcoming::new(payload.as_ptr(), 0, 0); 3] }
    }

    /// Checks the end of a block, and returns the 16 bits that each lane started from.
    pub(crate) fn finish(&self, index: usize, block: &Block) -> Result<[u16; LANES], Error> {
        let Reader { low, high, at } = self.blocks[index];
        if at == block.words.end && high == [1; LANES] { Ok(low) } else { Err(Error::BAD_STREAM) }
    }
}

#[inline(always)]
fn prefetch_share(upcoming: &[Upcoming; 3], block: usize, step: usize) {
    for &Upcoming { start, stride, share } in upcoming {
        prefetch(start.wrapping_add(block * stride).wrapping_add(step * share), 64);
    }
}

/// The most words that a step can take from `at` on, or `None` if the payload ends first.
#[inline(always)]
fn window(payload: &[u8], at: usize) -> Option<&[u8; 2 * LANES]> {
    let last = payload.len().checked_sub(2 * LANES)?;
    if at > last { None } else { payload[at..].first_chunk() }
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

/// A part's table and split, in the form that one decoder wants.
pub(crate) struct DecodeTable {
    isa: Isa,
    packing: Packing,
    form: DecodeForm,
}

enum DecodeForm {
    Portable(SlotTable),
    #[cfg(target_arch = "x86_64")]
    Gathered(avx2::Avx2, SlotTable),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2, Box<avx2::ByteTables>),
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512, Box<avx512::WordTables>),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon, Box<neon::DecodeTables>),
}

impl DecodeTable {
    pub(crate) fn new(isa: Isa, part: &Coded) -> Self {
        let (table, packing) = (&part.table, Packing::new(part.split));
        let form = match (isa.0, table.buckets().len()) {
            (Kind::Portable, _) => DecodeForm::Portable(slot_table(table)),
            #[cfg(target_arch = "x86_64")]
            (Kind::Avx2(cpu), NARROW) => DecodeForm::Avx2(cpu, avx2::ByteTables::new(table).into()),
            #[cfg(target_arch = "x86_64")]
            (Kind::Avx512(cpu), NARROW) => {
                DecodeForm::Avx512(cpu, avx512::WordTables::new(table, &packing).into())
            }
            #[cfg(target_arch = "x86_64")]
            (Kind::Avx2(cpu) | Kind::Avx512(avx512::Avx512 { avx2: cpu, .. }), _) => {
                DecodeForm::Gathered(cpu, slot_table(table))
            }
            #[cfg(target_arch = "aarch64")]
            (Kind::Neon(cpu), _) => DecodeForm::Neon(cpu, neon::DecodeTables::new(table, &packing).into()),
        };
        Self { isa, packing, form }
    }

    /// Decodes the next group of each block. The symbols are for [`Self::merge`] alone, since a decoder may leave
    /// anything in the bits that its alphabet does not need.
    pub(crate) fn decode_group<const N: usize>(
        &self,
        readers: &mut Readers<'_, N>,
        symbols: &mut [Symbols; N],
    ) -> Result<(), Error> {
        match &self.form {
            DecodeForm::Portable(slots) => portable::decode(slots, readers, symbols),
            #[cfg(target_arch = "x86_64")]
            DecodeForm::Gathered(cpu, slots) => cpu.decode_gathered(slots, readers, symbols),
            #[cfg(target_arch = "x86_64")]
            DecodeForm::Avx2(cpu, tables) => cpu.decode(tables, readers, symbols),
            #[cfg(target_arch = "x86_64")]
            DecodeForm::Avx512(cpu, tables) => cpu.decode(tables, readers, symbols),
            #[cfg(target_arch = "aarch64")]
            DecodeForm::Neon(cpu, tables) => cpu.decode(tables, readers, symbols),
        }
        .ok_or(Error::BAD_STREAM)
    }

    /// Builds a group's values in `out`.
    #[inline(never)]
    pub(crate) fn merge(&self, symbols: &Symbols, raw: &[Row], out: &mut [Row]) {
        match &self.form {
            #[cfg(target_arch = "x86_64")]
            DecodeForm::Avx512(cpu, tables) => cpu.merge(tables, symbols, raw, out),
            #[cfg(target_arch = "aarch64")]
            DecodeForm::Neon(cpu, tables) => cpu.merge(tables, symbols, raw, out),
            _ => self.isa.vectorise(
                #[inline(always)]
                || self.packing.merge(symbols, raw, out),
            ),
        }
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

/// A part's table and split, in the form that one encoder wants.
pub(crate) struct EncodeTable {
    isa: Isa,
    packing: Packing,
    symbol_count: usize,
    form: EncodeForm,
}

enum EncodeForm {
    Portable(Box<SlotList>),
    #[cfg(target_arch = "x86_64")]
    Gathered(avx2::Avx2, Box<SlotList>),
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512, Box<avx512::SearchTables>),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon, Box<neon::EncodeTables>),
}

impl EncodeTable {
    pub(crate) fn new(isa: Isa, table: &Table, split: Split) -> Self {
        let (packing, symbol_count) = (Packing::new(split), table.buckets().len());
        let form = match (isa.0, symbol_count) {
            (Kind::Portable, _) => EncodeForm::Portable(SlotList::new(table)),
            #[cfg(target_arch = "x86_64")]
            (Kind::Avx512(cpu), NARROW) => EncodeForm::Avx512(cpu, avx512::SearchTables::new(table).into()),
            #[cfg(target_arch = "x86_64")]
            (Kind::Avx2(cpu) | Kind::Avx512(avx512::Avx512 { avx2: cpu, .. }), _) => {
                EncodeForm::Gathered(cpu, SlotList::new(table))
            }
            #[cfg(target_arch = "aarch64")]
            (Kind::Neon(cpu), _) => EncodeForm::Neon(cpu, neon::EncodeTables::new(table, &packing)),
        };
        Self { isa, packing, symbol_count, form }
    }

    /// Fills a group's symbols, and puts its raw bits into `raw`, which holds zeros. Returns a bit for each row of values
    /// that may hold one that does not [fit](crate::rows::Fit), whose symbol is then of no use.
    pub(crate) fn separate(&self, values: &[Row], symbols: &mut Symbols, raw: &mut [Row]) -> u32 {
        match &self.form {
            #[cfg(target_arch = "aarch64")]
            EncodeForm::Neon(cpu, tables) => cpu.separate(tables, values, symbols, raw),
            _ => self.isa.vectorise(
                #[inline(always)]
                || self.packing.separate(values, self.symbol_count, symbols, raw),
            ),
        }
    }

    /// Encodes all symbols of blocks of equal length. Each symbol must have a frequency.
    pub(crate) fn encode<const N: usize>(&self, writers: &mut [Writer<'_>; N]) {
        match &self.form {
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
            #[cfg(target_arch = "aarch64")]
            EncodeForm::Neon(cpu, tables) => cpu.encode(tables, writers),
        }
    }
}
