//! The cheapest way through a block, as a shortest path over its positions.
//!
//! Each position is reached in two ways: by the cheapest path that ends in a match, and by the cheapest that ends
//! in a literal. They are kept apart because their recent offsets differ, and so does the price of what follows.

use std::hint::select_unpredictable as select;
use std::ops::Range;

use super::matches::{Match, Matches, SHORTEST};
use super::prices::{BIT, LANES, NEVER, Prices, Statistics};
use crate::cpu::Simd;
use crate::encode::entropy::{Histogram, offset_field};
use crate::encode::matchers::Text;
use crate::encode::params::Effort;
use crate::encode::parse::Sequence;
use crate::format::Field;
use crate::hint::opaque;

/// The dearer way to a position has its recent offsets tried only if it is within this of the cheaper.
const RIVAL_MARGIN: i32 = 5 * BIT / 2;
/// A long match is not offered if it ends with an earlier one, and costs this much more. Most of these are the
/// earlier one's own tail.
const TAIL_MARGIN: i32 = 6 * BIT;

/// What is parsed.
pub(super) struct Block<'a> {
    /// History, then the block from `start` on.
    pub text: &'a [u8],
    pub start: usize,
    pub matches: &'a Matches,
    /// Matches from beyond the reach, in order.
    pub far: &'a [FarMatch],
    /// The largest offset at which the text may be read.
    pub reach: usize,
    /// The decoder's recent offsets at the start; 0 where they are not known.
    pub recent: [u32; 3],
    pub effort: Effort,
}

/// Its ends count from the start of the block.
pub(super) struct FarMatch {
    pub start: usize,
    pub end: usize,
    pub offset: u32,
}

/// The cheapest matches yet that end at a group of positions.
#[derive(Clone, Copy)]
#[repr(C, align(32))]
struct Arrivals {
    cost: [i32; LANES],
    /// Where the match starts, above a bit that tells whether literals come before it.
    origin: [u32; LANES],
    offset: [u32; LANES],
}

/// What is settled about a position once it has been passed.
#[derive(Clone, Copy, Default)]
struct Node {
    /// After the match that ends here.
    recent: [u32; 3],
    /// The literals at the end of the path that ends in one.
    run: u32,
}

/// The end of a path.
#[derive(Clone, Copy)]
struct State {
    /// Without the price of the run's length.
    cost: i32,
    run: u32,
    recent: [u32; 3],
}

/// A match as the next step of a path.
#[derive(Clone, Copy, Default)]
struct Offer {
    start: usize,
    /// 0 after a match, and 1 after a literal.
    way: usize,
    found: Match,
    /// Of the whole path, without the price of this match's length.
    cost: i32,
}

impl Offer {
    #[inline(always)]
    fn end(&self) -> usize {
        self.start + self.found.length as usize
    }

    /// As [`Arrivals::origin`] holds it.
    #[inline(always)]
    fn origin(&self) -> u32 {
        (self.start << 1 | self.way) as u32
    }

    /// Whether it reaches farther, or as far for less.
    #[inline(always)]
    fn leads(&self, other: &Self) -> bool {
        self.end() > other.end() || self.end() == other.end() && self.cost < other.cost
    }
}

pub(super) struct Paths {
    arrivals: Vec<Arrivals>,
    nodes: Vec<Node>,
    prices: Prices,
    /// The long match that reaches farthest of those offered so far.
    leader: Offer,
    /// The literals at the end of the cheapest path.
    last_run: u32,
}

impl Paths {
    pub fn new() -> Self {
        Self {
            arrivals: Vec::new(),
            nodes: Vec::new(),
            prices: Prices::EMPTY,
            leader: Offer::default(),
            last_run: 0,
        }
    }

    /// Finds the cheapest path. The statistics set the prices, and learn from the path as it grows. Each
    /// match is given a `discount`.
    #[inline(always)]
    pub fn find(&mut self, simd: impl Simd, block: &Block, statistics: &mut Statistics, discount: i32) {
        let bytes = &block.text[block.start..];
        let len = bytes.len();
        self.arrivals.clear();
        let unreached = Arrivals { cost: [NEVER; _], origin: [0; _], offset: [0; _] };
        self.arrivals.resize(len / LANES + 3, unreached);
        self.nodes.resize(self.nodes.len().max(len + 1), Node::default());
        self.nodes[0] = Node { recent: block.recent, run: 0 };
        self.leader = Offer::default();
        let tabled = block.effort.sufficient.min(len + 1);

        let mut matched = State { cost: 0, run: 0, recent: block.recent };
        let mut literal = State { cost: NEVER, run: 1, recent: block.recent };
        let (mut at, mut far) = (0, block.far);
        while at < len {
            self.prices.update(statistics, tabled, discount);
            let (from, until) = (at, len.min(at + block.effort.interval));
            while at < until {
                while far.first().is_some_and(|found| found.end < at + SHORTEST) {
                    far = &far[1..];
                }
                let far = far.first().filter(|found| found.start <= at);
                if let Some(end) = self.leave(simd, block, at, [matched, literal], far) {
                    (at, literal.cost) = (end, NEVER);
                } else {
                    let goes_on =
                        literal.cost + self.prices.run(literal.run + 1) < matched.cost + self.prices.run(1);
                    literal = select(goes_on, literal, matched);
                    literal.cost += self.prices.literals[usize::from(bytes[at])];
                    literal.run += 1;
                    at += 1;
                }
                matched = self.settle(at, literal.run);
            }
            let run = if self.prefers_literal(matched, literal) { literal.run } else { 0 };
            let seen = self.count(bytes, from, at, run);
            statistics.add(&seen);
        }

        self.last_run = if literal.cost < matched.cost + self.prices.run(0) { literal.run } else { 0 };
    }

    /// About how many bits the path that was found for `bytes` takes with tables of its own.
    pub fn bits(&self, bytes: &[u8]) -> f32 {
        let seen = self.count(bytes, 0, bytes.len(), self.last_run);
        let codes =
            Field::ALL.into_iter().flat_map(|field| field.codes().iter().zip(seen.fields[field as usize]));
        let extra_bits: u32 = codes.map(|(code, count)| u32::from(code.extra_bits) * count).sum();
        seen.cost(true) + extra_bits as f32
    }

    /// Replaces `sequences` by those of the path that was found for `len` bytes, last first.
    pub fn trace(&self, len: usize, sequences: &mut Vec<Sequence>) {
        sequences.clear();
        let mut end = len - self.last_run as usize;
        while end > 0 {
            let sequence = self.sequence_to(end);
            sequences.push(sequence);
            end -= (sequence.literals + sequence.length) as usize;
        }
    }

    #[inline(always)]
    fn prefers_literal(&self, matched: State, literal: State) -> bool {
        literal.cost + self.prices.run(literal.run) < matched.cost + self.prices.run(0)
    }

    /// Offers the matches that start at `at` to the positions where they end. If one is so long that it is simply
    /// taken, returns its end.
    #[inline(always)]
    fn leave(
        &mut self,
        simd: impl Simd,
        block: &Block,
        at: usize,
        [matched, literal]: [State; 2],
        far: Option<&FarMatch>,
    ) -> Option<usize> {
        let (text, position) = (Text(block.text), block.start + at);
        let costs = [matched.cost + self.prices.run(0), literal.cost + self.prices.run(literal.run)];
        let best = usize::from(costs[1] < costs[0]);
        let sufficient = block.effort.sufficient;
        let mut taken = Offer::default();
        let offer = |prices: &Prices, way: usize, field: u32, found: Match| Offer {
            start: at,
            way,
            found,
            cost: costs[way] + prices.offset(field),
        };
        // The lengths up to this have been offered from the cheaper way.
        let mut covered = SHORTEST - 1;

        // Right after a match, the first two fields mean the second and the third of the recent offsets.
        let ([_, second, third], recent) = (matched.recent, literal.recent);
        let offsets = [second, third, recent[0], recent[1], recent[2]];
        let limit = costs[best] + RIVAL_MARGIN;
        let rivals = select(costs[0] < limit, 0b00011, 0) | select(costs[1] < limit, 0b11100, 0);
        let mut repeats = text.which_repeat(position, offsets, block.reach) & rivals;
        while repeats != 0 {
            let i = repeats.trailing_zeros() as usize;
            repeats &= repeats - 1;
            let (way, length) = (usize::from(i >= 2), text.length(simd, position, offsets[i] as usize));
            let field = (i + 1 - 2 * way) as u32;
            let found = Match { offset: offsets[i], length: length as u32 };
            self.weigh(offer(&self.prices, way, field, found), SHORTEST..sufficient, &mut taken);
            covered = covered.max(select(way == best, length, 0));
        }

        for &(mut found) in block.matches.at(at) {
            if found.length as usize > covered {
                // The search may have stopped short of the end.
                if found.length as usize >= sufficient {
                    found.length = text.length(simd, position, found.offset as usize) as u32;
                }
                self.weigh(
                    offer(&self.prices, best, found.offset + 3, found),
                    covered + 1..sufficient,
                    &mut taken,
                );
                covered = found.length as usize;
            }
        }

        if let Some(&FarMatch { end, offset, .. }) = far {
            let State { run, mut recent, .. } = [matched, literal][best];
            let length = (end - at) as u32;
            let field = offset_field(Sequence { literals: run, length, offset }, &mut recent);
            self.weigh(
                offer(&self.prices, best, field, Match { offset, length }),
                SHORTEST..sufficient,
                &mut taken,
            );
        }

        if taken.found.length == 0 {
            return None;
        }
        let (arrivals, lane) = (&mut self.arrivals[taken.end() / LANES], taken.end() % LANES);
        arrivals.cost[lane] = taken.cost + self.prices.length(taken.found.length as usize);
        (arrivals.origin[lane], arrivals.offset[lane]) = (taken.origin(), taken.found.offset);
        Some(taken.end())
    }

    /// Offers a match at each of the `lengths` that it has, and perhaps some shorter ones. One that is longer than
    /// them all competes to be `taken` instead.
    #[inline(always)]
    fn weigh(&mut self, offer: Offer, lengths: Range<usize>, taken: &mut Offer) {
        if offer.found.length as usize >= lengths.end {
            if offer.leads(taken) {
                *taken = offer;
            }
            return;
        }
        let Offer { start: at, cost, found, .. } = offer;
        let (end, origin) = (offer.end(), offer.origin());
        if found.length as usize >= LANES {
            if end == self.leader.end() && cost >= self.leader.cost + TAIL_MARGIN {
                return;
            }
            if offer.leads(&self.leader) {
                self.leader = offer;
            }
        }
        let mut group = (at + lengths.start) / LANES;
        loop {
            let prices = self.prices.lengths(LANES * (group + 1) - at);
            let last = end as i32 - (LANES * group) as i32;
            let old = self.arrivals[group];
            let mut new = old;
            for (lane, price) in prices.iter().enumerate() {
                let total = cost + price;
                let mask = -i32::from((total < old.cost[lane]) & (lane as i32 <= last));
                new.cost[lane] ^= (old.cost[lane] ^ total) & mask;
                new.origin[lane] ^= (old.origin[lane] ^ origin) & mask as u32;
                new.offset[lane] ^= (old.offset[lane] ^ found.offset) & mask as u32;
            }
            // If it saw that this is where `old` came from, the compiler would use masked stores, which are slow on AMD.
            self.arrivals[opaque(group)] = new;
            if last < LANES as i32 {
                return;
            }
            group += 1;
        }
    }

    /// Records the two ways to `at`, which no later match can change. Returns the one that ends in a match.
    #[inline(always)]
    fn settle(&mut self, at: usize, run: u32) -> State {
        let sequence = self.sequence_to(at);
        let mut recent = self.nodes[at - (sequence.literals + sequence.length) as usize].recent;
        offset_field(sequence, &mut recent);
        self.nodes[at] = Node { recent, run };
        State { cost: self.arrivals[at / LANES].cost[at % LANES], run: 0, recent }
    }

    /// The last sequence of the path that ends in a match at `end`.
    #[inline(always)]
    fn sequence_to(&self, end: usize) -> Sequence {
        let (arrivals, lane) = (&self.arrivals[end / LANES], end % LANES);
        let (start, has_literals) = (arrivals.origin[lane] >> 1, arrivals.origin[lane] & 1);
        let literals = self.nodes[start as usize].run * has_literals;
        Sequence { literals, length: end as u32 - start, offset: arrivals.offset[lane] }
    }

    /// The symbols between `from` and `to` on the path that ends there in `run` literals.
    #[inline(always)]
    fn count(&self, bytes: &[u8], from: usize, to: usize, run: u32) -> Histogram {
        let mut seen = Histogram::EMPTY;
        let (mut run_start, mut run_end) = (to - run as usize, to);
        loop {
            seen.add_literals(&bytes[run_start.max(from).min(run_end)..run_end]);
            if run_start <= from {
                return seen;
            }
            let sequence = self.sequence_to(run_start);
            run_end = run_start - sequence.length as usize;
            run_start = run_end - sequence.literals as usize;
            seen.add_sequence(sequence, offset_field(sequence, &mut { self.nodes[run_start].recent }));
        }
    }
}
