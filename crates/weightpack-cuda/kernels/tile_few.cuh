// The product for few tokens, which memory bandwidth bounds.
//
// A block takes STRIPS strips and up to 8 * GROUPS tokens, and its warps share out the columns. Each warp streams its
// tiles, and the inputs that they meet, through a ring of its own in shared memory, so no warp waits for another until
// their sums are added, in the order of the warps.
#pragma once
#include "tile_product.cuh"

constexpr u32 FEW_MAX_WARPS = 16;
// The vectors of one token that one tile meets.
constexpr u32 INPUT_VECTORS = TILE_COLUMNS / 8;

// Starts this block's share of the next product's weights on their way to the L2 cache.
INLINE void prefetch_upcoming(const Product& product) {
    const u32 from_last = gridDim.x - 1 - blockIdx.x;
    if (from_last >= product.fetching_blocks) return;
    constexpr u32 LINE = 128;
    const u32 step = product.fetching_blocks * blockDim.x * LINE;
#pragma unroll 1
    for (u32 at = (from_last * blockDim.x + threadIdx.x) * LINE; at < product.upcoming_len; at += step) {
        prefetch(product.upcoming + at);
    }
}

template <u32 STRIPS, u32 GROUPS, u32 STAGES>
INLINE void multiply_few(const Tiles& tiles, const Product& product) {
    constexpr u32 TOKENS = 8 * GROUPS, ROWS = STRIPS * TILE_ROWS;
    DYNAMIC_SHARED(shared);
    const u32 lane = lane_id(), warps = blockDim.x / LANES, warp = __shfl_sync(ALL_LANES, threadIdx.x / LANES, 0);
    let_next_kernel_start();
    // Blocks that read the same weights are neighbours. For several matrices, the surplus blocks come last.
    u32 row_block = blockIdx.x / product.token_blocks, token_block = blockIdx.x % product.token_blocks;
    if (product.ends || product.picks) {
        row_block = blockIdx.x % product.row_blocks;
        token_block = blockIdx.x / product.row_blocks;
        wait_for_previous_kernel();
    }
    // How far the block's token of this lane's number lies from its first. Only picked tokens are not neighbours.
    u32 distance = lane;
    const bool is_picked = GROUPS == 1 && product.picks;
    const TokenBlock tokens = is_picked ? find_picked_tokens(tiles, product, token_block, distance)
                                        : find_tokens<TOKENS>(tiles, product, token_block);
    const auto distance_of = [&](u32 token) { return GROUPS == 1 ? __shfl_sync(ALL_LANES, distance, token) : token; };
    if (tokens.count == 0) return;

    const u32 first = tiles.width * warp / warps, steps = tiles.width * (warp + 1) / warps - first;
    const u32 stage_vectors = STRIPS * TILE_VECTORS + min(product.tokens, TOKENS) * INPUT_VECTORS;
    uint4* const ring = shared + warp * STAGES * stage_vectors;
    StripDecoder decoders[STRIPS];
    const uint4* codes[STRIPS];
#pragma unroll
    for (u32 s = 0; s < STRIPS; s++) {
        // Past the last strip, that one is multiplied again and not stored.
        const u32 strip = tokens.matrix * tiles.strips + min(row_block * STRIPS + s, tiles.strips - 1);
        decoders[s].locate(tiles, strip, first);
        codes[s] = tiles.tile(strip, first) + lane;
    }
    const auto copy_codes = [&](u32 step, uint4* stage) {
#pragma unroll
        for (u32 s = 0; s < STRIPS; s++) {
#pragma unroll
            for (u32 at = 0; at < TILE_VECTORS; at += LANES) {
                copy_async(stage + s * TILE_VECTORS + at + lane, codes[s] + step * PANEL_VECTORS + at);
            }
        }
    };
    // A token's vectors are swizzled, so that `load_matrices` finds eight tokens in different banks.
    const auto input_at = [](u32 token, u32 vector) { return STRIPS * TILE_VECTORS + token * INPUT_VECTORS + (vector ^ token % 8); };
    // Eight lanes copy a token, so the warp takes four in each round.
    const u16* const input = product.input + u64(tokens.first) * product.input_stride;
    u32 offsets[TOKENS / 4];
#pragma unroll
    for (u32 round = 0; round < TOKENS / 4; round++) {
        offsets[round] = distance_of(round * 4 + lane / INPUT_VECTORS) * product.input_stride;
    }
    const auto copy_input = [&](u32 step, uint4* stage) {
        const u32 column = (first + step) * TILE_COLUMNS + lane % INPUT_VECTORS * 8;
        const bool exists = column < tiles.columns;
#pragma unroll
        for (u32 round = 0; round < TOKENS / 4; round++) {
            const u32 token = round * 4 + lane / INPUT_VECTORS;
            const u16* from = input + (offsets[round] + (exists ? column : 0));
            if (token < tokens.count) copy_async(stage + input_at(token, lane % INPUT_VECTORS), from, exists);
        }
    };

#pragma unroll 1
    for (u32 step = 0; step < min(steps, STAGES); step++) copy_codes(step, ring + step * stage_vectors);
#pragma unroll
    for (u32 s = 0; s < STRIPS; s++) decoders[s].fetch(tiles);
    wait_for_previous_kernel();
#pragma unroll 1
    for (u32 step = 0; step < STAGES; step++) {
        if (step < steps) copy_input(step, ring + step * stage_vectors);
        commit_copies();
    }
#pragma unroll
    for (u32 s = 0; s < STRIPS; s++) decoders[s].seek(tiles);

    float sums[STRIPS][GROUPS][4] = {};
    uint4* stage = ring;
#pragma unroll 1
    for (u32 step = 0; step < steps; step++) {
        wait_for_copies<STAGES - 1>();
        __syncwarp();
        uint4 operands[GROUPS][2];
#pragma unroll
        for (u32 group = 0; group < GROUPS; group++) {
            // Past the last token, that one is multiplied again and not stored.
            const u32 token = min(group * 8 + lane % 8, tokens.count - 1);
            operands[group][0] = load_matrices(stage + input_at(token, lane / 8));
            operands[group][1] = load_matrices(stage + input_at(token, lane / 8 + 4));
        }
#pragma unroll
        for (u32 s = 0; s < STRIPS; s++) {
            Fragment weights;
            decoders[s].decode(tiles, Codes::load(stage + s * TILE_VECTORS, lane), weights);
#pragma unroll
            for (u32 half = 0; half < 2; half++) {
#pragma unroll
                for (u32 group = 0; group < GROUPS; group++) {
                    const uint4 inputs = operands[group][half];
                    mma(sums[s][group], weights.pairs + half * 8, inputs.x, inputs.y);
                    mma(sums[s][group], weights.pairs + half * 8 + 4, inputs.z, inputs.w);
                }
            }
        }
        __syncwarp();
        if (step + STAGES < steps) {
            copy_codes(step + STAGES, stage);
            copy_input(step + STAGES, stage);
        }
        commit_copies();
        stage += stage_vectors;
        if (stage == ring + STAGES * stage_vectors) stage = ring;
    }

    // Each warp leaves its sums in its ring, by token and then by row.
    constexpr u32 TOKEN_PAIRS = ROWS / 2 + 2;
    static_assert(TOKENS * TOKEN_PAIRS * sizeof(float2) <= STAGES * STRIPS * TILE_BYTES, "the sums outgrow the ring");
#pragma unroll
    for (u32 s = 0; s < STRIPS; s++) {
#pragma unroll
        for (u32 i = 0; i < 2 * GROUPS; i++) {
            const u32 token = i / 2 * 8 + lane % 4 * 2 + i % 2;
            const float* of_group = sums[s][i / 2];
            reinterpret_cast<float2*>(ring)[token * TOKEN_PAIRS + s * 8 + lane / 4] = {of_group[i % 2], of_group[i % 2 + 2]};
        }
    }
    const u32 pair = threadIdx.x % (ROWS / 2);
    const RowPair outputs(tiles, product, tokens, row_block * ROWS + pair * 2);
    __syncthreads();
#pragma unroll 1
    for (u32 base = 0; base < tokens.count; base += blockDim.x / (ROWS / 2)) {
        const u32 token = base + threadIdx.x / (ROWS / 2), place = distance_of(token);
        if (token >= tokens.count || outputs.rows == 0) continue;
        float2 total = {};
#pragma unroll 4
        for (u32 other = 0; other < warps; other++) {
            const float2 part = reinterpret_cast<float2*>(shared + other * STAGES * stage_vectors)[token * TOKEN_PAIRS + pair];
            total.x += part.x;
            total.y += part.y;
        }
        outputs.store(place, total.x, total.y);
    }
    prefetch_upcoming(product);
}

#define FEW_KERNEL(NAME, STRIPS, GROUPS, STAGES)                                                            \
    extern "C" __global__ void __launch_bounds__(FEW_MAX_WARPS* LANES) NAME(Tiles tiles, Product product) { \
        multiply_few<STRIPS, GROUPS, STAGES>(tiles, product);                                               \
    }

// These mirror `FEW_FORMS` in Rust, and are named by their strips and tokens.
#define FEW_KERNELS(PREFIX)              \
    FEW_KERNEL(PREFIX##_1x8, 1, 1, 3)    \
    FEW_KERNEL(PREFIX##_1x16, 1, 2, 3)   \
    FEW_KERNEL(PREFIX##_1x32, 1, 4, 2)   \
    FEW_KERNEL(PREFIX##_2x32, 2, 4, 2)
