// Decodes the tensor codec. One warp runs one task, and each lane holds one of a block's 32 rANS states.
//
// The host has validated everything in a task. What the kernel reads from the payload cannot move an access
// out of bounds: table indices are masked, the word stream is fetched only up to its end, and every patch is
// clipped to the task's output.
#include "rans_common.cuh"

#ifndef WARPS
#define WARPS 4
#endif
#ifndef CTAS
#define CTAS 8
#endif
#ifndef STORE
#define STORE __stcs
#endif
#ifndef RAWLOAD
#define RAWLOAD __ldg
#endif
#ifndef UNR
#define UNR 4
#endif
constexpr int BURSTS_UNROLLED = UNR;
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
        if (offset < end) ahead = RAWLOAD(reinterpret_cast<const uint4*>(from + offset));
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
#ifndef NOPF
        // The next group's raw rows, a sector for each lane.
        if (left > 1 && lane_id() < 4 * FIELD + 2) prefetch(raw + (FIELD + 1) * LANES + 7 * lane_id());
#endif
        u32 fields[FIELD];
#pragma unroll
        for (u32 row = 0; row < FIELD; row++) fields[row] = RAWLOAD(raw + row * LANES);
        u32 signs = left > 1 ? RAWLOAD(raw + FIELD * LANES) : last_row_half(raw + FIELD * LANES);
#pragma unroll BURSTS_UNROLLED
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

// The rest is for decoding to memory. rans_multiply.cu takes only what is above.
#ifndef FLOATS_ONLY
INLINE u32 wide_step(u32& state, const uint2* buckets) {
    const uint2 bucket = __ldg(buckets + state % 256);
    return step<8>(state, bucket.x, bucket.y);
}

// Writes byte `at` of the task's block, if the task wants it.
INLINE void put(const Task& task, u64 origin, u32 at, u8 byte) {
    if (at >= task.start && at < task.end) reinterpret_cast<u8*>(origin + task.out)[(at - task.start) * task.stride] = byte;
}

INLINE bool is_whole_and_aligned(const Task& task, u64 origin) {
    return task.stride == 1 && (origin + task.out) % 4 == 0 && task.end - task.start == task.groups * 1024u * task.width;
}

// Joins a group's symbols and raw rows into values. `at` is the group's offset in the block, and `last` is
// this lane's word of the group's last raw row.
template <u32 WIDTH>
INLINE void merge(const Task& task, u64 origin, const Symbols& symbols, const u32* raw, u32 last, u32 at) {
    constexpr u32 BITS = 8 * WIDTH, SPREAD = 0xffffffffu / (0xffffffffu >> (32 - BITS));
    const u32 low = task.low, field = task.shift - low, last_row = field + task.sign - 1;
    const u32 base = task.base, flip = task.flip, sign_mask = task.sign * (SPREAD << (BITS - 1));
    const bool whole = is_whole_and_aligned(task, origin);
    u32* out = reinterpret_cast<u32*>(origin + task.out + at) + lane_id();
    const auto raw_row = [&](u32 row) { return row == last_row ? last : __ldg(raw + row * LANES); };
#pragma unroll 2
    for (u32 row = 0; row < BITS; row++) {
        const u32 four = symbols.bytes[row / WIDTH][lane_id()] >> 32 / WIDTH * (row % WIDTH);
        const u32 keys = WIDTH == 1 ? four : WIDTH == 2 ? __byte_perm(four, 0, 0x4140) : four & 255;
        const u32 first = row * field / BITS, offset = row * field % BITS;
        const u32 mask = ones(min(field, BITS - offset)) * SPREAD;
        u32 word = (keys + base) << field;
        if (field > 0) word |= raw_row(first) >> offset & mask;
        if (offset + field > BITS) word |= raw_row(first + 1) << (BITS - offset) & (ones(field) * SPREAD ^ mask);
        word = (word << low | (last << (BITS - 1 - row) & sign_mask)) ^ flip;
        if (whole) {
            STORE(out + row * LANES, word);
        } else {
#pragma unroll 1
            for (u32 i = 0; i < 4; i++) put(task, origin, at + row * ROW + 4 * lane_id() + i, u8(word >> 8 * i));
        }
    }
}

template <class Step>
INLINE void decode_symbols(u32& state, WordStream& words, Symbols& symbols, Step step) {
#pragma unroll 1
    for (u32 quad = 0; quad < STEPS / 4; quad += 2) {
        words.prepare();
        u32 entries[WordStream::BURST];
#pragma unroll
        for (u32& entry : entries) {
            entry = step(state);
            words.refill(state);
        }
#pragma unroll
        for (u32 i = 0; i < 8; i += 4) {
            const u32 even = __byte_perm(entries[i], entries[i + 2], 0x6521), odd = __byte_perm(entries[i + 1], entries[i + 3], 0x6521);
            symbols.bytes[quad + i / 4][lane_id()] = select_bits(0x00ff00ff, even >> 4, odd << 4);
        }
    }
}

// Any split, any part of a block, any address.
INLINE void decode_any(const Task& task, u64 origin, const uint2* buckets, uint2 bucket, const u32* raw, u32& state,
                       WordStream& words, Symbols& symbols) {
    const u32 raw_rows = task.shift - task.low + task.sign, groups = task.groups, group_len = 1024u * task.width;
    const bool wide = task.wide;
    for (u32 group = 0; group < groups; group++, raw += raw_rows * LANES) {
        const bool is_last = group + 1 == groups;
        u32 last = 0;
        if (raw_rows > 0) {
            const u32* word = raw + (raw_rows - 1) * LANES;
            last = is_last ? last_row_half(word) : __ldg(word);
        }
        if (wide) {
            decode_symbols(state, words, symbols, [&](u32& state) { return wide_step(state, buckets); });
        } else {
            decode_symbols(state, words, symbols, [&](u32& state) { return narrow_step(state, bucket); });
        }
        if (is_last) last |= state << 16;
        const u32 at = group * group_len;
        if (at >= task.end || at + group_len <= task.start) continue;
        if (task.width == 1) {
            merge<1>(task, origin, symbols, raw, last, at);
        } else if (task.width == 2) {
            merge<2>(task, origin, symbols, raw, last, at);
        } else {
            merge<4>(task, origin, symbols, raw, last, at);
        }
    }
}

INLINE void apply_patches(const u8* input, const Task& task, u64 origin) {
    __syncwarp();  // orders these stores after the other lanes' stores of the same values
    for (u32 i = lane_id(); i < task.patches; i += LANES) {
        const u8* patch = input + task.words_end + i * (2 + task.width);
        const u32 at = (patch[0] | patch[1] << 8) * task.width;
#pragma unroll 1
        for (u32 byte = 0; byte < task.width; byte++) put(task, origin, at + byte, patch[2 + byte]);
    }
}

// Returns whether the stream matched its symbols.
INLINE bool decode(const u8* input, const uint2* buckets, const Task& task, u64 origin, u32 warp) {
    __shared__ Symbols symbols[WARPS];
    const uint2 bucket = __ldg(buckets + lane_id());
    const u32* raw = reinterpret_cast<const u32*>(input + task.source) + lane_id() + LANES;
    u32 state = __ldg(raw - LANES);
#ifndef NOPF
    if (lane_id() + 2 < 4u * (task.shift - task.low + task.sign)) prefetch(raw + 7 * lane_id());
#endif
    WordStream words(warp, input, task);
    const bool floats = task.width == 2 && task.sign && !task.wide && task.low == 0 && task.flip == 0 &&
                        is_whole_and_aligned(task, origin);
    u32* out = reinterpret_cast<u32*>(origin + task.out) + lane_id();
    const auto store = [&](u32 row, u32 pair) {
        STORE(out + row * LANES, pair);
        if (row == 15) out += 16 * LANES;
    };
    if (floats && task.shift == 6) {
        decode_floats<6>(task, bucket, raw, state, words, symbols[warp], store);
    } else if (floats && task.shift == 7) {
        decode_floats<7>(task, bucket, raw, state, words, symbols[warp], store);
    } else {
        decode_any(task, origin, buckets, bucket, raw, state, words, symbols[warp]);
    }
    apply_patches(input, task, origin);
    const bool seeded = task.shift > task.low || task.sign;
    return words.position() == words.end && (seeded ? state >> 16 == 1 : state == 0x10000);
}

// Stored bytes or a repeated value.
INLINE void copy_or_fill(const u8* input, const Task& task, u64 origin) {
    const u8* from = input + task.source;
    u8* out = reinterpret_cast<u8*>(origin + task.out);
    const u32 start = task.start, len = task.end - start, stride = task.stride;
    if (task.kind == COPY && stride == 1) return warp_copy(out, from + start, len);
    const u32 period = task.kind == FILL ? task.width - 1 : ~0u;
#pragma unroll 4
    for (u32 i = lane_id(); i < len; i += LANES) out[i * stride] = __ldg(from + ((start + i) & period));
}

// Sets `failed[item]` for each task whose stream is damaged. The tasks' addresses count from `origin`.
extern "C" __global__ void __launch_bounds__(WARPS* LANES, CTAS)
    rans_decode(const u8* __restrict__ input, const uint2* __restrict__ tables, const Task* __restrict__ tasks,
                u32 count, u8* failed, u64 origin) {
    // Going through a shuffle tells the compiler that the lanes agree, and so never diverge on the task.
    const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / LANES, 0), index = blockIdx.x * WARPS + warp;
    if (index >= count) return;
    const Task& task = tasks[index];
    // One trip to memory brings the whole task into the cache. No real task is all zeros.
    if (__all_sync(ALL_LANES, __ldg(reinterpret_cast<const u32*>(&task) + lane_id() % (sizeof(Task) / 4)) == 0)) return;
    if (task.kind != CODED) return copy_or_fill(input, task, origin);
    if (!decode(input, tables + task.table, task, origin, warp)) failed[task.item] = 1;
}
#endif
