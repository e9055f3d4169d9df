//! What a wrapped stream must look like, told from its first bytes, for a GPU that unwraps and checks it alone.

use super::container::Container;
use super::envelope::{Head, RECORD_LEN};
use super::v3_header::{Counts, DETAIL_FIELDS, Header};
use super::{Layout, ReadOptions, wrapper};

/// A V3-A stream as writers make it: whole, with its fragments in order and each as full as the counts allow.
#[derive(Clone, Debug)]
pub struct Outline {
    /// The tensor's shape.
    pub shape: Vec<usize>,
    /// The matrix's rows.
    pub rows: usize,
    /// The matrix's columns.
    pub cols: usize,
    /// The number of values.
    pub kept: usize,
    /// The values in the first fragment.
    pub first: usize,
    /// The values in each later one but the last, which has the rest and at least one.
    pub later: usize,
    /// The number of fragments.
    pub fragments: usize,
    /// The length of the shortest payload.
    pub shortest: usize,
    /// The length of the stream.
    pub len: usize,
}

/// The outline of a stream in a Zstandard frame, if its first bytes allow one. [`parse`](super::parse) accepts any
/// stream that fits its outline, has the right checksums, as many marks as values, and only finite values.
pub fn outline(bytes: &[u8], options: &ReadOptions) -> Option<Outline> {
    if Container::of(bytes) != Container::Zstd || options.fragments.is_some() {
        return None;
    }
    let start = wrapper::head(bytes).ok()?;
    let head = Head::parse(&start).ok()?;
    let header = Header::parse(&head, options).ok().filter(|header| header.layout == Layout::V3A)?;
    let (Counts { kept, first, later }, others) = (header.counts, head.fragments.checked_sub(1)?);
    let shortest = match others {
        0 => (first == kept).then_some(head.first.len)?,
        _ => {
            let last =
                (kept - first).checked_sub((others - 1) * later).filter(|last| (1..=later).contains(last))?;
            head.first.len.min(DETAIL_FIELDS + 2 * last)
        }
    };
    let len = 2 + RECORD_LEN + head.first.len + others * (RECORD_LEN + DETAIL_FIELDS) + 2 * (kept - first);
    let Header { shape, rows, cols, .. } = header;
    Some(Outline { shape, rows, cols, kept, first, later, fragments: head.fragments, shortest, len })
}
