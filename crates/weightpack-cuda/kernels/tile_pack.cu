// Makes tiles from a bf16 matrix: it chooses each row's scale, counts the outliers, and then writes it all.
#include "tile_layout.cuh"

namespace {

constexpr u32 WARPS = 4;
constexpr u32 EXPONENTS = 256;
// A scale is a bf16, so it is at most 2^127. A code's exponent runs from 0, for subnormals, to 15.
constexpr u32 BASES = 128, TOP_EXPONENT = 15;
constexpr u32 NO_CODE = ~0u;

// The row of the raw matrices for a row of a strip, or null in the padding.
INLINE const u16* raw_row(const Tiles& tiles, const u16* raw, u32 strip, u32 row_in_strip) {
    const u32 matrix = strip / tiles.strips, row = strip % tiles.strips * TILE_ROWS + row_in_strip;
    return row < tiles.rows ? raw + (u64(matrix) * tiles.rows + row) * tiles.columns : nullptr;
}

// The code that gives this weight when it is multiplied by 2^base.
INLINE u32 encode(u32 weight, u32 base) {
    const u32 exponent = weight >> 7 & 255;
    if (exponent > base + TOP_EXPONENT) return NO_CODE;
    if (exponent > base) return weight - (base << 7);
    // The code is subnormal, so it holds the weight only if the bits that are shifted out are zero.
    const u32 significand = (weight & 127) | (exponent ? 128 : 0), shift = min(base + 1 - max(exponent, 1u), 8u);
    return significand & ones(shift) ? NO_CODE : (weight & 0x8000) | significand >> shift;
}

// Puts four pairs of codes in three words. `decode_step` undoes it.
INLINE void interleave(const u32* pairs, u32& first, u32& second, u32& third) {
    first = pairs[0] | (pairs[3] << 4 & ~CODE_BITS);
    second = pairs[1] | (pairs[3] << 8 & ~CODE_BITS);
    third = pairs[2] | (rotate_right(pairs[3], 20) & ~CODE_BITS);
}

// A warp encodes a segment. Unless it is to WRITE, it only counts the outliers, into `starts`.
template <bool WRITE>
INLINE void encode_segment(const Tiles& tiles, const u16* raw) {
    const u64 segment = warp_number();
    if (segment >= u64(tiles.matrices) * tiles.strips * tiles.segments) return;
    const u32 lane = lane_id(), strip = segment / tiles.segments, first = segment % tiles.segments * SEGMENT_TILES;
    const u16* rows[2];
    u32 bases[2];
#pragma unroll
    for (u32 i = 0; i < 2; i++) {
        rows[i] = raw_row(tiles, raw, strip, row_of_pair(lane, i));
        bases[i] = tiles.bases[u64(strip) * TILE_ROWS + row_of_pair(lane, i)];
    }
    u32 count = WRITE ? tiles.starts[segment] : 0;
    for (u32 index = first; index < min(first + SEGMENT_TILES, tiles.width); index++) {
        const auto weight_at = [&](u32 place) -> u32 {
            const u16* row = place / 2 % 2 ? rows[1] : rows[0];
            const u32 column = index * TILE_COLUMNS + column_of_pair(lane, place / 2) + place % 2;
            return row && column < tiles.columns ? __ldg(row + column) : 0;
        };
        Fragment codes = {};
        u32 outliers = 0;
#pragma unroll
        for (u32 place = 0; place < 32; place++) {
            const u32 code = encode(weight_at(place), bases[place / 2 % 2]);
            if (code == NO_CODE) {
                outliers |= 1u << place;
            } else {
                codes.pairs[place / 2] |= code << place % 2 * 16;
            }
        }
        const u32 through_lane = running_sum(__popc(outliers));
        if (WRITE) {
            uint4 a, b, c;
            interleave(codes.pairs, a.x, b.x, c.x);
            interleave(codes.pairs + 4, a.y, b.y, c.y);
            interleave(codes.pairs + 8, a.z, b.z, c.z);
            interleave(codes.pairs + 12, a.w, b.w, c.w);
            uint4* tile = tiles.tile(strip, index);
            tile[lane] = a;
            tile[LANES + lane] = b;
            tile[2 * LANES + lane] = c;
            // The bound holds even if the weights have changed since they were counted.
            const u32 end = tiles.starts[segment + 1];
            for (u32 at = count + through_lane - __popc(outliers); outliers && at < end; outliers &= outliers - 1) {
                const u32 place = __ffs(outliers) - 1;
                tiles.outliers[at++] = {strip * tiles.width + index, weight_at(place) | lane << 16 | place << 21};
            }
        }
        count += __shfl_sync(ALL_LANES, through_lane, LANES - 1);
    }
    if (!WRITE && lane == 0) tiles.starts[segment] = count;
}

}  // namespace

// A warp gives a row the lowest base whose 15 exponents take in the most weights. Zeros fit any base.
extern "C" __global__ void __launch_bounds__(WARPS* LANES) tile_choose_bases(Tiles tiles, const u16* raw) {
    __shared__ u32 histograms[WARPS][EXPONENTS];
    const u64 padded_row = warp_number();
    if (padded_row >= u64(tiles.matrices) * tiles.strips * TILE_ROWS) return;
    u32* histogram = histograms[threadIdx.x / LANES];
    for (u32 exponent = lane_id(); exponent < EXPONENTS; exponent += LANES) histogram[exponent] = 0;
    __syncwarp();
    if (const u16* row = raw_row(tiles, raw, padded_row / TILE_ROWS, padded_row % TILE_ROWS)) {
#pragma unroll 4
        for (u32 column = lane_id(); column < tiles.columns; column += LANES) {
            const u32 weight = __ldg(row + column);
            if (weight & 0x7fff) atomicAdd(&histogram[max(weight >> 7 & 255, 1u)], 1);
        }
    }
    __syncwarp();
    u64 best = 0;
#pragma unroll 1
    for (u32 base = lane_id(); base < BASES; base += LANES) {
        u64 inside = 0;
        for (u32 exponent = 1; exponent <= TOP_EXPONENT; exponent++) inside += histogram[base + exponent];
        best = max(best, inside * BASES + (BASES - 1 - base));
    }
    for (u32 by = 1; by < LANES; by *= 2) best = max(best, __shfl_xor_sync(ALL_LANES, best, by));
    if (lane_id() == 0) tiles.bases[padded_row] = BASES - 1 - best % BASES;
}

extern "C" __global__ void __launch_bounds__(WARPS* LANES) tile_count_outliers(Tiles tiles, const u16* raw) {
    encode_segment<false>(tiles, raw);
}

extern "C" __global__ void __launch_bounds__(WARPS* LANES) tile_pack(Tiles tiles, const u16* raw) {
    encode_segment<true>(tiles, raw);
}
