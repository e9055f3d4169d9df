//! The delta chunks that a request reaches.

use std::ops::Range;

use crate::checkpoint::base::{BaseRef, base_refs};
use crate::formats::store::Store;

/// A delta chunk, and the part of it that a request wants.
pub(super) struct Delta<'a> {
    pub(super) base_ref: BaseRef<'a>,
    /// The chunk's bytes before that part.
    pub(super) skipped: usize,
    /// Where the part goes in the request's target.
    pub(super) place: Range<usize>,
}

impl Delta<'_> {
    /// Only such a chunk can be added to its base in the target.
    pub(super) fn is_whole(&self) -> bool {
        self.place.len() == self.base_ref.len()
    }
}

/// Those of a request for `len` bytes of a store's content, in order.
pub(super) fn deltas<'a>(store: &'a Store<'a>, start: u64, len: usize) -> impl Iterator<Item = Delta<'a>> {
    let end = start + len as u64;
    base_refs(store, start..end).map(move |base_ref| {
        let chunk = &base_ref.link.range;
        Delta {
            base_ref,
            skipped: start.saturating_sub(chunk.start) as usize,
            place: chunk.start.saturating_sub(start) as usize..(chunk.end.min(end) - start) as usize,
        }
    })
}
