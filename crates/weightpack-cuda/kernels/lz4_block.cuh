// Parses an LZ4 block with one warp.
//
// Where a sequence starts depends on all before it. So the lanes work out, for every byte of a window, where the
// next would start if one started there; following that table then costs one load a sequence.
#pragma once

#include "zstd_execute.cuh"

// The most that a block may store or decode to, which keeps sums of lengths within 32 bits.
constexpr u32 LONGEST_BLOCK = 0x7fff0000;

struct Lz4Window {
    static constexpr u32 LEN = 256, STOP = LEN - 1;
    u8 bytes[LEN], next[LEN];
};

struct Lz4Parser {
    Lz4Window& window;
    const u8* const in;
    const u32 len;
    u32 at = 0;
    bool finished = false;

    // Gives each lane one of the short sequences that come next. Returns false if there is none.
    INLINE bool short_sequences(Sequence& sequence) {
        constexpr u32 ROWS = Lz4Window::LEN / LANES, STOP = Lz4Window::STOP;
        const u32 left = len - at, limit = min(left, STOP);
        u32 tokens[ROWS];
#pragma unroll
        for (u32 row = 0; row < ROWS; row++)
            tokens[row] = row * LANES + lane_id() < left ? global(in + at + lane_id())[row * LANES] : 0;
#pragma unroll
        for (u32 row = 0; row < ROWS; row++) window.bytes[row * LANES + lane_id()] = tokens[row];
        __syncwarp();
#pragma unroll
        for (u32 row = 0; row < ROWS; row++) {
            const u32 i = row * LANES + lane_id(), token = tokens[row];
            u32 next = i + 3 + (token >> 4);
            if (token >= 0xf0) next += 1 + window.bytes[min(i + 1, STOP)];
            if ((token & 15) == 15) next += window.bytes[min(next, STOP)] == 255 ? STOP : 1;
            window.next[i] = next < limit ? next : STOP;
        }
        __syncwarp();
        u32 mine = 0;
#pragma unroll
        for (u32 hop = 0; hop < LANES - 1; hop++) {
            if (hop < lane_id()) mine = window.next[mine];
        }
        const u32 next = window.next[mine], count = __popc(lanes_where(next != STOP));
        if (next != STOP) {
            const u32 token = window.bytes[mine++];
            sequence.literal_len = token >> 4;
            if (token >= 0xf0) sequence.literal_len += window.bytes[mine++];
            sequence.literals = in + at + mine;
            mine += sequence.literal_len;
            sequence.distance = window.bytes[mine] | window.bytes[mine + 1] << 8;
            sequence.match_len = 4 + (token & 15) + ((token & 15) == 15 ? window.bytes[mine + 2] : 0);
        }
        __syncwarp();
        if (count > 0) at += from_lane(next, count - 1);
        return count > 0;
    }

    // Adds the bytes that extend a length of 15.
    INLINE u32 extend(u32& length) {
        for (bool more = length == 15; more;) {
            const u32 byte = at + lane_id() < len ? in[at + lane_id()] : 0, ends = lanes_where(byte != 255);
            const u32 full = ends ? __ffs(ends) - 1 : LANES;
            more = ends == 0;
            length += 255 * full + (more ? 0 : from_lane(byte, full));
            at += full + !more;
            if (at > len) return TRUNCATED;
            if (length > LONGEST_BLOCK) return NO_ROOM;
        }
        return GOOD;
    }

    // Gives the first lane the next sequence, which may be long, or the last.
    INLINE u32 any_sequence(Sequence& sequence) {
        if (at == len) return TRUNCATED;
        const u32 token = from_lane(u32(in[at++]), 0);
        u32 literal_len = token >> 4, match_len = token & 15;
        if (const u32 status = extend(literal_len)) return status;
        if (literal_len > len - at) return TRUNCATED;
        if (lane_id() == 0) sequence = {in + at, literal_len};
        at += literal_len;
        finished = at == len;
        if (finished) return GOOD;
        if (len - at < 2) return TRUNCATED;
        sequence.distance = load(in + at, 2);
        at += 2;
        if (const u32 status = extend(match_len)) return status;
        if (lane_id() == 0) sequence.match_len = match_len + 4;
        return GOOD;
    }
};

// Decodes into at most `room` bytes, and sets `produced`. Matches may reach `history` bytes before `out`.
template <Mode MODE>
INLINE u32 decode_lz4(const u8* in, u32 len, u8* out, u32 room, u64 history, u32* links, u32& produced) {
    __shared__ Runs runs;
    __shared__ Lz4Window window;
    Executor<MODE> executor = {runs, out, links, room, history, nullptr, 0};
    for (Lz4Parser parser = {window, in, len}; !parser.finished;) {
        Sequence sequence = {};
        if (!parser.short_sequences(sequence)) {
            if (const u32 status = parser.any_sequence(sequence)) return status;
        }
        if (const u32 status = executor.execute(sequence)) return status;
    }
    produced = room - executor.room;
    return GOOD;
}
