//! XXH3-64 with AVX-512, which `twox-hash` lacks. Its AVX2 code takes over a fifth of verifying an archive.
#![allow(unsafe_code)]

use std::arch::x86_64::*;

use bytemuck::{cast, pod_read_unaligned};
use twox_hash::xxhash3_64::{DEFAULT_SECRET_LENGTH, SecretBuffer};

const STRIPE: usize = 64;
const STRIPES_IN_BLOCK: usize = 16;
const BLOCK: usize = STRIPE * STRIPES_IN_BLOCK;

const PRIMES_32: [u64; 3] = [0x9E37_79B1, 0x85EB_CA77, 0xC2B2_AE3D];
const PRIMES_64: [u64; 5] = [
    0x9E37_79B1_85EB_CA87,
    0xC2B2_AE3D_27D4_EB4F,
    0x1656_67B1_9E37_79F9,
    0x85EB_CA77_C2B2_AE63,
    0x27D4_EB2F_1656_67C5,
];
const AVALANCHE: u64 = 0x1656_6791_9E37_79F9;

/// Where in the secret the keys of the steps after a block's stripes start.
const SCRAMBLE_KEY: usize = DEFAULT_SECRET_LENGTH - STRIPE;
const LAST_STRIPE_KEY: usize = SCRAMBLE_KEY - 7;
const MERGE_KEY: usize = 11;

/// The hash, unless the bytes are few or the processor has no use for this code.
pub(super) fn hash(bytes: &[u8]) -> Option<u64> {
    // Processors from before VBMI2 lower their clock for these instructions.
    let is_fast = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512vbmi2");
    // SAFETY: the processor has the feature.
    (is_fast && bytes.len() > BLOCK).then(|| unsafe { hash_blocks(bytes) })
}

#[target_feature(enable = "avx512f")]
fn hash_blocks(bytes: &[u8]) -> u64 {
    let secret = SecretBuffer::default().into_secret();
    let key = |start: usize| -> __m512i { pod_read_unaligned(&secret[start..][..STRIPE]) };
    let stripe_keys: [__m512i; STRIPES_IN_BLOCK] = std::array::from_fn(|stripe| key(8 * stripe));
    let scramble_key = key(SCRAMBLE_KEY);

    let ([small_1, small_2, small_3], [large_1, large_2, large_3, large_4, large_5]) = (PRIMES_32, PRIMES_64);
    let mut sums = cast([small_3, large_1, large_2, large_3, large_4, small_2, large_5, small_1]);
    // The last byte always belongs to the last stripe, which may overlap the one before it.
    let (blocks, rest) = bytes[..bytes.len() - 1].as_chunks::<BLOCK>();
    for block in blocks {
        sums = scramble(accumulate(sums, block, &stripe_keys), scramble_key);
    }
    sums = accumulate(sums, rest, &stripe_keys);
    sums = accumulate(sums, &bytes[bytes.len() - STRIPE..], &[key(LAST_STRIPE_KEY)]);

    let merged: [u64; 8] = cast(_mm512_xor_si512(sums, key(MERGE_KEY)));
    let mut hash = (bytes.len() as u64).wrapping_mul(large_1);
    for &[first, second] in merged.as_chunks().0 {
        let product = u128::from(first) * u128::from(second);
        hash = hash.wrapping_add(product as u64 ^ (product >> 64) as u64);
    }
    hash = (hash ^ hash >> 37).wrapping_mul(AVALANCHE);
    hash ^ hash >> 32
}

/// Adds the whole stripes of `bytes`. A lane also takes its neighbour's words, which are summed first and swapped once.
#[inline]
#[target_feature(enable = "avx512f")]
fn accumulate(mut sums: __m512i, bytes: &[u8], keys: &[__m512i]) -> __m512i {
    let mut words = _mm512_setzero_si512();
    for (stripe, &key) in bytes.as_chunks::<STRIPE>().0.iter().zip(keys) {
        let stripe = cast(*stripe);
        let keyed = _mm512_xor_si512(stripe, key);
        sums = _mm512_add_epi64(sums, _mm512_mul_epu32(keyed, _mm512_srli_epi64::<32>(keyed)));
        words = _mm512_add_epi64(words, stripe);
    }
    _mm512_add_epi64(sums, _mm512_shuffle_epi32::<_MM_PERM_BADC>(words))
}

#[inline]
#[target_feature(enable = "avx512f")]
fn scramble(sums: __m512i, key: __m512i) -> __m512i {
    let keyed = _mm512_xor_si512(_mm512_xor_si512(sums, _mm512_srli_epi64::<47>(sums)), key);
    _mm512_mullox_epi64(keyed, _mm512_set1_epi64(PRIMES_32[0] as i64))
}

#[cfg(test)]
mod tests {
    use twox_hash::XxHash3_64;
    use weightpack_testkit::samples::Rng;
    use weightpack_testkit::skip_for_hardware;

    use super::*;

    #[test]
    fn it_equals_the_library_at_every_length_and_alignment() {
        let mut rng = Rng(1);
        let bytes = Vec::from_iter((0..(1 << 20) + STRIPE).map(|_| rng.below(256) as u8));
        if hash(&bytes).is_none() {
            return skip_for_hardware("the processor lacks AVX-512 with VBMI2");
        }
        for len in (BLOCK + 1..=4 * BLOCK + 1).chain([(1 << 20) - 1, 1 << 20]) {
            let part = &bytes[rng.below(STRIPE)..][..len];
            assert_eq!(hash(part), Some(XxHash3_64::oneshot(part)), "{len}");
        }
    }
}
