//! Finding a chunk's changes, and writing them.

use super::apply::ClassDecoder;
use super::codes::{Writer, write_leb128};
use super::tile::{LayoutWork, Positions, TILE, Tile, WORD, WORDS};
use super::{CLASSES, Changes, Layout, Parameters, Statistics, Streams, level};
use crate::Isa;
use crate::coder::Masks;
use crate::filter::signed;
use crate::model::widen;

#[derive(Clone, Copy, Debug)]
struct Change {
    /// The number of its class's members before it. While its tile is scanned, it is its position in that.
    rank: u32,
    delta: i32,
}

#[derive(Debug, Default)]
struct Class {
    members: u32,
    changes: Vec<Change>,
}

/// Encodes chunks, and keeps its buffers from one to the next.
#[derive(Debug)]
pub struct SparseEncoder {
    isa: Isa,
    layout: Layout,
    classes: [Class; CLASSES],
    streams: Vec<u8>,
}

impl SparseEncoder {
    /// Every instruction set gives the same bytes.
    pub fn new(isa: Isa) -> Self {
        Self { isa, layout: Layout::Bf16, classes: Default::default(), streams: Vec::new() }
    }

    /// Appends the payload that turns `old` into `new`. It may be longer than they are.
    ///
    /// # Panics
    ///
    /// If their lengths differ, are no multiple of the layout's width, or are over 16 MiB.
    pub fn encode(&mut self, layout: Layout, old: &[u8], new: &[u8], out: &mut Vec<u8>) {
        assert_eq!(old.len(), new.len(), "the versions must have one length");
        assert!(
            old.len().is_multiple_of(layout.width()) && old.len() <= 1 << 24,
            "the values must fit a chunk"
        );
        self.layout = layout;
        for class in &mut self.classes {
            class.members = 0;
            class.changes.clear();
        }
        if old == new {
            return;
        }
        Scan { old, new, classes: &mut self.classes }.dispatch(self.isa, layout);

        self.streams.clear();
        let mut places: [Streams; CLASSES] = Default::default();
        for (class, place) in self.classes.iter().zip(&mut places) {
            if !class.changes.is_empty() {
                let start = self.streams.len();
                let main_end = self.isa.vectorise(
                    #[inline(always)]
                    || class.write(&mut self.streams),
                );
                *place = Streams { main: start..main_end, second: main_end..self.streams.len() };
            }
        }
        write_payload(
            layout,
            &places.map(|place| [&self.streams[place.main], &self.streams[place.second]]),
            out,
        );
    }

    /// Whether a payload decodes to the very changes that the last call of [`SparseEncoder::encode`] found. That is far
    /// quicker than applying it, and shows less: nothing of whether they were found rightly.
    pub fn holds_last_changes(&self, payload: &[u8]) -> bool {
        let Ok(parsed) = Changes::parse(payload, self.layout.width()) else { return false };
        let mut is_same = parsed.is_unchanged() || parsed.layout == self.layout;
        for (class, streams) in self.classes.iter().zip(&parsed.streams) {
            let mut decoder = ClassDecoder::new(payload, streams);
            for change in &class.changes {
                // A dense stream has the unchanged members too.
                while decoder.delta == 0 && !decoder.has_ended() {
                    decoder.advance();
                }
                is_same &= decoder.rank == change.rank && decoder.delta == change.delta as u32;
                decoder.advance();
            }
            is_same &= decoder.has_ended();
        }
        is_same
    }
}

/// Appends the payload that has these main and second streams for each class. If all are empty, so is the payload.
pub fn write_payload(layout: Layout, streams: &[[&[u8]; 2]; CLASSES], out: &mut Vec<u8>) {
    let mut mask = 0u32;
    for (class, [main, _]) in streams.iter().enumerate() {
        mask |= u32::from(!main.is_empty()) << class;
    }
    if mask == 0 {
        return;
    }
    out.push(layout as u8);
    out.extend(mask.to_le_bytes());
    let changed = || streams.iter().filter(|[main, _]| !main.is_empty());
    for [main, second] in changed() {
        write_leb128(2 * main.len() + usize::from(!second.is_empty()), out);
        if !second.is_empty() {
            write_leb128(second.len(), out);
        }
    }
    for stream in changed().flatten() {
        out.extend_from_slice(stream);
    }
}

struct Scan<'a> {
    old: &'a [u8],
    new: &'a [u8],
    classes: &'a mut [Class; CLASSES],
}

impl LayoutWork for Scan<'_> {
    #[inline(always)]
    fn run<const W: usize>(self, masks: impl Masks, layout: Layout) {
        let mut tile = Tile::new();
        let old_tiles = self.old.as_chunks::<W>().0.chunks(TILE);
        let new_tiles = self.new.as_chunks::<W>().0.chunks(TILE);
        let mut positions = Positions::new();
        for (old, new) in old_tiles.zip(new_tiles) {
            tile.classify(masks, layout, old, new);
            for &position in positions.of(&tile.rare) {
                let before = widen(old[usize::from(position)]);
                let after = widen(new[usize::from(position)]);
                let class = &mut self.classes[layout.class(before) as usize];
                if after != before {
                    class.changes.push(Change { rank: class.members, delta: delta::<W>(before, after) });
                }
                class.members += 1;
            }

            let mut earlier = [0; CLASSES];
            for (earlier, class) in earlier.iter_mut().zip(self.classes.iter()) {
                *earlier = class.changes.len();
            }
            let mut changed = changed(masks, old, new);
            for (changed, rare) in changed.iter_mut().zip(&tile.rare) {
                *changed &= !rare;
            }
            for &position in positions.of(&changed) {
                let before = widen(old[usize::from(position)]);
                let delta = delta::<W>(before, widen(new[usize::from(position)]));
                self.classes[layout.class(before) as usize]
                    .changes
                    .push(Change { rank: position.into(), delta });
            }
            for (number, class) in self.classes.iter_mut().enumerate() {
                if tile.common >> number & 1 == 1 {
                    let members = tile.count(masks, number);
                    for change in &mut class.changes[earlier[number]..] {
                        change.rank = class.members + tile.rank(number, change.rank as usize);
                    }
                    class.members += members;
                }
            }
        }
    }
}

/// Masks of the values in which two tiles differ.
#[inline(always)]
fn changed<const W: usize>(masks: impl Masks, old: &[[u8; W]], new: &[[u8; W]]) -> [u64; WORDS] {
    let (old_words, old_rest) = old.as_chunks::<WORD>();
    let (new_words, new_rest) = new.as_chunks::<WORD>();
    let mut changed = [0; WORDS];
    for (changed, (old, new)) in changed.iter_mut().zip(old_words.iter().zip(new_words)) {
        let mut same = [0; WORD];
        for index in 0..WORD {
            same[index] = if widen(old[index]) == widen(new[index]) { 255 } else { 0 };
        }
        *changed = !masks.top_bits(&same);
    }
    for (index, (old, new)) in old_rest.iter().zip(new_rest).enumerate() {
        changed[old_words.len()] |= u64::from(old != new) << index;
    }
    changed
}

#[inline(always)]
fn delta<const W: usize>(before: u32, after: u32) -> i32 {
    signed::<W>(level::<W>(after).wrapping_sub(level::<W>(before)))
}

#[inline(always)]
fn zigzag(delta: i32) -> u32 {
    (delta << 1 ^ delta >> 31) as u32
}

#[inline(always)]
fn bit_length(number: u32) -> u64 {
    (u32::BITS - number.leading_zeros()).into()
}

impl Class {
    #[inline(always)]
    fn statistics(&self) -> Statistics {
        let mut found = Statistics {
            members: self.members.into(),
            changes: self.changes.len() as u64,
            ..Statistics::default()
        };
        for &Change { delta, .. } in &self.changes {
            found.large += u64::from(delta.unsigned_abs() >= 2);
            found.large_bits += bit_length(delta.unsigned_abs().saturating_sub(2));
            found.zigzag_bits += bit_length(zigzag(delta));
        }
        found
    }

    /// Appends the class's streams, and returns where the main one ends.
    #[inline(always)]
    fn write(&self, out: &mut Vec<u8>) -> usize {
        let statistics = self.statistics();
        match statistics.parameters() {
            Parameters::Dense { order } => self.write_dense(order, out),
            Parameters::Gaps { gap, large_gap, size } => {
                let main_end = self.write_gaps(gap, out);
                if statistics.large > 0 {
                    self.write_sizes(large_gap, size, out);
                }
                main_end
            }
        }
    }

    #[inline(always)]
    fn write_dense(&self, order: u32, out: &mut Vec<u8>) -> usize {
        let mut writer = Writer::new(out);
        writer.bits(1, 1);
        writer.parameter(order);
        let mut next = 0;
        for &Change { rank, delta } in &self.changes {
            for _ in next..rank {
                writer.exp_golomb(0, order);
            }
            writer.exp_golomb(zigzag(delta), order);
            next = rank + 1;
        }
        writer.finish()
    }

    #[inline(always)]
    fn write_gaps(&self, k: u32, out: &mut Vec<u8>) -> usize {
        let mut writer = Writer::new(out);
        writer.bits(0, 1);
        writer.parameter(k);
        let mut next = 0;
        for &Change { rank, delta } in &self.changes {
            writer.rice(rank - next, k);
            writer.bits(u64::from(delta < 0), 1);
            next = rank + 1;
        }
        writer.finish()
    }

    #[inline(always)]
    fn write_sizes(&self, gap_k: u32, size_k: u32, out: &mut Vec<u8>) {
        let mut writer = Writer::new(out);
        writer.parameter(gap_k);
        writer.parameter(size_k);
        let mut small = 0;
        for change in &self.changes {
            let size = change.delta.unsigned_abs();
            if size == 1 {
                small += 1;
            } else {
                writer.rice(small, gap_k);
                writer.exp_golomb(size - 2, size_k);
                small = 0;
            }
        }
        writer.finish();
    }
}
