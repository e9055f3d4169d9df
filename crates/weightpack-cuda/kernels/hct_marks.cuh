// A block of threads' share of an HCT bitmap.
#pragma once
#include "half.cuh"

namespace hct {

constexpr u32 THREADS = 256;
// A thread reads one word of the bitmap.
constexpr u32 BLOCK = 32 * THREADS;

// It lives in shared memory.
struct Marks {
    u32 words[THREADS], ranks[THREADS], warp_counts[THREADS / LANES];

    // Every thread gives its word.
    INLINE void set(u32 word) {
        const u32 through = running_sum(__popc(word));
        if (lane_id() == LANES - 1) warp_counts[threadIdx.x / LANES] = through;
        __syncthreads();
        u32 rank = through - __popc(word);
        for (u32 warp = 0; warp < threadIdx.x / LANES; warp++) rank += warp_counts[warp];
        words[threadIdx.x] = word;
        ranks[threadIdx.x] = rank;
        __syncthreads();
    }

    INLINE bool has(u32 position) const { return words[position / 32] >> position % 32 & 1; }

    // The number of marks before a position.
    INLINE u32 rank(u32 position) const { return ranks[position / 32] + __popc(words[position / 32] & ones(position % 32)); }
};

}  // namespace hct
