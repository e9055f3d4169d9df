// Decoding one block's symbols with a warp, and 16-bit floats from them.
#pragma once
#include "rans_common.cuh"

// The tests' host build links all kernel files together, and each needs its own shared memory. For the GPU, the
// compiler would put a hash of this file's path into the names.
#ifndef __CUDA_ARCH__
namespace {
#endif

constexpr u32 WARPS = 4;
constexpr u32 STEPS = 32;  // in a group
constexpr u32 ROW = 128;

enum Kind : u8 { COPY, FILL, CODED };

// Mirrors `Task` in src/rans/plan.rs, which describes the fields.
struct alignas(8) Task {
    u64 out;
    u32 source, start, end, item;
    u8 kind, stride, width, shift, low, sign, wide, groups;
    u32 words, words_end, table, base, flip, patches;
};

// For each warp, a ring of two halves and then a copy of the first half, so that a burst of steps can read
// straight on with no wrapping.
__shared__ uint4 rings[WARPS][3 * LANES];

// A warp's view of its block's word stream, through its ring.
struct WordStream {
    static constexpr u32 HALF = 16 * LANES;
    // A step takes at most 64 bytes, so this many need at most one half.
    static constexpr u32 BURST = HALF / (2 * LANES);

    const u8* from;  // the 16-byte boundary at or before the first word; stream offsets count from it
    u32 end;
    u32 filled = HALF;    // the ring holds the stream up to this offset
    u32 ring, next;     // byte offsets in `rings`, which compile to cheaper accesses than pointers do
    u32 bias;           // turns `next` into a stream offset
    u32 half_word = opaque_power(16);
    u32 lower_lanes = lower_lanes_factor();
    uint4 ahead = {};   // this lane's share of the half after `filled`, on its way from memory

    INLINE WordStream(u32 warp, const u8* input, const Task& task)
        : from(input + task.words / 16 * 16), end(task.words_end - task.words / 16 * 16),
          ring(warp * 3 * HALF), next(ring + task.words % 16), bias(-ring) {
        // Both halves are asked for before either is waited for.
        fetch(0);
        const uint4 first = ahead;
        fetch(HALF);
        at<uint4>(ring + 16 * lane_id()) = first;
        __syncwarp();
    }

    template <class T>
    static INLINE T& at(u32 offset) {
        return *reinterpret_cast<T*>(reinterpret_cast<u8*>(rings) + offset);
    }

    INLINE u32 position() const { return next + bias; }

    INLINE void fetch(u32 half) {
        const u32 offset = half + 16 * lane_id();
        if (offset < end) ahead = __ldcs(reinterpret_cast<const uint4*>(from + offset));
    }

    INLINE void fill() {
        __syncwarp();
        const u32 place = ring + (filled & HALF) + 16 * lane_id();
        at<uint4>(place) = ahead;
        if (!(filled & HALF)) at<uint4>(place + 2 * HALF) = ahead;
        filled += HALF;
        fetch(filled);
        __syncwarp();
    }

    // Makes the words of the next burst readable.
    INLINE void prepare() {
        // Every lane has the same answer. The vote tells the compiler so, which then keeps the warp together.
        if (__all_sync(ALL_LANES, filled - position() > HALF)) return;
        if (next - ring >= 2 * HALF) {
            next -= 2 * HALF;
            bias += 2 * HALF;
        }
        fill();
    }

    // Deals words, in lane order, to the states that have fallen below 2^16.
    INLINE void refill(u32& state) {
        const bool empty = state < 0x10000;
        const u32 takers = __ballot_sync(ALL_LANES, empty);
        const u32 word = at<volatile u16>(next + 2 * __popc(takers * lower_lanes));
        state = empty ? state * half_word + word : state;
        next += 2 * __popc(takers);
    }
};

// Takes one symbol from a state, given the state's bucket, and returns `rank << 20 | symbol << 12 | frequency`.
//
// The bucket's first word has that form for its own symbol, with the first offset of the alias for a rank. The
// second word is what to add to get the alias's.
template <u32 BUCKET_BITS>
INLINE u32 step(u32& state, u32 own, u32 to_alias) {
    constexpr u32 OFFSET = ones(12 - BUCKET_BITS) << 20;
    u32 entry = select_bits(OFFSET, state << (20 - BUCKET_BITS), own);
#ifdef __CUDA_ARCH__
    // The compiler's own form takes an instruction more.
    asm("{ .reg .pred p; setp.ge.u32 p, %0, %1; @p add.u32 %0, %0, %2; }" : "+r"(entry) : "r"(own), "r"(to_alias));
#else
    if (entry >= own) entry += to_alias;
#endif
    state = (entry & ones(12)) * (state >> 12) + (entry >> 20);
    return entry;
}

// Each lane keeps the bucket of its own number, and a shuffle ignores all but the low five bits of its index.
INLINE u32 narrow_step(u32& state, uint2 bucket) {
    const u32 own = __shfl_sync(ALL_LANES, bucket.x, state), to_alias = __shfl_sync(ALL_LANES, bucket.y, state);
    return step<5>(state, own, to_alias);
}

// A lane's word of a block's last raw row. The row is stored as low halves alone; the final states hold the rest.
INLINE u32 last_row_half(const u32* lane_word) {
    return __ldg(reinterpret_cast<const u16*>(lane_word - lane_id()) + lane_id());
}

// A group's symbols. Each lane reads back only what it wrote.
union Symbols {
    u32 bytes[STEPS / 4][LANES];    // four steps to a word
    uint4 pairs[STEPS / 8][LANES];  // two steps to a word, from bits 4 and 20 on
};

// 16-bit floats with FIELD raw bits under the symbol and a raw sign. With the layout fixed, a group's raw rows
// stay in registers, and arrive while its symbols are being decoded. `take` gets the number of each row in its
// group, and this lane's two values of it.
template <u32 FIELD, class Take>
INLINE void decode_floats(const Task& task, uint2 bucket, const u32* raw, u32& state, WordStream& words, Symbols& symbols,
                          Take take) {
    const u32 base = task.base << FIELD;
    for (u32 left = task.groups; left > 0; left--, raw += (FIELD + 1) * LANES) {
        // The next group's raw rows, a sector for each lane.
        if (left > 1 && lane_id() < 4 * FIELD + 2) prefetch(raw + (FIELD + 1) * LANES + 7 * lane_id());
        u32 fields[FIELD];
#pragma unroll
        for (u32 row = 0; row < FIELD; row++) fields[row] = __ldcs(raw + row * LANES);
        u32 signs = left > 1 ? __ldcs(raw + FIELD * LANES) : last_row_half(raw + FIELD * LANES);
#pragma unroll
        for (u32 burst = 0; burst < STEPS / WordStream::BURST; burst++) {
            words.prepare();
            u32 pairs[4];
#pragma unroll
            for (u32& pair : pairs) {
                const u32 even = narrow_step(state, bucket);
                words.refill(state);
                const u32 odd = narrow_step(state, bucket);
                words.refill(state);
                pair = __byte_perm(even, odd, 0x6521);
            }
            symbols.pairs[burst][lane_id()] = {pairs[0], pairs[1], pairs[2], pairs[3]};
        }
        if (left == 1) signs |= state << 16;
#pragma unroll
        for (u32 row = 0; row < 16; row++) {
            const u32 first = row * FIELD / 16, offset = row * FIELD % 16;
            const u32 mask = ones(FIELD < 16 - offset ? FIELD : 16 - offset) * 0x10001;
            const uint4 four = symbols.pairs[row / 4][lane_id()];
            const u32 pairs[] = {four.x, four.y, four.z, four.w};
            u32 pair = ((pairs[row % 4] & 0x01f001f0) * opaque_power(FIELD - 4) + base) | (fields[first] >> offset & mask);
            if (offset + FIELD > 16) pair |= fields[(first + 1) % FIELD] << (16 - offset) & (ones(FIELD) * 0x10001 ^ mask);
            take(row, pair | (signs << (15 - row) & 0x80008000));
        }
    }
}

#ifndef __CUDA_ARCH__
}  // namespace
#endif
