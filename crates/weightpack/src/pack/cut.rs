//! Cutting a source into chunks along its tensors.

use std::ops::Range;

use crate::safetensors::Header;

/// A tensor under this size shares a chunk with its neighbours.
const SMALL: u64 = 32 << 10;
/// One under this size cannot be entropy-coded alone, so it shares even with other widths.
const TINY: u64 = 4 << 10;
const USUAL_LEN: u64 = 256 << 10;

/// The bytes of one chunk, and the width of its values if that is known.
#[derive(Clone, Debug)]
pub(super) struct Cut {
    pub(super) range: Range<u64>,
    pub(super) width: Option<usize>,
}

impl Cut {
    pub(super) fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// Cuts from the start, so that equal tensors give equal chunks. A short end stays with the last chunk.
    fn divide(self) -> impl Iterator<Item = Self> {
        let step = if matches!(self.width, Some(1 | 2)) { USUAL_LEN } else { 2 * USUAL_LEN };
        let count = ((self.len() + step * 3 / 4) / step).max(self.len().min(1));
        (0..count).map(move |index| {
            let start = self.range.start + index * step;
            Self {
                range: start..if index + 1 == count { self.range.end } else { start + step },
                width: self.width,
            }
        })
    }
}

/// The chunks of a source of this length. Without a header, it is taken as plain bytes.
pub(super) fn cuts(header: Option<Header>, len: u64) -> impl Iterator<Item = Cut> {
    let mut runs = vec![Cut { range: 0..header.as_ref().map_or(len, |header| header.len), width: None }];
    let mut last_is_shared = false;
    for tensor in header.iter().flat_map(|header| &header.tensors).filter(|tensor| !tensor.range.is_empty()) {
        let next = Cut { range: tensor.range.clone(), width: Some(tensor.dtype.value_width()) };
        let last = runs.last_mut().expect("the header is a run");
        let suits = last.width == next.width || last.len().min(next.len()) < TINY;
        let is_small = next.len() < SMALL;
        if last_is_shared && is_small && suits && last.len() + next.len() <= USUAL_LEN {
            *last = Cut {
                range: last.range.start..next.range.end,
                width: last.width.filter(|_| last.width == next.width),
            };
        } else {
            runs.push(next);
        }
        last_is_shared = is_small;
    }
    runs.into_iter().flat_map(Cut::divide)
}
