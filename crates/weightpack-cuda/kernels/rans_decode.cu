// Decodes the tensor codec. One warp runs one task, and each lane holds one of a block's 32 rANS states.
//
// The host has validated everything in a task. What the kernel reads from the payload cannot move an access
// out of bounds: table indices are masked, the word stream is fetched only up to its end, and every patch is
// clipped to the task's output.
#include "fetch.cuh"
#include "rans_splits.cuh"
#include "xxh3.cuh"

// A group's symbols, four steps to a word. Each lane reads back only what it wrote.
using Symbols = u32[STEPS / 4][LANES];

// They take the room that a ring for short bursts leaves.
INLINE Symbols& symbols_after(const Ring<u16, SHORT_BURST>& ring) {
    using ShortRing = Ring<u16, SHORT_BURST>;
    static_assert(16 + 3 * ShortRing::HALF + sizeof(Symbols) <= ShortRing::ROOM);
    return ShortRing::at<Symbols>(ring.start + 3 * ShortRing::HALF);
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
        const u32 four = symbols[row / WIDTH][lane_id()] >> 32 / WIDTH * (row % WIDTH);
        const u32 keys = WIDTH == 1 ? four : WIDTH == 2 ? __byte_perm(four, 0, 0x4140) : four & 255;
        const u32 first = row * field / BITS, offset = row * field % BITS;
        const u32 mask = ones(min(field, BITS - offset)) * SPREAD;
        u32 word = (keys + base) << field;
        if (field > 0) word |= raw_row(first) >> offset & mask;
        if (offset + field > BITS) word |= raw_row(first + 1) << (BITS - offset) & (ones(field) * SPREAD ^ mask);
        word = (word << low | (last << (BITS - 1 - row) & sign_mask)) ^ flip;
        if (whole) {
            __stcs(out + row * LANES, word);
        } else {
#pragma unroll 1
            for (u32 i = 0; i < 4; i++) put(task, origin, at + row * ROW + 4 * lane_id() + i, u8(word >> 8 * i));
        }
    }
}

template <class Table>
INLINE void decode_symbols(const Table& table, Stream<SHORT_BURST>& stream, Symbols& symbols) {
#pragma unroll 1
    for (u32 first = 0; first < STEPS / 4; first += SHORT_BURST / 4) {
        stream.prepare();
#pragma unroll
        for (u32 quad = 0; quad < SHORT_BURST / 4; quad++) {
            u32 entries[4];
#pragma unroll
            for (u32& entry : entries) entry = stream.step(table);
            symbols[first + quad][lane_id()] = low_bytes(entries) & ones(Table::BUCKET_BITS) * 0x01010101;
        }
    }
}

// Any split, any part of a block, any address.
INLINE void decode_any(const Task& task, u64 origin, const uint2* buckets, NarrowTable narrow, const u32* raw,
                       Stream<SHORT_BURST>& stream, Symbols& symbols) {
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
            decode_symbols(WideTable{buckets}, stream, symbols);
        } else {
            decode_symbols(narrow, stream, symbols);
        }
        if (is_last) last |= stream.state << 16;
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

// Applies the patches from `first` on.
INLINE void apply_patches(const u8* input, const Task& task, u64 origin, u32 first) {
    __syncwarp();  // orders these stores after the other lanes' stores of the same values
    for (u32 i = first + lane_id(); i < task.patches; i += LANES) {
        const u8* patch = input + task.words_end + i * (2 + task.width);
        const u32 at = (patch[0] | patch[1] << 8) * task.width;
#pragma unroll 1
        for (u32 byte = 0; byte < task.width; byte++) put(task, origin, at + byte, patch[2 + byte]);
    }
}

// A whole block with a known split of bf16. Returns whether the stream matched its symbols.
INLINE bool decode_floats_eagerly(const u8* input, const Task& task, u64 origin, const u32* raw, EagerStream& stream) {
    // Each lane holds a patch, so that the end has no load to wait for.
    const u16* patch = reinterpret_cast<const u16*>(input + task.words_end) + 2 * lane_id();
    const bool has_patch = lane_id() < task.patches;
    const u32 position = has_patch ? __ldg(patch) : ~0u, value = has_patch ? __ldg(patch + 1) : 0;
    u32* out = reinterpret_cast<u32*>(origin + task.out);
    const u32 state = FineFloats::is_of(task) ? decode_eagerly<FineFloats>(task, raw, stream, out + lane_id())
                                              : decode_eagerly<CoarseFloats>(task, raw, stream, out + lane_id());
    __syncwarp();
    if (position < task.end / 2) reinterpret_cast<u16*>(out)[position] = value;
    apply_patches(input, task, origin, LANES);
    return stream.ring.is_used_up() && state >> 16 == 1;
}

// Returns whether the stream matched its symbols.
template <bool FEW>
INLINE bool decode(const u8* input, const uint2* buckets, const Task& task, u64 origin, u32 warp) {
    const NarrowTable table{__ldg(buckets + lane_id())};
    const u32* raw = reinterpret_cast<const u32*>(input + task.source) + lane_id() + LANES;
    u32 state = __ldg(raw - LANES);
    const u32 raw_rows = task.shift - task.low + task.sign;
    prefetch_rows(raw, raw_rows);
    const bool whole = is_whole_and_aligned(task, origin), floats = whole && has_known_floats(task);
    if (FEW && floats) {
        // It is made before it is asked, so that its words do not wait for the table.
        EagerStream stream(warp, input, task, state, table);
        if (stream.suits_table()) return decode_floats_eagerly(input, task, origin, raw, stream);
    }
    if (task.patches > 0) prefetch(input + task.words_end);
    u32* out = reinterpret_cast<u32*>(origin + task.out) + lane_id();
    bool is_used_up;
    if (whole && has_known_bytes(task)) {
        Stream<LONG_BURST> stream(warp, input, task, state);
        decode_known<1>(task, table, raw, stream, out);
        is_used_up = stream.ring.is_used_up();
        state = stream.state;
    } else {
        Stream<SHORT_BURST> stream(warp, input, task, state);
        if (floats) {
            decode_known<2>(task, table, raw, stream, out);
        } else {
            decode_any(task, origin, buckets, table, raw, stream, symbols_after(stream.ring));
        }
        is_used_up = stream.ring.is_used_up();
        state = stream.state;
    }
    apply_patches(input, task, origin, 0);
    return is_used_up && (raw_rows > 0 ? state >> 16 == 1 : state == 0x10000);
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

template <bool FEW>
INLINE void run_task(const u8* input, const uint2* tables, const Task* tasks, u32 count, u8* failed, u64 origin) {
    // Going through a shuffle tells the compiler that the lanes agree, and so never diverge on the task.
    const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / LANES, 0), index = blockIdx.x * WARPS + warp;
    if (index >= count) return;
    const Task& task = tasks[index];
    // One trip to memory brings the whole task into the cache. No real task is all zeros.
    if (__all_sync(ALL_LANES, __ldg(reinterpret_cast<const u32*>(&task) + lane_id() % (sizeof(Task) / 4)) == 0)) return;
    if (task.kind != CODED) return copy_or_fill(input, task, origin);
    if (!decode<FEW>(input, tables + task.table, task, origin, warp)) failed[task.item] = 1;
}

// Sets `failed[item]` for each task whose stream is damaged. The tasks' addresses count from `origin`.
extern "C" __global__ void __launch_bounds__(WARPS* LANES, 10)
    rans_decode(const u8* __restrict__ input, const uint2* __restrict__ tables, const Task* __restrict__ tasks,
                u32 count, u8* failed, u64 origin) {
    run_task<false>(input, tables, tasks, count, failed, origin);
}

// The same, for so few tasks that all run at once. A block's chain of steps then sets the time.
extern "C" __global__ void __launch_bounds__(WARPS* LANES, 4)
    rans_decode_few(const u8* __restrict__ input, const uint2* __restrict__ tables, const Task* __restrict__ tasks,
                    u32 count, u8* failed, u64 origin) {
    run_task<true>(input, tables, tasks, count, failed, origin);
}

// Mirrors `Check` in src/rans/plan.rs.
struct Check {
    u32 offset, len;
    u64 checksum;
};

// Each block of threads takes one checksum, and sets `mismatch` if it is wrong.
extern "C" __global__ void __launch_bounds__(xxh3::THREADS) rans_check(const u8* input, const Check* checks, u8* mismatch) {
    const Check check = checks[blockIdx.x];
    const u64 hash = xxh3::long_hash(input + check.offset, check.len);
    if (threadIdx.x == 0 && hash != check.checksum) *mismatch = 1;
}
