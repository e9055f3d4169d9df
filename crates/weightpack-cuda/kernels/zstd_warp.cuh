// Warp-wide sums and copies, for the Zstandard and LZ4 kernels.
#pragma once

#include "warp.cuh"

using i64 = long long;

// Going through a shuffle tells the compiler that the lanes agree.
INLINE u32 warp_id() { return __shfl_sync(ALL_LANES, threadIdx.x / LANES, 0); }
INLINE u32 warp_in_grid() { return blockIdx.x * (blockDim.x / LANES) + warp_id(); }

// Says that a pointer which was read from a record is to device memory. Otherwise each access would ask.
template <class T>
INLINE T* global(T* pointer) {
#ifdef __CUDACC__
    __builtin_assume(__isGlobal(pointer));
#endif
    return pointer;
}

INLINE u32 lanes_below() { return ones(lane_id()); }
INLINE u32 lanes_up_to() { return 2 * lanes_below() + 1; }
INLINE u32 lanes_where(bool vote) { return __ballot_sync(ALL_LANES, vote); }
INLINE bool any_lane(bool vote) { return __any_sync(ALL_LANES, vote); }
INLINE u32 highest_bit(u32 bits) { return 31 - __clz(bits); }

template <class T>
INLINE T from_lane(T value, u32 lane) {
    return __shfl_sync(ALL_LANES, value, lane);
}

INLINE u32 warp_sum(u32 value) { return from_lane(running_sum(value), LANES - 1); }

INLINE u32 warp_max(u32 value) {
#pragma unroll
    for (u32 by = 1; by < LANES; by *= 2) value = max(value, __shfl_xor_sync(ALL_LANES, value, by));
    return value;
}

// A little-endian number of `len` bytes, at any alignment.
template <class T = u32>
INLINE T load(const u8* bytes, u32 len = sizeof(T)) {
    T value = 0;
#pragma unroll
    for (u32 i = 0; i < sizeof(T); i++) {
        if (i < len) value |= T(bytes[i]) << 8 * i;
    }
    return value;
}

// The four bytes from `bytes[at]` on, where those outside the first `len` count as zero.
INLINE u32 load_within(const u8* bytes, int at, u32 len) {
    u32 word = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        if (u32(at + i) < len) word |= u32(bytes[at + i]) << 8 * i;
    }
    return word;
}

INLINE void move_few(u8* to, const u8* from, u32 len) {
    const u8 byte = lane_id() < len ? from[lane_id()] : 0;
    __syncwarp();
    if (lane_id() < len) to[lane_id()] = byte;
}

// Copies at any alignment. The ranges may overlap if `from` is the later one. Every lane sees the result.
INLINE void warp_move(u8* to, const u8* from, u32 len) {
    constexpr u32 DEPTH = 4, MARGIN = 4;
    // The body reads whole words around its bytes, so the head and the tail keep it a margin from the ends.
    const u32 head = min(len, MARGIN + u32(-u64(to + MARGIN) % 16));
    const u32 units = len - head < MARGIN ? 0 : (len - head - MARGIN) / 16;
    move_few(to, from, head);
    const u32 skew = u64(from + head) % 4;
    const u32* words = reinterpret_cast<const u32*>(from + head - skew);
#pragma unroll 1
    for (u32 first = 0; first < units; first += DEPTH * LANES) {
        u32 held[DEPTH][5];
#pragma unroll
        for (u32 row = 0; row < DEPTH; row++) {
            const u32 unit = min(first + row * LANES + lane_id(), units - 1);
#pragma unroll
            for (u32 i = 0; i < 5; i++) held[row][i] = (words + 4 * unit)[i];
        }
        __syncwarp();
#pragma unroll
        for (u32 row = 0; row < DEPTH; row++) {
            const u32 unit = first + row * LANES + lane_id();
            const auto word = [&](u32 i) { return __funnelshift_r(held[row][i], held[row][i + 1], 8 * skew); };
            if (unit < units) reinterpret_cast<uint4*>(to + head)[unit] = {word(0), word(1), word(2), word(3)};
        }
    }
    const u32 done = head + 16 * units;
    move_few(to + done, from + done, len - done);
    __syncwarp();
}

INLINE void warp_fill(u8* to, u8 byte, u32 len) {
    const u32 head = min(len, u32(-u64(to) % 16)), units = (len - head) / 16, word = byte * 0x01010101u;
    const u32 tail = head + 16 * units + lane_id();
    if (lane_id() < head) to[lane_id()] = byte;
    for (u32 unit = lane_id(); unit < units; unit += LANES) {
        reinterpret_cast<uint4*>(to + head)[unit] = {word, word, word, word};
    }
    if (tail < len) to[tail] = byte;
}
