//! Cutting a source into chunks along its tensors.

use std::ops::Range;

use crate::archive::MAX_CHUNK_LEN;
use crate::formats::Region;

/// A tensor under this size shares a chunk with its neighbours.
pub(super) const SMALL: u64 = 32 << 10;
/// One under this size cannot be entropy-coded alone, so it shares even with other widths.
const TINY: u64 = 4 << 10;
/// One under this size costs less as it is than its link to a base would.
pub(super) const MIN_DIFFERENCED: u64 = 64;
const USUAL_LEN: u64 = 256 << 10;

/// The bytes of one chunk, and what is known of them.
#[derive(Clone, Debug)]
pub(super) struct ChunkSpan {
    pub(super) range: Range<u64>,
    /// The width of its values.
    pub(super) width: Option<usize>,
    /// The number of the region that it lies in, unless that is small and has no base.
    pub(super) region: Option<usize>,
}

impl ChunkSpan {
    pub(super) fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// Sets apart the long runs of f32 values in which the low byte is zero. Rows that training never touched are
    /// often such, since they came from 16-bit floats.
    pub(super) fn by_precision(&self, data: &[u8]) -> Vec<Self> {
        const UNIT: usize = 4 * weightpack_rans::layout::GROUP;
        let is_short = |unit: &[u8]| {
            unit.as_chunks().0.iter().fold(0, |ever, &value| ever | u32::from_le_bytes(value)) as u8 == 0
        };
        let kinds: Vec<_> = data.chunks(UNIT).map(is_short).collect();
        let mut parts = Vec::<Self>::new();
        let mut start = self.range.start;
        let mut last_is_short = None;
        for run in kinds.chunk_by(|a, b| a == b) {
            let end = self.range.end.min(start + (run.len() * UNIT) as u64);
            let is_short = run[0] && run.len() * UNIT >= SMALL as usize;
            match parts.last_mut() {
                Some(part) if last_is_short == Some(is_short) => part.range.end = end,
                _ => parts.push(Self { range: start..end, ..*self }),
            }
            start = end;
            last_is_short = Some(is_short);
        }
        parts
    }

    /// Cuts from the start, so that equal tensors give equal chunks. A short end stays with the last chunk.
    fn divide(self, unit: u64) -> impl Iterator<Item = Self> {
        let step = if matches!(self.width, Some(1 | 2)) && unit == 1 { USUAL_LEN } else { 2 * USUAL_LEN };
        let step = step / unit * unit;
        let count = ((self.len() + step * 3 / 4) / step).max(self.len().min(1));
        (0..count).map(move |index| {
            let start = self.range.start + index * step;
            Self { range: start..if index + 1 == count { self.range.end } else { start + step }, ..self }
        })
    }
}

/// The chunks of a source of this length. What lies outside the regions is taken as plain bytes.
pub(super) fn chunk_spans(
    regions: &[Region],
    len: u64,
    has_base: impl Fn(usize) -> bool,
) -> impl Iterator<Item = ChunkSpan> {
    // What comes before the first region is a header, and is read alone.
    let gap = |range| ChunkSpan { range, width: None, region: None };
    let mut runs = vec![gap(0..regions.first().map_or(len, |first| first.range.start))];
    let mut last_is_shared = false;
    let pieces = regions.iter().enumerate().flat_map(|(number, region)| {
        let range = region.range.clone();
        let width = Some(region.dtype.value_width());
        let after = gap(range.end..regions.get(number + 1).map_or(len, |next| next.range.start));
        let is_apart = range.end - range.start >= SMALL || has_base(number);
        [ChunkSpan { region: is_apart.then_some(number), range, width }, after]
    });
    for next in pieces.filter(|piece| piece.len() > 0) {
        let last = runs.last_mut().expect("the header is a run");
        let suits = last.width == next.width || last.len().min(next.len()) < TINY;
        let is_small = next.len() < SMALL && next.region.is_none();
        if last_is_shared && is_small && suits && last.len() + next.len() <= USUAL_LEN {
            last.range.end = next.range.end;
            last.width = last.width.filter(|_| last.width == next.width);
        } else {
            runs.push(next);
        }
        last_is_shared = is_small;
    }
    runs.into_iter().flat_map(|run| {
        let record = run.region.and_then(|number| regions[number].record.as_ref());
        run.divide(record.map_or(1, |record| record.len as u64))
    })
}

/// Gathers the spans of each region into the longest groups that can be one chunk, where `joins` wants that.
pub(super) fn groups(
    spans: impl Iterator<Item = ChunkSpan>,
    joins: impl Fn(usize) -> bool,
) -> impl Iterator<Item = Vec<ChunkSpan>> {
    let mut spans = spans.peekable();
    std::iter::from_fn(move || {
        let first = spans.next()?;
        let region = first.region.filter(|&number| joins(number));
        let limit = first.range.start + u64::from(MAX_CHUNK_LEN);
        let rest = std::iter::from_fn(|| {
            spans.next_if(|next| region.is_some() && next.region == region && next.range.end <= limit)
        });
        Some(std::iter::once(first).chain(rest).collect())
    })
}

/// Gathers groups into runs of at least `len` bytes, but for the last. A thread encodes a run at a time.
pub(super) fn runs(
    mut groups: impl Iterator<Item = Vec<ChunkSpan>>,
    len: usize,
) -> impl Iterator<Item = Vec<Vec<ChunkSpan>>> {
    std::iter::from_fn(move || {
        let mut run = vec![groups.next()?];
        let start = run[0][0].range.start;
        while covered_by(&run[run.len() - 1]).end - start < len as u64
            && let Some(group) = groups.next()
        {
            run.push(group);
        }
        Some(run)
    })
}

/// The bytes from the first span to the last.
pub(super) fn covered_by(spans: &[ChunkSpan]) -> Range<u64> {
    spans[0].range.start..spans[spans.len() - 1].range.end
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Dtype;

    const HEADER: u64 = 100;

    /// Regions of these types and lengths, which follow a header.
    fn regions(tensors: &[(Dtype, u64)]) -> Vec<Region> {
        let mut start = HEADER;
        let region = |&(dtype, len): &(Dtype, u64)| {
            start += len;
            let shape = vec![len / dtype.value_width() as u64];
            Region { range: start - len..start, name: String::new(), dtype, shape, record: None }
        };
        tensors.iter().map(region).collect()
    }

    fn spans_of(tensors: &[(Dtype, u64)]) -> Vec<ChunkSpan> {
        let regions = regions(tensors);
        chunk_spans(&regions, regions[regions.len() - 1].range.end, |_| false).collect()
    }

    fn lens(spans: &[ChunkSpan]) -> Vec<u64> {
        spans.iter().map(ChunkSpan::len).collect()
    }

    #[test]
    fn a_tensor_is_cut_from_its_start_and_a_short_end_joins_the_last_chunk() {
        let spans = spans_of(&[(Dtype::Bf16, 2 * USUAL_LEN + 1000), (Dtype::F32, 3 * USUAL_LEN)]);
        assert_eq!(lens(&spans), [HEADER, USUAL_LEN, USUAL_LEN + 1000, 2 * USUAL_LEN, USUAL_LEN]);
        assert!(spans.windows(2).all(|pair| pair[0].range.end == pair[1].range.start));
    }

    #[test]
    fn small_tensors_share_a_chunk_unless_their_widths_differ() {
        let spans = spans_of(&[(Dtype::Bf16, 8192), (Dtype::F16, 8192), (Dtype::F32, 8192), (Dtype::U8, 10)]);
        assert_eq!(lens(&spans), [HEADER, 16_384, 8202]);
        assert_eq!(Vec::from_iter(spans.iter().map(|span| span.width)), [None, Some(2), None]);
    }

    #[test]
    fn a_group_stays_within_one_tensor_and_the_longest_chunk() {
        let spans = spans_of(&[
            (Dtype::Bf16, 5 * USUAL_LEN),
            (Dtype::Bf16, 2 * USUAL_LEN),
            (Dtype::Bf16, 2 * USUAL_LEN),
        ]);
        let sizes = groups(spans.into_iter(), |region| region < 2).map(|group| group.len());
        assert_eq!(Vec::from_iter(sizes), [1, 4, 1, 2, 1, 1]);
    }
}
