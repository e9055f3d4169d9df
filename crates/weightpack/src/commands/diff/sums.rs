//! Adding up how the values of two tensors differ.

use super::{ValueChange, numbers};
use crate::{Dtype, Tensor};

/// The bytes of the same values in two tensors.
pub(super) struct Block<'a> {
    pub(super) a: &'a [u8],
    pub(super) b: &'a [u8],
    pub(super) a_type: Dtype,
    pub(super) b_type: Dtype,
    pub(super) has_numbers: bool,
}

#[derive(Clone, Default)]
pub(super) struct Sums {
    changed: u64,
    non_finite: u64,
    max_difference: f64,
    squared_differences: f64,
    /// Of A's values.
    squares: f64,
}

impl Block<'_> {
    pub(super) fn sums(&self) -> Sums {
        if !self.has_numbers {
            return Sums { changed: self.count_other_bits(1), ..Sums::default() };
        }
        let mut sums = Sums::default();
        for (a, b) in numbers::read(self.a_type, self.a).into_iter().zip(numbers::read(self.b_type, self.b)) {
            let differs = a.to_bits() != b.to_bits() && !(a.is_nan() && b.is_nan());
            sums.changed += u64::from(differs);
            if a.is_finite() && b.is_finite() {
                sums.max_difference = sums.max_difference.max((a - b).abs());
                sums.squared_differences += (a - b) * (a - b);
                sums.squares += a * a;
            } else {
                sums.non_finite += u64::from(differs);
            }
        }
        // As numbers, two NaNs would be the same, and so would two long integers that round alike.
        if self.a_type == self.b_type && self.a_type.bits() >= 8 {
            sums.changed = self.count_other_bits(self.a_type.bits() as usize / 8);
        }
        sums
    }

    fn count_other_bits(&self, width: usize) -> u64 {
        fn count<const WIDTH: usize>(a: &[u8], b: &[u8]) -> usize {
            a.as_chunks::<WIDTH>().0.iter().zip(b.as_chunks::<WIDTH>().0).filter(|(a, b)| a != b).count()
        }
        let count = match width {
            _ if self.a == self.b => return 0,
            1 => count::<1>,
            2 => count::<2>,
            4 => count::<4>,
            _ => count::<8>,
        };
        count(self.a, self.b) as u64
    }
}

impl Sums {
    pub(super) fn add(&mut self, other: &Self) {
        self.changed += other.changed;
        self.non_finite += other.non_finite;
        self.max_difference = self.max_difference.max(other.max_difference);
        self.squared_differences += other.squared_differences;
        self.squares += other.squares;
    }

    /// `a` is the tensor of which these are the sums.
    pub(super) fn into_change(self, a: &Tensor, has_numbers: bool) -> ValueChange {
        ValueChange {
            values: if has_numbers { a.shape().iter().product() } else { a.byte_len() as u64 },
            changed: self.changed,
            non_finite: self.non_finite,
            max_difference: has_numbers.then_some(self.max_difference),
            relative_error: (self.squares > 0.0).then(|| (self.squared_differences / self.squares).sqrt()),
        }
    }
}
