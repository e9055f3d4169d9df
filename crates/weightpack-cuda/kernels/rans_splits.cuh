// Decoding whole blocks of bf16 and of bytes. With a split's shifts known, a group's symbols and raw rows stay in
// registers, and the rows arrive while the symbols are being decoded.
#pragma once
#include "rans_stream.cuh"

INLINE u32 shifted_base(const Task& task) {
    u32 base = task.base << task.shift;
#ifdef __CUDA_ARCH__
    // The compiler would add the base to each key and then shift, which takes an instruction more.
    asm("" : "+r"(base));
#endif
    return base;
}

// A split of 32 symbols, with FIELD raw bits under the symbol, no bits dropped, and a flip only if it has no sign.
template <u32 WIDTH, u32 FIELD, u32 SIGN>
struct KnownSplit {
    static constexpr u32 BITS = 8 * WIDTH, SPREAD = WIDTH == 1 ? 0x01010101 : 0x00010001, ROWS = FIELD + SIGN;
    // Whether the symbol and the raw bits fill a value. Then the base is zero, and what is above a symbol is overwritten.
    static constexpr bool IS_FULL = ROWS + 5 == BITS;

    static INLINE bool is_of(const Task& task) {
        return task.width == WIDTH && task.shift == FIELD && task.sign == SIGN && !task.wide && task.low == 0 && (!SIGN || task.flip == 0);
    }

    // This lane's word of one of a group's rows of values. `keys` has each value's symbol at the bottom of its
    // place, and `raw` the lane's word of each raw row. `base` is from `shifted_base`.
    static INLINE u32 join(u32 row, u32 keys, const u32* raw, u32 base, u32 flip) {
        const u32 first = row * FIELD / BITS, offset = row * FIELD % BITS;
        u32 bits = raw[first] >> offset;
        if (offset + FIELD > BITS) bits = select_bits(ones(BITS - offset) * SPREAD, bits, raw[(first + 1) % FIELD] << (BITS - offset));
        const u32 word = select_bits(ones(FIELD) * SPREAD, bits, keys * opaque_power(FIELD) + (IS_FULL ? 0 : base));
        return SIGN ? select_bits(SPREAD << (BITS - 1), raw[ROWS - 1] << (BITS - 1 - row), word) : word ^ flip;
    }

    // `symbols` has the low bytes of entries, four steps to a word.
    static INLINE void store_group(u32* out, const u32 (&symbols)[STEPS / 4], const u32* raw, u32 base, u32 flip) {
#pragma unroll
        for (u32 row = 0; row < BITS; row++) {
            const u32 four = IS_FULL ? symbols[row / WIDTH] : symbols[row / WIDTH] & 0x1f1f1f1f;
            const u32 keys = WIDTH == 1 ? four : __byte_perm(four, 0, row % 2 ? 0x4342 : 0x4140);
            __stcs(out + row * LANES, join(row, keys, raw, base, flip));
        }
    }
};

// bf16, with a bit of the mantissa in the symbol and without.
using FineFloats = KnownSplit<2, 6, 1>;
using CoarseFloats = KnownSplit<2, 7, 1>;
// FP8 and integers, over their whole range and over half of it.
using ByteFloats = KnownSplit<1, 2, 1>;
using HalfByteFloats = KnownSplit<1, 1, 1>;
using Integers = KnownSplit<1, 3, 0>;
using HalfIntegers = KnownSplit<1, 2, 0>;

INLINE bool has_known_floats(const Task& task) { return FineFloats::is_of(task) || CoarseFloats::is_of(task); }

INLINE bool has_known_bytes(const Task& task) {
    return ByteFloats::is_of(task) || HalfByteFloats::is_of(task) || Integers::is_of(task) || HalfIntegers::is_of(task);
}

// A lane's word of a block's last raw row. The row is stored as low halves alone; the final states hold the rest.
INLINE u32 last_row_half(const u32* lane_word) {
    return __ldg(reinterpret_cast<const u16*>(lane_word - lane_id()) + lane_id());
}

// Starts raw rows on their way to the cache, a sector for each lane. Of the last row it takes the first half.
INLINE void prefetch_rows(const u32* lane_word, u32 rows) {
    if (lane_id() + 2 < 4 * rows) prefetch(lane_word + 7 * lane_id());
}

// Any known split of this width. `raw` and `out` are at this lane's first words.
template <u32 WIDTH, u32 BURST>
INLINE void decode_known(const Task& task, NarrowTable table, const u32* raw, Stream<BURST>& stream, u32* out) {
    // The splits of a width have this many raw rows or one less, and then leave the first of `rows` unused.
    constexpr u32 MOST_ROWS = WIDTH == 1 ? 3 : 8;
    const u32 sign = task.sign, row_count = task.shift + sign, base = shifted_base(task), flip = task.flip;
    const bool has_most = row_count == MOST_ROWS;
    raw -= (MOST_ROWS - row_count) * LANES;
#pragma unroll 1
    for (u32 left = task.groups; left > 0; left--, raw += row_count * LANES, out += 8 * WIDTH * LANES) {
        if (WIDTH == 2 && left > 1) prefetch_rows(raw + MOST_ROWS * LANES, row_count);
        u32 rows[MOST_ROWS] = {}, symbols[STEPS / 4];
        if (has_most) rows[0] = __ldcs(raw);
#pragma unroll
        for (u32 row = 1; row + 1 < MOST_ROWS; row++) rows[row] = __ldcs(raw + row * LANES);
        const u32* last_row = raw + (MOST_ROWS - 1) * LANES;
        if (left > 1) rows[MOST_ROWS - 1] = __ldcs(last_row);
#pragma unroll
        for (u32 quad = 0; quad < STEPS / 4; quad++) {
            if (4 * quad % BURST == 0) stream.prepare();
            u32 entries[4];
#pragma unroll
            for (u32& entry : entries) entry = stream.step(table);
            symbols[quad] = low_bytes(entries);
        }
        if (left == 1) rows[MOST_ROWS - 1] = stream.state << 16 | last_row_half(last_row);
        if (WIDTH == 2 && has_most) {
            CoarseFloats::store_group(out, symbols, rows, base, flip);
        } else if (WIDTH == 2) {
            FineFloats::store_group(out, symbols, rows + 1, base, flip);
        } else if (has_most && sign) {
            ByteFloats::store_group(out, symbols, rows, base, flip);
        } else if (has_most) {
            Integers::store_group(out, symbols, rows, base, flip);
        } else if (sign) {
            HalfByteFloats::store_group(out, symbols, rows + 1, base, flip);
        } else {
            HalfIntegers::store_group(out, symbols, rows + 1, base, flip);
        }
    }
}

// A known split of bf16, for a warp that has few others to hide its waits behind. It fills those with joining the
// group before. Returns the final state.
template <class Split>
INLINE u32 decode_eagerly(const Task& task, const u32* raw, EagerStream& stream, u32* out) {
    constexpr u32 ROWS = Split::ROWS, PAIRS = STEPS / 2;
    const u32 groups = task.groups, base = shifted_base(task);
    const u32 last_half = last_row_half(raw + (groups * ROWS - 1) * LANES);
    u32 rows[ROWS] = {}, pairs[PAIRS] = {};
    out -= PAIRS * LANES;
#pragma unroll 1
    for (u32 left = groups; left > 0; left--, raw += ROWS * LANES, out += PAIRS * LANES) {
        if (left > 1) prefetch_rows(raw + ROWS * LANES, ROWS);
        u32 next_rows[ROWS];
#pragma unroll
        for (u32 row = 0; row + 1 < ROWS; row++) next_rows[row] = __ldcs(raw + row * LANES);
        next_rows[ROWS - 1] = left > 1 ? __ldcs(raw + (ROWS - 1) * LANES) : last_half;
#pragma unroll
        for (u32 row = 0; row < PAIRS; row++) {
            if (2 * row % SHORT_BURST == 0) stream.prepare();
            const u32 word = Split::join(row, pairs[row], rows, base, 0);
            if (left < groups) __stcs(out + row * LANES, word);
            const u32 even = stream.step(), odd = stream.step();
            pairs[row] = __byte_perm(even, odd, 0x5410) & 0x001f001f;
        }
#pragma unroll
        for (u32 row = 0; row < ROWS; row++) rows[row] = next_rows[row];
    }
    const u32 state = stream.final_state();
    rows[ROWS - 1] |= state << 16;
#pragma unroll
    for (u32 row = 0; row < PAIRS; row++) __stcs(out + row * LANES, Split::join(row, pairs[row], rows, base, 0));
    return state;
}
