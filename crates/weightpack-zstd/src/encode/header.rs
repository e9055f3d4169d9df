//! Writing frame headers.

use super::CompressOptions;
use super::params::Params;
use crate::Dictionary;
use crate::format::MAGIC;

/// Appends the header of a frame of `size` bytes, if that is known.
pub(super) fn write(options: &CompressOptions, params: &Params, size: Option<u64>, out: &mut Vec<u8>) {
    let size = size.filter(|_| options.declare_size);
    let single_segment = size.is_some_and(|size| size <= params.window() as u64);
    let (size_flag, size_len, size) = match size {
        None => (0, 0, 0),
        Some(size @ ..256) => (0, 1, size),
        Some(size @ 256..65792) => (1, 2, size - 256),
        Some(size @ 65792..=0xffff_ffff) => (2, 4, size),
        Some(size) => (3, 8, size),
    };
    let id = options.dictionary.as_ref().map_or(0, Dictionary::id);
    let (id_flag, id_len) = match id {
        0 => (0, 0),
        1..256 => (1, 1),
        256..65536 => (2, 2),
        _ => (3, 4),
    };
    out.extend_from_slice(&MAGIC);
    out.push(size_flag << 6 | u8::from(single_segment) << 5 | u8::from(options.checksum) << 2 | id_flag);
    if !single_segment {
        out.push((params.window_log as u8 - 10) << 3);
    }
    out.extend(id.to_le_bytes().into_iter().take(id_len));
    out.extend(size.to_le_bytes().into_iter().take(size_len));
}
