//! Applying changes in place.

use super::classes::{Classes, LayoutWork, TILE};
use super::codes::Reader;
use super::{CLASSES, Changes, Layout, Streams, level};
use crate::Isa;
use crate::coder::{BLOCK, Masks};
use crate::filter::narrow;
use crate::model::widen;

/// A gap that no chunk has enough values to pass.
const NEVER: u32 = 1 << 30;

pub(super) fn apply(isa: Isa, changes: &Changes<'_>, bytes: &mut [u8]) {
    Apply { changes, bytes }.dispatch(isa, changes.layout);
}

struct Apply<'a> {
    changes: &'a Changes<'a>,
    bytes: &'a mut [u8],
}

impl LayoutWork for Apply<'_> {
    #[inline(always)]
    fn run<const W: usize>(self, masks: impl Masks, layout: Layout) {
        let Changes { payload, streams, .. } = self.changes;
        let values = self.bytes.as_chunks_mut::<W>().0;
        let mut classes = Classes::new(layout, values);
        let mut decoders: [_; CLASSES] =
            std::array::from_fn(|key| ClassDecoder::new(payload, &streams[classes.class_of(key)]));
        for tile in values.chunks_mut(TILE) {
            classes.start_tile();
            for block in tile.chunks(BLOCK) {
                classes.add_block(masks, layout, block);
            }
            classes.end_tile();
            let members = classes.members();
            // A bit for each key that has changes in the tile.
            let mut keys = 0u32;
            for key in 0..CLASSES {
                keys |= u32::from(decoders[key].rank < members[key]) << key;
            }
            while keys != 0 {
                let key = keys.trailing_zeros() as usize;
                keys &= keys - 1;
                // A copy can stay in registers.
                let mut decoder = decoders[key];
                while decoder.rank < members[key] {
                    let block = classes.block_of(key, decoder.rank);
                    let (values, members) = (&mut tile[block * BLOCK..], classes.in_block(masks, block, key));
                    while decoder.rank < members.end {
                        add(&mut values[members.position(masks, decoder.rank)], decoder.delta);
                        decoder.advance();
                    }
                }
                decoders[key] = decoder;
            }
        }
    }
}

#[inline(always)]
fn add<const W: usize>(value: &mut [u8; W], delta: u32) {
    *value = narrow(level::<W>(level::<W>(widen(*value)).wrapping_add(delta)));
}

/// A class's next change, and its streams from there on.
#[derive(Clone, Copy)]
pub(super) struct ClassDecoder<'a> {
    /// The members before the next change.
    pub(super) rank: u32,
    pub(super) delta: u32,
    is_dense: bool,
    main: Reader<'a>,
    k: u32,
    second: Reader<'a>,
    large_gap_k: u32,
    size_k: u32,
    /// The changes of size 1 that come before the next large one.
    small: u32,
}

impl<'a> ClassDecoder<'a> {
    pub(super) fn new(payload: &'a [u8], streams: &Streams) -> Self {
        let mut main = Reader::new(&payload[streams.main.clone()]);
        let is_dense = main.bits(1) == 1;
        let k = main.parameter();
        let mut second = Reader::new(&payload[streams.second.clone()]);
        let large_gap_k = second.parameter();
        let size_k = second.parameter();
        let small = second.rice(large_gap_k).unwrap_or(NEVER);
        let mut class = Self { rank: 0, delta: 0, is_dense, main, k, second, large_gap_k, size_k, small };
        class.advance();
        class.rank -= 1;
        class
    }

    #[inline(always)]
    pub(super) fn has_ended(&self) -> bool {
        self.rank >= NEVER / 2
    }

    /// Moves on to the next change. Where the streams end, there is none within reach.
    #[inline(always)]
    pub(super) fn advance(&mut self) {
        if self.is_dense {
            let Some(zigzag) = self.main.exp_golomb(self.k) else { return self.rank = NEVER };
            self.delta = ((zigzag >> 1) ^ (zigzag & 1).wrapping_neg()) as u32;
            self.rank += 1;
        } else {
            let Some((gap, is_negative)) = self.main.rice_and_bit(self.k) else { return self.rank = NEVER };
            let size = self.next_size();
            self.delta = std::hint::select_unpredictable(is_negative, size.wrapping_neg(), size);
            self.rank += gap + 1;
        }
    }

    #[inline(always)]
    fn next_size(&mut self) -> u32 {
        if self.small > 0 {
            self.small -= 1;
            return 1;
        }
        let Some(size) = self.second.exp_golomb(self.size_k) else {
            self.small = NEVER;
            return 1;
        };
        self.small = self.second.rice(self.large_gap_k).unwrap_or(NEVER);
        (size + 2) as u32
    }
}
