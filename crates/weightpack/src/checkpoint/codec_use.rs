//! Accounting for the bytes of a file, or of a tensor, by codec.

use std::collections::BTreeMap;
use std::ops::Range;

use super::base;
use crate::formats::View;
use crate::formats::store::Store;

/// How much one codec holds.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CodecUse {
    /// `rans`, `filtered`, `difference`, `zstd`, `lz4`, `stored` or `duplicate`; or `plain` outside an archive.
    pub codec: &'static str,
    /// The bytes that it stands for.
    pub bytes: u64,
    /// The bytes that it takes in the file.
    pub stored_bytes: u64,
}

pub(crate) fn codec_uses(store: &Store<'_>, range: &Range<u64>) -> Vec<CodecUse> {
    if let Some(uses) = crate::formats::hct::codec_uses(store, range) {
        return uses;
    }
    let range = View::at(store, range.start).map_or(range, |view| &view.stored);
    if let Some(frames) = store.frames {
        return vec![frames.codec_use(store, range.end - range.start)];
    }
    let Some(index) = &store.index else {
        let bytes = range.end - range.start;
        return vec![CodecUse { codec: "plain", bytes, stored_bytes: bytes }];
    };
    let mut uses = BTreeMap::new();
    for entry in index.covering(range) {
        let codec = match entry.codec {
            _ if entry.is_duplicate => "duplicate",
            _ if base::needs(store, entry.start..entry.end()).next().is_some() => "difference",
            codec => codec.name(),
        };
        let bytes = entry.end().min(range.end) - entry.start.max(range.start);
        let sum = uses.entry(codec).or_insert(CodecUse { codec, bytes: 0, stored_bytes: 0 });
        sum.bytes += bytes;
        sum.stored_bytes += entry.footprint() * bytes / u64::from(entry.len);
    }
    uses.into_values().collect()
}
