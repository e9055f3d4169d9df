// Finds the matches within one block, with one warp that tries 32 positions at a time.
#pragma once

#include "zstd_warp.cuh"

// Blocks do not refer to each other, so positions and lengths fit in 16 bits.
constexpr u32 BLOCK = 64 << 10;
constexpr u32 SHORTEST_MATCH = 5;
constexpr u32 HASH_BITS = 13;

struct Match {
    u16 literal_len, match_len, distance, unused;
};

// A block's scratch. `standard/encode.rs` knows its size, and that `coded` comes first.
struct Slot {
    u8 coded[BLOCK];
    u8 literals[BLOCK];
    Match matches[BLOCK / SHORTEST_MATCH + 5];
};
static_assert(sizeof(Slot) == 235968, "the host allocates slots");

struct Job {
    const u8* in;
    u32 len;
    u32 matches, literals;
    u32 coded;  // zero if the block is better stored
};

// Sixteen bytes from any address. Reads the aligned words around them.
struct Sixteen {
    u32 words[4];

    INLINE explicit Sixteen(const u8* bytes) {
        const u32 skew = u64(bytes) % 4;
        const u32* aligned = reinterpret_cast<const u32*>(bytes - skew);
#pragma unroll
        for (u32 i = 0; i < 4; i++) words[i] = __funnelshift_r(__ldg(aligned + i), __ldg(aligned + i + 1), 8 * skew);
    }

    INLINE u32 common(const Sixteen& other) const {
        u32 len = 16;
#pragma unroll
        for (int i = 3; i >= 0; i--) {
            if (words[i] != other.words[i]) len = 4 * i + (__ffs(words[i] ^ other.words[i]) - 1) / 8;
        }
        return len;
    }
};

struct MatchFinder {
    // Each lane measures its match up to this length, and the whole warp goes on from there.
    static constexpr u32 MEASURED = 32;
    // Measuring reads this far.
    static constexpr u32 REACH = MEASURED + 4;

    u16* const table;
    const u8* const in;
    const u32 len;
    Slot& slot;
    // The first position whose aligned word lies within the block.
    const u32 first = -u64(in) % 4;
    u32 match_end = 0, copied = 0, matches = 0, literals = 0;

    // Enters the lanes' positions in the table, and returns the length of each one's match with its latest like.
    INLINE u32 measure(u32 start, u32& distance) {
        const u32 at = start + lane_id();
        const bool usable = at + REACH <= len;
        const Sixteen here(in + (usable ? at : first));
        const u32 hash = (here.words[0] * 0x9e3779b1u + (here.words[1] & 255) * 0x632be5abu) >> (32 - HASH_BITS);
        const u32 alike = __match_any_sync(ALL_LANES, usable ? hash : ~0u), earlier = alike & lanes_below();
        const u32 source = earlier ? start + highest_bit(earlier) : table[hash];
        __syncwarp();
        if (usable && alike >> lane_id() == 1) table[hash] = at;
        distance = at - source;
        if (!usable || source >= at || at < match_end) return 0;
        const u32 length = here.common(Sixteen(in + source));
        return length < 16 ? length : 16 + Sixteen(in + at + 16).common(Sixteen(in + source + 16));
    }

    INLINE u32 extend(u32 end, u32 distance) const {
        for (;; end += 4 * LANES) {
            u32 same = 4;
#pragma unroll
            for (int i = 3; i >= 0; i--) {
                const u32 at = end + 4 * lane_id() + i;
                if (at >= len || in[at] != in[at - distance]) same = i;
            }
            const u32 short_lanes = lanes_where(same < 4), lane = __ffs(short_lanes) - 1;
            if (short_lanes) return end + 4 * lane + from_lane(same, lane);
        }
    }

    INLINE void copy_literals(u32 end) {
        if (end <= copied) return;
        warp_move(slot.literals + literals, in + copied, end - copied);
        literals += end - copied;
        copied = end;
    }

    // Takes matches from left to right, and returns whether there was one.
    INLINE bool step(u32 start) {
        u32 distance;
        const u32 length = measure(start, distance), at = start + lane_id();
        // A match gives way to a longer one just after it.
        const u32 next = __shfl_down_sync(ALL_LANES, length, 1), after_next = __shfl_down_sync(ALL_LANES, length, 2);
        u32 offered = lanes_where(length >= SHORTEST_MATCH && next <= length && after_next <= length + 1);
        if (offered == 0) return false;
        copy_literals(start);
        bool covered = at < match_end;
        while (offered != 0) {
            const u32 lane = __ffs(offered) - 1, from = start + lane;
            u32 end = from + from_lane(length, lane);
            if (end == from + MEASURED) end = extend(end, from_lane(distance, lane));
            if (lane == lane_id()) slot.matches[matches] = {u16(from - match_end), u16(end - from), u16(distance)};
            matches++;
            match_end = end;
            covered = covered || (at >= from && at < end);
            offered = end - start < LANES ? offered & ~ones(end - start) : 0;
        }
        const u32 left = lanes_where(!covered);
        if (!covered) slot.literals[literals + __popc(left & lanes_below())] = in[at];
        literals += __popc(left);
        copied = max(start + LANES, match_end);
        return true;
    }

    INLINE void run(Job& job) {
        for (u32 i = lane_id(); i < 1 << HASH_BITS >> 1; i += LANES) reinterpret_cast<u32*>(table)[i] = first * 0x10001;
        __syncwarp();
        // Where nothing matches, as in most weights, the steps grow.
        for (u32 start = first, misses = 0; start + REACH <= len;) {
            misses = step(start) ? 0 : misses + 1;
            start = max(start + LANES * (1 + min(misses / 4, 24u)), match_end / LANES * LANES + first);
            __syncwarp();
        }
        // A match costs about four bytes, and the first some more.
        const bool worthwhile = matches > 0 && copied - literals > 4 * matches + 8;
        if (worthwhile) copy_literals(len);
        if (lane_id() == 0) {
            job.matches = worthwhile ? matches : 0;
            job.literals = literals;
        }
    }
};
