//! Turning sequences into symbols and extra bits.

use std::hint::select_unpredictable as select;

use crate::encode::parse::Sequence;
use crate::format::Field;

/// A sequence as the bit stream needs it.
#[derive(Clone, Copy, Default)]
#[repr(C, packed(4))]
pub(super) struct Coded {
    /// The extra bits of the literal length, the match length and the offset, from the bottom up.
    pub extra: u64,
    /// In the order of `Field::ALL`.
    pub symbols: [u8; 3],
    /// At most 16 + 16 + 31.
    pub extra_bits: u8,
}

#[derive(Clone, Copy)]
#[repr(C, align(4))]
struct Length {
    symbol: u8,
    extra_bits: u8,
    extra: u16,
}

const fn length_code(field: Field, value: u32) -> Length {
    let codes = field.codes();
    let mut symbol = codes.len() - 1;
    while symbol > 0 && codes[symbol].base > value {
        symbol -= 1;
    }
    let extra = value.saturating_sub(codes[symbol].base) as u16;
    Length { symbol: symbol as u8, extra_bits: codes[symbol].extra_bits, extra }
}

/// Lengths under this are looked up.
const SHORT: usize = 512;

const fn short_lengths(field: Field) -> [Length; SHORT] {
    let mut table = [length_code(field, 0); SHORT];
    let mut value = 1;
    while value < SHORT {
        table[value] = length_code(field, value as u32);
        value += 1;
    }
    table
}

static SHORT_LENGTHS: [[Length; SHORT]; 2] =
    [short_lengths(Field::LiteralLength), short_lengths(Field::MatchLength)];

#[cold]
fn long_lengths(literals: u32, length: u32) -> [Length; 2] {
    [length_code(Field::LiteralLength, literals), length_code(Field::MatchLength, length)]
}

/// Codes one sequence and updates the recent offsets as the decoder will. One that is 0 is unknown.
#[inline(always)]
pub(super) fn code(Sequence { literals, length, offset }: Sequence, recent: &mut [u32; 3]) -> Coded {
    let [first, second, third] = *recent;
    let shift = u32::from(literals == 0);
    let is_first = offset == select(literals == 0, 0, first);
    let mut field = select(offset == third, 3 - shift, offset + 3);
    field = select(offset == second, 2 - shift, field);
    field = select(is_first, 1, field);
    let kept = select(offset == second, third, second);
    *recent = [offset, select(is_first, second, first), select(is_first, third, kept)];

    let [ll, ml] = if ((literals | length) as usize) < SHORT {
        [SHORT_LENGTHS[0][literals as usize % SHORT], SHORT_LENGTHS[1][length as usize % SHORT]]
    } else {
        long_lengths(literals, length)
    };
    let offset_bits = (field | 1).ilog2();
    let upper = u64::from(field ^ 1 << offset_bits).wrapping_shl(ml.extra_bits.into()) | u64::from(ml.extra);
    Coded {
        extra: upper.wrapping_shl(ll.extra_bits.into()) | u64::from(ll.extra),
        symbols: [ll.symbol, offset_bits as u8, ml.symbol],
        extra_bits: ll.extra_bits + ml.extra_bits + offset_bits as u8,
    }
}
