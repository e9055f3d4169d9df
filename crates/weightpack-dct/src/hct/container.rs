//! Tells apart the formats that share the name HCT, by their first bytes.

use super::v3_header;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Container {
    Hctn,
    Htns,
    Zstd,
    /// A safetensors header, whatever its dtypes.
    Model,
    /// A known format that is not read, by its name.
    Unread(&'static str),
    /// The V3 envelope has no magic number, so it is whatever is left.
    Envelope,
}

impl Container {
    pub(super) fn of(bytes: &[u8]) -> Self {
        match bytes {
            [b'H', b'C', b'T', b'N', ..] => Self::Hctn,
            [b'H', b'T', b'N', b'S', ..] => Self::Htns,
            [b'I', b'H', b'C', b'T', ..] => Self::Unread("IHCT, the resumable model file,"),
            [0, b'T', b'C', b'H', ..] | [b'H', b'C', b'T', 0, ..] => {
                Self::Unread("the draft specification's container (magic 0x48435400)")
            }
            [0x28, 0xb5, 0x2f, 0xfd, ..] => Self::Zstd,
            // A stream's checksum can by chance look like the start of a safetensors header.
            _ if bytes.get(18..22) == Some(v3_header::F16_MAGIC) => Self::Envelope,
            [_, _, _, _, 0, 0, 0, 0, json @ ..] if json.trim_ascii_start().starts_with(b"{") => Self::Model,
            _ => Self::Envelope,
        }
    }
}
