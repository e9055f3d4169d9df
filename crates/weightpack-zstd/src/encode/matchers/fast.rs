//! The fast strategy: one candidate for a position, and two positions at a step.
#![allow(unsafe_code)]

use super::Search;
use super::table::Table;
use super::text::Text;
use crate::cpu::Simd;
use crate::encode::parse::{MIN_MATCH, Parse};

/// The step grows by one for every `1 << SKIP_LOG` bytes without a match.
const SKIP_LOG: u32 = 7;

pub(super) fn prime(table: &mut Table, history: &[u8], start: usize, stride: usize) {
    let mut slots = table.slots::<1>();
    for (i, word) in history[start..].windows(8).enumerate().step_by(stride) {
        slots.swap(crate::bits::little_endian(word), start + i);
    }
}

#[inline(always)]
pub(super) fn find(
    simd: impl Simd,
    table: &mut Table,
    step: usize,
    search: &mut Search,
    parse: &mut Parse,
) -> usize {
    let (text, reach) = (Text(search.data), search.reach);
    let [mut recent, mut older] = search.recent;
    let mut slots = table.slots::<1>();
    let mut out = parse.record(search.data, search.start);
    let limit = search.data.len().saturating_sub(10);
    let mut at = search.start.max(1);

    // SAFETY: positions are read only while under `limit`, which leaves 10 bytes. The recent offsets
    // start no larger than `at`, and every new one is checked against its position. A match is recorded
    // only with the `MIN_MATCH` bytes that were compared, and never starts before the anchor.
    unsafe {
        'block: loop {
            let (found, offset) = loop {
                if at >= limit {
                    break 'block;
                }
                let first = slots.swap(text.word(at), at);
                let second = slots.swap(text.word(at + 1), at + 1);
                if text.repeats(at + 2, recent) {
                    break (at + 2, recent);
                }
                if first <= reach && first.wrapping_sub(1) < at && text.repeats(at, first) {
                    older = recent;
                    break (at, first);
                }
                if second <= reach && second.wrapping_sub(1) <= at && text.repeats(at + 1, second) {
                    older = recent;
                    break (at + 1, second);
                }
                at += step + ((at - out.anchor()) >> SKIP_LOG);
            };
            recent = offset;
            let end = found + MIN_MATCH + text.ahead(simd, found + MIN_MATCH, offset);
            let start = found - text.behind(found, offset, out.anchor());
            out.push(start, offset, end - start);
            if end >= limit {
                break;
            }
            slots.swap(text.word(at + 2), at + 2);
            slots.swap(text.word(end - 2), end - 2);
            at = end;
            while at < limit && text.repeats(at, older) {
                (recent, older) = (older, recent);
                let length = MIN_MATCH + text.ahead(simd, at + MIN_MATCH, recent);
                slots.swap(text.word(at), at);
                out.push(at, recent, length);
                at += length;
            }
        }
    }
    search.recent = [recent, older];
    out.finish()
}
