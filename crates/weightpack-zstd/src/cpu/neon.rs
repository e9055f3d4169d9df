//! The vector operations with NEON. Plain copies need nothing here, since they compile to its loads and stores.

use std::arch::aarch64::*;

use super::{Baseline, CYCLES, Simd};

/// Proof that the processor has NEON, and is little-endian.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        cfg!(all(target_feature = "neon", target_endian = "little")).then_some(Self(()))
    }

    #[inline(never)]
    pub fn run<R>(self, body: impl FnOnce(Self) -> R) -> R {
        body(self)
    }
}

impl Simd for Neon {
    #[inline(always)]
    fn low_bits(self, word: u64, count: u32) -> u64 {
        Baseline.low_bits(word, count)
    }

    #[inline(always)]
    fn repeat(self, seed: [u8; 16], period: usize) -> [u8; 32] {
        let mut pattern = [0; 32];
        // SAFETY: `self` proves NEON, and the loads and the stores cover exactly their arrays.
        unsafe {
            let (seed, cycle) = (vld1q_u8(seed.as_ptr()), CYCLES[period].as_ptr());
            vst1q_u8(pattern.as_mut_ptr(), vqtbl1q_u8(seed, vld1q_u8(cycle)));
            vst1q_u8(pattern.as_mut_ptr().add(16), vqtbl1q_u8(seed, vld1q_u8(cycle.add(16))));
        }
        pattern
    }

    /// Most matches end within a word or two, which is sooner than a mask can come out of a vector.
    #[inline(always)]
    fn common_prefix(self, a: &[u8; 32], b: &[u8; 32]) -> usize {
        Baseline.common_prefix(a, b)
    }

    #[inline(always)]
    fn row_hits(self, row: &[u32; 8], stamp: u32, reach: u32) -> u32 {
        const BITS: [u16; 8] = [1, 2, 4, 8, 16, 32, 64, 128];
        // SAFETY: `self` proves NEON, and the loads cover exactly their arrays.
        unsafe {
            let (stamp, reach) = (vdupq_n_u32(stamp.wrapping_sub(1)), vdupq_n_u32(reach));
            let first = vcltq_u32(vsubq_u32(stamp, vld1q_u32(row.as_ptr())), reach);
            let second = vcltq_u32(vsubq_u32(stamp, vld1q_u32(row.as_ptr().add(4))), reach);
            let hits = vmovn_high_u32(vmovn_u32(first), second);
            vaddvq_u16(vandq_u16(hits, vld1q_u16(BITS.as_ptr()))).into()
        }
    }

    #[inline(always)]
    fn row_push<const N: usize>(self, row: &mut [u32; N], stamp: u32) {
        // SAFETY: `self` proves NEON, and each load and store covers exactly its array.
        unsafe {
            let mut carried = vdupq_n_u32(stamp);
            for part in row.as_chunks_mut::<4>().0 {
                let old = vld1q_u32(part.as_ptr());
                vst1q_u32(part.as_mut_ptr(), vextq_u32::<3>(carried, old));
                carried = old;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use weightpack_testkit::samples::Rng;

    use super::*;

    #[test]
    fn each_operation_gives_what_the_baseline_gives() {
        let (neon, mut rng) = (Neon::detect().unwrap(), Rng(5));
        for case in 0..2000 {
            let (seed, period) = (std::array::from_fn(|_| rng.bits() as u8), 1 + case % 16);
            assert_eq!(neon.repeat(seed, period), Baseline.repeat(seed, period));

            let (stamp, reach) = ([3, rng.bits() as u32][case % 2], 1 + rng.below(12) as u32);
            let row: [u32; 16] =
                std::array::from_fn(|_| stamp.wrapping_add(2).wrapping_sub(rng.below(20) as u32));
            let eight = row.first_chunk().unwrap();
            assert_eq!(neon.row_hits(eight, stamp, reach), Baseline.row_hits(eight, stamp, reach));

            let (mut pushed, mut expected) = (row, row);
            neon.row_push(&mut pushed, stamp);
            Baseline.row_push(&mut expected, stamp);
            assert_eq!(pushed, expected);
        }
    }
}
