// The DCT of lines whose FFT fits in shared memory: one read and one write of the data, in place if need be.
//
// The structs mirror those in src/dct/tile.rs. With DCT_SHAPE defined as a Shape's initialiser, and DCT_REAL and
// DCT_THREADS beside it, this file is the source of kernels for one size.
#pragma once

#include "dct_divisor.cuh"
#include "dct_phases.cuh"

namespace dct {

struct TileStage {
    u32 radix;
    Divisor span;
    u32 stride;
    // Where its powers start in the table: `span` of the first, then as many of the second, and so on.
    u32 twiddles;
};

struct Shape {
    // Values in a line, and points in its FFT.
    u32 n, length;
    // A block takes `lines` lines, with `workers` threads for each. Lanes run across columns, and along rows.
    u32 columns, lines, workers;
    // Whichever of those two counts the lanes run through first.
    Divisor lanes;
    // A line takes `pitch` places. One is left empty after each so many points, which makes the strides odd.
    u32 pitch;
    Divisor gaps[2];
    u32 stage_count;
    TileStage stages[8];
};

template <class T>
struct TileArguments {
    const T* from;
    T* to;
    const Complex<T>*twiddles, *chirp, *response;
    // For each pair, its two factors, and its two places in 16 bits each.
    const Quad<T>* factors;
    const u32* places;
    u32 line_count, step, inverse;
    Shape shape;
};

template <class T>
struct Tile {
    const TileArguments<T>& arguments;
    const Shape& shape;
    Complex<T>* points;

    INLINE Complex<T>* at(u32 p) const { return points + (p + shape.gaps[0].divide(p) + shape.gaps[1].divide(p)); }

    INLINE Complex<T> twiddle(const TileStage& stage, u32 power, u32 j) const {
        return arguments.twiddles[stage.twiddles + (power - 1) * stage.span.value + j];
    }

    INLINE Pair<T> pair(u32 k) const {
        const Quad<T> factors = arguments.factors[k];
        const u32 places = arguments.places[k];
        return {{factors.a, factors.b}, {factors.c, factors.d}, points + places % 65536, points + places / 65536};
    }
};

// A thread's share of its block's work.
template <class T>
struct Share {
    Line<T> line;
    Tile<T> tile;
    // The last block's spare threads only keep the barriers company.
    bool busy;
};

// This is worked out again for each phase, which leaves the registers to the butterflies.
template <class T>
INLINE Share<T> share(const TileArguments<T>& arguments, const Shape& shape) {
    DYNAMIC_SHARED(memory);
    u32 thread = threadIdx.x;
    forget(thread);
    const u32 quotient = shape.lanes.divide(thread), remainder = thread - quotient * shape.lanes.value;
    const u32 own = shape.columns ? remainder : quotient, worker = shape.columns ? quotient : remainder;
    const u32 index = blockIdx.x * shape.lines + own, step = shape.columns ? arguments.step : 1;
    const u64 start = shape.columns ? line_start(index, shape.n, step) : u64(index) * shape.n;
    const Line<T> line = {arguments.from + start, arguments.to + start, shape.n, step, worker, shape.workers};
    const Tile<T> tile = {arguments, shape, reinterpret_cast<Complex<T>*>(memory) + own * shape.pitch};
    return {line, tile, index < arguments.line_count};
}

#ifdef DCT_SHAPE
template <bool IN_TIME, u32 STEP = 0, class T>
INLINE void fft(const TileArguments<T>& arguments, const Shape& shape) {
    constexpr Shape known = DCT_SHAPE;
    if constexpr (STEP < known.stage_count) {
        constexpr TileStage stage = known.stages[IN_TIME ? known.stage_count - 1 - STEP : STEP];
        const Share<T> my = share(arguments, shape);
        if (my.busy) butterflies<stage.radix>(my.line, my.tile, stage, shape.length, IN_TIME);
        __syncthreads();
        fft<IN_TIME, STEP + 1>(arguments, shape);
    }
}
#else
template <bool IN_TIME, class T>
INLINE void fft(const TileArguments<T>& arguments, const Shape& shape) {
    for (u32 step = 0; step < shape.stage_count; step++) {
        const TileStage stage = shape.stages[IN_TIME ? shape.stage_count - 1 - step : step];
        const Share<T> my = share(arguments, shape);
        if (my.busy) run_stage(my.line, my.tile, stage, shape.length, IN_TIME);
        __syncthreads();
    }
}
#endif

template <class T>
INLINE void transform_tile(const TileArguments<T>& arguments, const Shape& shape, bool inverse) {
    const Share<T> first = share(arguments, shape);
    if (first.busy) inverse ? unturn(first.line, first.tile) : gather(first.line, first.tile);
    __syncthreads();
    const bool convolve = shape.length != first.line.points();
    if (convolve) {
        if (first.busy) chirp_in(first.line, first.tile, arguments.chirp, shape.length);
        __syncthreads();
    }
    if (convolve || !inverse) fft<false>(arguments, shape);
    if (convolve) {
        const Share<T> my = share(arguments, shape);
        if (my.busy) filter(my.line, my.tile, arguments.response, shape.length);
        __syncthreads();
    }
    if (convolve || inverse) fft<true>(arguments, shape);
    const Share<T> last = share(arguments, shape);
    if (convolve) {
        if (last.busy) chirp_out(last.line, last.tile, arguments.chirp);
        __syncthreads();
    }
    if (last.busy) inverse ? scatter(last.line, last.tile) : turn(last.line, last.tile);
}

}  // namespace dct

#ifdef DCT_SHAPE
#define SIZED_KERNEL(name, inverse)                                                                    \
    extern "C" __global__ void __launch_bounds__(DCT_THREADS, 4096 / sizeof(DCT_REAL) / DCT_THREADS) \
        name(const __grid_constant__ dct::TileArguments<DCT_REAL> arguments) {                         \
        constexpr dct::Shape shape = DCT_SHAPE;                                                        \
        dct::transform_tile(arguments, shape, inverse);                                                \
    }

SIZED_KERNEL(dct_sized_forward, false)
SIZED_KERNEL(dct_sized_inverse, true)
#endif
