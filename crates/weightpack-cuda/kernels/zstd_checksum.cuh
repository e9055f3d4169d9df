// XXH64 for Zstandard and XXH32 for LZ4, with a seed of zero. Each is four serial chains.
#pragma once

#include "zstd_records.cuh"

constexpr u32 HASH_WARPS = 4;
constexpr u32 HASH_ROWS = 8;

template <class Word>
INLINE Word rotate(Word word, u32 by) {
    return word << by | word >> (8 * sizeof(Word) - by);
}

struct Xxh32 {
    using Word = u32;
    static constexpr u32 P1 = 0x9e3779b1, P2 = 0x85ebca77, P3 = 0xc2b2ae3d, P4 = 0x27d4eb2f, P5 = 0x165667b1, TURN = 13;

    INLINE static u32 absorb(u32 hash, u32) { return hash; }

    INLINE static u32 finish(u32 hash, const u8* rest, u32 len) {
        for (; len >= 4; len -= 4, rest += 4) hash = rotate(hash + load(rest) * P3, 17) * P4;
        for (; len > 0; len--) hash = rotate(hash + *rest++ * P5, 11) * P1;
        hash = (hash ^ hash >> 15) * P2;
        hash = (hash ^ hash >> 13) * P3;
        return hash ^ hash >> 16;
    }
};

struct Xxh64 {
    using Word = u64;
    static constexpr u64 P1 = 0x9e3779b185ebca87, P2 = 0xc2b2ae3d27d4eb4f, P3 = 0x165667b19e3779f9,
                         P4 = 0x85ebca77c2b2ae63, P5 = 0x27d4eb2f165667c5;
    static constexpr u32 TURN = 31;

    INLINE static u64 mix(u64 word) { return rotate(word * P2, TURN) * P1; }
    INLINE static u64 absorb(u64 hash, u64 chain) { return (hash ^ mix(chain)) * P1 + P4; }

    INLINE static u32 finish(u64 hash, const u8* rest, u32 len) {
        for (; len >= 8; len -= 8, rest += 8) hash = rotate(hash ^ mix(load<u64>(rest)), 27) * P1 + P4;
        for (; len >= 4; len -= 4, rest += 4) hash = rotate(hash ^ load(rest) * P1, 23) * P2 + P3;
        for (; len > 0; len--) hash = rotate(hash ^ *rest++ * P5, 11) * P1;
        hash = (hash ^ hash >> 33) * P2;
        hash = (hash ^ hash >> 29) * P3;
        return hash ^ hash >> 32;
    }
};

// The low 32 bits of the hash. The whole warp loads and multiplies, and four lanes run the chains.
template <class Hash>
INLINE u32 warp_hash(const u8* bytes, u32 len) {
    using Word = typename Hash::Word;
    constexpr u32 STRIPE = 4 * sizeof(Word), BATCH = HASH_ROWS * LANES;
    __shared__ Word products[HASH_WARPS][BATCH];
    Word* mine = products[warp_id()];
    const u32 words = len / STRIPE * 4, lane = lane_id();
    const bool aligned = u64(bytes) % sizeof(Word) == 0;
    Word chain = lane == 0 ? Hash::P1 + Hash::P2 : lane == 1 ? Hash::P2 : lane == 2 ? 0 : 0 - Hash::P1;
    // Each turn loads a batch, and meanwhile works through the one before.
    for (u32 first = 0, ready = 0; first < words || ready > 0; first += BATCH) {
        Word loaded[HASH_ROWS] = {};
#pragma unroll
        for (u32 row = 0; row < HASH_ROWS; row++) {
            const u32 word = first + row * LANES + lane;
            if (word >= words) continue;
            loaded[row] =
                aligned ? reinterpret_cast<const Word*>(bytes)[word] : load<Word>(bytes + word * sizeof(Word));
        }
#pragma unroll 8
        for (u32 i = lane; lane < 4 && i < ready; i += 4) chain = rotate(chain + mine[i], Hash::TURN) * Hash::P1;
        __syncwarp();
#pragma unroll
        for (u32 row = 0; row < HASH_ROWS; row++) mine[row * LANES + lane] = loaded[row] * Hash::P2;
        __syncwarp();
        ready = first < words ? min(BATCH, words - first) : 0;
    }
    const Word chains[4] = {from_lane(chain, 0), from_lane(chain, 1), from_lane(chain, 2), from_lane(chain, 3)};
    Word hash = rotate(chains[0], 1) + rotate(chains[1], 7) + rotate(chains[2], 12) + rotate(chains[3], 18);
#pragma unroll
    for (u32 i = 0; i < 4; i++) hash = Hash::absorb(hash, chains[i]);
    return Hash::finish((words > 0 ? hash : Hash::P5) + len, bytes + len / STRIPE * STRIPE, len % STRIPE);
}

// A frame whose checksum is left to the host, where one chain runs several times as fast.
struct LongFrame {
    const u8* content;
    u64 len;
    u32 piece, checksum;
};

// Checks the frame that `block` ends, if it does. One of over `longest` bytes is listed instead: the first entry of
// `long_frames` counts the others.
template <class Hash>
INLINE void check_content(const Block& block, Outcome* outcomes, u32 longest, LongFrame* long_frames) {
    if (block.kind == ABANDONED || ~block.frame.flags & (LAST | CONTENT_CHECKSUM)) return;
    const u8* content = global(block.out) - block.history;
    const u64 len = block.history + block.len;
    if (len > longest) {
        if (lane_id() == 0)
            long_frames[1 + atomicAdd(&long_frames->piece, 1u)] = {content, len, block.piece, block.checksum};
    } else if (warp_hash<Hash>(content, len) != block.checksum) {
        report(outcomes, block, BAD_CHECKSUM);
    }
}
