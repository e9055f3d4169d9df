//! Finds the matches at every position of a block, with binary search trees.
//!
//! The positions whose first four bytes have one hash form a tree, sorted by the text that follows them. A new
//! position becomes the root: the walk down to its place splits the old tree into its two subtrees, and passes the
//! nearest match of every length on the way.
//!
//! A walk waits on memory at each step. Walks in different trees are independent, so several take turns.
//!
//! The order only guides the search. Every length comes from comparing the text, so a tree that is out of order
//! loses matches but never invents one.
#![allow(unsafe_code)]

use std::hint::select_unpredictable as select;

use super::matches::{MAX_PER_POSITION, Match, Matches, SHORTEST};
use crate::cpu::Simd;
use crate::encode::matchers::Text;
use crate::encode::params::{Effort, Params};
use crate::hint::{prefetch, unlikely};

/// How many walks take turns.
const WALKS: usize = 12;
/// The bytes that must follow a position for it to be entered.
const MARGIN: usize = 8;
/// How many positions ahead the roots are prefetched.
const LOOKAHEAD: usize = 16;
/// Stands for the root of a tree that is being walked.
const BUSY: u32 = u32::MAX;
/// Positions that are entered while a walk lasts must not take over the links of those that it may visit.
const RING_SLACK: usize = 1 << 14;
/// Three bytes from farther away cost more than literals.
const SHORT_REACH: usize = 1 << 18;
/// A shorter match that overlaps its source is entered like any other text.
const SHORTEST_RUN: usize = 32;
/// The most writes to a copy of a tree that are tracked, to be undone one by one.
const MAX_TRACKED: usize = 1 << 16;

/// The length from which only the ends of a repeat are entered.
pub(super) fn very_long(effort: &Effort) -> usize {
    (4 * effort.compared()).max(2048)
}

/// Where the parts of a [`Trees`] lie among its cells.
#[derive(Clone, Copy, Default)]
struct Layout {
    /// The first cells are a ring of this many pairs: each position's smaller and larger child.
    ring: usize,
    /// Then come the roots, by a hash of four bytes.
    roots_log: u32,
    /// Then the latest position for each hash of three bytes.
    short_log: u32,
    /// The largest offset of a match.
    reach: usize,
}

impl Layout {
    fn new(params: &Params) -> Self {
        let ring = if params.reach < 1 << 20 { (2 * params.reach).max(2 * RING_SLACK) } else { params.reach };
        Self {
            ring,
            roots_log: params.table_log,
            short_log: params.table_log.min(17),
            reach: params.reach.min(ring - RING_SLACK),
        }
    }

    fn cells(self) -> usize {
        2 * self.ring + (1 << self.roots_log) + (1 << self.short_log)
    }

    #[inline(always)]
    fn children(self, number: u32) -> usize {
        2 * (number as usize & (self.ring - 1))
    }

    #[inline(always)]
    fn root(self, word: u64) -> usize {
        2 * self.ring + ((word as u32).wrapping_mul(0x9e37_79b1) >> (32 - self.roots_log)) as usize
    }

    #[inline(always)]
    fn short(self, word: u64) -> usize {
        let hash = ((word as u32) << 8).wrapping_mul(0x9e37_79b1) >> (32 - self.short_log);
        2 * self.ring + (1 << self.roots_log) + hash as usize
    }
}

#[derive(Default)]
pub(super) struct Trees {
    layout: Layout,
    /// They hold positions by number. The first number is past the reach, so 0 is too far from all of them.
    cells: Vec<u32>,
    /// Added to a position in the text, this gives its number.
    shift: u32,
    /// The first position that has been neither entered nor passed over.
    next: usize,
    /// The cells written since this became a copy of other trees, if `tracked`.
    written: Vec<u32>,
    tracked: bool,
}

impl Trees {
    /// Forgets everything. The text from `start` on will be entered.
    pub fn reset(&mut self, params: &Params, start: usize) {
        self.layout = Layout::new(params);
        // A position's children are written before they are read, so they need no clearing.
        match self.cells.get_mut(2 * self.layout.ring..self.layout.cells()) {
            Some(tables) => tables.fill(0),
            None => self.cells = vec![0; self.layout.cells()],
        }
        self.shift = (self.layout.ring as u32).wrapping_sub(start as u32);
        (self.next, self.tracked) = (start, false);
    }

    /// Becomes a copy of `original`, which must be the same at every call. After a short text that is quick.
    pub fn rewind(&mut self, original: &Self) {
        if self.tracked {
            for &cell in &self.written {
                self.cells[cell as usize] = original.cells[cell as usize];
            }
        } else {
            self.cells.clone_from(&original.cells);
        }
        (self.layout, self.shift, self.next) = (original.layout, original.shift, original.next);
        self.written.clear();
        self.tracked = true;
    }

    /// Follows the text when its first `dropped` bytes are removed.
    pub fn slide(&mut self, dropped: usize) {
        self.shift = self.shift.wrapping_add(dropped as u32);
        self.next = self.next.saturating_sub(dropped);
    }

    /// Leaves the positions before `start` out, but for those that the last search had no margin for.
    pub fn pass_to(&mut self, start: usize) {
        if start > self.next + MARGIN {
            self.next = start;
        }
    }

    /// Enters the positions up to `end`, as far as `text` has a margin after them, and gives their matches to
    /// `matches`.
    #[inline(always)]
    pub fn search(
        &mut self,
        simd: impl Simd,
        effort: &Effort,
        text: &[u8],
        end: usize,
        matches: &mut Matches,
    ) {
        let end = end.min((text.len() + 1).saturating_sub(MARGIN));
        self.tracked &= self.written.len() + 16 * end.saturating_sub(self.next) < MAX_TRACKED;
        match self.tracked {
            true => Search::<_, true>::new(simd, self, effort, text, matches).run(end),
            false => Search::<_, false>::new(simd, self, effort, text, matches).run(end),
        }
    }
}

/// One position on its way down a tree.
#[derive(Clone, Copy, Default)]
struct Walk {
    at: usize,
    /// The offset of the node to visit next, which is within the reach and the text.
    offset: usize,
    /// The cells that wait for the next larger and the next smaller node.
    waiting: [usize; 2],
    root: usize,
    steps_left: u32,
    longest: u32,
    count: usize,
    /// In rising order of length. The entry after the first `count` is scratch.
    found: [Match; MAX_PER_POSITION + 1],
}

impl Walk {
    /// Keeps the match if it is the longest yet. When there are too many, it replaces the last.
    #[inline(always)]
    fn offer(&mut self, offset: usize, length: u32) {
        let is_longer = length > self.longest;
        let slot = select(is_longer, self.count.min(MAX_PER_POSITION - 1), MAX_PER_POSITION);
        self.found[slot] = Match { offset: offset as u32, length };
        self.count += usize::from(is_longer);
        self.longest = self.longest.max(length);
    }
}

struct Search<'a, S, const TRACK: bool> {
    simd: S,
    layout: Layout,
    shift: u32,
    effort: Effort,
    text: Text<'a>,
    cells: &'a mut [u32],
    written: &'a mut Vec<u32>,
    next: &'a mut usize,
    matches: &'a mut Matches,
    /// The end of the last repeat that was measured in full.
    measured: usize,
}

impl<'a, S: Simd, const TRACK: bool> Search<'a, S, TRACK> {
    #[inline(always)]
    fn new(simd: S, trees: &'a mut Trees, effort: &Effort, text: &'a [u8], matches: &'a mut Matches) -> Self {
        let Trees { layout, shift, cells, written, next, .. } = trees;
        assert!(cells.len() >= layout.cells() && layout.ring > 0);
        let (layout, shift, effort, text) = (*layout, *shift, *effort, Text(text));
        Self { simd, layout, shift, effort, text, cells, written, next, matches, measured: 0 }
    }

    /// Enters the positions up to `end`, each of which has its margin.
    #[inline(always)]
    fn run(mut self, end: usize) {
        let mut storage = [Walk::default(); WALKS];
        let mut walks = storage.each_mut();
        let mut active = 0;
        while active > 0 || *self.next < end {
            while active < WALKS && self.start(walks[active], end) {
                active += 1;
            }
            let mut i = 0;
            while i < active {
                if !self.step(walks[i]) {
                    self.finish(walks[i], end);
                    if !self.start(walks[i], end) {
                        active -= 1;
                        walks.swap(i, active);
                        continue;
                    }
                }
                i += 1;
            }
        }
    }

    /// Starts the next walk that has a node to visit, unless its tree is busy or no position is left.
    #[inline(always)]
    fn start(&mut self, walk: &mut Walk, end: usize) -> bool {
        while *self.next < end {
            let (at, layout) = (*self.next, self.layout);
            // SAFETY: positions under `end` have a margin of eight bytes.
            let [word, soon, later] = [0, LOOKAHEAD / 2, LOOKAHEAD]
                .map(|ahead| unsafe { self.text.word((at + ahead).min(end - 1)) });
            let (root, number) = (layout.root(word), self.number(at));
            let node = self.get(root);
            if node == BUSY {
                return false;
            }
            *self.next += 1;
            prefetch(self.cells.as_ptr().wrapping_add(layout.root(later)));
            prefetch(self.cells.as_ptr().wrapping_add(layout.short(later)));
            self.prefetch_node(self.get(layout.root(soon)), at, number);

            let children = layout.children(number);
            (walk.at, walk.root, walk.waiting) = (at, root, [children + 1, children]);
            (walk.steps_left, walk.longest, walk.count) = (self.effort.depth, SHORTEST as u32 - 1, 0);

            let offset = number.wrapping_sub(self.get(layout.short(word))) as usize;
            self.set(layout.short(word), number);
            let is_near = offset.wrapping_sub(1) < at.min(layout.reach).min(SHORT_REACH);
            // SAFETY: the word is at `at` or before it.
            let difference = word ^ unsafe { self.text.word(at - select(is_near, offset, 0)) };
            // A longer match is left for the tree to measure.
            walk.offer(offset, select(is_near & (difference.trailing_zeros() / 8 == 3), 3, 0));

            if self.aim(walk, node) {
                self.set(root, BUSY);
                return true;
            }
            self.close(walk, [0; 2]);
            self.finish(walk, end);
        }
        false
    }

    /// Visits a node. Returns whether there is another.
    #[inline(always)]
    fn step(&mut self, walk: &mut Walk) -> bool {
        let (at, offset) = (walk.at, walk.offset);
        let limit = self.text.0.len().min(at + self.effort.compared());
        // SAFETY: `aim` has checked that the offset is at most `at`, which is under `limit`.
        let end = unsafe { Text(self.text.0.get_unchecked(..limit)).end(self.simd, at, offset) };
        walk.offer(offset, (end - at) as u32);
        let node = self.number(at - offset);
        let children = self.layout.children(node);
        if end == limit {
            // The two cannot be told apart, so the new one takes the old one's place.
            unlikely();
            self.close(walk, [self.get(children + 1), self.get(children)]);
            return false;
        }
        // SAFETY: `end` is under `limit`, and not under the offset.
        let side =
            usize::from(unsafe { self.text.bytes::<1>(end - offset)[0] < self.text.bytes::<1>(end)[0] });
        self.set(walk.waiting[side], node);
        walk.waiting[side] = children + side;
        walk.steps_left -= 1;
        if self.aim(walk, self.get(children + side)) & (walk.steps_left > 0) {
            return true;
        }
        self.close(walk, [0; 2]);
        false
    }

    /// Makes `node` the next to visit. Returns whether it may be.
    #[inline(always)]
    fn aim(&self, walk: &mut Walk, node: u32) -> bool {
        let number = self.number(walk.at);
        self.prefetch_node(node, walk.at, number);
        walk.offset = number.wrapping_sub(node) as usize;
        walk.offset.wrapping_sub(1) < walk.at.min(self.layout.reach)
    }

    #[inline(always)]
    fn prefetch_node(&self, node: u32, at: usize, number: u32) {
        let position = at.wrapping_add_signed(node.wrapping_sub(number) as i32 as isize);
        // An empty link would ask for a page that may not exist, which is slow to find out.
        prefetch(self.text.0.as_ptr().wrapping_add(position.min(at)));
        prefetch(self.cells.as_ptr().wrapping_add(self.layout.children(node)));
    }

    #[inline(always)]
    fn close(&mut self, walk: &Walk, [larger, smaller]: [u32; 2]) {
        self.set(walk.waiting[0], larger);
        self.set(walk.waiting[1], smaller);
    }

    #[inline(always)]
    fn finish(&mut self, walk: &Walk, end: usize) {
        self.set(walk.root, self.number(walk.at));
        let count = walk.count.min(MAX_PER_POSITION);
        self.matches.put(walk.at, &walk.found, count);
        if walk.longest as usize >= SHORTEST_RUN && walk.at >= self.measured {
            self.pass_over_repeat(walk.at, walk.found[count - 1], end);
        }
    }

    /// Passes over the middle of a run or of a very long repeat. Its positions would add nothing to the trees, and
    /// each would take a long comparison.
    #[inline(always)]
    fn pass_over_repeat(&mut self, at: usize, found: Match, end: usize) {
        let (offset, mut length) = (found.offset as usize, found.length as usize);
        if length == self.effort.compared() {
            let text = Text(&self.text.0[..self.text.0.len().min(end + self.effort.compared())]);
            // SAFETY: the match has been compared this far.
            length = unsafe { text.end(self.simd, at + length, offset) } - at;
            self.measured = at + length - self.effort.compared();
        }
        let kept = match length {
            _ if length >= 2 * offset => offset.max(SHORTEST_RUN / 2).min(self.effort.compared()),
            _ if length >= very_long(&self.effort) => self.effort.compared(),
            _ => return,
        };
        let resume = end.min(at + length - kept);
        for passed in *self.next..resume {
            self.matches
                .put_one(passed, Match { offset: found.offset, length: (at + length - passed) as u32 });
        }
        *self.next = resume.max(*self.next);
    }

    #[inline(always)]
    fn number(&self, at: usize) -> u32 {
        (at as u32).wrapping_add(self.shift)
    }

    #[inline(always)]
    fn get(&self, cell: usize) -> u32 {
        debug_assert!(cell < self.cells.len());
        // SAFETY: every index comes from the layout, which `new` has checked against the cells.
        unsafe { *self.cells.get_unchecked(cell) }
    }

    #[inline(always)]
    fn set(&mut self, cell: usize, value: u32) {
        debug_assert!(cell < self.cells.len());
        if TRACK {
            self.written.push(cell as u32);
        }
        // SAFETY: as in `get`.
        unsafe { *self.cells.get_unchecked_mut(cell) = value };
    }
}
