//! NumPy's `.npy`: a Python dictionary as text, and then one array.

use std::io::Read;

use super::listing::{Listing, SOLE_NAME, StoredValues};
use super::reader::{Reader, little_endian};
use super::view::{Coding, Unloadable};
use super::zip::unreadable;
use super::{at_most, invalid};
use crate::error::bytes_are;
use crate::formats::store::Store;
use crate::{Dtype, Error, Result};

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";
const FORMAT: &str = "NumPy .npy";
const MAX_HEADER: usize = 1 << 20;

pub(super) fn list(store: &Store<'_>) -> Result<Listing> {
    let mut listing = Listing::new(FORMAT);
    add(&mut listing, SOLE_NAME, Reader::new(store), &StoredValues::raw(0..store.len()))?;
    Ok(listing)
}

/// Adds the array of a file that `content` reads and `file` locates.
pub(super) fn add(
    listing: &mut Listing,
    name: &str,
    mut content: impl Read,
    file: &StoredValues,
) -> Result<()> {
    let mut header_len = 0;
    let mut next = |len: usize| {
        header_len += len as u64;
        if header_len > file.len() {
            return Err(Error::truncated(format_args!("at least {}", bytes_are(header_len - file.len()))));
        }
        let mut bytes = vec![0; len];
        content.read_exact(&mut bytes).map(|()| bytes).map_err(unreadable)
    };
    let len = match next(8)?.strip_prefix(MAGIC) {
        Some([1, 0]) => next(2)?,
        Some([2 | 3, 0]) => next(4)?,
        _ => return Err(invalid(FORMAT, "its magic number or version is unknown")),
    };
    let text = next(at_most(little_endian(&len), MAX_HEADER, "bytes of header")?)?;
    let text = String::from_utf8_lossy(&text);
    let Header { kind, is_by_column, shape } =
        parse(&text).ok_or_else(|| invalid(FORMAT, "its header is malformed"))?;
    let name = name.to_owned();
    let storage = file.after(header_len);

    let dtype = match dtype(kind) {
        Ok(dtype) => dtype,
        Err(mut what) => {
            if storage.coding != Coding::Raw {
                what.like = Dtype::U8;
            }
            return listing.add_unloadable(name, shape, storage.range, what);
        }
    };
    match dtype.byte_len(&shape) {
        Some(len) if len > storage.len() => Err(Error::truncated(bytes_are(len - storage.len()))),
        Some(len) if len == storage.len() && is_by_column => {
            let mut strides = Vec::new();
            let mut stride = 1u64;
            for &extent in &shape {
                strides.push(stride);
                stride = stride.saturating_mul(extent);
            }
            listing.add_strided(name, dtype, shape, strides, &storage, 0)
        }
        _ => listing.add_whole(name, dtype, shape, storage),
    }
}

struct Header<'a> {
    /// NumPy's code for the type, such as `<f4`.
    kind: &'a str,
    /// Whether the first axis is the fastest.
    is_by_column: bool,
    shape: Vec<u64>,
}

fn parse(text: &str) -> Option<Header<'_>> {
    // A structured type's fields may have any names, but NumPy writes the other two keys after them.
    let after = |key: &str| text.rsplit_once(&format!("'{key}':")).map(|(_, value)| value.trim_start());
    let descr = text.split_once("'descr':")?.1.trim_start();
    let kind =
        if descr.starts_with('[') { "structured" } else { descr.strip_prefix('\'')?.split_once('\'')?.0 };
    let is_by_column = match after("fortran_order")? {
        order if order.starts_with("True") => true,
        order if order.starts_with("False") => false,
        _ => return None,
    };
    let extents = after("shape")?.strip_prefix('(')?.split_once(')')?.0.trim().split_terminator(',');
    let shape =
        extents.map(|extent| extent.trim().trim_end_matches('L').parse().ok()).collect::<Option<_>>()?;
    Some(Header { kind, is_by_column, shape })
}

pub(super) fn dtype(kind: &str) -> std::result::Result<Dtype, Unloadable> {
    let (order, code) = kind.split_at_checked(1).unwrap_or_default();
    let dtype = match code {
        "b1" => Dtype::Bool,
        "u1" => Dtype::U8,
        "i1" => Dtype::I8,
        "u2" => Dtype::U16,
        "i2" => Dtype::I16,
        "f2" => Dtype::F16,
        "u4" => Dtype::U32,
        "i4" => Dtype::I32,
        "f4" => Dtype::F32,
        "u8" => Dtype::U64,
        "i8" => Dtype::I64,
        "f8" => Dtype::F64,
        "c8" => Dtype::C64,
        // NumPy saves bfloat16 as two bytes of no type.
        "V2" => {
            let what = Unloadable::new(kind, "the file does not say what type its values are");
            return Err(Unloadable { like: Dtype::Bf16, ..what });
        }
        _ => return Err(Unloadable::of_unknown_type(kind)),
    };
    match order {
        "<" | "|" => Ok(dtype),
        _ => Err(Unloadable::new(kind, "its values are not little-endian")),
    }
}
