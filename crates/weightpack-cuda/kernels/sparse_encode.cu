// Codes the changes from one chunk to another. `sparse_count` gives the host what it needs to choose each class's codes
// and to make room for its streams, which `sparse_write` then fills.
#include "digest.cuh"
#include "sparse_classes.cuh"
#include "sparse_codes.cuh"
#include "sparse_lists.cuh"

using namespace sparse;

// These four mirror src/sparse/encoder.rs.
struct Pair {
    u64 old_chunk, new_chunk;
    Values values;
    Lists lists;
};

struct Statistics {
    u32 members, changes, large_changes;
    // The bit lengths of the large changes' sizes less two, and of all changes in zigzag order.
    u32 size_bits, zigzag_bits;
};

struct Streams {
    // In words of the output: where the main stream starts, and the room for each. The second follows the first's room.
    u32 start, main_room, large_room;
    u8 is_dense, k, large_k, size_k;
};

struct Lengths {
    u32 main, large;
};

INLINE u32 size_of(int delta) { return delta < 0 ? -u32(delta) : delta; }

// Calls `change(skipped members, delta)` for each change in this lane's class, in order, and returns the number of its
// members. It calls `read(start, end)` for each stretch of the chunks' bytes, while that is in the cache.
template <u32 WIDTH, class Change, class Read>
INLINE u32 find_changes_as(const Pair& pair, Masks& masks, Change change, Read read) {
    const Values values = pair.values;
    const u8* old_chunk = reinterpret_cast<const u8*>(pair.old_chunk);
    const u8* new_chunk = reinterpret_cast<const u8*>(pair.new_chunk);
    u32 earlier_members = 0, next_rank = 0;
    for (u32 first = 0; first * WIDTH < values.len; first += GROUP) {
        const LaneMasks<WIDTH, true> lane_masks(old_chunk, new_chunk, values, first);
        read(first * WIDTH, min((first + GROUP) * WIDTH, values.len));
        const Members members(masks, lane_masks);

        u32 words_with_changes = 0;
#pragma unroll
        for (u32 i = 0; i < 8; i++) {
            const uint4 own = members.masks_of(i), all = reinterpret_cast<const uint4*>(masks.changed)[i];
            if (own.x & all.x) words_with_changes |= 1u << 4 * i;
            if (own.y & all.y) words_with_changes |= 2u << 4 * i;
            if (own.z & all.z) words_with_changes |= 4u << 4 * i;
            if (own.w & all.w) words_with_changes |= 8u << 4 * i;
        }
        // One loop for words and bits, so that the lanes take their changes in step.
        for (u32 word = 0, bits = 0; bits || words_with_changes; bits &= bits - 1) {
            if (!bits) {
                word = __ffs(words_with_changes) - 1;
                words_with_changes &= words_with_changes - 1;
                bits = members.masks[word] & masks.changed[word];
            }
            const u32 position = 32 * word + __ffs(bits) - 1;
            const u32 from = level<WIDTH>(read_value<WIDTH>(old_chunk, first + position));
            const u32 to = level<WIDTH>(read_value<WIDTH>(new_chunk, first + position));
            const u32 rank = earlier_members + members.rank(position);
            change(rank - next_rank, widen<WIDTH>(to - from));
            next_rank = rank + 1;
        }
        earlier_members += members.count();
    }
    return earlier_members;
}

template <class Change, class Read>
INLINE u32 find_changes(const Pair& pair, Masks& masks, Change change, Read read) {
    if (pair.values.width == 1) return find_changes_as<1>(pair, masks, change, read);
    if (pair.values.width == 2) return find_changes_as<2>(pair, masks, change, read);
    return find_changes_as<4>(pair, masks, change, read);
}

// It also lists the changes, and takes the old chunk's digest.
extern "C" __global__ void __launch_bounds__(WARPS* LANES, 8)
    sparse_count(const Pair* pairs, u32 count, Statistics* out, u64* digests) {
    __shared__ Masks masks[WARPS];
    const u32 warp = warp_in_block(), index = chunk_number();
    if (index >= count) return;
    const Pair pair = pairs[index];
    Statistics own = {};
    ListWriter list(pair.lists);
    const auto note = [&](u32 skipped, int delta) {
        list.add(skipped, delta);
        own.changes++;
        own.zigzag_bits += bit_length(zigzag(delta));
        if (size_of(delta) < 2) return;
        own.large_changes++;
        own.size_bits += bit_length(size_of(delta) - 2);
    };
    u64 digest = 0;
    const auto add_to_digest = [&](u32 start, u32 end) {
        digest += digest_share<LANES>(reinterpret_cast<const u8*>(pair.old_chunk), start, end, lane_id());
    };
    own.members = find_changes(pair, masks[warp], note, add_to_digest);
    list.finish();
    out[index * CLASSES + lane_id()] = own;
    digest = sum_of_shares(digest);
    if (lane_id() == 0) digests[index] = digest;
}

extern "C" __global__ void __launch_bounds__(WARPS* LANES, 8)
    sparse_write(const Pair* pairs, u32 count, const Streams* all_streams, u32* out, Lengths* lengths) {
    __shared__ Masks masks[WARPS];
    const u32 warp = warp_in_block(), index = chunk_number();
    if (index >= count) return;
    const Streams streams = all_streams[index * CLASSES + lane_id()];
    BitWriter main(out + streams.start, streams.main_room);
    BitWriter large(out + streams.start + streams.main_room, streams.large_room);
    if (streams.main_room > 0) main.bits(streams.is_dense | streams.k << 1, 1 + PARAMETER_BITS);
    if (streams.large_room > 0) large.bits(streams.large_k | streams.size_k << PARAMETER_BITS, 2 * PARAMETER_BITS);

    u32 small_changes = 0;
    const auto write = [&](u32 skipped, int delta) {
        if (streams.is_dense) {
            for (u32 i = 0; i < skipped; i++) main.bits(1, streams.k + 1);
            return main.exp_golomb(streams.k, zigzag(delta));
        }
        main.rice(streams.k, skipped);
        main.bits(delta < 0, 1);
        if (size_of(delta) < 2) {
            small_changes++;
            return;
        }
        large.rice(streams.large_k, small_changes);
        large.exp_golomb(streams.size_k, size_of(delta) - 2);
        small_changes = 0;
    };
    if (pairs[index].lists.are_whole()) {
        read_list(pairs[index].lists, write);
    } else {
        find_changes(pairs[index], masks[warp], write, [](u32, u32) {});
    }
    lengths[index * CLASSES + lane_id()] = {main.finish(), large.finish()};
}
