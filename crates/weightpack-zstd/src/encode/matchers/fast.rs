//! The fast strategy: one candidate for a position, and two positions at a step.
#![allow(unsafe_code)]

use super::Search;
use super::table::Table;
use super::text::Text;
use crate::cpu::Simd;
use crate::encode::parse::{MIN_MATCH, Parse};
use crate::hint::{opaque, unlikely};

/// The step grows by one for every this many bytes without a match.
const SKIP_EVERY: usize = 128;

pub(super) fn prime(table: &mut Table, history: &[u8], start: usize, stride: usize) {
    let mut slots = table.slots::<1, false>();
    for (i, word) in history[start..].windows(8).enumerate().step_by(stride) {
        slots.enter(crate::bits::little_endian(word), start + i);
    }
}

#[inline(always)]
pub(super) fn find<const TRACK: bool>(
    simd: impl Simd,
    table: &mut Table,
    step: usize,
    search: &mut Search,
    parse: &mut Parse,
) -> usize {
    let (text, reach) = (Text(search.data), search.reach);
    let [mut recent, mut older] = search.recent;
    let mut slots = table.slots::<1, TRACK>();
    let mut out = parse.record(search.data, search.start);
    let limit = search.data.len().saturating_sub(8);
    let mut at = search.start.max(1);

    // SAFETY: words are read only at positions up to `limit`, which leaves 8 bytes. The recent offsets
    // start no larger than `at`, and every new one is checked against its position. A match is recorded
    // only with the `MIN_MATCH` bytes that were compared, and never starts before the anchor.
    unsafe {
        'block: while at < limit {
            let (mut stride, mut stop) = (step, limit.min(at + SKIP_EVERY));
            let (found, end) = loop {
                let first = slots.swap(text.word(at), at);
                let second = slots.swap(text.word(at + 1), at + 1);
                if text.repeats(at + 2, recent) {
                    break (at + 2, text.end(simd, at + 2 + MIN_MATCH, recent));
                }
                if first <= reach
                    && let Some(end) = text.confirm(simd, at, first)
                {
                    (older, recent) = (recent, first);
                    break (at, end);
                }
                if second <= reach
                    && let Some(end) = text.confirm(simd, at + 1, second)
                {
                    (older, recent) = (recent, second);
                    if end < limit {
                        slots.enter(text.word(at + 3), at + 3);
                    }
                    break (at + 1, end);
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
            let (found, end) = (opaque(found), opaque(end));
            let start = found - text.behind(found, recent, out.anchor());
            out.push(start, recent, end - start);
            if end >= limit {
                break;
            }
            slots.enter(text.word(at + 2), at + 2);
            slots.enter(text.word(end - 2), end - 2);
            at = end;
            while at < limit && text.repeats(at, older) {
                (recent, older) = (older, recent);
                let length = text.end(simd, at + MIN_MATCH, recent) - at;
                slots.enter(text.word(at), at);
                out.push(at, recent, length);
                at += length;
            }
        }
    }
    search.recent = [recent, older];
    out.finish()
}
