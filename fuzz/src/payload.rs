//! A payload of the tensor codec or of a filter.

use std::sync::LazyLock;

use weightpack_rans::filter::Filtered;
use weightpack_rans::{Chunk, Isa};
use weightpack_testkit::samples::BF16;

/// The first `len` bytes of the base that every difference has.
pub fn base(len: usize) -> &'static [u8] {
    static BASE: LazyLock<Vec<u8>> = LazyLock::new(|| BF16.values(1 << 15, 1));
    &BASE[..len]
}

pub struct Case<'a> {
    pub payload: &'a [u8],
    /// The decoded length.
    pub len: usize,
    pub is_filtered: bool,
    pub base: Option<&'static [u8]>,
    /// A number under 64 for the target's own use.
    pub variant: usize,
}

impl<'a> Case<'a> {
    /// The input is the decoded length in two bytes, a byte of flags, and the payload. The flags' lowest bit says that
    /// it is filtered, and the next that it then has a base.
    pub fn new(input: &'a [u8]) -> Option<Self> {
        let &[low, high, flags, ref payload @ ..] = input else { return None };
        let len = usize::from(u16::from_le_bytes([low, high])).max(1);
        let (is_filtered, base) = (flags & 1 != 0, (flags & 3 == 3).then(|| base(len)));
        Some(Self { payload, len, is_filtered, base, variant: usize::from(flags >> 2) })
    }

    pub fn on_cpu(&self, isa: Isa) -> Option<Vec<u8>> {
        let Self { payload, len, base, .. } = *self;
        let mut out = vec![0; len];
        let result = match self.is_filtered {
            false => Chunk::parse(payload, len).ok()?.decode(isa, &mut out),
            true => Filtered::parse(payload, len).ok()?.decode(isa, base.unwrap_or_default(), &mut out),
        };
        result.ok().map(|()| out)
    }
}
