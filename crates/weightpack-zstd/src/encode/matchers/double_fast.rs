//! The double-fast strategy: a candidate from a table of eight-byte strings, else one from a table of
//! short ones.
#![allow(unsafe_code)]

use super::Search;
use super::table::Table;
use super::text::Text;
use crate::cpu::Simd;
use crate::encode::parse::{MIN_MATCH, Parse};

/// The step grows by one for every `1 << SKIP_LOG` bytes without a match.
const SKIP_LOG: u32 = 8;

#[inline(always)]
pub(super) fn find(
    simd: impl Simd,
    tables: &mut [Table; 2],
    search: &mut Search,
    parse: &mut Parse,
) -> usize {
    let (text, reach) = (Text(search.data), search.reach);
    let [mut recent, mut older] = search.recent;
    let [short, long] = tables;
    let (mut short, mut long) = (short.slots::<1>(), long.slots::<1>());
    let mut out = parse.record(search.data, search.start);
    let limit = search.data.len().saturating_sub(10);
    let mut at = search.start.max(1);

    // SAFETY: positions are read only while under `limit`, which leaves 10 bytes. The recent offsets
    // start no larger than `at`, and every new one is checked against its position. A match is recorded
    // only with the `MIN_MATCH` bytes that were compared, and never starts before the anchor.
    unsafe {
        let usable = |at: usize, offset: usize| {
            offset <= reach && offset.wrapping_sub(1) < at && text.repeats(at, offset)
        };
        let end_of = |at: usize, offset: usize| at + MIN_MATCH + text.ahead(simd, at + MIN_MATCH, offset);
        'block: loop {
            let (found, offset, end) = loop {
                if at >= limit {
                    break 'block;
                }
                let word = text.word(at);
                let (far, near) = (long.swap(word, at), short.swap(word, at));
                if text.repeats(at + 1, recent) {
                    break (at + 1, recent, end_of(at + 1, recent));
                }
                if usable(at, far) {
                    older = recent;
                    long.swap(text.word(at + 1), at + 1);
                    break (at, far, end_of(at, far));
                }
                if usable(at, near) {
                    older = recent;
                    let end = end_of(at, near);
                    let next = long.swap(text.word(at + 1), at + 1);
                    if usable(at + 1, next) {
                        let next_end = end_of(at + 1, next);
                        if next_end > end + 1 {
                            break (at + 1, next, next_end);
                        }
                    }
                    break (at, near, end);
                }
                at += 1 + ((at - out.anchor()) >> SKIP_LOG);
            };
            recent = offset;
            let start = found - text.behind(found, offset, out.anchor());
            out.push(start, offset, end - start);
            if end >= limit {
                break;
            }
            long.swap(text.word(at + 2), at + 2);
            short.swap(text.word(at + 2), at + 2);
            long.swap(text.word(end - 2), end - 2);
            short.swap(text.word(end - 1), end - 1);
            at = end;
            while at < limit && text.repeats(at, older) {
                (recent, older) = (older, recent);
                let end = end_of(at, recent);
                long.swap(text.word(at), at);
                short.swap(text.word(at), at);
                out.push(at, recent, end - at);
                at = end;
            }
        }
    }
    search.recent = [recent, older];
    out.finish()
}
