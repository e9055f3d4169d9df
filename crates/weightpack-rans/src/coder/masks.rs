//! Masks with one bit for each of 64 values, in one version for each instruction set.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

use super::{Isa, Kind};

/// The bytes that are counted at a time. Four bits hold the count for one lane of a vector.
pub(crate) const BLOCK: usize = 256;
/// The values that are counted at a time, which are half of the classes.
pub(crate) const HALF: usize = 16;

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

    /// A bit for each byte that has this value.
    #[inline(always)]
    fn equal_to(self, bytes: &[u8; 64], value: u8) -> u64 {
        let mut flags = [0; 64];
        for (flag, &byte) in flags.iter_mut().zip(bytes) {
            *flag = if byte == value { 255 } else { 0 };
        }
        self.top_bits(&flags)
    }

    /// Multiplies each word of a line by its factor, and adds the products to the sums, two to each.
    #[inline(always)]
    fn add_products(self, line: &[u8; 64], factors: &[u32; 16], sums: &mut [u64; 8]) {
        for (index, &word) in line.as_chunks().0.iter().enumerate() {
            let product = u64::from(u32::from_le_bytes(word)) * u64::from(factors[index]);
            sums[index / 2] = sums[index / 2].wrapping_add(product);
        }
    }

    /// Of the bytes whose top bit is that of `top`, it adds each to the count of its low nibble. It returns whether there
    /// are others. The counts wrap.
    fn count_nibbles(self, bytes: &[u8; BLOCK], top: u8, counts: &mut [u32; HALF]) -> bool;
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
            #[cfg(target_arch = "aarch64")]
            Kind::Neon(_) => work.run(Portable),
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
    fn count_nibbles(self, bytes: &[u8; BLOCK], top: u8, counts: &mut [u32; HALF]) -> bool {
        let mut counted = 0;
        for (nibble, count) in (0..).zip(counts) {
            // These sums fit a byte, and so vectorise well.
            for part in bytes.as_chunks::<128>().0 {
                let sum = part
                    .iter()
                    .fold(0u8, |sum, &byte| sum.wrapping_add(u8::from(byte & 0x8f == top | nibble)));
                *count = count.wrapping_add(sum.into());
                counted += usize::from(sum);
            }
        }
        counted < BLOCK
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
    fn add_products(self, line: &[u8; 64], factors: &[u32; 16], sums: &mut [u64; 8]) {
        for half in 0..2 {
            // SAFETY: `self` proves the features, and the loads and the stores cover the arrays.
            unsafe {
                let words = _mm256_loadu_si256(line.as_ptr().cast::<__m256i>().add(half));
                let factors = _mm256_loadu_si256(factors.as_ptr().cast::<__m256i>().add(half));
                let even = _mm256_mul_epu32(words, factors);
                let odd = _mm256_mul_epu32(_mm256_srli_epi64::<32>(words), _mm256_srli_epi64::<32>(factors));
                let sums = sums.as_mut_ptr().cast::<__m256i>().add(half);
                _mm256_storeu_si256(
                    sums,
                    _mm256_add_epi64(_mm256_loadu_si256(sums), _mm256_add_epi64(even, odd)),
                );
            }
        }
    }

    #[inline(always)]
    fn count_nibbles(self, bytes: &[u8; BLOCK], top: u8, counts: &mut [u32; HALF]) -> bool {
        /// Table `n` has a one in its low nibble for value `n`, and one in its high nibble for `n + 8`.
        static ONES: [[u8; 32]; 8] = {
            let mut tables = [[0; 32]; 8];
            let mut index = 0;
            while index < 32 {
                tables[index % 8][index] = if index % 16 < 8 { 1 } else { 16 };
                index += 1;
            }
            tables
        };
        // SAFETY: `self` proves the features, and the loads and the stores cover the arrays.
        unsafe {
            let zero = _mm256_setzero_si256();
            // A shuffle gives zero for an index whose top bit is set.
            let mut indices = [zero; BLOCK / 32];
            let mut any = zero;
            for (index, bytes) in indices.iter_mut().zip(bytes.as_chunks::<32>().0) {
                *index =
                    _mm256_xor_si256(_mm256_loadu_si256(bytes.as_ptr().cast()), _mm256_set1_epi8(top as i8));
                any = _mm256_or_si256(any, *index);
            }
            let (mut lows, mut wholes) = ([zero; 8], [zero; 8]);
            for (number, table) in ONES.iter().enumerate() {
                let table = _mm256_loadu_si256(table.as_ptr().cast());
                let mut sums = zero;
                for index in indices {
                    sums = _mm256_add_epi8(sums, _mm256_shuffle_epi8(table, index));
                }
                lows[number] = _mm256_sad_epu8(_mm256_and_si256(sums, _mm256_set1_epi8(15)), zero);
                wholes[number] = _mm256_sad_epu8(sums, zero);
            }
            let (lows, wholes) = (totals(lows), totals(wholes));
            let highs = _mm256_srli_epi32::<4>(_mm256_sub_epi32(wholes, lows));
            for (eight, more) in counts.as_chunks_mut::<8>().0.iter_mut().zip([lows, highs]) {
                let eight = eight.as_mut_ptr().cast();
                _mm256_storeu_si256(eight, _mm256_add_epi32(_mm256_loadu_si256(eight), more));
            }
            _mm256_movemask_epi8(any) != 0
        }
    }
}

/// The sum of each vector's four 64-bit numbers, which are under 2^14, in 32 bits.
///
/// # Safety
///
/// The processor has AVX2.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn totals([a, b, c, d, e, f, g, h]: [__m256i; 8]) -> __m256i {
    // SAFETY: the caller's duty.
    unsafe {
        let first = _mm256_packus_epi32(_mm256_packus_epi32(a, b), _mm256_packus_epi32(c, d));
        let second = _mm256_packus_epi32(_mm256_packus_epi32(e, f), _mm256_packus_epi32(g, h));
        let halves = _mm256_add_epi16(
            _mm256_blend_epi32::<0xf0>(first, second),
            _mm256_permute2x128_si256::<0x21>(first, second),
        );
        _mm256_madd_epi16(halves, _mm256_set1_epi16(1))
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
    fn add_products(self, line: &[u8; 64], factors: &[u32; 16], sums: &mut [u64; 8]) {
        self.avx2.add_products(line, factors, sums);
    }

    #[inline(always)]
    fn count_nibbles(self, bytes: &[u8; BLOCK], top: u8, counts: &mut [u32; HALF]) -> bool {
        self.avx2.count_nibbles(bytes, top, counts)
    }
}
