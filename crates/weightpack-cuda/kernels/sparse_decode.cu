// Applies sparse changes to their base, in place. docs/format.md describes the codec, in which every stream is valid.
#include "sparse_classes.cuh"
#include "sparse_codes.cuh"

using namespace sparse;

// Mirrors `Task` in src/sparse/batch.rs.
struct Task {
    u64 base;
    // What the changes should give. Only `sparse_confirm` has it.
    u64 expected;
    Values values;
    // The payload's offset in the input, and in the payload the start of each class's two streams, and their end.
    u32 payload;
    u32 bounds[2 * CLASSES + 1];
};

// A rank that no member has, even after a chunk's members have been taken off it.
constexpr u32 NEVER = 1u << 31;

// The changes of this lane's class, one ahead.
struct Changes {
    // The rank of the next member to change, from the start of the group, and how far its level moves.
    u32 rank = 0, delta = 0;

    BitReader main, large;
    bool is_dense;
    u32 k, large_k, size_k;
    // How many changes of size 1 come before the next larger one.
    u32 until_large;

    INLINE Changes(const u8* payload, const u32* bounds)
        : main(payload, bounds[0], bounds[1]), large(payload, bounds[1], bounds[2]) {
        is_dense = main.bits(1);
        k = main.bits(PARAMETER_BITS);
        large_k = large.bits(PARAMETER_BITS);
        size_k = large.bits(PARAMETER_BITS);
        if (!large.rice(large_k, until_large)) until_large = NEVER;
        read_from(0);
    }

    INLINE void advance() { read_from(rank + 1); }

    INLINE void read_from(u32 first_rank) {
        u64 code;
        u32 skipped;
        if (!(is_dense ? main.exp_golomb(k, code) : main.rice(k, skipped))) {
            rank = NEVER;
        } else if (is_dense) {
            rank = first_rank;
            delta = unzigzag(code);
        } else {
            rank = first_rank + skipped;
            const bool is_negative = main.bits(1);
            const u32 size = until_large-- == 0 ? read_large_size() : 1;
            delta = is_negative ? -size : size;
        }
    }

    INLINE u32 read_large_size() {
        u64 code;
        until_large = NEVER;
        if (!large.exp_golomb(size_k, code)) return 1;
        large.rice(large_k, until_large);
        return u32(code + 2);
    }
};

// Calls `change(position, new value)` for each change in one group of the chunk.
template <u32 WIDTH, class Change>
INLINE void decode_group(const u8* base, u32 first, const Members& members, Changes& changes, Change change) {
    for (; changes.rank < members.count(); changes.advance()) {
        if (widen<WIDTH>(changes.delta) == 0) continue;
        const u32 position = first + members.position(changes.rank);
        change(position, level<WIDTH>(level<WIDTH>(read_value<WIDTH>(base, position)) + changes.delta));
    }
    changes.rank -= members.count();
}

template <u32 WIDTH>
INLINE void apply(const Task& task, Changes& changes, Masks& masks) {
    const Values values = task.values;
    u8* chunk = reinterpret_cast<u8*>(task.base);
    for (u32 first = 0; first * WIDTH < values.len; first += GROUP) {
        const Members members(masks, LaneMasks<WIDTH, false>(chunk, nullptr, values, first));
        decode_group<WIDTH>(chunk, first, members, changes,
                            [&](u32 position, u32 value) { write_value<WIDTH>(chunk, position, value); });
    }
}

// The changes are right if each gives its expected value, and they are as many as the values that differ.
template <u32 WIDTH>
INLINE void confirm(const Task& task, Changes& changes, Masks& masks, u8* mismatch) {
    const Values values = task.values;
    const u8* base = reinterpret_cast<const u8*>(task.base);
    const u8* expected = reinterpret_cast<const u8*>(task.expected);
    u32 unexplained = 0;
    for (u32 first = 0; first * WIDTH < values.len; first += GROUP) {
        const LaneMasks<WIDTH, true> own(base, expected, values, first);
        const Members members(masks, own);
        unexplained += __popc(own.changed);
        decode_group<WIDTH>(base, first, members, changes, [&](u32 position, u32 value) {
            if (widen<WIDTH>(value ^ read_value<WIDTH>(expected, position)) != 0) *mismatch = 1;
            unexplained--;
        });
    }
    if (running_sum(unexplained) != 0 && lane_id() == LANES - 1) *mismatch = 1;
}

extern "C" __global__ void __launch_bounds__(WARPS* LANES, 8) sparse_apply(const u8* input, const Task* tasks, u32 count) {
    __shared__ Masks masks[WARPS];
    const u32 index = chunk_number();
    if (index >= count) return;
    const Task& task = tasks[index];
    Changes changes(input + task.payload, task.bounds + 2 * lane_id());
    Masks& own = masks[warp_in_block()];
    if (task.values.width == 1) apply<1>(task, changes, own);
    if (task.values.width == 2) apply<2>(task, changes, own);
    if (task.values.width == 4) apply<4>(task, changes, own);
}

// Sets `mismatch` unless the changes turn the base into the expected bytes. It writes to neither.
extern "C" __global__ void __launch_bounds__(WARPS* LANES, 8)
    sparse_confirm(const u8* input, const Task* tasks, u32 count, u8* mismatch) {
    __shared__ Masks masks[WARPS];
    const u32 index = chunk_number();
    if (index >= count) return;
    const Task& task = tasks[index];
    Changes changes(input + task.payload, task.bounds + 2 * lane_id());
    Masks& own = masks[warp_in_block()];
    if (task.values.width == 1) confirm<1>(task, changes, own, mismatch);
    if (task.values.width == 2) confirm<2>(task, changes, own, mismatch);
    if (task.values.width == 4) confirm<4>(task, changes, own, mismatch);
}
