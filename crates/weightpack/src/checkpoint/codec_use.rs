//! Accounting for the bytes of a file, or of a tensor, by codec.

use std::collections::BTreeMap;
use std::ops::Range;

use super::base::base_refs;
use crate::archive::ChunkCodec;
use crate::formats::Storage;
use crate::formats::store::Store;

/// How much one codec holds.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CodecUse {
    /// `rans`, `filtered`, `difference`, `sparse`, `zstd`, `lz4`, `stored` or `duplicate`; or `plain` outside an archive.
    pub codec: &'static str,
    /// The bytes that it stands for.
    pub bytes: u64,
    /// The bytes that it takes in the file.
    pub stored_bytes: u64,
}

/// How a range of a storage's bytes is stored.
pub(crate) fn codec_uses(store: &Store<'_>, storage: &Storage, range: &Range<u64>) -> Vec<CodecUse> {
    let bytes = range.end - range.start;
    // A stream has no index, so it is taken to be compressed evenly.
    let share_of_stream = |codec, stored_len: u64, decoded_len: u64| {
        let stored_bytes = u128::from(stored_len) * u128::from(bytes) / u128::from(decoded_len.max(1));
        vec![CodecUse { codec, bytes, stored_bytes: stored_bytes as u64 }]
    };
    match storage {
        Storage::Content | Storage::Blocks(_) | Storage::Unloadable(_) => content_uses(store, range),
        Storage::View(view) => content_uses(store, &view.stored),
        Storage::Hct(tensor) => {
            share_of_stream("hct", tensor.stored.end - tensor.stored.start, tensor.len as u64)
        }
        Storage::Frames(frames) => {
            let codec = if frames.is_lz4() { "lz4" } else { "zstd" };
            share_of_stream(codec, store.file_len, frames.content_len.unwrap_or(0))
        }
    }
}

fn content_uses(store: &Store<'_>, range: &Range<u64>) -> Vec<CodecUse> {
    let Some(index) = &store.index else {
        let bytes = range.end - range.start;
        return vec![CodecUse { codec: "plain", bytes, stored_bytes: bytes }];
    };
    let mut uses = BTreeMap::new();
    for entry in index.covering(range) {
        let codec = match entry.codec {
            _ if entry.is_duplicate => "duplicate",
            ChunkCodec::Filtered if base_refs(store, entry.start..entry.end()).next().is_some() => {
                "difference"
            }
            codec => codec.name(),
        };
        let bytes = entry.end().min(range.end) - entry.start.max(range.start);
        let sum = uses.entry(codec).or_insert(CodecUse { codec, bytes: 0, stored_bytes: 0 });
        sum.bytes += bytes;
        sum.stored_bytes += entry.footprint() * bytes / u64::from(entry.len);
    }
    uses.into_values().collect()
}
