//! The two headers of a layer blob.

use weightpack_zstd::format::{Frame, MAGIC as ZSTD_MAGIC};

use super::Error;

const MAGIC: [u8; 4] = *b"DTSZ";
pub(super) const SHORT_LEN: usize = 21;
const LONG_LEN: usize = 48;
const INT8: u8 = 0;
const LONG_VERSION: u32 = 1;

/// What a blob's header says, in either form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Header {
    /// The number of rows, each of which has its own scale.
    pub rows: u32,
    /// The number of values in a row.
    pub cols: u32,
    /// The bytes before the payload: 21 or 48.
    pub header_len: usize,
    /// The bytes of the Zstandard frame.
    pub payload_len: usize,
}

/// Whether the bytes start as a blob does.
pub fn is_blob(start: &[u8]) -> bool {
    start.starts_with(&MAGIC)
}

impl Header {
    /// The most bytes that [`Header::parse`] looks at.
    pub const MAX_START_LEN: usize = LONG_LEN + Frame::MAX_HEADER_LEN;

    /// Parses the start of a blob of `blob_len` bytes, and checks its sizes against each other and the payload's.
    pub fn parse(start: &[u8], blob_len: u64) -> Result<Self, Error> {
        if !is_blob(start) {
            return Err(Error::NotABlob);
        }
        // Both forms have one magic number, so the payload's own tells them apart.
        let frame_at =
            |len: &usize| start.get(*len..).is_some_and(|payload| payload.starts_with(&ZSTD_MAGIC));
        let header_len = [SHORT_LEN, LONG_LEN].into_iter().find(frame_at).ok_or(Error::NoFrame)?;
        let word = |index: usize| u32::from_le_bytes(start.as_chunks().0[index]);
        match header_len {
            SHORT_LEN if start[20] != INT8 => {
                return Err(Error::Unsupported { field: "dtype", value: start[20].into() });
            }
            LONG_LEN if word(1) != LONG_VERSION => {
                return Err(Error::Unsupported { field: "version", value: word(1) });
            }
            _ => {}
        }
        let first = if header_len == SHORT_LEN { 1 } else { 2 };
        let [rows, cols, decoded_len, payload_len] = [0, 1, 2, 3].map(|index| word(first + index));
        agree("decoded size", decoded_len, "rows times columns", u64::from(rows) * u64::from(cols))?;
        agree(
            "payload size",
            payload_len,
            "the payload's length",
            blob_len.saturating_sub(header_len as u64),
        )?;
        let header = Self { rows, cols, header_len, payload_len: payload_len as usize };
        if let Ok(Frame::Data(frame)) = Frame::parse(&start[header_len..])
            && let Some(len) = frame.content_size
        {
            header.check_content(len)?;
        }
        Ok(header)
    }

    /// The number of values, which is the decoded size in bytes.
    pub fn values(&self) -> usize {
        self.rows as usize * self.cols as usize
    }

    /// Checks the decoded size against the length of the payload's content.
    #[doc(hidden)] // For weightpack's own crates: outside the promise of compatibility.
    pub fn check_content(&self, len: u64) -> Result<(), Error> {
        agree("decoded size", self.values() as u32, "the length of the payload's content", len)
    }
}

fn agree(field: &'static str, stated: u32, measure: &'static str, actual: u64) -> Result<(), Error> {
    if u64::from(stated) == actual {
        Ok(())
    } else {
        Err(Error::SizeMismatch { field, stated, measure, actual })
    }
}

/// Checks that a layer fits a header, and has `len` values.
pub(super) fn check_shape(rows: u32, cols: u32, len: usize) -> Result<(), Error> {
    let needed = rows.checked_mul(cols).ok_or(Error::TooLarge)? as usize;
    if len == needed { Ok(()) } else { Err(Error::WrongLength { what: "values", needed, given: len }) }
}

/// The short header of a layer whose shape has been checked.
pub(super) fn short_header(rows: u32, cols: u32, payload_len: usize) -> Result<Vec<u8>, Error> {
    let words = [rows, cols, rows * cols, payload_len.try_into().map_err(|_| Error::TooLarge)?];
    Ok([&MAGIC[..], words.map(u32::to_le_bytes).as_flattened(), &[INT8]].concat())
}
