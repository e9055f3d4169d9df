//! Finding a chunk's changes, and writing them.

use super::apply::ClassDecoder;
use super::classes::{Classes, LayoutWork, TILE, WORD, ask_ahead};
use super::codes::{Writer, write_leb128};
use super::{CLASSES, Changes, Layout, Parameters, Statistics, Streams, level};
use crate::Isa;
use crate::coder::{BLOCK, Masks};
use crate::filter::signed;
use crate::model::widen;

#[derive(Clone, Copy, Debug)]
struct Change {
    /// The number of its class's members before it.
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
        let (old, new) = (self.old.as_chunks::<W>().0, self.new.as_chunks::<W>().0);
        let mut classes = Classes::new(layout, old);
        let mut changed = [0; TILE / WORD];
        for (old, new) in old.chunks(TILE).zip(new.chunks(TILE)) {
            classes.start_tile();
            // A bit for each word that has a change.
            let mut words = 0u128;
            for (number, (old, new)) in old.chunks(BLOCK).zip(new.chunks(BLOCK)).enumerate() {
                ask_ahead(new);
                let mut of_block = 0u8;
                for (word, mask) in differing(masks, old, new).into_iter().enumerate() {
                    changed[number * BLOCK / WORD + word] = mask;
                    of_block |= u8::from(mask != 0) << word;
                }
                words |= u128::from(of_block) << (number * BLOCK / WORD);
                classes.add_block(masks, layout, old);
            }
            // One loop for the words and their bits has fewer branches to mispredict than two.
            while words != 0 {
                let word = words.trailing_zeros() as usize;
                let position = word * WORD + changed[word].trailing_zeros() as usize;
                changed[word] &= changed[word] - 1;
                words &= words - u128::from(changed[word] == 0);
                self.classes[classes.class_of(classes.key_at(position))].changes.push(Change {
                    rank: classes.rank(masks, position),
                    delta: delta::<W>(widen(old[position]), widen(new[position])),
                });
            }
        }
        for (key, &members) in classes.members().iter().enumerate() {
            self.classes[classes.class_of(key)].members = members;
        }
    }
}

/// Masks of the values in which two blocks differ.
#[inline(always)]
fn differing<const W: usize>(masks: impl Masks, old: &[[u8; W]], new: &[[u8; W]]) -> [u64; BLOCK / WORD] {
    let mut differing = [0; BLOCK / WORD];
    let (Some(old), Some(new)) = (old.first_chunk::<BLOCK>(), new.first_chunk::<BLOCK>()) else {
        for (index, (old, new)) in old.iter().zip(new).enumerate() {
            differing[index / WORD] |= u64::from(old != new) << (index % WORD);
        }
        return differing;
    };
    for (word, mask) in differing.iter_mut().enumerate() {
        let mut same = [0; WORD];
        for (index, same) in (word * WORD..).zip(&mut same) {
            *same = if widen(old[index]) == widen(new[index]) { 255 } else { 0 };
        }
        *mask = !masks.top_bits(&same);
    }
    differing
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
