//! The fixed fields of a V3 stream's first payload, which tell the layout and bound every size.

use super::bytes::{self, Reader};
use super::envelope::{Head, RECORD_LEN};
use super::{Layout, Precision, ReadOptions, shape};
use crate::error::{Result, ensure, error};
use crate::transform::check_sides;

pub(super) const F16_MAGIC: &[u8; 4] = b"3TCH";
const F32_MAGIC: &[u8; 4] = b"2TCH";

/// Fixed bytes of a first payload with a bitmap, of one with a position list, and of a later payload.
pub(super) const BITMAP_FIELDS: usize = 24;
pub(super) const LIST_FIELDS: usize = 20;
pub(super) const DETAIL_FIELDS: usize = 8;

/// A position list does not grow with the shape, so nothing else ties the shape to the bytes present. Writers
/// keep at least one value in 20; a list must keep one in 256 unless the tensor is small.
const SPARSEST_LIST: usize = 256;
const SMALL_TENSOR: usize = 1 << 20;

/// Each V3-B fragment has a whole bitmap and may give every value again, so the shape alone does not bound what a
/// Zstandard frame around them decodes to. With these limits it is 48 bytes for each value.
const MAX_OWN_BITMAPS: usize = 256;
const MAX_REPEATS: usize = 8;

pub(super) struct Header {
    pub(super) layout: Layout,
    pub(super) precision: Precision,
    pub(super) shape: Vec<usize>,
    pub(super) rows: usize,
    pub(super) cols: usize,
    pub(super) counts: Counts,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Counts {
    /// Coefficients kept.
    pub(super) kept: usize,
    /// Values in the first fragment.
    pub(super) first: usize,
    /// Value slots in each later fragment.
    pub(super) later: usize,
}

impl Counts {
    fn read(reader: &mut Reader<'_>) -> Result<Self> {
        Ok(Self { kept: reader.u32()?, first: reader.u32()?, later: reader.u32()? })
    }
}

impl Header {
    pub(super) fn parse(head: &Head<'_>, options: &ReadOptions) -> Result<Self> {
        if head.payload.starts_with(F16_MAGIC) {
            return Self::with_bitmap(head, Layout::V3A, Precision::F16, options);
        } else if head.payload.starts_with(F32_MAGIC) {
            return Self::with_bitmap(head, Layout::V2, Precision::F32, options);
        } else if let Some(digit) = magic_digit(head) {
            return Err(error!(Unsupported, "HCT payload version {digit} is not supported"));
        }
        // The other two have no magic number. Each has one length that its fields allow.
        match (Self::without_shape(head, options), list_fields(head)) {
            (Err(_), Some(fields)) => Self::with_list(fields, options),
            (header, _) => header,
        }
    }

    fn with_bitmap(
        head: &Head<'_>,
        layout: Layout,
        precision: Precision,
        options: &ReadOptions,
    ) -> Result<Self> {
        let mut reader = Reader::new(&head.payload[4..], "first fragment");
        let (cols, rows, counts) = (reader.u32()?, reader.u32()?, Counts::read(&mut reader)?);
        let bitmap_len = (rows as u64 * cols as u64).div_ceil(8);
        let (needed, len) = (BITMAP_FIELDS as u64 + bitmap_len, head.first.len as u64);
        ensure!(needed <= len, WrongShape, "shape {rows} x {cols} is too large for the {len} bytes present");
        let header = Self::checked(layout, precision, (counts, rows, cols), options)?;
        let needed = needed + (counts.first * precision.bytes()) as u64;
        ensure!(
            needed == len,
            Corrupt,
            "the first fragment has {len} bytes, but shape {rows} x {cols} and {} values take {needed}",
            counts.first
        );
        Ok(header)
    }

    fn with_list(fields: (Counts, usize, usize), options: &ReadOptions) -> Result<Self> {
        let (Counts { kept, .. }, rows, cols) = fields;
        ensure!(
            rows.saturating_mul(cols) <= kept.saturating_mul(SPARSEST_LIST).max(SMALL_TENSOR),
            WrongShape,
            "shape {rows} x {cols} is too large for the {kept} coefficients present"
        );
        Self::checked(Layout::V1, Precision::F32, fields, options)
    }

    fn without_shape(head: &Head<'_>, options: &ReadOptions) -> Result<Self> {
        let Some(shape) = options.shape.clone() else {
            return Err(error!(MissingShape, "this V3-B stream does not store its shape: give the shape"));
        };
        let len = shape::count(&shape, options.max_values)?;
        let (rows, cols) = shape::matrix_shape(&shape)?;
        own_bitmap_count(head.payload, head.first.len, len)?;
        ensure!(
            head.fragments <= MAX_OWN_BITMAPS,
            TooLarge,
            "this V3-B stream has {} fragments, over the limit of {MAX_OWN_BITMAPS}",
            head.fragments
        );
        Ok(Self {
            layout: Layout::V3B,
            precision: Precision::F16,
            shape,
            rows,
            cols,
            counts: Counts::default(),
        })
    }

    fn checked(
        layout: Layout,
        precision: Precision,
        (counts, rows, cols): (Counts, usize, usize),
        options: &ReadOptions,
    ) -> Result<Self> {
        let Counts { kept, first, .. } = counts;
        let len = shape::count(&[rows, cols], options.max_values)?;
        ensure!(len > 0, WrongShape, "the stored shape {rows} x {cols} is empty");
        check_sides(rows, cols)?;
        ensure!(kept <= len, Corrupt, "the count says {kept} coefficients, but the shape has {len} values");
        ensure!(first <= kept, Corrupt, "the first fragment holds {first} values, but the count says {kept}");
        Ok(Self { layout, precision, shape: shape::of_matrix(rows, cols, options)?, rows, cols, counts })
    }

    pub(super) fn len(&self) -> usize {
        self.rows * self.cols
    }

    /// The longest wrapped stream that may start with this header.
    pub(super) fn max_stream_len(&self, head: &Head<'_>) -> usize {
        let later = head.fragments.saturating_sub(1);
        let (per_fragment, values) = match self.layout {
            Layout::V3B => (4 + self.len().div_ceil(8), 2 * self.len() * later.min(MAX_REPEATS - 1)),
            _ => (DETAIL_FIELDS, (self.counts.kept - self.counts.first) * self.precision.bytes()),
        };
        let parts = [2 + RECORD_LEN, head.first.len, later.saturating_mul(RECORD_LEN + per_fragment), values];
        parts.into_iter().fold(0, usize::saturating_add)
    }
}

/// The value count of a V3-B payload of `payload_len` bytes, if the payload fits a tensor of `len` values.
pub(super) fn own_bitmap_count(payload: &[u8], payload_len: usize, len: usize) -> Result<usize> {
    let count = Reader::new(payload, "fragment").u32()?;
    let fixed = 4 + len.div_ceil(8);
    ensure!(
        fixed <= payload_len,
        WrongShape,
        "a shape of {len} values is too large for the {payload_len} bytes present"
    );
    ensure!(
        count <= len && fixed + 2 * count == payload_len,
        WrongShape,
        "the shape is wrong, or the count disagrees with the bitmap: {payload_len} bytes are not a bitmap of \
         {len} positions and {count} values"
    );
    Ok(count)
}

/// The counts, rows and columns of a payload whose length is that of a position list.
fn list_fields(head: &Head<'_>) -> Option<(Counts, usize, usize)> {
    let mut reader = Reader::new(head.payload, "first fragment");
    let (counts, cols, rows) = (Counts::read(&mut reader).ok()?, reader.u32().ok()?, reader.u32().ok()?);
    let len = LIST_FIELDS as u64 + 4 * (counts.first as u64 + counts.kept as u64);
    (len == head.first.len as u64 && counts.first <= counts.kept && rows > 0 && cols > 0)
        .then_some((counts, rows, cols))
}

fn magic_digit(head: &Head<'_>) -> Option<char> {
    match head.payload {
        [digit @ b'0'..=b'9', b'T', b'C', b'H', ..] => Some(char::from(*digit)),
        _ => None,
    }
}

/// Whether this is the start of a V3 stream rather than of some other file.
fn is_plausible(head: &Head<'_>) -> bool {
    let Head { fragments, first, payload } = head;
    if magic_digit(head).is_some() || payload.len() == first.len && bytes::checksum(payload) == first.checksum
    {
        return true;
    }
    // Failing those, it takes the record that writers produce, with a hash in it, and a count that fits.
    let Ok(count) = Reader::new(payload, "fragment").u32() else { return false };
    let hashed = (12..=52).contains(&first.checksum.count_ones());
    let fits = count > 0 && (count as u64 * 17).div_ceil(8) + 4 <= first.len as u64;
    *fragments > 0 && first.index == 0 && first.flags == 0 && hashed && fits
}

/// Whether the bytes start as a V3 stream does.
pub(super) fn starts_stream(start: &[u8]) -> bool {
    Head::parse(start).is_ok_and(|head| is_plausible(&head))
}
