// What the products share: their arguments, which tokens a block takes, and how sums are stored.
#pragma once
#include "tile_ampere.cuh"
#include "tile_layout.cuh"

// out = input times the transposed matrix, plus bias. It mirrors `ProductParameter` in Rust.
struct Product {
    // Each token's values are aligned to 16 bytes, and padded with zeros to a multiple of 8.
    const u16* input;
    // Null, or a value for each row of each matrix.
    const u16* bias;
    u16* out;
    // For several matrices, one of these is not null: the running totals of tokens that are sorted by matrix, or the
    // matrix of each token.
    const int* ends;
    const u64* picks;
    // The weights that the next product is likely to start with, and how many of the last blocks fetch them.
    const u8* upcoming;
    u32 upcoming_len, fetching_blocks;
    u32 tokens, input_stride;
    // For several matrices, `token_blocks` is an upper bound.
    u32 row_blocks, token_blocks;
};

// Tokens that are multiplied together, all by one matrix. There are none in a surplus block.
struct TokenBlock {
    u32 matrix, first, count;
};

// Finds a block of up to SIZE tokens, with a whole warp. Whatever `ends` holds, the block lies within the input.
template <u32 SIZE>
INLINE TokenBlock find_tokens(const Tiles& tiles, const Product& product, u32 block) {
    if (!product.ends) return {0, block * SIZE, min(product.tokens - block * SIZE, SIZE)};
    const auto end_of = [&](u32 matrix) { return min(u32(max(product.ends[matrix], 0)), product.tokens); };
    // Each lane takes several neighbouring matrices, so that their loads are in flight together.
    constexpr u32 EACH = 4;
#pragma unroll 1
    for (u32 group = 0; group < tiles.matrices; group += EACH * LANES) {
        const u32 mine = group + lane_id() * EACH;
        u32 bounds[EACH + 1], blocks[EACH], total = 0;
#pragma unroll
        for (u32 i = 0; i <= EACH; i++) bounds[i] = mine + i ? end_of(min(mine + i, tiles.matrices) - 1) : 0;
#pragma unroll
        for (u32 i = 0; i < EACH; i++) {
            blocks[i] = (max(bounds[i + 1], bounds[i]) - bounds[i] + SIZE - 1) / SIZE;
            total += blocks[i];
        }
        const u32 through_lane = running_sum(total);
        if (const u32 reaching = __ballot_sync(ALL_LANES, block < through_lane)) {
            TokenBlock found = {};
            u32 within = block - (through_lane - total);
#pragma unroll
            for (u32 i = 0; i < EACH; i++) {
                const u32 first = bounds[i] + within * SIZE;
                if (within < blocks[i]) found = {mine + i, first, min(bounds[i + 1] - first, SIZE)};
                within -= blocks[i];
            }
            const u32 owner = __ffs(reaching) - 1;
            return {__shfl_sync(ALL_LANES, found.matrix, owner), __shfl_sync(ALL_LANES, found.first, owner),
                    __shfl_sync(ALL_LANES, found.count, owner)};
        }
        block -= __shfl_sync(ALL_LANES, through_lane, LANES - 1);
    }
    return {};
}

// Gathers up to 8 tokens that picked one matrix, with a whole warp, so that the matrix is read once for them all. Of
// the tokens that share a matrix within a window, every eighth leads such a block, and the others get none. Lane `i`
// gets the distance from the leader to the block's token `i`.
INLINE TokenBlock find_picked_tokens(const Tiles& tiles, const Product& product, u32 leader, u32& distance) {
    constexpr u32 WINDOW = 256, SIZE = 8;
    const u32 window = leader / WINDOW * WINDOW;
    u64 picks[WINDOW / LANES];
#pragma unroll
    for (u32 i = 0; i < WINDOW / LANES; i++) {
        const u32 token = window + i * LANES + lane_id();
        picks[i] = token < product.tokens ? product.picks[token] : ~0ull;
    }
    const u64 matrix = product.picks[leader];
    if (matrix >= tiles.matrices) return {};
    u32 earlier = 0, count = 0;
#pragma unroll
    for (u32 i = 0; i < WINDOW / LANES; i++) {
        const u32 first = window + i * LANES;
        const bool is_earlier = first + lane_id() < leader;
        earlier += __popc(__ballot_sync(ALL_LANES, picks[i] == matrix && is_earlier));
        u32 later = __ballot_sync(ALL_LANES, picks[i] == matrix && !is_earlier);
#pragma unroll 1
        for (; later && count < SIZE; later &= later - 1) {
            if (lane_id() == count++) distance = first + __ffs(later) - 1 - leader;
        }
    }
    return {u32(matrix), leader, earlier % SIZE ? 0 : count};
}

// The outputs of two neighbouring rows, of which the first is even, for a block of tokens.
struct RowPair {
    u16* out;
    float bias[2];
    u32 stride;
    // How many of the two rows exist, and whether one store can write both for any token.
    u32 rows;
    bool is_aligned;

    INLINE RowPair(const Tiles& tiles, const Product& product, const TokenBlock& tokens, u32 row)
        : out(product.out + u64(tokens.first) * tiles.rows + row),
          stride(tiles.rows),
          rows(row < tiles.rows ? min(tiles.rows - row, 2u) : 0),
          is_aligned(tiles.rows % 2 == 0 && u64(product.out) % 4 == 0) {
#pragma unroll
        for (u32 i = 0; i < 2; i++) {
            const bool has_bias = product.bias && i < rows;
            bias[i] = has_bias ? __uint_as_float(product.bias[u64(tokens.matrix) * tiles.rows + row + i] << 16) : 0;
        }
    }

    INLINE u32 finish(float first, float second) const { return round_pair(first + bias[0], second + bias[1]); }

    template <bool IS_ALIGNED>
    INLINE void store_as(u32 token, float first, float second) const {
        const u32 pair = finish(first, second);
        u16* to = out + u64(token) * stride;
        if (IS_ALIGNED) {
            *reinterpret_cast<u32*>(to) = pair;
        } else {
            to[0] = pair;
            if (rows == 2) to[1] = pair >> 16;
        }
    }

    // There must be a row.
    INLINE void store(u32 token, float first, float second) const {
        is_aligned ? store_as<true>(token, first, second) : store_as<false>(token, first, second);
    }
};
