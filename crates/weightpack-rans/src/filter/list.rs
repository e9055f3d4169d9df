//! Bit strings, and lists of small numbers in a Rice code.

use crate::Error;
use crate::chunk::Cursor;

/// In place of a list's number of low bits, says that all its numbers are the same.
const CONSTANT: u8 = 255;

/// Appends to a string of bits, from the lowest up.
#[derive(Default)]
pub(super) struct BitWriter {
    bytes: Vec<u8>,
    position: usize,
}

impl BitWriter {
    /// Each item is a number and its count of bits, at most 32.
    #[inline(always)]
    pub(super) fn extend(&mut self, items: impl ExactSizeIterator<Item = (u32, u32)>) {
        self.bytes.resize(self.bytes.len().max(self.position / 8 + 4 * items.len() + 8), 0);
        let (mut at, mut held) = (self.position / 8, self.position as u32 % 8);
        let mut word = u64::from(self.bytes[at]);
        for (bits, count) in items {
            word |= u64::from(bits) << held;
            held += count;
            self.bytes[at..at + 8].copy_from_slice(&word.to_le_bytes());
            (at, word, held) = (at + held as usize / 8, word >> (held & !7), held % 8);
        }
        self.position = 8 * at + held as usize;
    }

    /// Fills the last byte with zeros, and returns the string so far.
    pub(super) fn pad(&mut self) -> &[u8] {
        self.position = self.position.next_multiple_of(8);
        &self.bytes[..self.position / 8]
    }
}

/// At least 57 bits from this position on. The string goes on with zeros.
#[inline(always)]
pub(crate) fn peek(bytes: &[u8], position: usize) -> u64 {
    let rest = bytes.get(position / 8..).unwrap_or_default();
    let word = match rest.first_chunk() {
        Some(&word) => u64::from_le_bytes(word),
        None => rest.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)),
    };
    word >> (position % 8)
}

/// A list's centre, its number of low bits and its length in bits.
fn choose(list: &[i16]) -> (i16, u8, usize) {
    let sum: i64 = list.iter().map(|&number| i64::from(number)).sum();
    let centre = (2 * sum + list.len() as i64).div_euclid(2 * list.len().max(1) as i64) as i16;
    let largest = list.iter().map(|&number| fold(number, centre)).max().unwrap_or(0);
    let cost = |low: u8| list.iter().map(|&n| (fold(n, centre) >> low) as usize + 1 + usize::from(low)).sum();
    // A high part is under 32, so that a decoder finds it in one look.
    let choices = (0..12).filter(|low| largest > 0 && largest >> low < 32).take(5);
    let (bits, low) = choices.map(|low| (cost(low), low)).min().unwrap_or((0, CONSTANT));
    (centre, low, bits)
}

/// Numbers differences 0, -1, 1, -2 and so on.
fn fold(number: i16, centre: i16) -> u32 {
    let difference = number.wrapping_sub(centre);
    u32::from((difference << 1 ^ difference >> 15) as u16)
}

/// The bits that a list takes.
pub(super) fn cost(list: &[i16]) -> usize {
    choose(list).2
}

pub(super) fn write(list: &[i16], out: &mut Vec<u8>) {
    let (centre, low, _) = choose(list);
    out.extend(centre.to_le_bytes());
    out.push(low);
    if low != CONSTANT {
        let mut writer = BitWriter::default();
        for &number in list {
            let (high, rest) = (fold(number, centre) >> low, fold(number, centre) & ((1 << low) - 1));
            writer.extend([(1 << high, high + 1), (rest, low.into())].into_iter());
        }
        out.extend_from_slice(writer.pad());
    }
}

pub(super) fn read(cursor: &mut Cursor<'_>, count: usize) -> Result<Vec<i16>, Error> {
    let (centre, low) = (i16::from_le_bytes(cursor.array()?), cursor.byte()?);
    let (mut list, mut position) = (vec![centre; count], 0);
    for number in if low == CONSTANT { &mut [][..] } else { &mut list } {
        let bits = peek(cursor.rest(), position);
        let high = bits.trailing_zeros();
        if high >= 32 || low >= 12 {
            return Err(Error::Corrupt("a filter's list is malformed"));
        }
        let folded = high << low | (bits >> (high + 1)) as u32 & ((1 << low) - 1);
        *number = centre.wrapping_add((folded >> 1) as i16 ^ -(folded as i16 & 1));
        position += (high + 1 + u32::from(low)) as usize;
    }
    cursor.take(position.div_ceil(8))?;
    Ok(list)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_come_back() {
        let outlier = [vec![0; 999], vec![i16::MIN]].concat();
        for list in [vec![], vec![7; 9], vec![i16::MIN, i16::MAX, 0], (-40..90).collect(), outlier] {
            let mut bytes = Vec::new();
            write(&list, &mut bytes);
            assert_eq!(bytes.len(), 3 + cost(&list).div_ceil(8));
            let mut cursor = Cursor::new(&bytes);
            assert_eq!(read(&mut cursor, list.len()), Ok(list));
            assert_eq!(cursor.finish(), Ok(()));
        }
    }
}
