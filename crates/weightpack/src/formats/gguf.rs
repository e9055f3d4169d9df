//! GGUF, versions 2 and 3: metadata, a table of tensors, and then their bytes.

use std::ops::Range;

use super::listing::{Listing, MAX_AXES, MAX_TENSORS, MAX_TEXT, StoredValues};
use super::reader::Reader;
use super::view::Unloadable;
use super::{Record, at_most, invalid};
use crate::formats::store::Store;
use crate::{Dtype, Error, Result};

pub(super) const MAGIC: [u8; 4] = *b"GGUF";
pub(super) const FORMAT: &str = "GGUF";
const USUAL_ALIGNMENT: u64 = 32;
const MAX_KEYS: usize = 1 << 16;
const MAX_NAME: usize = 1 << 16;
/// A longer string, such as a whole tokenizer, is left out of the metadata.
const MAX_VALUE: u64 = 1 << 20;
const MAX_DEPTH: usize = 8;
const STRING: u64 = 8;
const ARRAY: u64 = 9;

const PLAIN: [(u64, Dtype); 8] = [
    (0, Dtype::F32),
    (1, Dtype::F16),
    (24, Dtype::I8),
    (25, Dtype::I16),
    (26, Dtype::I32),
    (27, Dtype::I64),
    (28, Dtype::F64),
    (30, Dtype::Bf16),
];

/// A type's number and name, the values and the bytes in a block, and the block's f16 scales.
type Quantised = (u64, &'static str, u64, usize, Range<usize>);

/// Q8_1 as ggml has it, with scales of f16. The `gguf` package has scales of f32, and that form is in [`QUANTISED`].
const SHORT_Q8_1: Quantised = (9, "Q8_1", 32, 36, 0..4);

const QUANTISED: [Quantised; 26] = [
    (2, "Q4_0", 32, 18, 0..2),
    (3, "Q4_1", 32, 20, 0..4),
    (6, "Q5_0", 32, 22, 0..2),
    (7, "Q5_1", 32, 24, 0..4),
    (8, "Q8_0", 32, 34, 0..2),
    (9, "Q8_1", 32, 40, 0..0),
    (10, "Q2_K", 256, 84, 80..84),
    (11, "Q3_K", 256, 110, 108..110),
    (12, "Q4_K", 256, 144, 0..4),
    (13, "Q5_K", 256, 176, 0..4),
    (14, "Q6_K", 256, 210, 208..210),
    (15, "Q8_K", 256, 292, 0..0),
    (16, "IQ2_XXS", 256, 66, 0..2),
    (17, "IQ2_XS", 256, 74, 0..2),
    (18, "IQ3_XXS", 256, 98, 0..2),
    (19, "IQ1_S", 256, 50, 0..2),
    (20, "IQ4_NL", 32, 18, 0..2),
    (21, "IQ3_S", 256, 110, 0..2),
    (22, "IQ2_S", 256, 82, 0..2),
    (23, "IQ4_XS", 256, 136, 0..2),
    (29, "IQ1_M", 256, 56, 0..0),
    (34, "TQ1_0", 256, 54, 52..54),
    (35, "TQ2_0", 256, 66, 64..66),
    (39, "MXFP4", 32, 17, 0..0),
    (40, "NVFP4", 64, 36, 0..0),
    (41, "Q1_0", 128, 18, 0..2),
];

/// A tensor, as the table has it.
struct Listed {
    name: String,
    shape: Vec<u64>,
    kind: u64,
    offset: u64,
}

impl Listed {
    /// Whether it is Q8_1, and the bytes up to the next tensor fit ggml's blocks and not the longer ones.
    fn is_short_q8_1(&self, room: u64, alignment: u64) -> bool {
        let (kind, _, block_values, block_len, _) = SHORT_Q8_1;
        let Some(values) = Dtype::U8.byte_len(&self.shape).filter(|_| self.kind == kind) else {
            return false;
        };
        let blocks = values / block_values;
        let padding = room.checked_sub(blocks.saturating_mul(block_len as u64));
        // A longer block has four bytes more.
        padding.is_some_and(|padding| padding < alignment && padding < 4 * blocks)
    }
}

pub(super) fn list(store: &Store<'_>) -> Result<Listing> {
    let reader = &mut Reader::new(store);
    let mut listing = Listing::new(FORMAT);
    if !matches!(reader.at(4).number(4)?, 2 | 3) {
        return Err(invalid(FORMAT, "only little-endian files of versions 2 and 3 are read"));
    }
    let count = at_most(reader.number(8)?, MAX_TENSORS, "tensors")?;
    let mut alignment = USUAL_ALIGNMENT;
    for _ in 0..at_most(reader.number(8)?, MAX_KEYS, "metadata keys")? {
        let key = name(reader)?;
        let kind = reader.number(4)?;
        let Some(value) = value(reader, kind)? else { continue };
        if key == "general.alignment" {
            let stated = value.parse().ok().filter(|stated: &u32| stated.is_power_of_two());
            alignment = stated.ok_or_else(|| invalid(FORMAT, "its alignment is not a power of two"))?.into();
        }
        listing.add_metadata(key, value)?;
    }
    let table_start = reader.position;
    let mut table = Vec::new();
    for _ in 0..count {
        table.push(read_listed(reader)?);
        at_most(reader.position - table_start, MAX_TEXT, "bytes of names and shapes")?;
    }
    // Of tensors at one offset, all but the last are empty.
    table.sort_by_key(|listed| (listed.offset, !listed.shape.contains(&0)));
    let data_start = reader.position.next_multiple_of(alignment);
    let starts: Vec<_> = table.iter().map(|listed| data_start.saturating_add(listed.offset)).collect();
    let ends = starts.iter().skip(1).copied().chain([store.len()]);
    let mut rooms = starts.iter().zip(ends).map(|(&start, end)| end.saturating_sub(start)).zip(&table);
    let has_short_q8_1 = rooms.any(|(room, listed)| listed.is_short_q8_1(room, alignment));
    for (index, listed) in table.into_iter().enumerate() {
        if !listed.offset.is_multiple_of(alignment) {
            return Err(invalid(FORMAT, "its offset is not aligned").in_tensor(&listed.name));
        }
        let next = starts.get(index + 1).copied();
        let quantised = match listed.kind {
            kind if kind == SHORT_Q8_1.0 && has_short_q8_1 => Some(SHORT_Q8_1),
            kind => QUANTISED.into_iter().find(|quantised| quantised.0 == kind),
        };
        add(&mut listing, reader.at(starts[index]), listed, quantised, next, store.len())?;
    }
    Ok(listing)
}

fn name(reader: &mut Reader<'_>) -> Result<String> {
    let len = at_most(reader.number(8)?, MAX_NAME, "bytes in a name")?;
    reader.text(len)
}

fn read_listed(reader: &mut Reader<'_>) -> Result<Listed> {
    let name = name(reader)?;
    let axes = at_most(reader.number(4)?, MAX_AXES, "axes")?;
    let mut shape = (0..axes).map(|_| reader.number(8)).collect::<Result<Vec<_>>>()?;
    // The file has the fastest axis first.
    shape.reverse();
    Ok(Listed { name, shape, kind: reader.number(4)?, offset: reader.number(8)? })
}

/// Adds the tensor at which the reader stands. `next` is where the one after it starts.
fn add(
    listing: &mut Listing,
    reader: &mut Reader<'_>,
    listed: Listed,
    quantised: Option<Quantised>,
    next: Option<u64>,
    file_len: u64,
) -> Result<()> {
    let Listed { name, shape, kind, .. } = listed;
    let start = reader.position;
    let mut claim = |len: Option<u64>| -> Result<Range<u64>> {
        reader.skip(len.ok_or_else(|| invalid(FORMAT, "its shape does not suit its type"))?)?;
        if next.is_some_and(|next| next < reader.position) {
            return Err(invalid(FORMAT, "it shares bytes with another"));
        }
        Ok(start..reader.position)
    };
    let in_tensor = |error: Error| error.in_tensor(&name);
    if let Some(&(_, dtype)) = PLAIN.iter().find(|plain| plain.0 == kind) {
        let range = claim(dtype.byte_len(&shape)).map_err(in_tensor)?;
        return listing.add_whole(name, dtype, shape, StoredValues::raw(range));
    }
    if let Some((_, kind, block_values, block_len, scales)) = quantised {
        let bytes_of = |values: u64| (values / block_values).checked_mul(block_len as u64);
        let row_len =
            shape.last().filter(|row| row.is_multiple_of(block_values)).and_then(|&row| bytes_of(row));
        let range = claim(row_len.and(Dtype::U8.byte_len(&shape)).and_then(bytes_of)).map_err(in_tensor)?;
        let record = Record { len: block_len, scales };
        return listing.add_blocks(
            name,
            shape,
            range,
            kind,
            record,
            row_len.expect("its bytes were counted"),
        );
    }
    let range = claim(Some(next.unwrap_or(file_len).saturating_sub(start))).map_err(in_tensor)?;
    listing.add_unloadable(name, shape, range, Unloadable::of_unknown_type(format!("type {kind}")))
}

/// The bytes in a value of this type, which is neither a string nor an array.
fn width(kind: u64) -> Result<u64> {
    match kind {
        0 | 1 | 7 => Ok(1),
        2 | 3 => Ok(2),
        4..=6 => Ok(4),
        10..=12 => Ok(8),
        _ => Err(invalid(FORMAT, format_args!("its metadata has a value of unknown type {kind}"))),
    }
}

/// Reads a value as text, or passes over it if it is an array or very long.
fn value(reader: &mut Reader<'_>, kind: u64) -> Result<Option<String>> {
    match kind {
        ARRAY => skip_array(reader, 1).map(|()| None),
        STRING => match reader.number(8)? {
            len @ ..=MAX_VALUE => reader.text(len as usize).map(Some),
            len => reader.skip(len).map(|()| None),
        },
        _ => {
            let width = width(kind)?;
            let bits = reader.number(width as usize)?;
            let spare = 64 - 8 * width;
            Ok(Some(match kind {
                1 | 3 | 5 | 11 => ((bits << spare) as i64 >> spare).to_string(),
                6 => f32::from_bits(bits as u32).to_string(),
                12 => f64::from_bits(bits).to_string(),
                7 => (bits != 0).to_string(),
                _ => bits.to_string(),
            }))
        }
    }
}

fn skip_array(reader: &mut Reader<'_>, depth: u64) -> Result<()> {
    at_most(depth, MAX_DEPTH, "arrays within each other")?;
    let (kind, count) = (reader.number(4)?, reader.number(8)?);
    match kind {
        ARRAY => (0..count).try_for_each(|_| skip_array(reader, depth + 1)),
        STRING => (0..count).try_for_each(|_| reader.number(8).and_then(|len| reader.skip(len))),
        _ => reader.skip(count.saturating_mul(width(kind)?)),
    }
}
