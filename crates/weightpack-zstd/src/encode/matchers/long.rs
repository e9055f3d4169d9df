//! Long repeats from anywhere in a large window.
//!
//! A rolling hash of the last 64 bytes picks about one position in 64 by content, so that both copies of a
//! repeat pick the same ones. Only those are entered in the table and looked up.

use crate::encode::params::Params;
use crate::hint::prefetch;

/// The bytes that the rolling hash depends on, which is also the shortest match.
const SPAN: usize = 64;
/// One position in `1 << RATE_LOG` is picked.
const RATE_LOG: u32 = 6;
/// Within the reach of the other matchers, which choose better among short matches, only this long a one counts.
const NEAR_LENGTH: usize = 256;
/// How many picks ahead the table is prefetched.
const LOOKAHEAD: usize = 16;

/// A well-mixed word for each byte.
static MIXED: [u64; 256] = {
    let mut words = [0; 256];
    let (mut i, mut x) = (0, 1u64);
    while i < 256 {
        x = x.wrapping_mul(0xd134_2543_de82_ef95).wrapping_add(1);
        words[i] = (x ^ x >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29);
        i += 1;
    }
    words
};

/// A match that lies within one block.
#[derive(Clone, Copy)]
pub(in crate::encode) struct LongMatch {
    /// Counted from the start of the content that it was found in.
    pub start: usize,
    pub length: u32,
    pub offset: u32,
}

#[derive(Clone, Copy, Default)]
struct Entry {
    /// In the frame, wrapping.
    position: u32,
    check: u32,
}

pub(in crate::encode) struct LongMatcher {
    params: Params,
    table: Vec<Entry>,
    /// The content seen so far, wrapping.
    position: u32,
    rolling: u64,
    /// The ends of the picked spans of a block, and their hashes.
    picks: Vec<(usize, u64)>,
}

impl LongMatcher {
    /// A matcher for one frame, if its parameters call for one.
    pub fn new(params: &Params) -> Option<Self> {
        params.long_matches.then(|| Self {
            params: *params,
            table: vec![Entry::default(); params.window() >> RATE_LOG],
            position: 0,
            rolling: 0,
            picks: Vec::new(),
        })
    }

    /// Appends the matches in `data[start..]`, which must follow what the last call was given.
    pub fn find(&mut self, data: &[u8], start: usize, found: &mut Vec<LongMatch>) {
        for block in (start..data.len()).step_by(self.params.block_size()) {
            let data = &data[..data.len().min(block + self.params.block_size())];
            self.pick(data, block);
            self.look_up(data, block, start, found);
            self.position = self.position.wrapping_add((data.len() - block) as u32);
        }
    }

    fn pick(&mut self, data: &[u8], block: usize) {
        self.picks.clear();
        let (mut rolling, mut next) = (self.rolling, block.max(SPAN));
        for (end, &byte) in (block + 1..).zip(&data[block..]) {
            rolling = (rolling << 1).wrapping_add(MIXED[usize::from(byte)]);
            // The gap keeps a run of one byte from picking all its positions.
            if rolling >> (64 - RATE_LOG) == 0 && end >= next {
                self.picks.push((end, rolling.wrapping_mul(0x9e37_79b9_7f4a_7c15)));
                next = end + SPAN / 4;
            }
        }
        self.rolling = rolling;
    }

    fn look_up(&mut self, data: &[u8], block: usize, origin: usize, found: &mut Vec<LongMatch>) {
        let shift = 64 - self.table.len().ilog2();
        let mut covered = block;
        for (i, &(at, hash)) in self.picks.iter().enumerate() {
            if let Some((_, later)) = self.picks.get(i + LOOKAHEAD) {
                prefetch(&self.table[(later >> shift) as usize]);
            }
            let entry = Entry {
                position: self.position.wrapping_add((at - block) as u32),
                check: (hash >> 8) as u32,
            };
            let old = std::mem::replace(&mut self.table[(hash >> shift) as usize], entry);
            let offset = entry.position.wrapping_sub(old.position) as usize;
            if at <= covered
                || old.check != entry.check
                || !(1..=at.min(self.params.window())).contains(&offset)
            {
                continue;
            }
            let before = data[covered..at].iter().rev().zip(data[..at - offset].iter().rev());
            let start = at - before.take_while(|(a, b)| a == b).count();
            let end = at + common_prefix(&data[at..], &data[at - offset..]);
            if end - start >= if offset > self.params.reach { SPAN } else { NEAR_LENGTH } {
                found.push(LongMatch {
                    start: start - origin,
                    length: (end - start) as u32,
                    offset: offset as u32,
                });
                covered = end;
            }
        }
    }
}

/// The first position after `start` that the bytes before it pick. One position in `1 << rate_log` is picked.
pub(in crate::encode) fn find_cut(data: &[u8], start: usize, rate_log: u32) -> Option<usize> {
    let mut rolling = 0u64;
    for (at, &byte) in data.iter().enumerate().skip(start.saturating_sub(SPAN)) {
        rolling = (rolling << 1).wrapping_add(MIXED[usize::from(byte)]);
        if rolling >> (64 - rate_log) == 0 && at >= start {
            return Some(at + 1);
        }
    }
    None
}

fn common_prefix(a: &[u8], b: &[u8]) -> usize {
    let whole = 16 * a.as_chunks::<16>().0.iter().zip(b.as_chunks().0).take_while(|(a, b)| a == b).count();
    whole + a[whole..].iter().zip(&b[whole..]).take_while(|(a, b)| a == b).count()
}
