// Multiplies a few vectors by a coded bf16 matrix, whose values never leave the registers.
//
// Task `t` is the block of values from BLOCK * t on, in the form that `decode_floats` takes, and the matrix's
// width is a multiple of SPAN. A warp leaves a sum for each matrix row that its block touches, at place `t + row`,
// which no other pair shares. A second kernel adds each row's sums in order, so the result is the same every time.
#include "rans_stream.cuh"

constexpr u32 BLOCK = 8192;
// The values in four rows of a group.
constexpr u32 SPAN = 256;

INLINE float low_half(u32 pair) { return __uint_as_float(pair << 16); }
INLINE float high_half(u32 pair) { return __uint_as_float(pair & 0xffff0000); }

// A block's patches, met in order.
struct Patches {
    const u16* next;
    u32 left, position;

    INLINE Patches(const u8* input, const Task& task)
        : next(reinterpret_cast<const u16*>(input + task.words_end)), left(task.patches) {
        look();
    }

    INLINE void look() { position = left > 0 ? __ldg(next) : ~0u; }

    // Mends the span that ends at `end`.
    INLINE void apply(u32 (&pairs)[4], u32 end) {
        while (__any_sync(ALL_LANES, position < end)) {
            const u32 value = __ldg(next + 1), selector = position % 2 ? 0x5410 : 0x3254;
#pragma unroll
            for (u32 row = 0; row < 4; row++) {
                if (position % SPAN / 2 == row * LANES + lane_id()) pairs[row] = __byte_perm(pairs[row], value, selector);
            }
            next += 2;
            left--;
            look();
        }
    }
};

// Writes the warp's totals, and starts again from zero.
template <u32 VECTORS>
INLINE void flush(float (&sums)[VECTORS], float* to) {
#pragma unroll
    for (u32 vector = 0; vector < VECTORS; vector++) {
#pragma unroll
        for (u32 by = 1; by < LANES; by *= 2) sums[vector] += __shfl_xor_sync(ALL_LANES, sums[vector], by);
        if (lane_id() == 0) to[vector] = sums[vector];
        sums[vector] = 0;
    }
}

template <u32 VECTORS>
INLINE void multiply(const u8* input, const uint2* tables, const Task* tasks, u32 count, const u32* vectors, u32 width,
                     float* partial) {
    __shared__ Symbols symbols[WARPS];
    const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / LANES, 0), index = blockIdx.x * WARPS + warp;
    if (index >= count) return;
    const Task& task = tasks[index];
    const uint2 bucket = __ldg(tables + task.table + lane_id());
    const u32* raw = reinterpret_cast<const u32*>(input + task.source) + lane_id() + LANES;
    u32 state = __ldg(raw - LANES);
    if (lane_id() < 4u * task.shift + 2) prefetch(raw + 7 * lane_id());
    Patches patches(input, task);
    WordStream words(warp, input, task);

    const u32 first_span = index * (BLOCK / SPAN), spans = width / SPAN;
    u32 column = first_span % spans * SPAN, place = index + first_span / spans, done = 0, pairs[4];
    float sums[VECTORS] = {};
    const auto take = [&](u32 row, u32 pair) {
        pairs[row % 4] = pair;
        if (row % 4 < 3) return;
        done += SPAN;
        patches.apply(pairs, done);
#pragma unroll
        for (u32 vector = 0; vector < VECTORS; vector++) {
            const u32* factors = vectors + ((vector * width + column) / 2 + lane_id());
#pragma unroll
            for (u32 i = 0; i < 4; i++) {
                const u32 two = __ldg(factors + i * LANES);
                sums[vector] = fmaf(low_half(pairs[i]), low_half(two), sums[vector]);
                sums[vector] = fmaf(high_half(pairs[i]), high_half(two), sums[vector]);
            }
        }
        column += SPAN;
        if (__any_sync(ALL_LANES, column == width)) {
            flush(sums, partial + u64(place++) * VECTORS);
            column = 0;
        }
    };
    if (task.shift == 6) {
        decode_floats<6>(task, bucket, raw, state, words, symbols[warp], take);
    } else {
        decode_floats<7>(task, bucket, raw, state, words, symbols[warp], take);
    }
    if (column > 0) flush(sums, partial + u64(place) * VECTORS);
}

#define MULTIPLY(VECTORS)                                                                                        \
    extern "C" __global__ void __launch_bounds__(WARPS* LANES, 6) rans_multiply_##VECTORS(                       \
        const u8* __restrict__ input, const uint2* __restrict__ tables, const Task* __restrict__ tasks, u32 count, \
        const u32* __restrict__ vectors, u32 width, float* __restrict__ partial) {                               \
        multiply<VECTORS>(input, tables, tasks, count, vectors, width, partial);                                 \
    }
MULTIPLY(1)
MULTIPLY(2)
MULTIPLY(3)
MULTIPLY(4)

// A thread adds up one value of the result, with the bias if there is one, and rounds it to the nearest bf16.
extern "C" __global__ void rans_multiply_finish(const float* partial, const u16* bias, u32 height, u32 width, u32 vectors,
                                                u16* out) {
    const u32 index = blockIdx.x * blockDim.x + threadIdx.x, vector = index / height, row = index % height;
    if (vector >= vectors) return;
    const u64 start = u64(row) * width;
    float sum = bias ? low_half(bias[row]) : 0;
    for (u64 block = start / BLOCK; block * BLOCK < start + width; block++) sum += partial[(block + row) * vectors + vector];
    const u32 bits = __float_as_uint(sum);
    out[index] = sum != sum ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
