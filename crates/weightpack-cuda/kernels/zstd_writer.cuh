// Bit streams and FSE tables for the encoder.
#pragma once

#include "zstd_fse.cuh"

constexpr u32 STAGE_WORDS = 3 * LANES;

// Appends to a block with the whole warp. Bytes past `room` are counted, and dropped.
struct BlockWriter {
    u32* const stage;
    u8* const out;
    const u32 room;
    u32 at = 0;
    // The bits of an unfinished byte.
    u32 pending = 0, pending_count = 0;

    INLINE void set(u32 position, u64 value, u32 len) const {
        if (lane_id() < len && position + lane_id() < room) out[position + lane_id()] = value >> 8 * lane_id();
    }

    INLINE void number(u64 value, u32 len) {
        set(at, value, len);
        at += len;
    }

    INLINE void bytes(const u8* from, u32 len) {
        if (at + len <= room) warp_move(out + at, from, len);
        at += len;
    }

    // Appends each lane's low `count` bits, in the order of the lanes. The bits above them must be zero.
    INLINE void bits(u64 value, u32 count) {
#pragma unroll
        for (u32 i = lane_id(); i < STAGE_WORDS; i += LANES) stage[i] = i == 0 ? pending : 0;
        const u32 end = pending_count + running_sum(count), start = end - count;
        __syncwarp();
        const u32 low = value, high = value >> 32;
        const u32 words[3] = {low << start % 32, __funnelshift_l(low, high, start), __funnelshift_l(high, 0, start)};
#pragma unroll
        for (u32 i = 0; i < 3; i++) {
            if (words[i] != 0) atomicOr(stage + start / 32 + i, words[i]);
        }
        const u32 total = from_lane(end, LANES - 1), len = total / 8;
        __syncwarp();
        const u8* staged = reinterpret_cast<const u8*>(stage);
        for (u32 i = lane_id(); i < len && at + len <= room; i += LANES) out[at + i] = staged[i];
        pending = staged[len];
        pending_count = total % 8;
        at += len;
        __syncwarp();
    }

    INLINE void end_stream() {
        number(pending | 1 << pending_count, 1);
        pending = pending_count = 0;
    }
};

// Appends bits to a short buffer, with one thread.
struct SerialWriter {
    u8* const out;
    u32 len = 0, pending = 0, pending_count = 0;

    INLINE void bits(u32 value, u32 count) {
        pending |= (value & ones(count)) << pending_count;
        for (pending_count += count; pending_count >= 8; pending_count -= 8, pending >>= 8) out[len++] = pending;
    }

    INLINE void pad() { bits(0, -pending_count % 8); }
};

// An FSE table for encoding, built and used by one thread. States run from the table's size up to twice that.
template <u32 MOST_LOG>
struct FseEncoder {
    Distribution distribution;
    u8 symbols[1 << MOST_LOG];
    // Each symbol's states, in rising order.
    u16 states[1 << MOST_LOG];
    u16 firsts[MOST_SYMBOLS];

    // Shares the states out among the symbols that occur, in proportion.
    INLINE void normalise(const u32* histogram, u32 alphabet, u32 total, u32 log) {
        short* counts = distribution.counts;
        int spare = 1 << log;
        for (u32 symbol = 0; symbol < alphabet; symbol++) {
            counts[symbol] = histogram[symbol] == 0 ? 0 : max(((histogram[symbol] << log) + total / 3) / total, 1u);
            spare -= counts[symbol];
            if (histogram[symbol] != 0) distribution.symbols = symbol + 1;
        }
        while (spare != 0) {
            u32 largest = 0;
            for (u32 symbol = 1; symbol < distribution.symbols; symbol++) {
                if (counts[symbol] > counts[largest]) largest = symbol;
            }
            const int change = max(spare, -1 - counts[largest] / 8);
            counts[largest] += change;
            spare -= change;
        }
        distribution.log = log;
    }

    // The reverse of `Distribution::read`, for counts of zero and up.
    INLINE void describe(SerialWriter& writer) const {
        writer.bits(distribution.log - 5, 4);
        for (u32 symbol = 0, left = 1 << distribution.log; left > 0;) {
            const u32 count = distribution.counts[symbol++], value = count + 1;
            const u32 width = highest_bit(left + 1), short_values = (2 << width) - left - 2;
            writer.bits(value >> width ? value + short_values : value, width + (value >= short_values));
            left -= count;
            for (u32 zeros = 3; count == 0 && zeros == 3;) {
                for (zeros = 0; zeros < 3 && distribution.counts[symbol] == 0; zeros++) symbol++;
                writer.bits(zeros, 2);
            }
        }
        writer.pad();
    }

    INLINE void build() {
        distribution.spread(symbols);
        for (u32 symbol = 0, end = 0; symbol < distribution.symbols; symbol++) {
            if (distribution.counts[symbol] < 0) distribution.counts[symbol] = 1;
            firsts[symbol] = end += distribution.counts[symbol];
        }
        const u32 size = 1 << distribution.log;
        for (u32 state = size; state-- > 0;) states[--firsts[symbols[state]]] = size + state;
    }

    // The state of a stream's last symbol: the one that takes the most bits to leave.
    INLINE u32 last_state(u32 symbol) const { return states[firsts[symbol]]; }

    // What `step` needs to know of a symbol. Adding `x` to a state gives its bits to write, times 65,536.
    INLINE uint2 rule(u32 symbol) const {
        const u32 count = distribution.counts[symbol], most = distribution.log - highest_bit(count);
        return {(most << 16) - (count << most), firsts[symbol] - count};
    }

    // Moves to the state before, and returns the bits that lead from there, above their number in four bits.
    INLINE u32 step(u32& state, uint2 rule) const {
        const u32 count = (state + rule.x) >> 16, bits = state & ones(count);
        state = states[rule.y + (state >> count)];
        return bits << 4 | count;
    }
};
