//! Guessing where the next headers are in a file with no index. A model's layers repeat, and so do its tensors' sizes.

use std::ops::Range;

/// A read that starts within this of the last one's end is at the same stop.
const NEAR: u64 = 32 << 10;
/// Two strides are alike if they differ by no more than this, as a longer name makes them.
const TOLERANCE: u64 = 1 << 10;
/// What is taken on each side of a stop that is guessed.
const MARGIN: u64 = 8 << 10;
/// The most tensors that a layer is taken to have.
const MAX_PERIOD: usize = 256;
/// A pattern counts once it has held for this many strides.
const MIN_HELD: usize = 2;
const MAX_HELD: usize = 200;

/// The stretches that a parser has read on its way forward, with tensors between them.
#[derive(Default)]
pub(super) struct Stops(Vec<Range<u64>>);

impl Stops {
    /// Notes a read, and gives the number of bytes that it has jumped over.
    pub(super) fn note(&mut self, read: Range<u64>) -> u64 {
        match &mut self.0[..] {
            [.., last] if read.start > last.end + NEAR => {
                let jump = read.start - last.end;
                self.0.push(read);
                return jump;
            }
            [.., last] if read.start >= last.start => last.end = last.end.max(read.end),
            // A parser may look past a tensor, and come back to its header.
            [.., before, _] if read.start + NEAR >= before.start => {}
            _ => self.0 = vec![read],
        }
        0
    }

    /// The last stop and those that should follow it, if the last strides repeat earlier ones. They are twice as many as
    /// the pattern has held for, so wrong guesses cost in proportion to what right ones would have saved.
    pub(super) fn guess(&self) -> Vec<Range<u64>> {
        let stops = &self.0[self.0.len().saturating_sub(MAX_PERIOD + MAX_HELD + 1)..];
        let strides: Vec<_> = stops.windows(2).map(|pair| pair[1].start - pair[0].start).collect();
        let held = |period: &usize| {
            let pairs = strides.iter().rev().zip(strides.iter().rev().skip(*period));
            pairs.take(MAX_HELD).take_while(|(later, earlier)| later.abs_diff(**earlier) <= TOLERANCE).count()
        };
        let Some(period) = (1..=MAX_PERIOD).rev().max_by_key(held).filter(|period| held(period) >= MIN_HELD)
        else {
            return Vec::new();
        };
        // The last stop has only begun, so the layer before it gives each stop's length.
        let layer = stops[stops.len() - 1 - period..].iter().zip(&strides[strides.len() - period..]);
        let mut start = stops[stops.len() - 1].start;
        let mut guesses = Vec::new();
        for (like, stride) in layer.cycle().take(1 + 2 * held(&period)) {
            guesses.push(start.saturating_sub(MARGIN)..start + (like.end - like.start).min(NEAR) + MARGIN);
            start += stride;
        }
        guesses
    }
}
