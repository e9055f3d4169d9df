//! The sparse codec, a bit at a time.

use super::{Bytes, require};

struct Bits<'a> {
    data: &'a [u8],
    at: usize,
}

impl Bits<'_> {
    fn int(&mut self, count: u64) -> u64 {
        let mut number = 0;
        for place in 0..count {
            let byte = self.data.get(self.at / 8).copied().unwrap_or(0);
            number |= u64::from(byte >> (self.at % 8) & 1) << place;
            self.at += 1;
        }
        number
    }

    fn zeros(&mut self) -> Option<u64> {
        let mut zeros = 0;
        while self.int(1) == 0 {
            require(self.at < 8 * self.data.len())?;
            zeros += 1;
        }
        Some(zeros)
    }

    fn rice(&mut self, k: u64) -> Option<usize> {
        Some((self.zeros()? << k | self.int(k)).min(1 << 24) as usize)
    }

    fn exp_golomb(&mut self, k: u64) -> Option<i64> {
        let b = self.zeros()? + k;
        require(b <= 32)?;
        Some((1 << b | self.int(b)) as i64 - (1 << k))
    }
}

fn leb128(bytes: &mut Bytes<'_>) -> Option<usize> {
    let mut number = 0;
    for place in 0..4 {
        let byte = bytes.int(1)?;
        number |= (byte % 128) << (7 * place);
        if byte < 128 {
            return Some(number);
        }
    }
    None
}

/// A class's changes: for each, the number of its member and its delta.
fn changes(main: &[u8], second: &[u8]) -> Vec<(usize, i64)> {
    let mut main = Bits { data: main, at: 0 };
    let mut second = Bits { data: second, at: 0 };
    let (mode, k) = (main.int(1), main.int(5));
    let mut changes = Vec::new();
    if mode == 1 {
        while let Some(zigzag) = main.exp_golomb(k) {
            changes.push((changes.len(), if zigzag % 2 == 0 { zigzag / 2 } else { -(zigzag + 1) / 2 }));
        }
        return changes;
    }
    let mut member = 0;
    while let Some(skipped) = main.rice(k) {
        changes.push((member + skipped, if main.int(1) == 1 { -1 } else { 1 }));
        member += skipped + 1;
    }
    let (k2, k3) = (second.int(5), second.int(5));
    let mut change = 0;
    while let Some(skipped) = second.rice(k2)
        && let Some(size) = second.exp_golomb(k3)
        && let Some((_, delta)) = changes.get_mut(change + skipped)
    {
        *delta *= size + 2;
        change += skipped + 1;
    }
    changes
}

/// Decodes a payload of the sparse codec, given the bytes of the base.
pub fn sparse(payload: &[u8], old: &[u8]) -> Option<Vec<u8>> {
    let mut new = old.to_vec();
    if payload.is_empty() {
        return Some(new);
    }
    let mut bytes = Bytes::new(payload);
    let (width, shift, classes) =
        *[(2, 7, 32), (2, 10, 32), (4, 23, 32), (1, 3, 16), (1, 2, 32)].get(bytes.int(1)?)?;
    require(old.len().is_multiple_of(width))?;
    let mask = bytes.int(4)?;
    let mut lens = Vec::new();
    for class in (0..32).filter(|class| mask >> class & 1 == 1) {
        let first = leb128(&mut bytes)?;
        lens.push((class, first / 2, if first % 2 == 1 { leb128(&mut bytes)? } else { 0 }));
    }

    let values: Vec<_> =
        old.chunks(width).map(|value| Bytes::new(value).int(width)).collect::<Option<_>>()?;
    let top = 1 << (8 * width - 1);
    let level = |value: usize| if value & top == 0 { value } else { value ^ (top - 1) };
    for (class, main_len, second_len) in lens {
        let members: Vec<_> =
            (0..values.len()).filter(|&at| (values[at] >> shift) % classes == class).collect();
        for (member, delta) in changes(bytes.take(main_len)?, bytes.take(second_len)?) {
            if let Some(&at) = members.get(member) {
                let moved = (level(values[at]) as i64 + delta).rem_euclid(2 * top as i64);
                new[at * width..][..width].copy_from_slice(&level(moved as usize).to_le_bytes()[..width]);
            }
        }
    }
    bytes.is_done().then_some(new)
}
