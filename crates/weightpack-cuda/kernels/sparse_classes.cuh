// Sorting a chunk's values into the sparse codec's classes. A warp takes a chunk, 1,024 values at a time. Each lane first
// reads 32 neighbouring values. After a trip through shared memory, lane c has a bit mask of the members of class c.
#pragma once
#include "warp.cuh"

namespace sparse {

// This mirrors src/sparse/mod.rs.
constexpr u32 WARPS = 4;
constexpr u32 CLASSES = 32;
constexpr u32 GROUP = LANES * 32;

// Mirrors `Values` in src/sparse/mod.rs.
struct Values {
    u32 len;
    u8 width;
    // Where a value's exponent starts, and how many of its bits are the class.
    u8 class_shift, class_bits;
    u8 unused;
};

// One warp's shared memory.
struct Masks {
    // Bit i of members[c][w] is set if value 32 w + i of the group is of class c. With four spare words in a row, the
    // lanes read their rows from different banks.
    alignas(16) u32 members[CLASSES][LANES + 4];
    // Likewise for the values that changed.
    alignas(16) u32 changed[LANES];
};

// The warp's chunk, and its place in the block. After a shuffle the compiler knows that all lanes have the same, and keeps
// what follows from them in the warp's own registers.
INLINE u32 chunk_number() { return __shfl_sync(ALL_LANES, u32(warp_number()), 0); }
INLINE u32 warp_in_block() { return __shfl_sync(ALL_LANES, threadIdx.x / LANES, 0); }

template <u32 WIDTH>
INLINE u32 read_value(const u8* chunk, u32 position) {
    const u8* at = chunk + position * WIDTH;
    if (WIDTH == 2 && u64(at) % 2 == 0) return *reinterpret_cast<const u16*>(at);
    if (WIDTH == 4 && u64(at) % 4 == 0) return *reinterpret_cast<const u32*>(at);
    u32 value = 0;
#pragma unroll
    for (u32 i = 0; i < WIDTH; i++) value |= u32(at[i]) << 8 * i;
    return value;
}

template <u32 WIDTH>
INLINE void write_value(u8* chunk, u32 position, u32 value) {
    u8* at = chunk + position * WIDTH;
    if (WIDTH == 2 && u64(at) % 2 == 0) {
        *reinterpret_cast<u16*>(at) = u16(value);
    } else if (WIDTH == 4 && u64(at) % 4 == 0) {
        *reinterpret_cast<u32*>(at) = value;
    } else {
#pragma unroll
        for (u32 i = 0; i < WIDTH; i++) at[i] = u8(value >> 8 * i);
    }
}

// The low bytes as a signed number.
template <u32 WIDTH>
INLINE int widen(u32 bits) { return int(bits << (32 - 8 * WIDTH)) >> (32 - 8 * WIDTH); }

// Neighbouring floats have neighbouring levels. The level of a level is the value again.
template <u32 WIDTH>
INLINE u32 level(u32 value) { return widen<WIDTH>(value) < 0 ? value ^ ones(8 * WIDTH - 1) : value; }

// Eight bits, from `shift` up, of each of four values in a vector. Any from past a value's top are undefined.
template <u32 WIDTH>
INLINE u32 four_bytes(uint4 vector, u32 quad, u32 shift) {
    const u32 words[] = {vector.x >> shift, vector.y >> shift, vector.z >> shift, vector.w >> shift};
    if constexpr (WIDTH == 1) return words[quad];
    else if constexpr (WIDTH == 2) return __byte_perm(words[2 * quad], words[2 * quad + 1], 0x6420);
    else return __byte_perm(__byte_perm(words[0], words[1], 0x40), __byte_perm(words[2], words[3], 0x40), 0x5410);
}

// Shifts bit `bit` of each of the four bytes into the bottom of the mask. The product gathers them in its top four bits.
INLINE u32 push_bits(u32 mask, u32 bytes, u32 bit) {
    return __funnelshift_l((bytes & 0x01010101u << bit) * (0x10204080u >> bit), mask, 4);
}

// Masks of a lane's 32 values, in the group that starts at value `first`. Only with COMPARES is the new chunk read.
template <u32 WIDTH, bool COMPARES>
struct LaneMasks {
    // Those within the chunk, those that differ in the new chunk, and those with each bit of their old exponent.
    u32 present = 0, changed = 0, planes[5] = {};

    INLINE LaneMasks(const u8* old_chunk, const u8* new_chunk, Values values, u32 first) {
        const u32 start = first + 32 * lane_id(), end = values.len / WIDTH;
        if (start + GROUP < end) {
            prefetch(old_chunk + (start + GROUP) * WIDTH);
            if (COMPARES) prefetch(new_chunk + (start + GROUP) * WIDTH);
        }
        if ((u64(old_chunk) | u64(new_chunk)) % 16 == 0 && start + 32 <= end) {
            read_vectors(old_chunk, new_chunk, start, values.class_shift);
        } else {
            read_singly(old_chunk, new_chunk, start, min(start + 32, end), values.class_shift);
        }
        if (values.class_bits == 4) planes[4] = 0;
    }

    INLINE void read_vectors(const u8* old_chunk, const u8* new_chunk, u32 start, u32 class_shift) {
        present = ~0u;
#pragma unroll 4
        for (int i = 2 * WIDTH - 1; i >= 0; i--) {
            const uint4 from = reinterpret_cast<const uint4*>(old_chunk + start * WIDTH)[i];
            const uint4 to = COMPARES ? reinterpret_cast<const uint4*>(new_chunk + start * WIDTH)[i] : from;
            const uint4 flips = {from.x ^ to.x, from.y ^ to.y, from.z ^ to.z, from.w ^ to.w};
#pragma unroll
            for (int quad = 4 / WIDTH - 1; quad >= 0; quad--) {
                const u32 exponents = four_bytes<WIDTH>(from, quad, class_shift);
#pragma unroll
                for (u32 bit = 0; bit < 5; bit++) planes[bit] = push_bits(planes[bit], exponents, bit);
                u32 any = 0;
#pragma unroll
                for (u32 byte = 0; byte < WIDTH; byte++) any |= four_bytes<WIDTH>(flips, quad, 8 * byte);
                if (COMPARES) changed = push_bits(changed, ((any & 0x7f7f7f7f) + 0x7f7f7f7f) | any, 7);
            }
        }
    }

    INLINE void read_singly(const u8* old_chunk, const u8* new_chunk, u32 start, u32 end, u32 class_shift) {
#pragma unroll 1
        for (u32 position = start; position < end; position++) {
            const u32 value = read_value<WIDTH>(old_chunk, position), own = 1u << position % 32;
            present |= own;
            if (COMPARES && value != read_value<WIDTH>(new_chunk, position)) changed |= own;
#pragma unroll
            for (u32 bit = 0; bit < 5; bit++) planes[bit] |= value >> (class_shift + bit) & 1 ? own : 0;
        }
    }
};

// The members of this lane's class within a group.
struct Members {
    const u32* masks;
    // How many lie in the first 128 values, the first 256, and so on.
    u32 counts[8];

    template <u32 WIDTH, bool COMPARES>
    INLINE Members(Masks& shared, const LaneMasks<WIDTH, COMPARES>& own) {
        __syncwarp();
#pragma unroll
        for (u32 of = 0; of < CLASSES; of++) {
            u32 mask = own.present;
#pragma unroll
            for (u32 bit = 0; bit < 5; bit++) mask &= of >> bit & 1 ? own.planes[bit] : ~own.planes[bit];
            shared.members[of][lane_id()] = mask;
        }
        if (COMPARES) shared.changed[lane_id()] = own.changed;
        __syncwarp();

        masks = shared.members[lane_id()];
        u32 sum = 0;
#pragma unroll
        for (u32 i = 0; i < 8; i++) {
            const uint4 four = masks_of(i);
            sum += __popc(four.x) + __popc(four.y) + __popc(four.z) + __popc(four.w);
            counts[i] = sum;
        }
    }

    INLINE uint4 masks_of(u32 eighth) const { return reinterpret_cast<const uint4*>(masks)[eighth]; }

    INLINE u32 count() const { return counts[7]; }

    // How many members come before this value of the group.
    INLINE u32 rank(u32 position) const {
        const u32 eighth = position / 128, word = position / 32 % 4;
        u32 rank = 0;
#pragma unroll
        for (u32 i = 0; i < 7; i++) rank = i < eighth ? counts[i] : rank;
        const uint4 four = masks_of(eighth);
        if (word > 0) rank += __popc(four.x);
        if (word > 1) rank += __popc(four.y);
        if (word > 2) rank += __popc(four.z);
        return rank + __popc(masks[position / 32] & ones(position % 32));
    }

    // Where in the group the member of this rank is.
    INLINE u32 position(u32 rank) const {
        u32 eighth = 0, before = 0;
#pragma unroll
        for (u32 i = 0; i < 7; i++) {
            if (rank >= counts[i]) eighth = i + 1, before = counts[i];
        }
        rank -= before;
        u32 position = 128 * eighth;
        // Passes over the first half of what is left, unless the member is in it.
        const auto passes = [&](u32 members, u32 values) {
            const bool is_later = rank >= members;
            if (is_later) rank -= members, position += values;
            return is_later;
        };
        uint4 four = masks_of(eighth);
        if (passes(__popc(four.x) + __popc(four.y), 64)) four.x = four.z, four.y = four.w;
        u32 mask = passes(__popc(four.x), 32) ? four.y : four.x;
#pragma unroll
        for (u32 half = 16; half > 0; half /= 2) {
            if (passes(__popc(mask & ones(half)), half)) mask >>= half;
        }
        return position;
    }
};

}  // namespace sparse
