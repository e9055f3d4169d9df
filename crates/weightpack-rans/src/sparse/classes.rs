//! Following the members of each class through a chunk.
//!
//! A tile's members are only counted, a block at a time, which needs few branches. Where they lie is then worked out for
//! the few that change, while the tile is in the first cache. A member's *rank* is the number of others before it.

use super::{CLASSES, Layout};
use crate::Isa;
use crate::coder::{BLOCK, HALF, MaskWork, Masks, prefetch};
use crate::model::widen;

/// The values that one mask covers.
pub(super) const WORD: usize = 64;
const BLOCKS: usize = 32;
pub(super) const TILE: usize = BLOCKS * BLOCK;
/// With this added, a key's top bit tells its half, and its low four bits its place in that.
const BIAS: u8 = 128 - HALF as u8;
/// How far ahead memory is asked for.
const AHEAD: usize = 4096;

/// A *key* is a class, counted round from one that puts nearly all values in the lower half of the keys. Most blocks
/// then need only that half counted.
#[repr(align(64))]
pub(super) struct Classes {
    /// The biased key of each value of the tile.
    keys: [[u8; BLOCK]; BLOCKS],
    /// Each key's members before each block, and up to the end of the last.
    before: [[u32; CLASSES]; BLOCKS + 1],
    /// The blocks that the tile has so far.
    blocks: usize,
    first_class: u8,
}

impl Classes {
    /// Stands at the start of these values.
    pub(super) fn new<const W: usize>(layout: Layout, values: &[[u8; W]]) -> Self {
        const SAMPLES: usize = 128;
        let mut sampled = [0u32; CLASSES];
        for &value in values.iter().step_by((values.len() / SAMPLES) | 1) {
            sampled[layout.class(widen(value)) as usize] += 1;
        }
        let merit = |&first: &usize| {
            let members = |key: usize| sampled[(first + key) % CLASSES];
            // Weights thin out slowly towards the small exponents, so one spare class is enough above the largest.
            ((0..HALF).map(members).sum::<u32>(), members(HALF - 2) > 0 && members(HALF - 1) == 0)
        };
        let first_class = (0..CLASSES).max_by_key(merit).unwrap_or(0) as u8;
        Self { keys: [[0; BLOCK]; BLOCKS], before: [[0; CLASSES]; BLOCKS + 1], blocks: 0, first_class }
    }

    #[inline(always)]
    pub(super) fn class_of(&self, key: usize) -> usize {
        (key + usize::from(self.first_class)) % CLASSES
    }

    #[inline(always)]
    pub(super) fn start_tile(&mut self) {
        self.before[0] = self.before[self.blocks];
        self.blocks = 0;
    }

    /// Adds a block to the tile. Only a chunk's last may have fewer than [`BLOCK`] values.
    #[inline(always)]
    pub(super) fn add_block<const W: usize>(
        &mut self,
        masks: impl Masks,
        layout: Layout,
        values: &[[u8; W]],
    ) {
        ask_ahead(values);
        let first_class = self.first_class;
        let biased =
            |bits: u8| (bits & layout.class_mask() as u8).wrapping_sub(first_class) % CLASSES as u8 + BIAS;
        let keys = &mut self.keys[self.blocks];
        let mut counts = self.before[self.blocks];
        if W == 2 && values.len() == BLOCK {
            let words = values.as_flattened().as_chunks().0.as_chunks().0;
            for (keys, word) in keys.as_chunks_mut::<WORD>().0.iter_mut().zip(words) {
                *keys = masks.bytes_at(word, layout.class_shift());
                for key in keys {
                    *key = biased(*key);
                }
            }
        } else {
            for (key, &value) in keys.iter_mut().zip(values) {
                *key = biased((widen(value) >> layout.class_shift()) as u8);
            }
        }
        if values.len() < BLOCK {
            keys[values.len()..].fill(BIAS);
            counts[0] = counts[0].wrapping_sub((BLOCK - values.len()) as u32);
        }
        self.blocks += 1;
        self.before[self.blocks] = counts;
        let [lower, upper] = self.before[self.blocks].as_chunks_mut::<HALF>().0 else { unreachable!() };
        if masks.count_nibbles(keys, 0, lower) {
            masks.count_nibbles(keys, 128, upper);
        }
    }

    /// Makes the blocks that a short tile lacks empty.
    #[inline(always)]
    pub(super) fn end_tile(&mut self) {
        for block in self.blocks..BLOCKS {
            self.before[block + 1] = self.before[block];
        }
    }

    /// The key of one of the tile's values.
    #[inline(always)]
    pub(super) fn key_at(&self, position: usize) -> usize {
        usize::from(self.keys.as_flattened()[position].wrapping_sub(BIAS)) % CLASSES
    }

    /// Each key's members up to the end of the tile.
    #[inline(always)]
    pub(super) fn members(&self) -> &[u32; CLASSES] {
        &self.before[self.blocks]
    }

    /// The rank of one of the tile's values.
    #[inline(always)]
    pub(super) fn rank(&self, masks: impl Masks, position: usize) -> u32 {
        let members = self.in_block(masks, position / BLOCK, self.key_at(position));
        let word = position % BLOCK / WORD;
        members.before[word] + (members.masks[word] & ((1 << (position % WORD)) - 1)).count_ones()
    }

    /// The block of the tile, which has been ended, that has a key's member of this rank.
    #[inline(always)]
    pub(super) fn block_of(&self, key: usize, rank: u32) -> usize {
        // Comparisons that do not wait for one another end sooner than a binary search.
        const STRIDE: usize = 4;
        let has_begun = |block: usize| usize::from(self.before[block][key] <= rank);
        let coarse = STRIDE * (1..BLOCKS / STRIDE).map(|step| has_begun(STRIDE * step)).sum::<usize>();
        coarse + (1..STRIDE).map(|step| has_begun(coarse + step)).sum::<usize>()
    }

    #[inline(always)]
    pub(super) fn in_block(&self, masks: impl Masks, block: usize, key: usize) -> Members {
        let mut members = Members { end: self.before[block + 1][key], ..Members::default() };
        let mut count = self.before[block][key];
        for (word, keys) in self.keys[block].as_chunks::<WORD>().0.iter().enumerate() {
            members.masks[word] = masks.equal_to(keys, key as u8 + BIAS);
            members.before[word] = count;
            count += members.masks[word].count_ones();
        }
        members
    }
}

/// One class's members in a block.
#[derive(Default)]
pub(super) struct Members {
    masks: [u64; BLOCK / WORD],
    /// The rank of the first in each word.
    before: [u32; BLOCK / WORD],
    /// The rank of the first after the block.
    pub(super) end: u32,
}

impl Members {
    /// Where the block has the member of this rank.
    #[inline(always)]
    pub(super) fn position(&self, masks: impl Masks, rank: u32) -> usize {
        let word: usize = self.before[1..].iter().map(|&before| usize::from(before <= rank)).sum();
        word * WORD + masks.select(self.masks[word], rank - self.before[word]) as usize
    }
}

/// Asks for the memory that a later block of values will need.
#[inline(always)]
pub(super) fn ask_ahead<const W: usize>(block: &[[u8; W]]) {
    prefetch(block.as_ptr().cast::<u8>().wrapping_add(AHEAD), BLOCK * W);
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
