//! Cutting a source into chunks along its tensors.

use std::ops::Range;

use crate::archive::MAX_CHUNK_LEN;
use crate::formats::Region;

/// A tensor under this size shares a chunk with its neighbours.
const SMALL: u64 = 32 << 10;
/// One under this size cannot be entropy-coded alone, so it shares even with other widths.
const TINY: u64 = 4 << 10;
const USUAL_LEN: u64 = 256 << 10;

/// The bytes of one chunk, and what is known of them.
#[derive(Clone, Debug)]
pub(super) struct Cut {
    pub(super) range: Range<u64>,
    /// The width of its values.
    pub(super) width: Option<usize>,
    /// The number of the region that it lies in, unless that is small.
    pub(super) region: Option<usize>,
}

impl Cut {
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
        let (mut parts, mut start, mut last) = (Vec::<Self>::new(), self.range.start, None);
        for run in kinds.chunk_by(|a, b| a == b) {
            let (end, kind) = (
                self.range.end.min(start + (run.len() * UNIT) as u64),
                run[0] && run.len() * UNIT >= SMALL as usize,
            );
            match parts.last_mut().filter(|_| last == Some(kind)) {
                Some(part) => part.range.end = end,
                None => parts.push(Self { range: start..end, ..*self }),
            }
            (start, last) = (end, Some(kind));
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
pub(super) fn cuts(regions: &[Region], len: u64) -> impl Iterator<Item = Cut> {
    // What comes before the first region is a header, and is read alone.
    let gap = |range| Cut { range, width: None, region: None };
    let mut runs = vec![gap(0..regions.first().map_or(len, |first| first.range.start))];
    let mut last_is_shared = false;
    let pieces = regions.iter().enumerate().flat_map(|(number, region)| {
        let (range, width) = (region.range.clone(), Some(region.dtype.value_width()));
        let after = gap(range.end..regions.get(number + 1).map_or(len, |next| next.range.start));
        [Cut { region: (range.end - range.start >= SMALL).then_some(number), range, width }, after]
    });
    for next in pieces.filter(|piece| piece.len() > 0) {
        let last = runs.last_mut().expect("the header is a run");
        let suits = last.width == next.width || last.len().min(next.len()) < TINY;
        let is_small = next.len() < SMALL;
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

/// Gathers the cuts of each region into the longest groups that can be one chunk, where `joins` wants that.
pub(super) fn groups(
    cuts: impl Iterator<Item = Cut>,
    joins: impl Fn(usize) -> bool,
) -> impl Iterator<Item = Vec<Cut>> {
    let mut cuts = cuts.peekable();
    std::iter::from_fn(move || {
        let first = cuts.next()?;
        let (region, limit) =
            (first.region.filter(|&number| joins(number)), first.range.start + u64::from(MAX_CHUNK_LEN));
        let rest = std::iter::from_fn(|| {
            cuts.next_if(|next| region.is_some() && next.region == region && next.range.end <= limit)
        });
        Some(std::iter::once(first).chain(rest).collect())
    })
}

pub(super) fn span(cuts: &[Cut]) -> Range<u64> {
    cuts[0].range.start..cuts[cuts.len() - 1].range.end
}
