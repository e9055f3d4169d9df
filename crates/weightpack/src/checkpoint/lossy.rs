//! The mark in the metadata of rounded weights, which follows them through every file that is made from them.

use crate::error::InFile;
use crate::formats::LOSSY_KEY;
use crate::formats::safetensors::{Header, HeaderEntry, write_header};
use crate::formats::store::Store;
use crate::{Loss, Result, Tensor};

/// The mark for weights that have had this loss, after any that an earlier mark tells of.
fn mark(earlier: Option<&str>, loss: Loss) -> String {
    match earlier {
        Some(earlier) => format!("{earlier}; then {loss}"),
        None => loss.to_string(),
    }
}

/// The mark for a checkpoint, given one tensor of each of its files.
pub(super) fn mark_of_files<'a>(files: impl Iterator<Item = &'a Tensor>) -> Option<String> {
    let mut marks = Vec::new();
    let mut loss = None;
    for tensor in files {
        marks.extend(tensor.lossy_mark.as_deref());
        loss = Loss::join(loss, tensor.store.loss());
    }
    let earlier = match marks[..] {
        [] => None,
        [first, ..] if marks.iter().all(|&mark| mark == first) => Some(first.to_owned()),
        [first, ..] => Some(format!("{first}, in the first of {} lossy files", marks.len())),
    };
    match loss {
        Some(loss) => Some(mark(earlier.as_deref(), loss)),
        None => earlier,
    }
}

/// The header that a lossy archive is restored with.
pub(crate) struct MarkedHeader {
    pub(crate) bytes: Vec<u8>,
    /// The length of the source's own header, which it replaces.
    pub(crate) replaced_len: u64,
}

impl MarkedHeader {
    /// `None` unless the store is a lossy archive. Only safetensors files are ever rounded.
    pub(crate) fn of(store: &Store<'_>) -> Result<Option<Self>> {
        let Some(loss) = store.loss() else { return Ok(None) };
        let header = Header::read(store)?;
        let mut metadata = header.metadata.unwrap_or_default();
        let earlier = metadata.remove(LOSSY_KEY);
        metadata.insert(LOSSY_KEY.into(), mark(earlier.as_deref(), loss));
        let tensors = header.tensors.iter().map(HeaderEntry::from);
        let bytes = write_header(tensors, Some(&metadata), 0).in_file(&store.name)?;
        Ok(Some(Self { bytes, replaced_len: header.len }))
    }
}
