//! Which values of a stretch of a chunk belong to each class. A tile is short enough to stay in the first cache while
//! every class goes over it.
//!
//! The members of a *common* class are counted 64 at a time. Most classes are *rare*, and it is quicker to visit all their
//! members one by one.

use std::ops::Range;

use super::Layout;
use crate::Isa;
use crate::coder::{MaskWork, Masks, ROW, prefetch};
use crate::model::widen;

/// The values that one mask covers.
pub(super) const WORD: usize = 64;
pub(super) const WORDS: usize = 128;
pub(super) const TILE: usize = WORD * WORDS;
/// Four classes are rare if they have no more than one member for each word, in a sample of every so many words.
const SAMPLE_STEP: usize = 8;
/// At this much for each row that is counted, the usual dozen common classes fetch a tile of 2-byte values.
const PREFETCH_LEN: usize = 192;

/// Masks of a tile's values. A class's members are those in one of the `low` masks and one of the `high`.
pub(super) struct Tile {
    /// For each value of the class's two low bits.
    low: [[u64; WORDS]; 4],
    /// For each value of its three high bits.
    high: [[u64; WORDS]; 8],
    /// A bit for each common class.
    pub(super) common: u32,
    /// The members of all the others.
    pub(super) rare: [u64; WORDS],
    /// For the class that was last counted, its members before each word.
    before: [i16; WORDS],
    /// The part of the next tile that has not been asked for.
    next: Range<*const u8>,
}

impl Tile {
    pub(super) fn new() -> Self {
        Self {
            low: [[0; WORDS]; 4],
            high: [[0; WORDS]; 8],
            common: 0,
            rare: [0; WORDS],
            before: [0; WORDS],
            next: std::ptr::null()..std::ptr::null(),
        }
    }

    /// Sorts at most [`TILE`] values into classes. It asks for the memory of `upcoming` meanwhile, and
    /// [`Tile::count`] asks for the next tile, so that the processor seldom waits for memory.
    #[inline(always)]
    pub(super) fn classify<const W: usize>(
        &mut self,
        masks: impl Masks,
        layout: Layout,
        values: &[[u8; W]],
        upcoming: &[[u8; W]],
    ) {
        let end = values.as_ptr_range().end.cast::<u8>();
        self.next = end..end.wrapping_add(TILE * W);
        let mut planes = [[0; WORDS]; 5];
        let (words, rest) = values.as_chunks::<WORD>();
        for (number, word) in words.iter().enumerate() {
            if let Some(value) = upcoming.get(number * WORD) {
                prefetch(value.as_ptr(), WORD * W);
            }
            // Each class goes to the top five bits of a byte.
            let mut classes = [0; WORD];
            if W == 2 {
                let halves = word.as_flattened().as_chunks().0.first_chunk().expect("a word has so many");
                classes = masks.bytes_at(halves, layout.class_shift() - 3);
            } else {
                for (class, &value) in classes.iter_mut().zip(word) {
                    *class = (layout.class(widen(value)) << 3) as u8;
                }
            }
            for plane in planes.iter_mut().rev() {
                plane[number % WORDS] = masks.top_bits(&classes);
                for class in &mut classes {
                    *class <<= 1;
                }
            }
        }
        for (index, &value) in rest.iter().enumerate() {
            for (bit, plane) in planes.iter_mut().enumerate() {
                plane[words.len()] |= u64::from(layout.class(widen(value)) >> bit & 1) << index;
            }
        }
        let flip = |bits: usize, bit: usize| if bits >> bit & 1 == 1 { 0 } else { u64::MAX };
        for (bits, low) in self.low.iter_mut().enumerate() {
            for (word, mask) in low.iter_mut().enumerate() {
                *mask = (planes[0][word] ^ flip(bits, 0)) & (planes[1][word] ^ flip(bits, 1));
            }
        }
        self.common = 0;
        self.rare = [u64::MAX; WORDS];
        if values.len() < TILE {
            // What lies past the values is in no class.
            self.rare[values.len() / WORD] = (1 << (values.len() % WORD)) - 1;
            self.rare[values.len() / WORD + 1..].fill(0);
        }
        for (bits, high) in self.high.iter_mut().enumerate() {
            let members = |rare: &[u64; WORDS], word: usize| {
                rare[word]
                    & (planes[2][word] ^ flip(bits, 0))
                    & (planes[3][word] ^ flip(bits, 1))
                    & (planes[4][word] ^ flip(bits, 2))
            };
            let mut sampled = 0;
            for word in 0..WORDS / SAMPLE_STEP {
                sampled += members(&self.rare, word * SAMPLE_STEP).count_ones() as usize;
            }
            if sampled > WORDS / SAMPLE_STEP {
                self.common |= 15 << (4 * bits);
                for (word, mask) in high.iter_mut().enumerate() {
                    *mask = members(&self.rare, word);
                    self.rare[word] ^= *mask;
                }
            }
        }
    }

    /// The members of a common class in one word.
    #[inline(always)]
    fn members(&self, class: usize, word: usize) -> u64 {
        self.low[class % 4][word % WORDS] & self.high[class / 4 % 8][word % WORDS]
    }

    /// The number of a common class's members. [`Tile::rank`] and [`Tile::position`] then serve that class.
    #[inline(always)]
    pub(super) fn count(&mut self, masks: impl Masks, class: usize) -> u32 {
        let low = self.low[class % 4].as_chunks::<ROW>().0;
        let high = self.high[class / 4 % 8].as_chunks::<ROW>().0;
        let mut total = 0;
        let mut next = self.next.start;
        for (row, before) in self.before.as_chunks_mut::<ROW>().0.iter_mut().enumerate() {
            if next < self.next.end {
                prefetch(next, PREFETCH_LEN);
                next = next.wrapping_add(PREFETCH_LEN);
            }
            total = masks.count_shared(&low[row], &high[row], total, before);
        }
        self.next.start = next;
        total as u32
    }

    /// The number of a class's members before a position.
    #[inline(always)]
    pub(super) fn rank(&self, class: usize, position: usize) -> u32 {
        let earlier = self.members(class, position / WORD) & ((1 << (position % WORD)) - 1);
        self.before[position / WORD] as u32 + earlier.count_ones()
    }

    /// The position of the member that has `rank` others before it.
    #[inline(always)]
    pub(super) fn position(&self, masks: impl Masks, class: usize, rank: u32) -> usize {
        // Comparing with every word takes a few vector instructions, and no branch that could be mispredicted.
        let mut started = 0i16;
        for &before in &self.before {
            started = started.wrapping_add(i16::from(before <= rank as i16));
        }
        let word = (started - 1) as usize % WORDS;
        word * WORD + masks.select(self.members(class, word), rank - self.before[word] as u32) as usize
    }
}

/// Room for a list of positions in a tile.
pub(super) struct Positions([u16; TILE + WORD]);

impl Positions {
    pub(super) fn new() -> Self {
        Self([0; TILE + WORD])
    }

    /// Lists the set bits of a tile's masks.
    #[inline(always)]
    pub(super) fn of(&mut self, masks: &[u64; WORDS]) -> &[u16] {
        // Both loops write more than they keep, which spares branches that would often be mispredicted.
        let mut words = [0u8; WORDS];
        let mut word_count = 0;
        for (word, &mask) in masks.iter().enumerate() {
            words[word_count % WORDS] = word as u8;
            word_count += usize::from(mask != 0);
        }
        let mut count = 0;
        for &word in &words[..word_count] {
            let mut mask = masks[usize::from(word) % WORDS];
            let room = &mut self.0[count..count + WORD];
            count += mask.count_ones() as usize;
            for four in room.as_chunks_mut::<4>().0 {
                for position in four {
                    *position = (u16::from(word) * WORD as u16) | mask.trailing_zeros() as u16;
                    mask &= mask.wrapping_sub(1);
                }
                if mask == 0 {
                    break;
                }
            }
        }
        &self.0[..count]
    }
}

/// Work that is compiled for each instruction set and layout. Its method must be inlined.
pub(super) trait LayoutWork: Sized {
    fn run<const W: usize>(self, masks: impl Masks, layout: Layout);

    fn dispatch(self, isa: Isa, layout: Layout) {
        isa.with_masks(ForLayout { work: self, layout });
    }
}

struct ForLayout<T> {
    work: T,
    layout: Layout,
}

impl<T: LayoutWork> MaskWork for ForLayout<T> {
    #[inline(always)]
    fn run(self, masks: impl Masks) {
        match self.layout {
            Layout::Bf16 => self.work.run::<2>(masks, Layout::Bf16),
            Layout::F16 => self.work.run::<2>(masks, Layout::F16),
            Layout::F32 => self.work.run::<4>(masks, Layout::F32),
            Layout::E4M3 => self.work.run::<1>(masks, Layout::E4M3),
            Layout::E5M2 => self.work.run::<1>(masks, Layout::E5M2),
        }
    }
}
