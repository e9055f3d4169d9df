// The product for many tokens, on Hopper.
//
// A job is a block of rows times a block of tokens. One warp copies its tiles and inputs into a ring in shared memory.
// Each of the others decodes one strip into registers, as its part of the A operand of `wgmma`. A block takes jobs in
// turn. If there are too few to fill the GPU, a cluster of blocks shares out the columns of one job, and then adds the
// sums in the order of the blocks.
#pragma once
#include "tile_hopper.cuh"
#include "tile_product.cuh"

// It mirrors `ScheduleParameter` in Rust.
struct Schedule {
    // The strips that a block takes, in whole panels, and the stages of its ring.
    u32 strips, stages;
    // These follow from the above. As parameters they cost the inner loop no instructions.
    u32 stage_bytes, ring_bytes;
    // The blocks of a cluster. With more than one, each cluster has one job.
    u32 splits;
    // Jobs run down the matrix in bands of this many blocks of tokens, whose inputs stay in the L2 cache.
    u32 band;
    // Whether the copy engine writes the output.
    u32 stores_boxes;
};

struct Job {
    TokenBlock tokens;
    u32 first_strip;
};

// The ring's stages, each with its tokens and then its tiles, and a place in their sequence.
struct Ring {
    // Each stage has two barriers, and those follow the last stage.
    u32 address, stage_bytes, len;
    // Where the current stage and its barriers lie, and the parity of the present turn of the ring.
    u32 offset, barriers, parity;

    INLINE u32 stage() const { return address + offset; }
    INLINE Barrier filled() const { return {barriers}; }
    INLINE Barrier emptied() const { return {barriers + 8}; }

    INLINE void rewind() {
        offset = 0;
        barriers = address + len;
        parity = 0;
    }

    INLINE void advance() {
        offset += stage_bytes;
        barriers += 16;
        if (offset == len) {
            offset = 0;
            barriers = address + len;
            parity ^= 1;
        }
    }
};

template <u32 TOKENS>
struct ManyTokens {
    static constexpr u32 INPUT_BYTES = TOKENS * TILE_COLUMNS * 2;
    // Whether the tensor cores bound it, so that decoding must overlap the products. Otherwise the registers are better
    // spent on a second block.
    static constexpr bool IS_LARGE = TOKENS >= 128;
    // A warpgroup takes a panel. Three fit in the registers if their sums are few enough.
    static constexpr u32 MAX_PANELS = IS_LARGE && TOKENS <= 160 ? 3 : 2;
    static constexpr u32 MAX_THREADS = MAX_PANELS * 128 + (IS_LARGE ? 128 : LANES);
    // A warpgroup's output may pass through its buffers in boxes of 64 rows. A fourth buffer would cost a stage.
    static constexpr u32 BOX_TOKENS = 64, BOX_BYTES = BOX_TOKENS * 128, BUFFERS = 3;

    const Tiles& tiles;
    const Product& product;
    const Schedule& schedule;
    // The buffers for boxes, if there are any, and then the ring.
    u8 *buffers, *ring_memory;
    Ring ring;
    // This block's rank in its cluster, its first job and the distance to its next, and its share of each strip.
    u32 rank, first_job, job_stride, first_tile, steps;

    INLINE ManyTokens(const Tiles& tiles, const Product& product, const Schedule& schedule, u8* shared)
        : tiles(tiles), product(product), schedule(schedule) {
        buffers = shared + -shared_address(shared) % 1024;
        ring_memory = buffers + (stores_boxes() ? MAX_PANELS * BUFFERS * BOX_BYTES : 0);
        ring.address = shared_address(ring_memory);
        ring.stage_bytes = schedule.stage_bytes;
        ring.len = schedule.ring_bytes;
        ring.rewind();
        rank = blockIdx.x % schedule.splits;
        first_job = blockIdx.x / schedule.splits;
        job_stride = gridDim.x / schedule.splits;
        first_tile = tiles.width * rank / schedule.splits;
        steps = tiles.width * (rank + 1) / schedule.splits - first_tile;
    }

    // Smaller blocks gain more from the stages that the buffers would displace.
    INLINE bool stores_boxes() const { return TOKENS == 256 && schedule.stores_boxes; }

    // It has no tokens if there is no such job, and then there is no later one either.
    INLINE Job find_job(u32 number) const {
        if (number >= product.row_blocks * product.token_blocks) return {};
        const u32 first_block = number / (schedule.band * product.row_blocks) * schedule.band;
        const u32 band = min(schedule.band, product.token_blocks - first_block);
        const u32 within = number - first_block * product.row_blocks;
        return {find_tokens<TOKENS>(tiles, product, first_block + within % band), within / band * schedule.strips};
    }

    // The whole warp runs this loop, and elects a lane for the copies. Were it one lane's loop, the compiler would make
    // each copy so dear that the ring could not be kept full.
    INLINE void produce(const TensorMap* input) {
        const u64 policy = cache_policy(product.token_blocks == 1);
        for (u32 number = first_job;; number += job_stride) {
            const Job job = find_job(number);
            if (job.tokens.count == 0) return;
            const u32 panels = min(schedule.strips, tiles.strips - job.first_strip) / PANEL_STRIPS;
            const u64 panel_stride = u64(tiles.width) * PANEL_VECTORS;
            const uint4* codes = tiles.tile(job.tokens.matrix * tiles.strips + job.first_strip, first_tile);
            const auto copy_codes = [&] {
                arrive_expecting(ring.filled(), INPUT_BYTES + panels * PANEL_BYTES);
#pragma unroll
                for (u32 panel = 0; panel < MAX_PANELS; panel++) {
                    const u32 to = ring.stage() + INPUT_BYTES + panel * PANEL_BYTES;
                    if (panel < panels) copy_bulk(to, codes + panel * panel_stride, PANEL_BYTES, ring.filled(), policy);
                }
            };
            u32 step = 0;
            const auto copy_input = [&] {
                copy_box(ring.stage(), input, (first_tile + step) * TILE_COLUMNS, job.tokens.first, ring.filled());
            };
            if (number == first_job) {
                // The ring fills with weights before the inputs are ready.
                const u32 early_steps = min(steps, schedule.stages);
#pragma unroll 1
                for (u32 early = 0; early < early_steps; early++, codes += PANEL_VECTORS) {
                    if (elect_lane()) copy_codes();
                    ring.advance();
                }
                ring.rewind();
                if (elect_lane()) prefetch_map(input);
                wait_for_previous_kernel();
#pragma unroll 1
                for (; step < early_steps; step++) {
                    if (elect_lane()) copy_input();
                    ring.advance();
                }
            }
#pragma unroll 1
            for (; step < steps; step++, codes += PANEL_VECTORS) {
                wait_for_phase(ring.emptied(), ring.parity ^ 1);
                if (elect_lane()) {
                    copy_codes();
                    copy_input();
                }
                ring.advance();
            }
        }
    }

    INLINE Codes load_codes(u32 own_codes) const {
        return Codes::load(reinterpret_cast<const uint4*>(ring_memory + ring.offset + own_codes), 0);
    }

    INLINE static void start_product(Fragment& weights, u32 stage, float* sums) {
        const u64 input = describe_input(stage);
#pragma unroll
        for (u32& pair : weights.pairs) fence_register(pair);
        begin_wgmma();
#pragma unroll
        for (u32 step = 0; step < 4; step++) wgmma<TOKENS>(sums, weights.pairs + 4 * step, input + 2 * step);
        commit_wgmma();
    }

    // Each tile is decoded and multiplied in turn, and the other warpgroups fill the gaps.
    INLINE void multiply_in_turn(StripDecoder& decoder, u32 own_codes, float* sums) {
#pragma unroll 1
        for (u32 left = steps; left > 0; left--) {
            wait_for_phase(ring.filled(), ring.parity);
            Fragment weights;
            decoder.decode(tiles, load_codes(own_codes), weights);
            start_product(weights, ring.stage(), sums);
            wait_for_wgmma<0>();
            arrive(ring.emptied());
            ring.advance();
        }
    }

    // A tile is decoded while the one before is multiplied, and the one after is loaded from the ring.
    INLINE void multiply_overlapped(StripDecoder& decoder, u32 own_codes, float* sums) {
        // The products of 256 tokens hide the load anyway, and their short ring cannot spare a stage to load early.
        constexpr bool LOADS_EARLY = TOKENS < 256;
        wait_for_phase(ring.filled(), ring.parity);
        Codes codes = load_codes(own_codes);
        Barrier in_use = {};
        const auto step = [&](Fragment& weights, bool has_next) {
            const Ring current = ring;
            ring.advance();
            const bool is_next_filled = LOADS_EARLY && has_phase_ended(ring.filled(), ring.parity);
            const auto load_next = [&] {
                if (!has_next) return;
                if (!is_next_filled) wait_for_phase(ring.filled(), ring.parity);
                codes = load_codes(own_codes);
            };
            codes.decode(decoder.scales, weights);
            if (LOADS_EARLY) load_next();
            decoder.patch_outliers(tiles, weights);
            start_product(weights, current.stage(), sums);
            wait_for_wgmma<1>();
            if (in_use.address) arrive(in_use);
            in_use = current.emptied();
            if (!LOADS_EARLY) load_next();
        };
        Fragment even, odd;
        if (steps % 2) step(odd, steps > 1);
#pragma unroll 1
        for (u32 pairs = steps / 2; pairs > 0; pairs--) {
            step(even, true);
            step(odd, pairs > 1);
        }
        wait_for_wgmma<0>();
        arrive(in_use);
    }

    INLINE void multiply_job(StripDecoder& decoder, u32 warp, float (&sums)[TOKENS / 2]) {
        // Without the fences, the compiler would work these out again for each tile.
        u32 own_codes = INPUT_BYTES + warp * TILE_BYTES + lane_id() * 16;
        fence_register(own_codes);
        for (u32& scale : decoder.scales.of_row) fence_register(scale);
#pragma unroll
        for (float& sum : sums) fence_register(sum);
        decoder.seek(tiles);
        IS_LARGE ? multiply_overlapped(decoder, own_codes, sums) : multiply_in_turn(decoder, own_codes, sums);
#pragma unroll
        for (float& sum : sums) fence_register(sum);
    }

    // Past the matrix's last strip, a warp multiplies whatever the ring holds, and stores nothing.
    INLINE void locate(StripDecoder& decoder, const Job& job, u32 warp) const {
        decoder.locate(tiles, job.tokens.matrix * tiles.strips + min(job.first_strip + warp, tiles.strips - 1), first_tile);
    }

    INLINE void consume(u32 warp, const TensorMap* out) {
        Job job = find_job(first_job);
        StripDecoder decoder;
        locate(decoder, job, warp);
        decoder.fetch(tiles);
        for (u32 number = first_job + job_stride; job.tokens.count > 0; number += job_stride) {
            float sums[TOKENS / 2] = {};
            multiply_job(decoder, warp, sums);
            wait_for_previous_kernel();
            if (schedule.splits > 1) return add_and_store(job, warp, sums);
            // The next job's outliers are on their way while this one is stored.
            const Job next = find_job(number);
            locate(decoder, next, warp);
            store(job, warp, sums, out);
            decoder.fetch(tiles);
            job = next;
        }
        // Shared memory must outlast the copy engine's reads.
        if (stores_boxes()) wait_for_boxes<0>();
    }

    // Calls `action(token, first row's sum, second row's sum)` for the lane's tokens among the first COUNT.
    template <u32 COUNT, class Action>
    INLINE static void for_each_token(const float* sums, Action action) {
#pragma unroll
        for (u32 i = 0; i < COUNT / 4; i++) {
            const u32 at = i / 2 * 4 + i % 2;
            action(i / 2 * 8 + i % 2 + lane_id() % 4 * 2, sums[at], sums[at + 2]);
        }
    }

    INLINE void store(const Job& job, u32 warp, const float* sums, const TensorMap* out) const {
        const RowPair outputs(tiles, product, job.tokens, (job.first_strip + warp) * TILE_ROWS + row_of_pair(lane_id(), 0));
        if constexpr (TOKENS == 256) {
            if (stores_boxes()) return store_boxes(job, warp, sums, outputs, out);
        }
        const u32 count = outputs.rows > 0 ? job.tokens.count : 0;
        if (outputs.is_aligned) {
            for_each_token<TOKENS>(sums, [&](u32 token, float first, float second) {
                if (token < count) outputs.store_as<true>(token, first, second);
            });
        } else {
            for_each_token<TOKENS>(sums, [&](u32 token, float first, float second) {
                if (token < count) outputs.store_as<false>(token, first, second);
            });
        }
    }

    // All blocks end their jobs together, and would wait for the L2 cache to take the burst. The copy engine instead
    // writes during the next job.
    INLINE void store_boxes(const Job& job, u32 warp, const float* sums, const RowPair& outputs, const TensorMap* out) const {
        const u32 group = warp / PANEL_STRIPS, vector = warp % PANEL_STRIPS * 2 + lane_id() / 16;
        const auto sync_group = [&] { sync_threads(2 + group, 128); };
#pragma unroll
        for (u32 box = 0; box < TOKENS / BOX_TOKENS; box++) {
            if (box % BUFFERS == 0) {
                box == 0 ? wait_for_boxes<0>() : wait_for_boxes<BUFFERS - 1>();
                sync_group();
            }
            u8* const buffer = buffers + (group * BUFFERS + box % BUFFERS) * BOX_BYTES;
            for_each_token<BOX_TOKENS>(sums + box * (BOX_TOKENS / 2), [&](u32 token, float first, float second) {
                const u32 word = (token * 8 + (vector ^ token % 8)) * 4 + lane_id() / 4 % 4;
                reinterpret_cast<u32*>(buffer)[word] = outputs.finish(first, second);
            });
            publish_shared();
            sync_group();
            if (threadIdx.x % 128 == 0) {
                store_box(out, (job.first_strip + warp) * TILE_ROWS, job.tokens.first + box * BOX_TOKENS, shared_address(buffer));
            }
            __syncwarp();
        }
    }

    // Each block leaves its sums in its ring, and then adds up and stores its share of the tokens.
    INLINE void add_and_store(const Job& job, u32 warp, const float* sums) const {
        const u32 pairs = schedule.strips * TILE_ROWS / 2, stride = pairs + 2, pair = threadIdx.x % pairs;
        const RowPair outputs(tiles, product, job.tokens, job.first_strip * TILE_ROWS + pair * 2);
        float2* const parts = reinterpret_cast<float2*>(ring_memory);
        float2* const own = parts + warp * (TILE_ROWS / 2) + lane_id() / 4;
        sync_threads(1, schedule.strips * LANES);
        for_each_token<TOKENS>(sums, [&](u32 token, float first, float second) { own[token * stride] = {first, second}; });
        sync_cluster();
        // A block has four threads for each pair of rows. Each adds up several tokens at once, to hide the latency.
        constexpr u32 AT_ONCE = IS_LARGE ? 16 : 4;
        const u32 apart = 4 * schedule.splits, count = outputs.rows > 0 ? job.tokens.count : 0;
#pragma unroll 1
        for (u32 first = threadIdx.x / pairs * schedule.splits + rank; first < count; first += AT_ONCE * apart) {
            float2 totals[AT_ONCE] = {};
#pragma unroll 2
            for (u32 other = 0; other < schedule.splits; other++) {
#pragma unroll
                for (u32 i = 0; i < AT_ONCE; i++) {
                    const u32 token = first + i * apart;
                    const float2 part = token < count ? load_from_block(parts + token * stride + pair, other) : float2{};
                    totals[i].x += part.x;
                    totals[i].y += part.y;
                }
            }
#pragma unroll
            for (u32 i = 0; i < AT_ONCE; i++) {
                if (first + i * apart < count) outputs.store(first + i * apart, totals[i].x, totals[i].y);
            }
        }
        // A block's shared memory must outlast the others' reads.
        __syncwarp();
        sync_cluster();
    }
};

// The block has a warp for each strip, and one more that copies. A large block always has MAX_THREADS, and the warps that
// have no strip give their registers to the others.
template <u32 TOKENS>
INLINE void multiply_many(const Tiles& tiles, const Product& product, const Schedule& schedule, const TensorMap* input,
                          const TensorMap* out) {
    DYNAMIC_SHARED(shared);
    ManyTokens<TOKENS> block(tiles, product, schedule, reinterpret_cast<u8*>(shared));
    let_next_kernel_start();
    if (threadIdx.x < 2 * schedule.stages) {
        init_barrier({block.ring.barriers + 8 * threadIdx.x}, threadIdx.x % 2 ? schedule.strips * LANES : 1);
        publish_barriers();
    }
    __syncthreads();
    if (product.ends) wait_for_previous_kernel();
    const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / LANES, 0);
    if (warp >= schedule.strips) {
        if (block.IS_LARGE) lower_registers<ManyTokens<TOKENS>::MAX_PANELS == 2 ? 40 : 32>();
        if (warp == schedule.strips) block.produce(input);
    } else {
        if (block.IS_LARGE) raise_registers<ManyTokens<TOKENS>::MAX_PANELS == 2 ? 232 : 160>();
        block.consume(warp, out);
    }
}

#define MANY_KERNEL(TOKENS)                                                                                \
    extern "C" __global__ void __launch_bounds__(ManyTokens<TOKENS>::MAX_THREADS, TOKENS < 128 ? 2 : 1)    \
        tile_many_##TOKENS(Tiles tiles, Product product, Schedule schedule,                                \
                           const __grid_constant__ TensorMap input, const __grid_constant__ TensorMap out) { \
        multiply_many<TOKENS>(tiles, product, schedule, &input, &out);                                     \
    }
