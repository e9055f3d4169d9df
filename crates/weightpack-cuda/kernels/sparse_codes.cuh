// The Rice and Exp-Golomb codes of the sparse codec, each stream read or written by one lane.
#pragma once
#include "warp.cuh"

namespace sparse {

constexpr u32 MAX_RICE_VALUE = 1 << 24;
constexpr u32 PARAMETER_BITS = 5;

INLINE u32 bit_length(u32 value) { return 32 - __clz(value); }
INLINE u32 zigzag(int delta) { return u32(delta) << 1 ^ u32(delta >> 31); }
INLINE u32 unzigzag(u64 code) { return u32(code >> 1 ^ -(code & 1)); }

// It touches only the aligned words that hold the stream's bytes.
struct BitReader {
    const u32* words;
    // In bits.
    u32 position, end;

    INLINE BitReader(const u8* payload, u32 start_byte, u32 end_byte)
        : words(reinterpret_cast<const u32*>(payload)), position(8 * start_byte), end(8 * end_byte) {}

    INLINE u32 peek() const {
        if (position >= end) return 0;
        const u32 low = __ldg(words + position / 32), high = __ldg(words + min(position + 31, end - 1) / 32);
        const u32 bits = __funnelshift_r(low, high, position);
        return end - position < 32 ? bits & ones(end - position) : bits;
    }

    // Up to 32 of them.
    INLINE u32 bits(u32 count) {
        const u32 next = peek();
        position += count;
        return count < 32 ? next & ones(count) : next;
    }

    // Each of these returns false at the end of the stream.
    INLINE bool unary(u32& zeros) {
        for (const u32 start = position; position < end; position += 32) {
            if (const u32 next = peek()) {
                position += __ffs(next);
                zeros = position - 1 - start;
                return true;
            }
        }
        return false;
    }

    INLINE bool rice(u32 k, u32& value) {
        u32 high;
        if (!unary(high)) return false;
        value = u32(min(u64(high) << k | bits(k), u64(MAX_RICE_VALUE)));
        return true;
    }

    INLINE bool exp_golomb(u32 k, u64& value) {
        u32 zeros;
        if (!unary(zeros) || zeros + k > 32) return false;
        value = (u64(1) << (zeros + k)) + bits(zeros + k) - (u64(1) << k);
        return true;
    }
};

// What passes its room is counted and dropped.
struct BitWriter {
    u32* words;
    u32 room, written = 0;
    u64 pending = 0;
    u32 pending_bits = 0;

    INLINE BitWriter(u32* words, u32 room) : words(words), room(room) {}

    // The value has no more than `count` bits, which are up to 32.
    INLINE void bits(u32 value, u32 count) {
        pending |= u64(value) << pending_bits;
        pending_bits += count;
        if (pending_bits < 32) return;
        if (written < room) words[written] = u32(pending);
        written++;
        pending >>= 32;
        pending_bits -= 32;
    }

    INLINE void unary(u32 zeros) {
        for (; zeros >= 32; zeros -= 32) bits(0, 32);
        bits(1u << zeros, zeros + 1);
    }

    INLINE void rice(u32 k, u32 value) {
        unary(value >> k);
        bits(value & ones(k), k);
    }

    INLINE void exp_golomb(u32 k, u32 value) {
        const u64 biased = value + (u64(1) << k);
        const u32 top = biased >> 32 ? 32 : bit_length(u32(biased)) - 1;
        unary(top - k);
        bits(u32(biased - (u64(1) << top)), top);
    }

    // Returns the stream's length in bytes.
    INLINE u32 finish() {
        if (pending_bits > 0 && written < room) words[written] = u32(pending);
        return 4 * written + (pending_bits + 7) / 8;
    }
};

}  // namespace sparse
