//! Masks with one bit for each of 64 values, in one version for each instruction set.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use super::{Isa, Kind};

/// The masks that [`Masks::count_shared`] takes at a time.
pub(crate) const ROW: usize = 16;

/// The operations on masks that compilers do not find by themselves.
pub(crate) trait Masks: Copy {
    /// The top bit of each byte.
    fn top_bits(self, bytes: &[u8; 64]) -> u64;

    /// The byte that starts at bit `shift` of each 2-byte value.
    #[inline(always)]
    fn bytes_at(self, values: &[[u8; 2]; 64], shift: u32) -> [u8; 64] {
        let mut bytes = [0; 64];
        for (byte, &value) in bytes.iter_mut().zip(values) {
            *byte = (u16::from_le_bytes(value) >> shift) as u8;
        }
        bytes
    }

    /// The position of the set bit that has `rank` set bits under it. There must be one.
    fn select(self, mask: u64, rank: u32) -> u32;

    /// Counts the bits that two rows of masks share, from `start` on. It writes the count before each mask, and
    /// returns that after the last.
    fn count_shared(self, a: &[u64; ROW], b: &[u64; ROW], start: i16, before: &mut [i16; ROW]) -> i16;
}

/// Work that is compiled for each instruction set. Its method must be inlined.
pub(crate) trait MaskWork {
    fn run(self, masks: impl Masks);
}

impl Isa {
    #[inline(always)]
    pub(crate) fn with_masks(self, work: impl MaskWork) {
        match self.0 {
            Kind::Portable => work.run(Portable),
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2(cpu) => cpu.run(
                #[inline(always)]
                || work.run(cpu),
            ),
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512(cpu) => cpu.run(
                #[inline(always)]
                || work.run(cpu),
            ),
        }
    }
}

#[derive(Clone, Copy)]
struct Portable;

impl Masks for Portable {
    #[inline(always)]
    fn top_bits(self, bytes: &[u8; 64]) -> u64 {
        let mut mask = 0;
        for (index, &word) in bytes.as_chunks::<8>().0.iter().enumerate() {
            // The product has the eight bits side by side in its top byte.
            let tops = u64::from_le_bytes(word) & 0x8080_8080_8080_8080;
            mask |= tops.wrapping_mul(0x0002_0408_1020_4081) >> 56 << (8 * index);
        }
        mask
    }

    #[inline(always)]
    fn select(self, mut mask: u64, rank: u32) -> u32 {
        for _ in 0..rank {
            mask &= mask - 1;
        }
        mask.trailing_zeros()
    }

    #[inline(always)]
    fn count_shared(self, a: &[u64; ROW], b: &[u64; ROW], mut total: i16, before: &mut [i16; ROW]) -> i16 {
        for index in 0..ROW {
            before[index] = total;
            total += (a[index] & b[index]).count_ones() as i16;
        }
        total
    }
}

#[cfg(target_arch = "x86_64")]
impl Masks for super::avx2::Avx2 {
    #[inline(always)]
    fn top_bits(self, bytes: &[u8; 64]) -> u64 {
        // SAFETY: `self` proves the features, and the two loads cover the array.
        let (low, high) = unsafe {
            let halves = bytes.as_ptr().cast::<__m256i>();
            (
                _mm256_movemask_epi8(_mm256_loadu_si256(halves)),
                _mm256_movemask_epi8(_mm256_loadu_si256(halves.add(1))),
            )
        };
        u64::from(low as u32) | u64::from(high as u32) << 32
    }

    #[inline(always)]
    fn bytes_at(self, values: &[[u8; 2]; 64], shift: u32) -> [u8; 64] {
        let mut bytes = [0; 64];
        for half in 0..2 {
            // SAFETY: `self` proves the features, and the loads and the stores cover the arrays.
            unsafe {
                let from = values.as_ptr().cast::<__m256i>().add(2 * half);
                let (count, byte) = (_mm_cvtsi32_si128(shift as i32), _mm256_set1_epi16(255));
                let first = _mm256_and_si256(_mm256_srl_epi16(_mm256_loadu_si256(from), count), byte);
                let second = _mm256_and_si256(_mm256_srl_epi16(_mm256_loadu_si256(from.add(1)), count), byte);
                let in_order = _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packus_epi16(first, second));
                _mm256_storeu_si256(bytes.as_mut_ptr().cast::<__m256i>().add(half), in_order);
            }
        }
        bytes
    }

    #[inline(always)]
    fn select(self, mask: u64, rank: u32) -> u32 {
        // SAFETY: `self` proves the features.
        unsafe { _pdep_u64(1 << rank, mask) }.trailing_zeros()
    }

    #[inline(always)]
    fn count_shared(self, a: &[u64; ROW], b: &[u64; ROW], start: i16, before: &mut [i16; ROW]) -> i16 {
        // SAFETY: `self` proves the features, and the loads and the store cover the arrays.
        unsafe {
            let nibble = _mm256_set1_epi8(15);
            let ones =
                _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 1, 2, 1, 2, 2, 3, 1, 2, 2, 3, 2, 3, 3, 4));
            let mut counts = [_mm256_setzero_si256(); 4];
            for (index, count) in counts.iter_mut().enumerate() {
                let shared = _mm256_and_si256(
                    _mm256_loadu_si256(a.as_ptr().add(4 * index).cast()),
                    _mm256_loadu_si256(b.as_ptr().add(4 * index).cast()),
                );
                let low = _mm256_shuffle_epi8(ones, _mm256_and_si256(shared, nibble));
                let high =
                    _mm256_shuffle_epi8(ones, _mm256_and_si256(_mm256_srli_epi16::<4>(shared), nibble));
                *count = _mm256_sad_epu8(_mm256_add_epi8(low, high), _mm256_setzero_si256());
            }
            let packed = _mm256_packus_epi32(
                _mm256_packus_epi32(counts[0], counts[1]),
                _mm256_packus_epi32(counts[2], counts[3]),
            );
            let counts = _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
            // Running sums within each half, of which the first half's last is then added to all the second.
            let mut sums = _mm256_add_epi16(counts, _mm256_slli_si256::<2>(counts));
            sums = _mm256_add_epi16(sums, _mm256_slli_si256::<4>(sums));
            sums = _mm256_add_epi16(sums, _mm256_slli_si256::<8>(sums));
            let lasts = _mm256_shuffle_epi8(sums, _mm256_set1_epi16(0x0f0e));
            sums = _mm256_add_epi16(sums, _mm256_permute2x128_si256::<0x08>(lasts, lasts));
            let starts = _mm256_add_epi16(_mm256_sub_epi16(sums, counts), _mm256_set1_epi16(start));
            _mm256_storeu_si256(before.as_mut_ptr().cast(), starts);
            start.wrapping_add(_mm256_extract_epi16::<15>(sums) as i16)
        }
    }
}

#[cfg(target_arch = "x86_64")]
impl Masks for super::avx512::Avx512 {
    #[inline(always)]
    fn top_bits(self, bytes: &[u8; 64]) -> u64 {
        // SAFETY: `self` proves the features, and the load covers the array.
        unsafe { _mm512_movepi8_mask(_mm512_loadu_si512(bytes.as_ptr().cast())) }
    }

    #[inline(always)]
    fn select(self, mask: u64, rank: u32) -> u32 {
        self.avx2.select(mask, rank)
    }

    #[inline(always)]
    fn count_shared(self, a: &[u64; ROW], b: &[u64; ROW], start: i16, before: &mut [i16; ROW]) -> i16 {
        self.avx2.count_shared(a, b, start, before)
    }
}
