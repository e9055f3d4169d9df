//! The lazy strategy: a match is held back while one of the next positions offers a better one.
#![allow(unsafe_code)]

use super::Search;
use super::rows::{MARGIN, Match, Rows};
use super::table::Table;
use super::text::Text;
use crate::cpu::Simd;
use crate::encode::parse::{MIN_MATCH, Parse};

/// The step grows by one for every `1 << SKIP_LOG` bytes without a match.
const SKIP_LOG: u32 = 8;

/// Looks up to `patience` positions past a match for a better one.
#[inline(always)]
pub(super) fn find<const WAYS: usize>(
    simd: impl Simd,
    table: &mut Table,
    patience: usize,
    search: &mut Search,
    parse: &mut Parse,
) -> usize {
    let text = Text(search.data);
    let [mut recent, mut older] = search.recent;
    let mut rows = Rows { simd, slots: table.slots::<WAYS>(), text, reach: search.reach };
    let mut out = parse.record(search.data, search.start);
    let limit = search.data.len().saturating_sub(MARGIN);
    let mut at = search.start.max(1);

    // SAFETY: positions are read only while under `limit`. The recent offsets start no larger than `at`,
    // and a search returns none larger than its position. A match is recorded only with at least
    // `MIN_MATCH` bytes that were compared, and never starts before the anchor.
    unsafe {
        while at < limit {
            let (mut best, mut found) = (rows.search(at), at);
            if text.repeats(at + 1, recent) {
                let length = MIN_MATCH + text.ahead(simd, at + 1 + MIN_MATCH, recent);
                if 4 * length as isize >= best.worth {
                    (best, found) = (Match { length, offset: recent, worth: 4 * length as isize }, at + 1);
                }
            }
            if best.length < MIN_MATCH {
                at += 1 + ((at - out.anchor()) >> SKIP_LOG);
                continue;
            }
            while at < found + patience && at + 1 < limit {
                at += 1;
                let mut next = rows.search(at);
                if text.repeats(at, recent) {
                    let length = MIN_MATCH + text.ahead(simd, at + MIN_MATCH, recent);
                    if 4 * length as isize >= next.worth {
                        next = Match { length, offset: recent, worth: 4 * length as isize };
                    }
                }
                if next.length >= MIN_MATCH && next.worth > best.worth + 3 * (at - found) as isize {
                    (best, found) = (next, at);
                }
            }
            older = if best.offset == recent { older } else { recent };
            recent = best.offset;
            let (start, mut end) = (found - text.behind(found, recent, out.anchor()), found + best.length);
            out.push(start, recent, end - start);
            while end < limit && text.repeats(end, older) {
                (recent, older) = (older, recent);
                let length = MIN_MATCH + text.ahead(simd, end + MIN_MATCH, recent);
                out.push(end, recent, length);
                end += length;
            }
            rows.enter_all(at + 1, end.min(limit));
            at = end;
        }
    }
    search.recent = [recent, older];
    out.finish()
}
