//! The matches at each position of a block, kept so that it can be parsed more than once.

/// The shortest match that the format has.
pub(super) const SHORTEST: usize = 3;
pub(super) const MAX_PER_POSITION: usize = 11;

#[derive(Clone, Copy, Default)]
pub(super) struct Match {
    pub offset: u32,
    pub length: u32,
}

/// A position's part of [`Matches::list`]: its first index, above four bits for its length.
#[derive(Clone, Copy, Default)]
struct Span(u32);

#[derive(Default)]
pub(super) struct Matches {
    /// The block's place in the text.
    start: usize,
    spans: Vec<Span>,
    list: Vec<Match>,
}

impl Matches {
    /// Starts a block of `len` positions with no matches. Those of other positions will be dropped.
    pub fn reset(&mut self, start: usize, len: usize) {
        self.start = start;
        self.spans.clear();
        self.spans.resize(len, Span::default());
        self.list.clear();
    }

    /// Gives a position in the text the first `count` of `found`, which are in rising order of length.
    #[inline(always)]
    pub fn put(&mut self, at: usize, found: &[Match; MAX_PER_POSITION + 1], count: usize) {
        if let Some(span) = self.spans.get_mut(at.wrapping_sub(self.start)) {
            let first = self.list.len();
            *span = Span((first << 4 | count) as u32);
            // A copy of fixed size takes no branches.
            self.list.extend_from_slice(found);
            self.list.truncate(first + count);
        }
    }

    #[inline(always)]
    pub fn put_one(&mut self, at: usize, found: Match) {
        if let Some(span) = self.spans.get_mut(at.wrapping_sub(self.start)) {
            *span = Span((self.list.len() << 4 | 1) as u32);
            self.list.push(found);
        }
    }

    /// The matches at a position that counts from the block's start, shortest first.
    #[inline(always)]
    pub fn at(&self, position: usize) -> &[Match] {
        let Span(span) = self.spans[position];
        &self.list[(span >> 4) as usize..][..(span & 15) as usize]
    }
}
