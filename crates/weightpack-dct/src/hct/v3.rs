//! Reads the payloads of a V3 stream into a [`Spectrum`].

use std::borrow::Cow;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use super::bytes::{self, Reader};
use super::checks::{Checks, Fragment};
use super::envelope::{self, Fragments, Head};
use super::spectrum::Storage;
use super::v3_header::{self, BITMAP_FIELDS, Counts, DETAIL_FIELDS, Header, LIST_FIELDS};
use super::{Content, Layout, ReadOptions, Spectrum, Tensor, bitmap};
use crate::error::{Result, ensure, error, zeroed};

pub(super) fn parse<'a>(stream: Cow<'a, [u8]>, zstd: bool, options: &ReadOptions) -> Result<Tensor<'a>> {
    // A bad checksum is reported before a bad header, which it would explain.
    let header = Head::parse(&stream).and_then(|head| Header::parse(&head, options));
    // Where values end the payloads, one pass over memory serves both their checks.
    let fused = header.as_ref().ok().filter(|header| matches!(header.layout, Layout::V3A | Layout::V2));
    let finite = AtomicBool::new(fused.is_some());
    let verify = |number, payload: &[u8], checksum| {
        let Some(header) = fused else { return bytes::verify(payload, checksum) };
        bytes::verify_and_inspect(payload, checksum, values_start(header, number), |values| {
            if !header.precision.all_finite(values) {
                finite.store(false, Ordering::Relaxed);
            }
        })
    };
    let payloads = envelope::payloads(&stream, options.fragments, verify).map_err(|error| {
        let ours = stream.len() < Head::LEN || v3_header::starts_stream(&stream);
        if ours { error } else { error!(NotHct, "not an HCT file") }
    })?;
    let header = header?;
    let storage = match header.layout {
        Layout::V3B => own_bitmaps(stream, &payloads, header.len())?,
        Layout::V1 => position_list(&stream, &payloads, &header, options)?,
        _ => shared_bitmap(stream, &payloads, &header, options)?,
    };
    let spectrum = if finite.into_inner() {
        Spectrum::of_finite(header.rows, header.cols, header.precision, storage)
    } else {
        Spectrum::new(header.rows, header.cols, header.precision, storage)?
    };
    Ok(Tensor {
        shape: header.shape,
        layout: header.layout,
        zstd,
        fragments: payloads.len(),
        content: Content::Spectrum(spectrum),
    })
}

pub(super) fn parse_unchecked<'a>(
    stream: &'a [u8],
    options: &ReadOptions,
) -> Option<(Tensor<'a>, Checks<'a>)> {
    let header = Header::parse(&Head::parse(stream).ok()?, options).ok()?;
    let found = Fragments::find(stream, options.fragments).ok()?;
    if found.end.is_err() || !matches!(header.layout, Layout::V3A | Layout::V2) {
        return None;
    }
    let (payloads, checksums): (Vec<_>, Vec<_>) = found.fragments.into_iter().collect::<Result<_>>().ok()?;
    let storage = shared_bitmap(stream.into(), &payloads, &header, options).ok()?;
    let fragment = |(number, payload): (usize, &Range<usize>)| {
        let (head, values) = stream[payload.clone()].split_at(values_start(&header, number));
        Fragment { number, checksum: checksums[number], head, values }
    };
    let checks = Checks::new(payloads.iter().enumerate().map(fragment).collect());
    let Header { layout, precision, shape, rows, cols, .. } = header;
    let content = Content::Spectrum(Spectrum::of_finite(rows, cols, precision, storage));
    Some((Tensor { shape, layout, zstd: false, fragments: payloads.len(), content }, checks))
}

/// Where the values start in a payload of V3-A or V2.
fn values_start(header: &Header, number: usize) -> usize {
    if number == 0 { BITMAP_FIELDS + header.len().div_ceil(8) } else { DETAIL_FIELDS }
}

/// Some values of the list of kept coefficients.
struct Run {
    /// The first one's place in the list, in bytes.
    offset: usize,
    /// Where they lie in the stream.
    bytes: Range<usize>,
}

/// V3-A and V2: one bitmap, and one list of values dealt out to the fragments.
fn shared_bitmap<'a>(
    stream: Cow<'a, [u8]>,
    payloads: &[Range<usize>],
    header: &Header,
    options: &ReadOptions,
) -> Result<Storage<'a>> {
    let start = payloads[0].start + BITMAP_FIELDS;
    let bitmap = start..start + header.len().div_ceil(8);
    let kept = header.counts.kept;
    bitmap::check(&stream[bitmap.clone()], header.len(), kept)?;
    let runs = runs(&stream, bitmap.end..payloads[0].end, &payloads[1..], header, options)?;
    if runs.windows(2).all(|pair| pair[0].offset + pair[0].bytes.len() == pair[1].offset) {
        return Ok(Storage {
            bytes: stream,
            bitmap,
            kept,
            runs: runs.into_iter().map(|run| run.bytes).collect(),
        });
    }
    let mut storage = Storage::zeroed(header.len(), kept, header.precision)?;
    let (new_bitmap, values) = storage.parts_mut();
    new_bitmap.copy_from_slice(&stream[bitmap]);
    gather(&stream, &runs, values);
    Ok(storage)
}

/// V1: the values as above, and a position for each, in any order.
fn position_list(
    stream: &[u8],
    payloads: &[Range<usize>],
    header: &Header,
    options: &ReadOptions,
) -> Result<Storage<'static>> {
    let Counts { kept, first, .. } = header.counts;
    let start = payloads[0].start + LIST_FIELDS;
    let mut listed = zeroed::<[u8; 4]>(kept)?;
    let runs = runs(stream, start..start + 4 * first, &payloads[1..], header, options)?;
    gather(stream, &runs, listed.as_flattened_mut());
    let positions = stream[start + 4 * first..payloads[0].end].as_chunks().0;
    let mut pairs: Vec<_> = positions.iter().map(|&at| u32::from_le_bytes(at) as usize).zip(listed).collect();
    pairs.sort_unstable_by_key(|pair| pair.0);

    let len = header.len();
    let mut storage = Storage::zeroed(len, kept, header.precision)?;
    let (bitmap, values) = storage.parts_mut();
    for ((position, value), slot) in pairs.into_iter().zip(values.as_chunks_mut().0) {
        ensure!(position < len, Corrupt, "position {position} is beyond the shape's {len} values");
        let (byte, bit) = (&mut bitmap[position / 8], 1 << (position % 8));
        ensure!(*byte & bit == 0, Corrupt, "position {position} is listed twice");
        *byte |= bit;
        *slot = value;
    }
    Ok(storage)
}

/// Places the values of the first and the later fragments, in list order.
fn runs(
    stream: &[u8],
    first: Range<usize>,
    payloads: &[Range<usize>],
    header: &Header,
    options: &ReadOptions,
) -> Result<Vec<Run>> {
    let mut details = Vec::new();
    for (number, payload) in (1..).zip(payloads) {
        let detail = Detail::parse(stream, payload.clone(), header);
        details.push(detail.map_err(|error| error.within(format_args!("fragment {number}")))?);
    }
    details.sort_unstable_by_key(|detail| detail.index);
    for pair in details.windows(2) {
        ensure!(pair[0].index != pair[1].index, Corrupt, "fragment {} appears twice", pair[0].index);
        ensure!(pair[0].total == pair[1].total, Corrupt, "the fragments disagree about how many there are");
    }
    let present = 1 + details.len();
    let total = details.first().map_or(1, |detail| detail.total);
    ensure!(
        present == total || options.fragments == Some(present),
        Truncated,
        "the HCT stream is cut short: it holds {present} of {total} fragments; ask for the first {present} to \
         decode it as it is"
    );
    let later = details.into_iter().map(|detail| detail.run).filter(|run| !run.bytes.is_empty());
    Ok([Run { offset: 0, bytes: first }].into_iter().chain(later).collect())
}

/// A fragment after the first.
struct Detail {
    index: usize,
    total: usize,
    run: Run,
}

impl Detail {
    fn parse(stream: &[u8], payload: Range<usize>, header: &Header) -> Result<Self> {
        let Counts { kept, first, later } = header.counts;
        let size = header.precision.bytes();
        let mut reader = Reader::new(&stream[payload.clone()], "fragment");
        let (index, total, count) = (reader.u16()?, reader.u16()?, reader.u32()?);
        ensure!((1..total).contains(&index), Corrupt, "it calls itself fragment {index} of {total}");
        let held = reader.rest().len();
        ensure!(
            count.saturating_mul(size) == held,
            Corrupt,
            "its count of {count} disagrees with its {held} bytes"
        );
        let start = (index - 1).saturating_mul(later).saturating_add(first).min(kept);
        let room = later.min(kept - start);
        ensure!(count <= room, Corrupt, "it holds {count} values, but the counts leave room for {room}");
        let bytes = payload.start + DETAIL_FIELDS..payload.end;
        Ok(Self { index, total, run: Run { offset: start * size, bytes } })
    }
}

fn gather(stream: &[u8], runs: &[Run], values: &mut [u8]) {
    for run in runs {
        values[run.offset..][..run.bytes.len()].copy_from_slice(&stream[run.bytes.clone()]);
    }
}

/// V3-B: each fragment has its own bitmap, and a later value replaces an earlier one.
fn own_bitmaps<'a>(stream: Cow<'a, [u8]>, payloads: &[Range<usize>], len: usize) -> Result<Storage<'a>> {
    let bitmap_len = len.div_ceil(8);
    let mut layers = Vec::new();
    for (number, range) in payloads.iter().enumerate() {
        let payload = &stream[range.clone()];
        v3_header::own_bitmap_count(payload, payload.len(), len)
            .and_then(|count| bitmap::check(&payload[4..4 + bitmap_len], len, count))
            .map_err(|error| error.within(format_args!("fragment {number}")))?;
        layers.push(payload[4..].split_at(bitmap_len));
    }
    if let [only] = payloads {
        let bitmap = only.start + 4..only.start + 4 + bitmap_len;
        let values = bitmap.end..only.end;
        return Ok(Storage { bytes: stream, bitmap, kept: values.len() / 2, runs: vec![values] });
    }

    let mut union = zeroed::<u8>(bitmap_len)?;
    for (bitmap, _) in &layers {
        union.iter_mut().zip(*bitmap).for_each(|(union, byte)| *union |= byte);
    }
    let mut storage = Storage::zeroed(len, bitmap::count(&union), super::Precision::F16)?;
    let (new_bitmap, merged) = storage.parts_mut();
    new_bitmap.copy_from_slice(&union);
    let mut merged = merged.as_chunks_mut::<2>().0.iter_mut();
    let mut layers: Vec<_> =
        layers.iter().map(|(bitmap, values)| (bitmap::words(bitmap), values.as_chunks().0.iter())).collect();
    let mut window = [[0; 2]; 64];
    for word in bitmap::words(&union) {
        for (words, values) in &mut layers {
            bitmap::ones(words.next().unwrap_or(0)).zip(values).for_each(|(bit, value)| window[bit] = *value);
        }
        bitmap::ones(word).zip(&mut merged).for_each(|(bit, slot)| *slot = window[bit]);
    }
    Ok(storage)
}
