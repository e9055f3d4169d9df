// Turns tiles back into bf16: whole strips, or the single rows of an embedding.
#include "tile_layout.cuh"

namespace {

constexpr u32 WARPS = 4;
// A row of a tile in shared memory is padded, so that the eight rows of a store fall in different banks.
constexpr u32 ROW_VECTORS = TILE_COLUMNS / 8 + 1;
constexpr u32 NAN_PAIR = 0x7fc07fc0u;

// It mirrors `Bounds` in Rust.
enum Bounds : u32 { LENIENT, CHECKED, CHECKED_FROM_EITHER_END };

// The place of an index among `count` items. It is out of range only if the bounds are lenient.
__device__ u64 place_of(u64 index, u64 count, u32 bounds) {
    if (bounds == CHECKED_FROM_EITHER_END && index >= count) index += count;
    if (bounds != LENIENT) assert(index < count && "an index into a compressed weight is out of range");
    return index;
}

}  // namespace

// A warp unpacks a segment. `out` has the rows from `first_row`, which starts a strip, to `end_row`, of each matrix.
// With `ends`, the running totals of each matrix's tokens, a matrix that has none is skipped. With `picks`, `out` has
// those `count` matrices instead, and one that does not exist is skipped if the bounds allow it.
extern "C" __global__ void __launch_bounds__(WARPS* LANES)
    tile_unpack(Tiles tiles, u16* out, u32 first_row, u32 end_row, const int* ends, const u64* picks, u64 count,
                u32 bounds) {
    __shared__ uint4 buffers[WARPS][TILE_ROWS][ROW_VECTORS];
    const u32 lane = lane_id(), rows = end_row - first_row, strips = (rows + TILE_ROWS - 1) / TILE_ROWS;
    const u32 first = warp_number() % tiles.segments * SEGMENT_TILES, end = min(first + SEGMENT_TILES, tiles.width);
    const u64 item = warp_number() / tiles.segments / strips;
    const u32 top = warp_number() / tiles.segments % strips * TILE_ROWS;
    if (item >= count) return;
    const u64 matrix = picks ? place_of(picks[item], tiles.matrices, bounds) : item;
    if (matrix >= tiles.matrices) return;
    if (ends && ends[matrix] <= (matrix ? ends[matrix - 1] : 0)) return;

    const u32 strip = matrix * tiles.strips + (first_row + top) / TILE_ROWS;
    StripDecoder decoder;
    decoder.locate(tiles, strip, first);
    Codes codes = Codes::load(tiles.tile(strip, first), lane);
    decoder.fetch(tiles);
    decoder.seek(tiles);

    out += (item * rows + top) * tiles.columns;
    const bool is_aligned = u64(out) % 16 == 0 && tiles.columns % 8 == 0;
    const u32 height = min(rows - top, TILE_ROWS);
    // Even rows come first in the buffer, and then odd ones.
    auto& buffer = buffers[threadIdx.x / LANES];
    for (u32 index = first; index < end; index++) {
        const Codes current = codes;
        if (index + 1 < end) codes = Codes::load(tiles.tile(strip, index + 1), lane);
        Fragment fragment;
        decoder.decode(tiles, current, fragment);
#pragma unroll
        for (u32 pair = 0; pair < 16; pair++) {
            reinterpret_cast<u32*>(buffer[lane / 4 + pair % 2 * 8])[column_of_pair(lane, pair) / 2] = fragment.pairs[pair];
        }
        __syncwarp();
        const u32 left = index * TILE_COLUMNS;
        if (is_aligned) {
#pragma unroll
            for (u32 i = 0; i < TILE_ROWS / 4; i++) {
                const u32 row = i * 4 + lane / 8, column = left + lane % 8 * 8;
                if (row < height && column < tiles.columns) {
                    *reinterpret_cast<uint4*>(out + u64(row) * tiles.columns + column) = buffer[row / 2 + row % 2 * 8][lane % 8];
                }
            }
        } else {
#pragma unroll 1
            for (u32 i = lane; i < height * TILE_COLUMNS; i += LANES) {
                const u32 row = i / TILE_COLUMNS, column = i % TILE_COLUMNS;
                const u16* weights = reinterpret_cast<const u16*>(buffer[row / 2 + row % 2 * 8]);
                if (left + column < tiles.columns) out[u64(row) * tiles.columns + left + column] = weights[column];
            }
        }
        __syncwarp();
    }
}

// A warp decodes a segment of one row, with four lanes for each tile. Rows count through all the matrices, and an
// index that is out of range gives NaNs if the bounds allow it.
extern "C" __global__ void __launch_bounds__(WARPS* LANES)
    tile_gather(Tiles tiles, const u64* indices, u64 count, u16* out, u32 bounds) {
    const u64 item = warp_number() / tiles.segments;
    const u32 segment = warp_number() % tiles.segments, index = segment * SEGMENT_TILES + lane_id() / 4;
    if (item >= count || index >= tiles.width) return;
    const u64 wanted = place_of(indices[item], u64(tiles.matrices) * tiles.rows, bounds);
    const bool exists = wanted < u64(tiles.matrices) * tiles.rows;
    const u32 row = wanted % tiles.rows, lane = row % TILE_ROWS / 2 * 4 + lane_id() % 4;
    Fragment fragment = {};
    if (exists) {
        const u32 strip = wanted / tiles.rows * tiles.strips + row / TILE_ROWS;
        Codes::load(tiles.tile(strip, index), lane).decode(Scales::load(tiles, strip, lane), fragment);
        const u32* starts = tiles.starts + u64(strip) * tiles.segments + segment;
        for (u32 at = starts[0], end = starts[1]; at < end; at++) {
            const Outlier outlier = tiles.outliers[at];
            if (outlier.tile == strip * tiles.width + index) patch(outlier.detail, lane, fragment);
        }
    }
    out += item * tiles.columns;
#pragma unroll
    for (u32 pair = 0; pair < 16; pair += 2) {
        const u32 weights = !exists ? NAN_PAIR : row % 2 ? fragment.pairs[pair + 1] : fragment.pairs[pair];
        const u32 column = index * TILE_COLUMNS + column_of_pair(lane, pair);
        if (column < tiles.columns) out[column] = weights;
        if (column + 1 < tiles.columns) out[column + 1] = weights >> 16;
    }
}
