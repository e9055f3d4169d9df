//! Symbol frequencies, and their layout over the slots by the alias method.
//!
//! The slots are dealt into as many buckets as there are symbols, and a bucket holds at most two symbols.
//! A 32-symbol table therefore fits in vector registers, or in one register across a warp.

use crate::Error;
use crate::chunk::Cursor;

/// Frequencies add up to `1 << PRECISION`.
pub(crate) const PRECISION: u32 = 12;
pub(crate) const SLOTS: usize = 1 << PRECISION;
/// The alphabet that decodes from registers.
pub(crate) const NARROW: usize = 32;
/// The alphabet of whole bytes.
pub(crate) const WIDE: usize = 256;

/// One bucket of the alias layout. Slot `s` lies in bucket `s % symbols`, at offset `s / symbols`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bucket {
    /// The frequency of the symbol whose number is the bucket's.
    pub frequency: u16,
    /// Offsets below this belong to that symbol, and the offset is the slot's rank within the symbol.
    pub own: u8,
    /// The symbol of the other offsets.
    pub alias: u8,
    /// What turns one of those offsets into its rank within `alias`.
    pub adjust: i16,
}

/// A valid table of 32 or 256 symbols.
#[derive(Clone, Debug)]
pub struct Table {
    buckets: Vec<Bucket>,
}

impl Table {
    /// The buckets, one for each symbol.
    #[doc(hidden)]
    pub fn buckets(&self) -> &[Bucket] {
        &self.buckets
    }

    /// Scales counts to frequencies. At least two must be above zero, and each of those gets a slot.
    pub(crate) fn from_counts(counts: &[u32]) -> Self {
        let total: u64 = counts.iter().map(|&count| u64::from(count)).sum();
        let share = |count: u32| (u64::from(count) * SLOTS as u64 + total / 2) / total;
        let mut frequencies: Vec<u16> =
            counts.iter().map(|&count| share(count).max(u64::from(count > 0)) as u16).collect();
        let mut sum: usize = frequencies.iter().map(|&f| usize::from(f)).sum();
        // Going from f to f + 1 slots saves close to count / (f + 1/2), in some unit.
        let worth = |symbol: usize, f: u16| (u64::from(counts[symbol]) << 20) / (2 * u64::from(f) + 1);
        while sum != SLOTS {
            let symbols = 0..counts.len();
            if sum < SLOTS {
                let best = symbols.max_by_key(|&s| worth(s, frequencies[s]));
                frequencies[best.expect("the alphabet is not empty")] += 1;
                sum += 1;
            } else {
                let spare = symbols.filter(|&s| frequencies[s] > 1);
                let least = spare.min_by_key(|&s| worth(s, frequencies[s] - 1));
                frequencies[least.expect("there are more slots than symbols")] -= 1;
                sum -= 1;
            }
        }
        Self::lay_out(&frequencies)
    }

    pub(crate) fn read(cursor: &mut Cursor<'_>, symbols: usize) -> Result<Self, Error> {
        let mut frequencies = [0; WIDE];
        let frequencies = &mut frequencies[..symbols];
        for frequency in frequencies.iter_mut() {
            *frequency = match cursor.byte()? {
                small @ ..128 => small.into(),
                low => u16::from(low & 127) | u16::from(cursor.byte()?) << 7,
            };
        }
        let sum: usize = frequencies.iter().map(|&f| usize::from(f)).sum();
        if sum != SLOTS || frequencies.contains(&(SLOTS as u16)) {
            return Err(Error::Corrupt("a frequency table does not add up"));
        }
        Ok(Self::lay_out(frequencies))
    }

    pub(crate) fn write(&self, out: &mut Vec<u8>) {
        for bucket in &self.buckets {
            match bucket.frequency {
                small @ ..128 => out.push(small as u8),
                large => out.extend([large as u8 | 128, (large >> 7) as u8]),
            }
        }
    }

    fn lay_out(frequencies: &[u16]) -> Self {
        let size = (SLOTS / frequencies.len()) as u16;
        let symbols = || (0..=u8::MAX).zip(frequencies.iter().copied());
        let mut buckets: Vec<_> =
            symbols().map(|(alias, frequency)| Bucket { frequency, alias, ..Bucket::default() }).collect();
        let mut short = Vec::with_capacity(buckets.len());
        short.extend(symbols().filter(|&(_, f)| f < size));
        let mut ample = Vec::with_capacity(buckets.len());
        ample.extend(symbols().filter(|&(_, f)| f >= size));
        while let Some((symbol, left)) = short.pop() {
            let (donor, stock) = ample.pop().expect("the frequencies fill the buckets exactly");
            buckets[usize::from(symbol)].own = left as u8;
            buckets[usize::from(symbol)].alias = donor;
            let stock = stock - (size - left);
            if stock < size { &mut short } else { &mut ample }.push((donor, stock));
        }
        let mut ranks: Vec<i16> = buckets.iter().map(|bucket| bucket.own.into()).collect();
        for bucket in &mut buckets {
            let rank = &mut ranks[usize::from(bucket.alias)];
            bucket.adjust = *rank - i16::from(bucket.own);
            *rank = bucket.adjust + size as i16;
        }
        Self { buckets }
    }

    /// Calls `visit(slot, symbol, rank)` for every slot.
    #[inline]
    pub(crate) fn for_each_slot(&self, mut visit: impl FnMut(usize, usize, usize)) {
        let symbols = self.buckets.len();
        for (number, bucket) in self.buckets.iter().enumerate() {
            for offset in 0..usize::from(bucket.own) {
                visit(offset * symbols + number, number, offset);
            }
            for offset in usize::from(bucket.own)..SLOTS / symbols {
                let rank = offset.wrapping_add_signed(bucket.adjust.into());
                visit(offset * symbols + number, bucket.alias.into(), rank);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rank_of_every_symbol_has_exactly_one_slot() {
        let shapes: [fn(usize) -> u32; 4] =
            [|_| 7, |s| 1 << (s % 24), |s| if s == 3 { u32::MAX } else { 1 }, |s| u32::from(s % 19 == 1)];
        for (shape, symbols) in shapes.into_iter().flat_map(|shape| [(shape, NARROW), (shape, WIDE)]) {
            let counts: Vec<u32> = (0..symbols).map(shape).collect();
            let table = Table::from_counts(&counts);
            let mut ranks = vec![Vec::new(); symbols];
            table.for_each_slot(|_, symbol, rank| ranks[symbol].push(rank));
            for ((ranks, bucket), count) in ranks.iter_mut().zip(table.buckets()).zip(counts) {
                ranks.sort_unstable();
                assert_eq!(*ranks, (0..usize::from(bucket.frequency)).collect::<Vec<_>>());
                assert_eq!(bucket.frequency > 0, count > 0);
            }
        }
    }
}
