//! Going through whole models in little memory: tensors are cut into pieces, which are loaded a group at a time.

use std::ops::Range;

use crate::Tensor;
use crate::formats::Storage;

/// A piece has at most this many values, which fill whole bytes in any type.
const PIECE_VALUES: u64 = 2 << 20;
/// A group ends with the piece that takes it to this many bytes.
const GROUP_LEN: usize = 32 << 20;

/// Cuts tensors of one shape into the same ranges of values. One that can only be decoded whole makes it one range.
pub(super) fn cut(tensors: &[&Tensor]) -> impl Iterator<Item = Range<u64>> + use<> {
    let count: u64 = tensors[0].shape().iter().product();
    let is_whole = |tensor: &&Tensor| matches!(tensor.entry.storage, Storage::View(_) | Storage::Hct(_));
    let step = if tensors.iter().any(is_whole) { count.max(1) } else { PIECE_VALUES };
    (0..count).step_by(step as usize).map(move |start| start..count.min(start + step))
}

/// Gathers pieces, of which `len` gives the bytes, into groups.
pub(super) fn groups<T>(
    mut pieces: impl Iterator<Item = T>,
    len: impl Fn(&T) -> usize,
) -> impl Iterator<Item = Vec<T>> {
    std::iter::from_fn(move || {
        let mut group = Vec::new();
        let mut group_len = 0;
        while group_len < GROUP_LEN
            && let Some(piece) = pieces.next()
        {
            group_len += len(&piece);
            group.push(piece);
        }
        (!group.is_empty()).then_some(group)
    })
}
