//! The double-fast strategy: a candidate from a table of eight-byte strings, else one from a table of
//! short ones.
#![allow(unsafe_code)]

use super::Search;
use super::table::Table;
use super::text::Text;
use crate::cpu::Simd;
use crate::encode::parse::{MIN_MATCH, Parse};
use crate::hint::{opaque, unlikely};

/// The step grows by one for every this many bytes without a match.
const SKIP_EVERY: usize = 256;

#[inline(always)]
pub(super) fn find<const TRACK: bool>(
    simd: impl Simd,
    tables: &mut [Table; 2],
    search: &mut Search,
    parse: &mut Parse,
) -> usize {
    let (text, reach) = (Text(search.data), search.reach);
    let [mut recent, mut older] = search.recent;
    let [short, long] = tables;
    let (mut short, mut long) = (short.slots::<1, TRACK>(), long.slots::<1, TRACK>());
    let mut out = parse.record(search.data, search.start);
    let limit = search.data.len().saturating_sub(8);
    let mut at = search.start.max(1);

    // SAFETY: words are read only at positions up to `limit`, which leaves 8 bytes. The recent offsets
    // start no larger than `at`, and every new one is checked against its position. A match is recorded
    // only with the `MIN_MATCH` bytes that were compared, and never starts before the anchor.
    unsafe {
        'block: while at < limit {
            let (mut stride, mut stop) = (1, limit.min(at + SKIP_EVERY));
            let (found, end) = loop {
                let word = text.word(at);
                let (far, near) = (long.swap(word, at), short.swap(word, at));
                if text.repeats(at + 1, recent) {
                    break (at + 1, text.end(simd, at + 1 + MIN_MATCH, recent));
                }
                if far <= reach
                    && let Some(end) = text.confirm(simd, at, far)
                {
                    (older, recent) = (recent, far);
                    long.enter(text.word(at + 1), at + 1);
                    break (at, end);
                }
                if near <= reach
                    && let Some(end) = text.confirm(simd, at, near)
                {
                    (older, recent) = (recent, near);
                    let next = long.swap(text.word(at + 1), at + 1);
                    if next <= reach
                        && let Some(next_end) = text.confirm(simd, at + 1, next)
                        && next_end > end + 1
                    {
                        recent = next;
                        break (at + 1, next_end);
                    }
                    break (at, end);
                }
                at = opaque(at + stride);
                if at >= stop {
                    unlikely();
                    if at >= limit {
                        break 'block;
                    }
                    (stride, stop) = (stride + 1, limit.min(stop + SKIP_EVERY));
                }
            };
            let offset = recent;
            let (found, end) = (opaque(found), opaque(end));
            let start = found - text.behind(found, offset, out.anchor());
            out.push(start, offset, end - start);
            if end >= limit {
                break;
            }
            long.enter(text.word(at + 2), at + 2);
            short.enter(text.word(at + 2), at + 2);
            long.enter(text.word(end - 2), end - 2);
            short.enter(text.word(end - 1), end - 1);
            at = end;
            while at < limit && text.repeats(at, older) {
                (recent, older) = (older, recent);
                let end = text.end(simd, at + MIN_MATCH, recent);
                long.enter(text.word(at), at);
                short.enter(text.word(at), at);
                out.push(at, recent, end - at);
                at = end;
            }
        }
    }
    search.recent = [recent, older];
    out.finish()
}
