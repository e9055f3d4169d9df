// The digest by which a difference knows its base: a sum with a term for each 4-byte word. docs/format.md defines it.
#pragma once
#include "warp.cuh"

INLINE u64 digest_term(u32 index, u32 word) {
    const u32 key = (index + 1) * 0x9e3779b1;
    return u64(word) * ((key ^ key >> 15) * 0x85ebca6b | 1);
}

// One thread's share of the terms for a stretch of the bytes. It starts at a multiple of 16, and ends at one or at their end.
template <u32 THREADS>
INLINE u64 digest_share(const u8* bytes, u32 start, u32 end, u32 thread) {
    const u32 vectors_end = u64(bytes) % 16 == 0 ? end / 16 : start / 16;
    u64 sum = 0;
#pragma unroll 4
    for (u32 i = start / 16 + thread; i < vectors_end; i += THREADS) {
        const uint4 four = __ldg(reinterpret_cast<const uint4*>(bytes) + i);
        sum += digest_term(4 * i, four.x) + digest_term(4 * i + 1, four.y);
        sum += digest_term(4 * i + 2, four.z) + digest_term(4 * i + 3, four.w);
    }
#pragma unroll 1
    for (u32 index = 4 * vectors_end + thread; 4 * index < end; index += THREADS) {
        u32 word = 0;
#pragma unroll
        for (u32 i = 0; i < 4; i++) word |= 4 * index + i < end ? u32(__ldg(bytes + 4 * index + i)) << 8 * i : 0;
        sum += digest_term(index, word);
    }
    return sum;
}

INLINE u64 sum_of_shares(u64 share) {
    for (u32 by = 1; by < LANES; by *= 2) share += __shfl_xor_sync(ALL_LANES, share, by);
    return share;
}
