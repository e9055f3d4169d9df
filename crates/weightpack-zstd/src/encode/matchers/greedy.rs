//! The greedy strategy: the best candidate of a row is taken at once.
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

#[inline(always)]
pub(super) fn find<const WAYS: usize, const TRACK: bool>(
    simd: impl Simd,
    table: &mut Table,
    search: &mut Search,
    parse: &mut Parse,
) -> usize {
    let text = Text(search.data);
    let [mut recent, mut older] = search.recent;
    let mut rows = Rows { simd, slots: table.slots::<WAYS, TRACK>(), text, reach: search.reach, leeway: 0 };
    let mut out = parse.record(search.data, search.start);
    let limit = search.data.len().saturating_sub(MARGIN);
    let mut at = search.start.max(1);

    // SAFETY: positions are read only while under `limit`. The recent offsets start no larger than `at`,
    // and a search returns none larger than its position. A match is recorded only with at least
    // `MIN_MATCH` bytes that were compared, and never starts before the anchor.
    unsafe {
        while at < limit {
            let best = rows.search(at);
            let (mut found, mut offset, mut length) = (at, best.offset, best.length);
            if text.repeats(at + 1, recent) {
                let repeat = text.end(simd, at + 1 + MIN_MATCH, recent) - (at + 1);
                if Match::recent(repeat, recent).worth >= best.worth {
                    (found, offset, length) = (at + 1, recent, repeat);
                }
            }
            if length < MIN_MATCH {
                at = opaque(at + 1 + ((at - out.anchor()) >> SKIP_LOG));
                continue;
            }
            older = if offset == recent { older } else { recent };
            recent = offset;
            let (start, mut end) = (found - text.behind(found, offset, out.anchor()), found + length);
            out.push(start, offset, end - start);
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
