//! Choosing a dictionary's content, after Liao, Petri, Moffat and Wirth, "Effective construction of relative
//! Lempel-Ziv dictionaries" (2016).
//!
//! A *gram* is a string of a few bytes, and is worth more the more samples have it. A segment is worth what its
//! distinct grams are, and once it is chosen they are worth nothing. The text is cut into stretches, which give their
//! best segment in turn, so the time grows only with the text.

use std::ops::Range;

use crate::bits::little_endian;

/// The longest gram.
pub(super) const SHORTEST_SAMPLE: usize = 8;
/// How many segments each stretch should give.
const ROUNDS: usize = 2;
/// Segments are trimmed, so it may take more rounds than that to fill the dictionary.
const MAX_ROUNDS: usize = 16;

/// The lengths of a gram and of a segment.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub gram: usize,
    pub segment: usize,
}

/// The samples end to end, and what their grams are worth.
pub(super) struct Corpus {
    text: Vec<u8>,
    gram: usize,
    slots_log: u32,
    /// By the gram's hash.
    worths: Vec<u32>,
}

/// What is known of a gram while segments are chosen.
#[derive(Clone, Copy)]
struct Slot {
    worth: u32,
    /// How often it is in the segment under view.
    in_view: u32,
}

impl Corpus {
    /// Each sample must have a gram.
    pub fn new(samples: &[&[u8]], gram: usize) -> Self {
        let text = samples.concat();
        let slots_log = (text.len().ilog2() + 2).clamp(10, 20);
        let mut corpus = Self { text, gram, slots_log, worths: vec![0; 1 << slots_log] };
        let mut last_sample = vec![0u32; 1 << slots_log];
        let mut start = 0;
        for (sample, number) in samples.iter().zip(1..) {
            for at in start..=start + sample.len() - gram {
                let slot = corpus.slot(at);
                corpus.worths[slot] += u32::from(last_sample[slot] != number);
                last_sample[slot] = number;
            }
            start += sample.len();
        }
        // That a gram is in the sample that it is taken from says little of other content.
        corpus.worths.iter_mut().for_each(|worth| *worth = worth.saturating_mul(4).saturating_sub(3));
        corpus
    }

    /// Up to `size` bytes of segments. The best come last, where offsets are shortest.
    pub fn select(&self, segment: usize, size: usize) -> Vec<u8> {
        let mut slots = Vec::from_iter(self.worths.iter().map(|&worth| Slot { worth, in_view: 0 }));
        let grams = self.text.len() + 1 - self.gram;
        let stretch = grams.div_ceil((size / segment / ROUNDS).max(1)).max(ROUNDS * segment);
        let starts = (0..grams).step_by(stretch);

        let (mut chosen, mut room) = (Vec::new(), size);
        for start in std::iter::repeat_n(starts, MAX_ROUNDS).flatten() {
            if room < self.gram {
                break;
            }
            let width = segment.min(room) + 1 - self.gram;
            if let Some(best) = self.take_best(start..grams.min(start + stretch), width, &mut slots) {
                room -= best.len();
                chosen.push(best);
            }
        }
        chosen.reverse();
        chosen.concat()
    }

    /// The segment of up to `width` grams that is worth most, among the grams that start in `stretch`.
    fn take_best(&self, stretch: Range<usize>, width: usize, slots: &mut [Slot]) -> Option<&[u8]> {
        let (mut worth, mut best_worth, mut best_last) = (0u64, 0, stretch.start);
        for at in stretch.start..stretch.end + width {
            if at >= stretch.start + width {
                let leaving = &mut slots[self.slot(at - width)];
                leaving.in_view -= 1;
                worth -= u64::from(leaving.worth) * u64::from(leaving.in_view == 0);
            }
            if at < stretch.end {
                let entering = &mut slots[self.slot(at)];
                worth += u64::from(entering.worth) * u64::from(entering.in_view == 0);
                entering.in_view += 1;
            }
            if worth > best_worth {
                (best_worth, best_last) = (worth, at);
            }
        }
        let widest = (best_last + 1).saturating_sub(width).max(stretch.start);
        let first = (widest..=best_last).find(|&at| slots[self.slot(at)].worth > 0)?;
        for at in first..=best_last {
            slots[self.slot(at)].worth = 0;
        }
        Some(&self.text[first..best_last + self.gram])
    }

    fn slot(&self, at: usize) -> usize {
        let gram = little_endian(&self.text[at..]) << (64 - 8 * self.gram);
        (gram.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - self.slots_log)) as usize
    }
}
