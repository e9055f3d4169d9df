//! Writing the tables of a trained dictionary.

use super::fse;
use super::histogram::Histogram;
use super::huffman::HuffmanCode;
use crate::format::Field;

/// Appends tables for the symbols `seen`, as `DictionaryHeader::parse` reads them. They also have room for every
/// other literal and length, and for every offset up to `max_offset`.
pub(in crate::encode) fn describe_tables(seen: &Histogram, max_offset: usize, out: &mut Vec<u8>) {
    let mut literals = seen.literals;
    let mut code = HuffmanCode::EMPTY;
    let total = complete(&mut literals);
    code.choose_lengths(&literals, total as usize);
    assert!(code.describe(out), "255 weights of 11 kinds take under 128 bytes");

    for field in [Field::Offset, Field::MatchLength, Field::LiteralLength] {
        let mut symbols = field.codes().len();
        if field == Field::Offset {
            symbols = symbols.min((max_offset + 3).ilog2() as usize + 1);
        }
        let counts = &mut { seen.fields[field as usize] }[..symbols];
        let total = complete(counts);
        fse::describe(&fse::normalise(counts, total, field.max_log()), out);
    }
}

/// Scales the counts down to those of a block, which the builders of tables expect, and leaves none at zero.
/// Returns their sum.
fn complete(counts: &mut [u32]) -> u32 {
    let divisor = 1 + (counts.iter().sum::<u32>() >> 16);
    counts.iter_mut().for_each(|count| *count = *count / divisor + 1);
    counts.iter().sum()
}
