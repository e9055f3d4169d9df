// Resolves the matches of a long frame with all its blocks at once.
//
// Each byte of a span of blocks gets a link: zero for a literal, or else the distance to the byte that it copies.
// Every byte then follows links until it meets a literal or leaves the span. It publishes each step, so chains
// halve as in pointer jumping; but any value that a link ever had is a true one, so no thread waits for another.
#pragma once

#include "zstd_records.cuh"

constexpr u32 CHASE_THREADS = 256;
constexpr u32 CHASE_DEPTH = 8;

// Where a block's links are. The span starts at block `first`, and has room for `widest` links a block.
struct Links {
    u32* of_block;
    u32 earlier;  // links of the same piece before those

    INLINE Links(const Block* blocks, u32 index, const Piece* pieces, u32 first, u32 widest, u32* links) {
        const u32 leader = max(first, pieces[blocks[index].piece].first_block);
        earlier = blocks[index].out - blocks[leader].out;
        of_block = links + (leader - first) * widest + earlier;
    }
};

INLINE void chase(const Block* blocks, const Piece* pieces, u32 first, u32 widest, u32* all_links) {
    constexpr u32 PART = CHASE_THREADS * CHASE_DEPTH;
    const u32 parts = (widest + PART - 1) / PART, index = first + blockIdx.x / parts;
    const Block& block = blocks[index];
    const u32 start = blockIdx.x % parts * PART + threadIdx.x;
    if (start >= block.len || block.kind == ABANDONED || (block.kind != LZ4 && block.sequences == 0)) return;
    const Links place(blocks, index, pieces, first, widest, all_links);
    volatile u32* links = place.of_block + start;
    u8* out = global(block.out) + start;

    u32 distances[CHASE_DEPTH], moving = 0;
#pragma unroll
    for (u32 k = 0; k < CHASE_DEPTH; k++)
        distances[k] = start + k * CHASE_THREADS < block.len ? links[k * CHASE_THREADS] : 0;
#pragma unroll
    for (u32 k = 0; k < CHASE_DEPTH; k++) moving |= u32(distances[k] != 0) << k;
    while (moving != 0) {
        u32 steps[CHASE_DEPTH];
#pragma unroll
        for (u32 k = 0; k < CHASE_DEPTH; k++) {
            const bool inside = moving >> k & 1 && distances[k] <= place.earlier + start + k * CHASE_THREADS;
            steps[k] = inside ? links[int(k * CHASE_THREADS - distances[k])] : 0;
        }
        moving = 0;
#pragma unroll
        for (u32 k = 0; k < CHASE_DEPTH; k++) {
            if (steps[k] == 0) continue;
            links[k * CHASE_THREADS] = distances[k] += steps[k];
            moving |= 1 << k;
        }
    }
    u8 bytes[CHASE_DEPTH];
#pragma unroll
    for (u32 k = 0; k < CHASE_DEPTH; k++) bytes[k] = distances[k] != 0 ? *(out + k * CHASE_THREADS - distances[k]) : 0;
#pragma unroll
    for (u32 k = 0; k < CHASE_DEPTH; k++) {
        if (distances[k] != 0) out[k * CHASE_THREADS] = bytes[k];
    }
}
