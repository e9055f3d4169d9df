// The DCT of lines whose FFT does not fit in shared memory. The points lie in scratch, and each phase is a launch.
//
// Roots are computed as they are needed, since tables of them would be larger than a single line's data. The
// structs mirror those in src/dct/long.rs.
#pragma once

#include "dct_phases.cuh"

namespace dct {

enum Phase : u32 { GATHER, TURN, UNTURN, SCATTER, CHIRP_IN, FILTER, CHIRP_OUT, IN_FREQUENCY, IN_TIME };

template <class T>
struct LongArguments {
    const T* from;
    T* to;
    Complex<T>* scratch;
    const Complex<T>*chirp, *response;
    // This launch takes `lines` lines from `first_line` on, with `workers` threads for each.
    u32 n, step, length, first_line, lines, workers;
    u32 phase, radix, span;
    // The radices of the whole FFT, up to the first zero.
    u32 radices[21];
};

struct LongStage {
    struct Span {
        u32 value;
        INLINE u32 divide(u32 x) const { return x / value; }
    };

    u32 radix;
    Span span;
    u32 stride;
};

// exp(-pi i a / b)
template <class T>
__device__ __noinline__ Complex<T> half_turns(double a, double b) {
    double sine, cosine;
    sincospi(a / b, &sine, &cosine);
    return {T(cosine), T(-sine)};
}

template <class T>
struct Scratch {
    const LongArguments<T>& arguments;
    Complex<T>* points;
    // The distance between a line's points. Columns are interleaved, so that lanes across them coalesce.
    u32 step;

    INLINE Complex<T>* at(u32 p) const { return points + u64(p) * step; }

    INLINE Complex<T> twiddle(const LongStage& stage, u32 power, u32 j) const {
        return half_turns<T>(2.0 * power * j, stage.radix * stage.span.value);
    }

    INLINE Complex<T>* bin(u32 k) const {
        if (arguments.chirp) return at(k);
        u32 p = 0;
#pragma unroll 1
        for (const u32* radix = arguments.radices; *radix != 0; radix++) {
            p = p * *radix + k % *radix;
            k /= *radix;
        }
        return at(p);
    }

    INLINE Pair<T> pair(u32 k) const {
        const u32 n = arguments.n, h = n / 2;
        const T scale = T(sqrt(2.0 / n)), first = T(sqrt(1.0 / n));
        const Complex<T> quarter = half_turns<T>(k, 2.0 * n);
        if (n % 2 == 1) return {quarter * (k == 0 ? first : scale), {}, bin(k), bin(k == 0 ? 0 : n - k)};
        if (k == 0) return {{first, 0}, half_turns<T>(1, 8) * scale, bin(0), bin(h / 2)};
        return {quarter * (scale / 2), half_turns<T>(5.0 * k + n, 2.0 * n) * (scale / 2), bin(k), bin(h - k)};
    }
};

template <class T>
INLINE void run_phase(const LongArguments<T>& arguments) {
    const u32 thread = blockIdx.x * blockDim.x + threadIdx.x;
    const u32 lines = arguments.lines, workers = arguments.workers, length = arguments.length;
    if (thread >= lines * workers) return;
    const bool columns = arguments.step > 1;
    const u32 own = columns ? thread % lines : thread / workers, worker = columns ? thread / lines : thread % workers;
    const u64 start = line_start(arguments.first_line + own, arguments.n, arguments.step);
    const Line<T> line = {arguments.from + start, arguments.to + start, arguments.n, arguments.step, worker, workers};
    const Scratch<T> work = {arguments, arguments.scratch + (columns ? own : u64(own) * length), columns ? lines : 1};
    switch (arguments.phase) {
        case GATHER: return gather(line, work);
        case TURN: return turn(line, work);
        case UNTURN: return unturn(line, work);
        case SCATTER: return scatter(line, work);
        case CHIRP_IN: return chirp_in(line, work, arguments.chirp, length);
        case FILTER: return filter(line, work, arguments.response, length);
        case CHIRP_OUT: return chirp_out(line, work, arguments.chirp);
        default:
            const LongStage stage = {arguments.radix, {arguments.span}, arguments.span * work.step};
            run_stage(line, work, stage, length, arguments.phase == IN_TIME);
    }
}

}  // namespace dct
