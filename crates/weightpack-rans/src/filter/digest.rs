//! The digest of a base: each 4-byte word times a factor that depends on its place, summed.

use super::list::peek;
use crate::Isa;
use crate::coder::{MaskWork, Masks, prefetch};

const STEP: u32 = 0x9e37_79b1;
/// The words in a cache line.
const LINE: usize = 16;
/// One core reads memory half as fast again from several places at once as from one.
const STREAMS: usize = 4;
/// The bytes that are asked for ahead of those being added up.
const AHEAD: usize = 1024;

#[inline(always)]
fn key(index: usize) -> u32 {
    (index as u32).wrapping_add(1).wrapping_mul(STEP)
}

#[inline(always)]
fn factor(key: u32) -> u32 {
    (key ^ key >> 15).wrapping_mul(0x85eb_ca6b) | 1
}

/// What identifies the bytes that a difference is from. Unlike a checksum, it is a sum, which a GPU takes in parallel.
pub fn digest(isa: Isa, bytes: &[u8]) -> u64 {
    let lines = bytes.as_chunks().0;
    let lines = &lines[..lines.len() / STREAMS * STREAMS];
    let mut sum = 0;
    isa.with_masks(Lines { lines, sum: &mut sum });
    let rest = &bytes[size_of_val(lines)..];
    for (index, word) in (LINE * lines.len()..).zip(rest.chunks(4)) {
        sum = sum.wrapping_add(peek(word, 0) * u64::from(factor(key(index))));
    }
    sum
}

/// The first lines of the bytes, as many for each stream.
struct Lines<'a> {
    lines: &'a [[u8; 4 * LINE]],
    sum: &'a mut u64,
}

impl MaskWork for Lines<'_> {
    #[inline(always)]
    fn run(self, masks: impl Masks) {
        let stream_len = self.lines.len() / STREAMS;
        let to_next_stream = STEP.wrapping_mul((LINE * stream_len) as u32);
        let mut first_keys: [u32; LINE] = std::array::from_fn(key);
        let mut sums = [0u64; LINE / 2];
        for number in 0..stream_len {
            let mut keys = first_keys;
            for stream in 0..STREAMS {
                let line = &self.lines[stream * stream_len + number];
                prefetch(line.as_ptr().wrapping_add(AHEAD), line.len());
                let mut factors = [0; LINE];
                for (key, slot) in keys.iter_mut().zip(&mut factors) {
                    *slot = factor(*key);
                    *key = key.wrapping_add(to_next_stream);
                }
                masks.add_products(line, &factors, &mut sums);
            }
            for key in &mut first_keys {
                *key = key.wrapping_add(STEP.wrapping_mul(LINE as u32));
            }
        }
        *self.sum = sums.into_iter().fold(0, u64::wrapping_add);
    }
}
