//! Whether a file is HCT at all.

use super::container::Container;
use super::v3_header::starts_stream;
use super::{model, wrapper};

/// Whether a file belongs to the HCT family, damaged files and variants that are not read included.
///
/// The start of the file is enough: its first 256 KiB, or the whole header of a model file. A safetensors
/// file counts if one of its dtypes starts with `hct`.
pub fn is_hct(start: &[u8]) -> bool {
    match Container::of(start) {
        Container::Hctn | Container::Htns | Container::Unread(_) => true,
        Container::Model => model::names_hct(start),
        Container::Zstd => wrapper::head(start).is_ok_and(|head| starts_stream(&head)),
        Container::Envelope => starts_stream(start),
    }
}
