//! The run-time choice of instruction set, and the vector operations that differ between sets.
//!
//! A hot loop is written once as an `#[inline(always)]` function, generic over [`Simd`] if it needs
//! to be. [`dispatch!`] compiles it for each set and picks one. Every set gives the same results.
#![allow(unsafe_code)]

#[cfg(target_arch = "aarch64")]
mod neon;

/// An instruction set that this processor is known to have.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Cpu {
    Baseline,
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon),
}

impl Cpu {
    /// The best set available, or the target's baseline if `portable`.
    pub fn select(portable: bool) -> Self {
        match portable {
            true => Self::Baseline,
            #[cfg(target_arch = "x86_64")]
            false => avx2::Avx2::detect().map_or(Self::Baseline, Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            false => neon::Neon::detect().map_or(Self::Baseline, Self::Neon),
            #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
            false => Self::Baseline,
        }
    }
}

/// Evaluates `$body` in a function of its own, compiled for `$cpu`, with `$simd` bound to its [`Simd`].
macro_rules! dispatch {
    ($cpu:expr, |$simd:pat_param| $body:expr) => {
        match $cpu {
            $crate::cpu::Cpu::Baseline => $crate::cpu::Baseline.run(
                #[inline(always)]
                |$simd| $body,
            ),
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::Cpu::Avx2(avx2) => avx2.run(
                #[inline(always)]
                |$simd| $body,
            ),
            #[cfg(target_arch = "aarch64")]
            $crate::cpu::Cpu::Neon(neon) => neon.run(
                #[inline(always)]
                |$simd| $body,
            ),
        }
    };
}
pub(crate) use dispatch;

/// Vector operations.
pub(crate) trait Simd: Copy {
    /// The first `period` bytes of `seed`, over and over. `period` is from 1 to 16.
    fn repeat(self, seed: [u8; 16], period: usize) -> [u8; 32];

    /// As many low bits of `word` as the low byte of `count` says, which is under 64.
    fn low_bits(self, word: u64, count: u32) -> u64;

    /// How many leading bytes `a` and `b` share.
    fn common_prefix(self, a: &[u8; 32], b: &[u8; 32]) -> usize;

    /// Bit `i` tells whether `stamp - row[i]` is from 1 to `reach`, which is not 0.
    fn row_hits(self, row: &[u32; 8], stamp: u32, reach: u32) -> u32;

    /// Puts `stamp` first in `row` and drops the last entry. `N` is a multiple of 8.
    fn row_push<const N: usize>(self, row: &mut [u32; N], stamp: u32);
}

/// `CYCLES[period][i]` is `i % period`.
static CYCLES: [[u8; 32]; 17] = {
    let mut table = [[0; 32]; 17];
    let mut i = 32;
    while i < 17 * 32 {
        table[i / 32][i % 32] = (i % 32 % (i / 32)) as u8;
        i += 1;
    }
    table
};

/// What every processor of the target has.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Baseline;

impl Baseline {
    #[inline(never)]
    pub fn run<R>(self, body: impl FnOnce(Self) -> R) -> R {
        body(self)
    }
}

impl Simd for Baseline {
    #[inline(always)]
    fn low_bits(self, word: u64, count: u32) -> u64 {
        word & !u64::MAX.wrapping_shl(count)
    }

    #[inline(always)]
    fn repeat(self, seed: [u8; 16], period: usize) -> [u8; 32] {
        if period == 1 {
            return [seed[0]; 32];
        }
        CYCLES[period].map(|i| seed[usize::from(i & 15)])
    }

    #[inline(always)]
    fn common_prefix(self, a: &[u8; 32], b: &[u8; 32]) -> usize {
        for (i, (a, b)) in a.as_chunks().0.iter().zip(b.as_chunks().0).enumerate() {
            let difference = u64::from_le_bytes(*a) ^ u64::from_le_bytes(*b);
            if difference != 0 {
                return i * 8 + difference.trailing_zeros() as usize / 8;
            }
        }
        32
    }

    #[inline(always)]
    fn row_hits(self, row: &[u32; 8], stamp: u32, reach: u32) -> u32 {
        let hit = |entry: u32| stamp.wrapping_sub(entry).wrapping_sub(1) < reach;
        (0..8).fold(0, |hits, i| hits | u32::from(hit(row[i])) << i)
    }

    #[inline(always)]
    fn row_push<const N: usize>(self, row: &mut [u32; N], stamp: u32) {
        let old = *row;
        row[1..].copy_from_slice(&old[..N - 1]);
        row[0] = stamp;
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::{CYCLES, Simd};

    /// Proof that the processor has AVX2, BMI1, BMI2, LZCNT and POPCNT.
    #[derive(Clone, Copy, Debug)]
    pub(crate) struct Avx2(());

    impl Avx2 {
        pub fn detect() -> Option<Self> {
            let present = is_x86_feature_detected!("avx2")
                && is_x86_feature_detected!("bmi1")
                && is_x86_feature_detected!("bmi2")
                && is_x86_feature_detected!("lzcnt")
                && is_x86_feature_detected!("popcnt");
            present.then_some(Self(()))
        }

        #[inline(always)]
        pub fn run<R>(self, body: impl FnOnce(Self) -> R) -> R {
            #[target_feature(enable = "avx2,bmi1,bmi2,lzcnt,popcnt")]
            #[inline(never)]
            fn with_features<R>(proof: Avx2, body: impl FnOnce(Avx2) -> R) -> R {
                body(proof)
            }
            // SAFETY: `self` exists only if `detect` found these features.
            unsafe { with_features(self, body) }
        }
    }

    impl Simd for Avx2 {
        #[inline(always)]
        fn low_bits(self, word: u64, count: u32) -> u64 {
            // SAFETY: `self` proves BMI2.
            unsafe { _bzhi_u64(word, count) }
        }

        #[inline(always)]
        fn repeat(self, seed: [u8; 16], period: usize) -> [u8; 32] {
            // SAFETY: `self` proves AVX2, and both loads cover exactly their arrays.
            unsafe {
                let seed = _mm256_broadcastsi128_si256(_mm_loadu_si128(seed.as_ptr().cast()));
                let cycle = _mm256_loadu_si256(CYCLES[period].as_ptr().cast());
                transmute::<__m256i, [u8; 32]>(_mm256_shuffle_epi8(seed, cycle))
            }
        }

        #[inline(always)]
        fn common_prefix(self, a: &[u8; 32], b: &[u8; 32]) -> usize {
            // SAFETY: `self` proves AVX2, and both loads cover exactly their arrays.
            let equal = unsafe {
                let (a, b) = (_mm256_loadu_si256(a.as_ptr().cast()), _mm256_loadu_si256(b.as_ptr().cast()));
                _mm256_movemask_epi8(_mm256_cmpeq_epi8(a, b))
            };
            equal.trailing_ones() as usize
        }

        #[inline(always)]
        fn row_hits(self, row: &[u32; 8], stamp: u32, reach: u32) -> u32 {
            // SAFETY: `self` proves AVX2, and the load covers exactly the array.
            unsafe {
                let stamp = _mm256_set1_epi32(stamp.wrapping_sub(1) as i32);
                let gap = _mm256_sub_epi32(stamp, _mm256_loadu_si256(row.as_ptr().cast()));

                let capped = _mm256_min_epu32(gap, _mm256_set1_epi32(reach.wrapping_sub(1) as i32));
                _mm256_movemask_ps(_mm256_castsi256_ps(_mm256_cmpeq_epi32(gap, capped))) as u32
            }
        }

        #[inline(always)]
        fn row_push<const N: usize>(self, row: &mut [u32; N], stamp: u32) {
            // SAFETY: `self` proves AVX2, and each load and store covers exactly its array.
            unsafe {
                let mut carried = _mm256_castsi128_si256(_mm_cvtsi32_si128(stamp as i32));
                for part in row.as_chunks_mut::<8>().0 {
                    let part = part.as_mut_ptr().cast();
                    let turned = _mm256_permutevar8x32_epi32(
                        _mm256_loadu_si256(part),
                        _mm256_setr_epi32(7, 0, 1, 2, 3, 4, 5, 6),
                    );
                    _mm256_storeu_si256(part, _mm256_blend_epi32::<1>(turned, carried));
                    carried = turned;
                }
            }
        }
    }
}
