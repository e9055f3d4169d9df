// The tile layout, which holds a bf16 weight in 12 bits, and how a warp decodes it. docs/tiles.md draws it.
//
// A tile is 16 rows by 64 columns, and a strip is the tiles of 16 whole rows. A weight's code is a tiny bf16, whose
// four high exponent bits are zero. Multiplying it by its row's scale, a power of two, gives the weight exactly. A
// weight that has no such code is an outlier: its code is zero, and its bits are in a list that is sorted by tile.
#pragma once
#include "warp.cuh"

constexpr u32 TILE_ROWS = 16, TILE_COLUMNS = 64;
// A tile is three planes, each of 16 bytes for each lane.
constexpr u32 PLANES = 3, TILE_VECTORS = PLANES * LANES, TILE_BYTES = TILE_VECTORS * 16;
// The list of outliers can be entered at the start of each segment of a strip.
constexpr u32 SEGMENT_TILES = 8;
// The bits of a pair of codes.
constexpr u32 CODE_BITS = 0x87ff87ffu;
// The tiles of four strips lie together, column by column, so that one bulk copy feeds a warpgroup.
constexpr u32 PANEL_STRIPS = 4, PANEL_VECTORS = PANEL_STRIPS * TILE_VECTORS, PANEL_BYTES = PANEL_VECTORS * 16;

struct Outlier {
    // Tiles are numbered along each strip, through all the matrices. The list ends with 32 of number ~0.
    u32 tile;
    // From the low end: the weight's 16 bits, 5 for its lane, 1 for its half of a pair and 4 for the pair.
    u32 detail;
};

// It mirrors `TileParameter` in Rust.
struct Tiles {
    uint4* codes;
    // For each row, the power of two that is its scale.
    u8* bases;
    // For each segment, the number of outliers before it. One more entry has the total.
    u32* starts;
    Outlier* outliers;
    u32 matrices, rows, columns;
    // The strips of one matrix, in whole panels, and the tiles and segments of one strip.
    u32 strips, width, segments;

    INLINE uint4* tile(u32 strip, u32 index) const {
        return codes + (u64(strip / PANEL_STRIPS) * width + index) * PANEL_VECTORS + strip % PANEL_STRIPS * TILE_VECTORS;
    }
};

// A lane's 32 weights of a tile. Each four pairs are its A operand for a tensor-core step of 16 columns.
struct Fragment {
    u32 pairs[16];
};

// The tensor cores' rows `g` and `g + 8` are rows `2g` and `2g + 1` of the strip, so that a lane's sums are
// neighbours in the output.
INLINE u32 row_of_pair(u32 lane, u32 pair) { return lane / 4 * 2 + pair % 2; }
INLINE u32 column_of_pair(u32 lane, u32 pair) { return pair / 2 * 8 + lane % 4 * 2; }

INLINE u32 rotate_right(u32 word, u32 by) { return __funnelshift_r(word, word, by); }

// A lane's two rows' scales, each as a pair of bf16.
struct Scales {
    u32 of_row[2];

    INLINE static Scales load(const Tiles& tiles, u32 strip, u32 lane) {
        const u32 bases = __ldg(reinterpret_cast<const u16*>(tiles.bases) + u64(strip) * (TILE_ROWS / 2) + lane / 4);
        return {{((bases & 255) + 127) * 0x00800080u, ((bases >> 8) + 127) * 0x00800080u}};
    }
};

INLINE u32 scale_pair(u32 codes, u32 scales) {
#if __CUDA_ARCH__ >= 800
    // Adding negative zero keeps the sign of a zero.
    u32 weights;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(weights) : "r"(codes), "r"(scales), "r"(0x80008000u));
    return weights;
#else
    const float scale = __uint_as_float(scales << 16);
    const float low = __uint_as_float(codes << 16) * scale, high = __uint_as_float(codes & 0xffff0000u) * scale;
    return __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
#endif
}

// Three words hold three pairs of codes, and a fourth pair in their spare bits.
INLINE void decode_step(u32 first, u32 second, u32 third, Scales scales, u32* pairs) {
    const u32 rest = select_bits(0x00780078u, second >> 8, rotate_right(third, 12));
    const u32 fourth = select_bits(0x07800780u, first >> 4, rest);
    pairs[0] = scale_pair(first & CODE_BITS, scales.of_row[0]);
    pairs[1] = scale_pair(second & CODE_BITS, scales.of_row[1]);
    pairs[2] = scale_pair(third & CODE_BITS, scales.of_row[0]);
    pairs[3] = scale_pair(fourth & CODE_BITS, scales.of_row[1]);
}

// A lane's part of a tile.
struct Codes {
    uint4 planes[PLANES];

    INLINE static Codes load(const uint4* tile, u32 lane) {
        return {{tile[lane], tile[LANES + lane], tile[2 * LANES + lane]}};
    }

    // Outliers come out as zeros.
    INLINE void decode(Scales scales, Fragment& fragment) const {
        decode_step(planes[0].x, planes[1].x, planes[2].x, scales, fragment.pairs);
        decode_step(planes[0].y, planes[1].y, planes[2].y, scales, fragment.pairs + 4);
        decode_step(planes[0].z, planes[1].z, planes[2].z, scales, fragment.pairs + 8);
        decode_step(planes[0].w, planes[1].w, planes[2].w, scales, fragment.pairs + 12);
    }
};

// Puts an outlier in its place, if that is with this lane. Registers cannot be indexed, so each is asked in turn.
INLINE void patch(u32 detail, u32 lane, Fragment& fragment) {
    const u32 bits = (detail & 0xffff) << (detail >> 17 & 16);
    const u32 chosen = (detail >> 16 & 31) == lane ? detail >> 22 : ~0u;
#pragma unroll
    for (u32 pair = 0; pair < 16; pair++) {
#ifdef __CUDA_ARCH__
        // The compiler would spend three instructions on this.
        asm("{ .reg .pred here; setp.eq.u32 here, %1, %2; @here or.b32 %0, %0, %3; }"
            : "+r"(fragment.pairs[pair])
            : "r"(chosen), "r"(pair), "r"(bits));
#else
        if (chosen == pair) fragment.pairs[pair] |= bits;
#endif
    }
}

// Decodes the tiles of a strip in order, with a whole warp. Each lane holds one of the next 32 outliers, so a tile
// seldom waits for memory.
struct StripDecoder {
    Scales scales;
    Outlier held;
    // The list's index of the first outlier that is held, and the lane that holds the next to be used.
    u32 start, next;
    // That outlier, in every lane.
    Outlier upcoming;
    // The number of the tile to be decoded.
    u32 tile;

    // Opening takes three calls, each of which waits for the loads of the last, so that work can go between them.
    INLINE void locate(const Tiles& tiles, u32 strip, u32 first_index) {
        scales = Scales::load(tiles, strip, lane_id());
        start = __ldg(tiles.starts + u64(strip) * tiles.segments + first_index / SEGMENT_TILES);
        tile = strip * tiles.width + first_index;
    }

    INLINE void fetch(const Tiles& tiles) {
        const uint2 entry = __ldg(reinterpret_cast<const uint2*>(tiles.outliers) + start + lane_id());
        held = {entry.x, entry.y};
    }

    INLINE void seek(const Tiles& tiles) {
        while ((next = __popc(__ballot_sync(ALL_LANES, held.tile < tile))) == LANES) {
            start += LANES;
            fetch(tiles);
        }
        share_upcoming();
    }

    // Ends the decoding of a tile.
    INLINE void patch_outliers(const Tiles& tiles, Fragment& fragment) {
        while (upcoming.tile == tile) {
            const u32 detail = upcoming.detail;
            if (++next == LANES) {
                start += LANES;
                next = 0;
                fetch(tiles);
            }
            share_upcoming();
            patch(detail, lane_id(), fragment);
        }
        tile++;
    }

    INLINE void decode(const Tiles& tiles, const Codes& codes, Fragment& fragment) {
        codes.decode(scales, fragment);
        patch_outliers(tiles, fragment);
    }

    INLINE void share_upcoming() {
        upcoming = {__shfl_sync(ALL_LANES, held.tile, next), __shfl_sync(ALL_LANES, held.detail, next)};
    }
};
