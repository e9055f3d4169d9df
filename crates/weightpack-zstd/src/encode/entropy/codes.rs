//! Turning sequences into symbols and extra bits.

use std::hint::select_unpredictable as select;

use crate::cpu::Simd;
use crate::encode::parse::Sequence;
use crate::format::Field;
use crate::hint::unlikely;

/// A sequence as the bit stream needs it.
#[derive(Clone, Copy, Default)]
#[repr(C, packed(4))]
pub(super) struct Coded {
    /// The extra bits of the literal length, the match length and the offset, from the bottom up. Between
    /// the two steps of coding, the offset's field.
    pub extra: u64,
    /// The symbols in the order of `Field::ALL`, each under 64, then the number of extra bits.
    pub bytes: [u8; 4],
}

impl Coded {
    /// At most 16 + 16 + 31.
    #[inline(always)]
    pub fn extra_bits(&self) -> u32 {
        self.bytes[3].into()
    }
}

/// A length's share of [`Coded::bytes`].
const fn length_code(field: Field, value: u32) -> [u8; 4] {
    let codes = field.codes();
    let mut symbol = codes.len() - 1;
    while symbol > 0 && codes[symbol].base > value {
        symbol -= 1;
    }
    let mut bytes = [0, 0, 0, codes[symbol].extra_bits];
    bytes[field as usize] = symbol as u8;
    bytes
}

/// Lengths under this are looked up.
const SHORT: usize = 512;

const fn short_lengths(field: Field) -> [u32; SHORT] {
    let mut table = [0; SHORT];
    let mut value = 0;
    while value < SHORT {
        table[value] = u32::from_le_bytes(length_code(field, value as u32));
        value += 1;
    }
    table
}

static SHORT_LENGTHS: [[u32; SHORT]; 2] =
    [short_lengths(Field::LiteralLength), short_lengths(Field::MatchLength)];

/// The symbol for a literal length or a match length.
#[inline(always)]
pub(in crate::encode) fn length_symbol(field: Field, length: u32) -> usize {
    let (table, least) =
        if field == Field::LiteralLength { (&SHORT_LENGTHS[0], 0) } else { (&SHORT_LENGTHS[1], 3) };
    let symbol = |code: u32| usize::from(code.to_le_bytes()[field as usize] & 63);
    match table.get(length as usize) {
        Some(&code) => symbol(code),
        // Past the table each symbol has one more extra bit than the last.
        None => symbol(table[SHORT - 1]) + ((length - least).ilog2() - (SHORT - 1).ilog2()) as usize,
    }
}

/// The first step: returns the offset's field, and updates the recent offsets as the decoder will. One that
/// is 0 is unknown.
#[inline(always)]
pub(in crate::encode) fn offset_field(
    Sequence { literals, offset, .. }: Sequence,
    recent: &mut [u32; 3],
) -> u32 {
    let [first, second, third] = *recent;
    let has_literals = u32::from(literals != 0);
    let mut field = select(offset == third, 2 + has_literals, offset + 3);
    field = select(offset == second, 1 + has_literals, field);
    let kept = select(offset == second, third, second);
    let is_first = offset == first & has_literals.wrapping_neg();
    *recent = [offset, select(is_first, second, first), select(is_first, third, kept)];
    select(is_first, 1, field)
}

/// The second step.
#[inline(always)]
pub(super) fn code(simd: impl Simd, Sequence { literals, length, .. }: Sequence, field: u32) -> Coded {
    let [ll, ml] = if ((literals | length) as usize) < SHORT {
        [SHORT_LENGTHS[0][literals as usize % SHORT], SHORT_LENGTHS[1][length as usize % SHORT]]
    } else {
        unlikely();
        // Past the table each symbol has one more extra bit than the last.
        let long = |table: &[u32; SHORT], unit: u32, index: u32, value: u32| match table.get(index as usize) {
            Some(&code) => code,
            None => table[SHORT - 1] + (value.ilog2() - (SHORT - 1).ilog2()) * (unit | 1 << 24),
        };
        [long(&SHORT_LENGTHS[0], 1, literals, literals), long(&SHORT_LENGTHS[1], 1 << 16, length, length - 3)]
    };
    // Each symbol's values start at a multiple of their number, so the extra bits are the low bits.
    let offset_bits = 31 - field.leading_zeros();
    let upper = simd.low_bits(field.into(), offset_bits).wrapping_shl(ml >> 24)
        | simd.low_bits((length - 3).into(), ml >> 24);
    Coded {
        extra: upper.wrapping_shl(ll >> 24) | simd.low_bits(literals.into(), ll >> 24),
        bytes: (ll + ml + offset_bits * (1 << 8 | 1 << 24)).to_le_bytes(),
    }
}
