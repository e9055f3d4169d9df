//! The lazy strategy: a match is held back while one of the next positions offers a better one.
#![allow(unsafe_code)]

use super::Search;
use super::rows::{MARGIN, Match, Rows};
use super::table::Table;
use super::text::Text;
use crate::cpu::Simd;
use crate::encode::parse::{MIN_MATCH, Parse};
use crate::hint::opaque;

/// The step grows by one for every `1 << SKIP_LOG` bytes without a match.
const SKIP_LOG: u32 = 8;
/// Skips of this many positions or more are never entered.
const MAX_ENTERED: usize = 12;

/// What a later match must gain for each position that it leaves as a literal, in quarters of one.
const DELAY: isize = 2;

/// Replaces `best` by the match at a recent `offset` if there is one and it is no worse.
///
/// # Safety
/// `offset <= at` and `at + MIN_MATCH <= len`.
#[inline(always)]
unsafe fn repeat_beats(simd: impl Simd, text: Text, at: usize, offset: usize, best: &mut Match) -> bool {
    // SAFETY: the caller's promise.
    unsafe {
        if !text.repeats(at, offset) {
            return false;
        }
        let repeat = Match::recent(text.end(simd, at + MIN_MATCH, offset) - at, offset);
        let beats = repeat.worth >= best.worth;
        *best = if beats { repeat } else { *best };
        beats
    }
}

/// Looks up to `patience` positions past a match for a better one, unless its length is `good`.
#[inline(always)]
pub(super) fn find<const WAYS: usize, const TRACK: bool>(
    simd: impl Simd,
    table: &mut Table,
    (patience, good): (usize, usize),
    search: &mut Search,
    parse: &mut Parse,
) -> usize {
    let text = Text(search.data);
    let [mut recent, mut older] = search.recent;
    // The stronger levels take even short, far matches, and enter positions that they skip. On model weights
    // that gains 0.4% for ten times the time.
    let thorough = patience > 1;
    let leeway = if thorough { 4 } else { 0 };
    let mut rows = Rows { simd, slots: table.slots::<WAYS, TRACK>(), text, reach: search.reach, leeway };
    let mut out = parse.record(search.data, search.start);
    let limit = search.data.len().saturating_sub(MARGIN);
    let mut at = search.start.max(1);

    // SAFETY: positions are read only while under `limit`. The recent offsets start no larger than `at`,
    // and a search returns none larger than its position. A match is recorded only with at least
    // `MIN_MATCH` bytes that were compared, and never starts before the anchor.
    unsafe {
        while at < limit {
            let (mut best, mut found) = (rows.search(at), at);
            if repeat_beats(simd, text, at + 1, recent, &mut best) {
                found = at + 1;
            }
            if best.length < MIN_MATCH {
                let skipped = (at - out.anchor()) >> SKIP_LOG;
                if thorough && (1..MAX_ENTERED).contains(&skipped) {
                    rows.enter_all(at + 1, at + 1 + skipped);
                }
                at = opaque(at + 1 + skipped);
                continue;
            }
            while at < found + patience && best.length < good && at + 1 < limit {
                at = opaque(at + 1);
                let mut next = rows.search(at);
                repeat_beats(simd, text, at, older, &mut next);
                repeat_beats(simd, text, at, recent, &mut next);
                if next.length >= MIN_MATCH && next.worth > best.worth + DELAY * (at - found) as isize {
                    (best, found) = (next, at);
                }
            }
            older = if best.offset == recent { older } else { recent };
            recent = best.offset;
            let (start, mut end) = (found - text.behind(found, recent, out.anchor()), found + best.length);
            out.push(start, recent, end - start);
            while end < limit && text.repeats(end, older) {
                (recent, older) = (older, recent);
                let length = text.end(simd, end + MIN_MATCH, recent) - end;
                out.push(end, recent, length);
                end += length;
            }
            rows.enter_all(at + 1, end);
            at = end;
        }
    }
    search.recent = [recent, older];
    out.finish()
}
