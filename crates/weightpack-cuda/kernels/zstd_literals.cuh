// Decodes a block's literals into the end of its output, from where its sequences spread them out.
//
// A warp takes a Huffman stream, and each lane a 32nd of its bits. A lane does not know where its first code
// starts, but a prefix code falls into step by itself: the lane starts early, and is right if it enters its part
// where its neighbour left off. One pass counts the symbols, and a second writes them.
#pragma once

#include "zstd_weights.cuh"

// How early a lane starts. Nearly flat codes, such as those of int8 weights, need the most.
constexpr u32 RUN_UP_BITS = 640;
constexpr u32 RING_WORDS = 16;

// A column for each lane, so no two share a bank. The first two rows are repeated at the end.
using Ring = u32[RING_WORDS + 2][LANES];

// One lane's view of a stream. Bits are numbered downwards from `top`, and fetched 256 at a time.
struct HuffmanReader {
    const HuffmanTable& table;
    u32* const ring;
    const u8* const top;
    // The bytes that may be read are `top[-most]` up to `top[-least]`, the latter excluded.
    const u32 least, most;
    const u32 shift = 32 - table.bits;
    u32 bit = 0, chunks = 0;
    uint4 high = {}, low = {};

    INLINE void fetch() {
        const u32 depth = 32 * chunks + 32;
        if (depth - 32 >= least && depth <= most) {
            low = __ldg(reinterpret_cast<const uint4*>(top - depth));
            high = __ldg(reinterpret_cast<const uint4*>(top - depth) + 1);
            return;
        }
#pragma unroll 1
        for (int i = 0; i < 8; i++) {
            low = {low.y, low.z, low.w, high.x};
            high = {high.y, high.z, high.w, load_within(top - most, int(most - depth) + 4 * i, most - least)};
        }
    }

    INLINE void append() {
        u32* rows = ring + chunks % 2 * 8 * LANES;
        const u32 words[8] = {high.w, high.z, high.y, high.x, low.w, low.z, low.y, low.x};
#pragma unroll
        for (u32 i = 0; i < 8; i++) rows[i * LANES] = words[i];
        if (chunks % 2 == 0) {
            ring[RING_WORDS * LANES] = words[0];
            ring[(RING_WORDS + 1) * LANES] = words[1];
        }
        chunks++;
        fetch();
    }

    // After this, sixteen symbols can be read.
    INLINE void top_up() {
        if (bit / 256 + 1 >= chunks) append();
    }

    INLINE void seek(u32 to) {
        bit = to;
        chunks = to / 256;
        fetch();
#pragma unroll 1
        for (u32 i = 0; i < 2; i++) append();
    }

    INLINE u32 one() {
        const u32* words = ring + bit / 32 % RING_WORDS * LANES;
        const u32 entry = table.entries[__funnelshift_l(words[LANES], words[0], bit) >> shift];
        bit += entry & 255;
        return entry >> 8;
    }

    // Decodes four symbols from `at`, and moves that on. A funnel shift ignores the symbol above a length.
    INLINE u32 four(u32& at) const {
        const u32* words = ring + at / 32 % RING_WORDS * LANES;
        const u32 front = __funnelshift_l(words[LANES], words[0], at),
                  back = __funnelshift_l(words[2 * LANES], words[LANES], at);
        const u32 a = table.entries[front >> shift], b = table.entries[__funnelshift_l(0, front, a) >> shift];
        const u32 rest = __funnelshift_l(back, front, a + b);
        const u32 c = table.entries[rest >> shift], d = table.entries[__funnelshift_l(0, rest, c) >> shift];
        at += (a + b + c + d) & 255;
        return __byte_perm(a + (b << 16), c + (d << 16), 0x7531);
    }

    // Moves to the first code that starts at or after `limit`, and returns how many it passed.
    INLINE u32 count_to(u32 limit) {
        u32 count = 0;
        for (u32 at = bit;; count += 16) {
#pragma unroll
            for (u32 i = 0; i < 4; i++) four(at);
            if (at > limit) break;
            bit = at;
            top_up();
        }
        for (u32 at = bit; four(at), at <= limit; count += 4) bit = at;
        for (; bit < limit; count++) one();
        top_up();
        return count;
    }

    INLINE void write(u8* out, u32 count) {
        const u32 head = min(count, u32(-u64(out) % 16));
#pragma unroll 1
        for (u32 i = 0; i < head; i++) out[i] = one();
        u32 at = head;
        for (top_up(); at + 16 <= count; at += 16) {
            uint4 symbols;
            symbols.x = four(bit);
            symbols.y = four(bit);
            symbols.z = four(bit);
            symbols.w = four(bit);
            *reinterpret_cast<uint4*>(out + at) = symbols;
            top_up();
        }
#pragma unroll 1
        for (; at < count; at++) out[at] = one();
    }
};

// Returns whether the stream, which lies in the task's input, holds exactly `count` symbols.
INLINE bool decode_stream(const HuffmanTable& table, Ring& ring, const Task& task, const u8* stream, u32 len, u8* out,
                          u32 count) {
    const u32 marker = from_lane(len > 0 ? u32(stream[len - 1]) : 0, 0);
    if (marker == 0) return false;
    const u32 padding = -u64(stream + len) % 32;
    const u8* top = stream + len + padding;
    const u32 spare_above = min(u64(task.in + task.in_len - (stream + len)), u64(padding));
    const u32 spare_below = min(u64(stream - task.in), u64(256));
    HuffmanReader reader = {table, &ring[0][lane_id()], top, padding - spare_above, padding + len + spare_below};
    const u32 begin = 8 * padding + 8 - highest_bit(marker), end = 8 * (padding + len);

    // Codes of a single length never fall into step, so lanes start at multiples of the shortest.
    const u32 unit = table.shortest, part = (max((end - begin) / LANES, 128u) / unit + 1) * unit;
    const u32 from = begin + lane_id() * part, to = min(from + part, end);
    const bool active = from < end;
    u32 start = from - min(from - begin, RUN_UP_BITS / unit * unit), stop = begin, symbols = 0;
    for (bool unsure = active; any_lane(unsure);) {
        if (unsure) {
            reader.seek(start);
#pragma unroll 1
            for (u32 leg = 0; leg < 2; leg++) {
                start = reader.bit;
                symbols = reader.count_to(leg == 0 ? from : to);
            }
            stop = reader.bit;
        }
        const u32 handed = __shfl_up_sync(ALL_LANES, stop, 1);
        unsure = active && lane_id() > 0 && handed != start;
        if (unsure) start = handed;
    }
    const u32 last = running_sum(symbols), first = last - symbols;
    if (from_lane(last, LANES - 1) != count || any_lane(active && to == end && stop != end)) return false;

    // Each lane finishes the 16 bytes that it starts, so only the stream's two ends are written bytewise.
    const auto aligned = [&](u32 at) { return at == 0 ? 0 : min(count, at + u32(-u64(out + at) % 16)); };
    if (aligned(first) < aligned(last)) {
        reader.seek(start);
#pragma unroll 1
        for (u32 at = first; at < aligned(first); at++) reader.one();
        reader.top_up();
        reader.write(out + aligned(first), aligned(last) - aligned(first));
    }
    return true;
}

// Each warp writes a quarter of the literals.
INLINE u32 decode_literals(const Block& block, const Task& task) {
    __shared__ HuffmanTable table;
    __shared__ HuffmanBuilder builder;
    __shared__ Ring rings[STREAMS];
    const u32 warp = warp_id(), count = block.literals, quarter = (count + 3) / 4;
    u32 first = min(count, warp * quarter), mine = min(count - first, quarter);
    u8* out = global(block.out) + block.len - count;
    const u8* bytes = global(block.source) + block.literals_at;
    if (block.kind == RAW) warp_move(out + first, bytes + first, mine);
    if (block.kind == RUN) warp_fill(out + first, *bytes, mine);
    if (block.kind != HUFFMAN && block.kind != TREELESS) return GOOD;

    const u32 longest = block.kind == TREELESS ? LONGEST_CODE : LONGEST_CODE - 1;
    if (!builder.build(block.tables[WEIGHTS], block.table_lens[WEIGHTS], longest, table)) return BAD_HUFFMAN_TABLE;
    u32 start = block.kind == HUFFMAN ? description_len(builder.description[0]) : 0, end = block.literals_len;
    if ((*block.source & 12) == 0) {
        if (warp > 0) return GOOD;
        mine = count;
    } else {
        if (start + 6 > end || count < 6) return BAD_LITERAL_STREAM;
        const u8* sizes = bytes + start;
        start += 6;
        for (u32 stream = 0; stream < warp; stream++) start += load(sizes + 2 * stream, 2);
        if (warp < STREAMS - 1) end = start + load(sizes + 2 * warp, 2);
        if (start > end || end > block.literals_len) return BAD_LITERAL_STREAM;
    }
    return decode_stream(table, rings[warp], task, bytes + start, end - start, out + first, mine) ? GOOD
                                                                                                  : BAD_LITERAL_STREAM;
}
