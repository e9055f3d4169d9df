// XXH3-64 with no seed, taken by a whole block of threads.
#pragma once
#include "warp.cuh"

namespace xxh3 {

constexpr u32 THREADS = 512;

// The specification's default secret. Outside a function, its name in the PTX would have a hash of this file's path.
INLINE u64 secret_word(u32 number) {
    static const u64 words[24] = {
        0xbe4ba423396cfeb8, 0x1cad21f72c81017c, 0xdb979083e96dd4de, 0x1f67b3b7a4a44072,
        0x78e5c0cc4ee679cb, 0x2172ffcc7dd05a82, 0x8e2443f7744608b8, 0x4c263a81e69035e0,
        0xcb00c391bb52283c, 0xa32e531b8b65d088, 0x4ef90da297486471, 0xd8acdea946ef1938,
        0x3f349ce33f76faa8, 0x1d4f0bc7c7bbdcf9, 0x3159b4cd4be0518a, 0x647378d9c97e9fc8,
        0xc3ebd33483acc5ea, 0xeb6313faffa081c5, 0x49daf0b751dd0d17, 0x9e68d429265516d3,
        0xfca1477d58be162b, 0xce31d07ad1b8f88f, 0x280416958f3acb45, 0x7e404bbbcafbd7af,
    };
    return words[number];
}

// It reads the aligned word that `at` lies in, and the next.
INLINE u64 read_u64(const u8* at) {
    const u64* word = reinterpret_cast<const u64*>(u64(at) / 8 * 8);
    const u32 skew = u64(at) % 8 * 8;
    return __ldg(word) >> skew | __ldg(word + 1) << 1 << (63 - skew);
}

// These two read nothing past the word.
INLINE u64 read_aligned_u64(const u8* at) { return __ldg(reinterpret_cast<const u64*>(at)); }

INLINE u64 read_u64_by_bytes(const u8* at) {
    u64 word = 0;
#pragma unroll 1
    for (u32 i = 0; i < 8; i++) word |= u64(__ldg(at + i)) << 8 * i;
    return word;
}

// What stripes add to one of XXH3's eight accumulators: a product for itself, and a sum for its neighbour.
struct Sums {
    u64 own = 0, other = 0;

    INLINE void add(u64 word, u64 key) {
        own += u64(u32(word ^ key)) * u32((word ^ key) >> 32);
        other += word;
    }

    INLINE u64 total() const { return own + __shfl_xor_sync(ALL_LANES, other, 1); }
};

INLINE u64 fold_product(u64 a, u64 b) { return a * b ^ __umul64hi(a, b); }

// Thread 0 gets the hash of more than 240 bytes. Within each KiB the accumulators only add, so eight threads sum each
// KiB on their own. What remains in a chain is one scramble for each.
template <u64 READ(const u8*) = read_u64>
INLINE u64 long_hash(const u8* bytes, u32 len) {
    constexpr u32 TEAMS = THREADS / 8;
    __shared__ u64 keys[24], sums[2][TEAMS][8];
    const u32 member = threadIdx.x % 8, team = threadIdx.x / 8, whole = (len - 1) / 1024;
    if (threadIdx.x < 24) keys[threadIdx.x] = secret_word(threadIdx.x);
    __syncthreads();

    const u64 starts[] = {0xc2b2ae3d, 0x9e3779b185ebca87, 0xc2b2ae3d27d4eb4f, 0x165667b19e3779f9,
                          0x85ebca77c2b2ae63, 0x85ebca77, 0x27d4eb2f165667c5, 0x9e3779b1};
    u64 accumulator = 0;
#pragma unroll
    for (u32 i = 0; i < 8; i++) accumulator = member == i ? starts[i] : accumulator;
    const u64 scramble_key = keys[16 + member];
    for (u32 done = 0, turn = 0; done < whole; done += TEAMS, turn ^= 1) {
        Sums sum;
        if (done + team < whole) {
            const u8* at = bytes + u64(done + team) * 1024 + 8 * member;
#pragma unroll
            for (u32 stripe = 0; stripe < 16; stripe++) sum.add(READ(at + 64 * stripe), keys[stripe + member]);
        }
        sums[turn][team][member] = sum.total();
        __syncthreads();
        if (team > 0) continue;
#pragma unroll 8
        for (u32 i = 0; i < min(TEAMS, whole - done); i++) {
            accumulator += sums[turn][i][member];
            accumulator = (accumulator ^ accumulator >> 47 ^ scramble_key) * 0x9e3779b1u;
        }
    }
    if (threadIdx.x >= LANES) return 0;

    const auto key_at = [&](u32 byte) { return keys[byte / 8] >> byte % 8 * 8 | keys[byte / 8 + 1] << (64 - byte % 8 * 8); };
    Sums sum;
    for (u32 stripe = 0; stripe < (len - 1) % 1024 / 64; stripe++) {
        sum.add(READ(bytes + u64(whole) * 1024 + 64 * stripe + 8 * member), keys[stripe + member]);
    }
    sum.add(READ(bytes + len - 64 + 8 * member), key_at(121 + 8 * member));
    accumulator = (accumulator + sum.total()) ^ key_at(11 + 8 * member);
    u64 hash = fold_product(accumulator, __shfl_xor_sync(ALL_LANES, accumulator, 1));
    hash += __shfl_xor_sync(ALL_LANES, hash, 2);
    hash += __shfl_xor_sync(ALL_LANES, hash, 4) + len * starts[1];
    hash = (hash ^ hash >> 37) * 0x165667919e3779f9;
    return hash ^ hash >> 32;
}

}  // namespace xxh3
