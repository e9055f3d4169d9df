//! Estimating how large a file's archive would be, by packing a sample of its values.

use std::io::Cursor;

use crate::formats::safetensors::{HeaderEntry, write_header};
use crate::formats::store::Store;
use crate::formats::{self, Region};
use crate::pack::pack_store;
use crate::{Options, Result};

/// How many pieces are taken, evenly spread over the file.
const PIECES: u64 = 48;
const PIECE_LEN: u64 = 128 << 10;

pub(super) fn packed_len(file: &Store<'_>, options: &Options) -> Result<u64> {
    if file.len() <= PIECES * PIECE_LEN {
        return archive_len(file, options);
    }
    let regions = match formats::regions(file) {
        Err(error) if error.is_about_content() => Vec::new(),
        layout => layout?.regions,
    };
    // Each piece stands for the stretch of the file around it. One outside the tensors is taken to save nothing.
    let stretch = file.len() / PIECES;
    let mut total = file.len() % PIECES;
    for position in (0..PIECES).map(|piece| piece * stretch + stretch / 2) {
        let next = regions.get(regions.partition_point(|region| region.range.end <= position));
        total += match next.filter(|region| region.range.contains(&position)) {
            Some(region) => (stretch as f64 * packed_share(file, region, position, options)?) as u64,
            None => stretch,
        };
    }
    Ok(total)
}

/// Packs the piece of a tensor that holds this byte, as a file of its own.
fn packed_share(file: &Store<'_>, region: &Region, position: u64, options: &Options) -> Result<f64> {
    let start = position - (position - region.range.start) % PIECE_LEN;
    let end = region.range.end.min(start + PIECE_LEN);
    let shape = [(end - start) * 8 / u64::from(region.dtype.bits())];
    let entry = HeaderEntry { name: "", dtype: region.dtype.name(), shape: &shape, len: end - start };
    let sample = [write_header([entry], None, 0)?, file.read(start..end)?].concat();
    let packed_len = archive_len(&Store::plain(&file.name.with_extension("safetensors"), &sample)?, options)?;
    Ok((packed_len as f64 / sample.len() as f64).min(1.0))
}

fn archive_len(file: &Store<'_>, options: &Options) -> Result<u64> {
    options.progress.expect(file.len());
    Ok(pack_store(file, None, Cursor::new(Vec::new()), &file.name, options)?.stored_bytes)
}
