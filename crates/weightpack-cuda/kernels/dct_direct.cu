// The DCT as plain sums: of whole small matrices in shared memory, and of lines. The structs mirror those in
// src/dct/small.rs and src/dct/direct.rs.
#include "dct_divisor.cuh"
#include "dct_phases.cuh"

namespace dct {

constexpr u32 THREADS = 256;
// Values in a block of small matrices.
constexpr u32 SMALL_VALUES = 1024;
// Lines for each thread of the direct kernel, which share its cosines.
constexpr u32 DIRECT_LINES = 8;

template <class T>
struct SmallArguments {
    const T* from;
    T* to;
    // Square matrices, with a row for each input and a column for each output.
    const T *along_rows, *along_columns;
    u64 values;
    Divisor rows, cols;
};

template <class T>
INLINE void transform_small(const SmallArguments<T>& arguments) {
    __shared__ T input[SMALL_VALUES], halfway[SMALL_VALUES];
    const u32 rows = arguments.rows.value, cols = arguments.cols.value;
    const u32 whole = arguments.rows.divide(arguments.cols.divide(SMALL_VALUES)) * rows * cols;
    const u64 start = u64(blockIdx.x) * whole;
    const u32 count = u32(min(u64(whole), arguments.values - start));
#pragma unroll
    for (u32 round = 0; round < SMALL_VALUES / THREADS; round++) {
        const u32 i = round * THREADS + threadIdx.x;
        if (i < count) input[i] = arguments.from[start + i];
    }
    __syncthreads();
    for (u32 i = threadIdx.x; i < count; i += THREADS) {
        const u32 k = i - arguments.cols.divide(i) * cols;
        T sum = 0;
        for (u32 j = 0; j < cols; j++) sum += input[i - k + j] * __ldg(arguments.along_rows + (j * cols + k));
        halfway[i] = sum;
    }
    __syncthreads();
    for (u32 i = threadIdx.x; i < count; i += THREADS) {
        const u32 row = arguments.cols.divide(i), k = row - arguments.rows.divide(row) * rows;
        const T* column = halfway + (i - k * cols);
        T sum = 0;
        for (u32 j = 0; j < rows; j++) sum += column[j * cols] * __ldg(arguments.along_columns + (j * rows + k));
        arguments.to[start + i] = sum;
    }
}

template <class T>
struct DirectArguments {
    const T* from;
    T* to;
    // sqrt(2 / n) cos(pi i / 2 n), for a whole period.
    const T* cosines;
    u32 n, step, line_count, inverse;
};

// A block makes up to THREADS outputs of some lines. If that is the whole line, it may work in place.
template <class T>
INLINE void transform_directly(const DirectArguments<T>& arguments) {
    struct alignas(16) Values {
        T of[DIRECT_LINES];
    };
    __shared__ Values inputs[THREADS];
    const u32 n = arguments.n, step = arguments.step, period = 4 * n;
    const u32 width = min(n, THREADS), groups = THREADS / width, parts = (n + width - 1) / width;
    const u32 group = step > 1 ? threadIdx.x % groups : threadIdx.x / width;
    const u32 own = step > 1 ? threadIdx.x / groups : threadIdx.x % width;
    const bool busy = threadIdx.x < groups * width;
    const u32 first_line = blockIdx.x / parts * groups * DIRECT_LINES + group;
    const u32 output = blockIdx.x % parts * width + own;

    u64 starts[DIRECT_LINES];
#pragma unroll
    for (u32 i = 0; i < DIRECT_LINES; i++) {
        starts[i] = line_start(min(first_line + i * groups, arguments.line_count - 1), n, step);
    }
    const u32 clamped = min(output, n - 1), advance = 2 * clamped + arguments.inverse;
    u32 angle = arguments.inverse ? 0 : clamped;
    Values totals = {}, sums = {};
    for (u32 first = 0; first < n; first += width) {
        if (busy && first + own < n) {
            const T scale = arguments.inverse && first + own == 0 ? T(ROOT_HALF) : 1;
            Values loaded;
#pragma unroll
            for (u32 i = 0; i < DIRECT_LINES; i++) loaded.of[i] = arguments.from[starts[i] + u64(first + own) * step] * scale;
            inputs[own * groups + group] = loaded;
        }
        __syncthreads();
        const u32 count = busy ? min(width, n - first) : 0;
        for (u32 run = 0; run < count; run += 64) {
#pragma unroll 4
            for (u32 j = run; j < min(run + 64, count); j++) {
                const T cosine = __ldg(arguments.cosines + angle);
                const Values values = inputs[j * groups + group];
#pragma unroll
                for (u32 i = 0; i < DIRECT_LINES; i++) sums.of[i] += values.of[i] * cosine;
                angle = min(angle + advance, angle + advance - period);
            }
            // What rounding drops from a total starts the next run's sum, so that the error does not grow with n.
#pragma unroll
            for (u32 i = 0; i < DIRECT_LINES; i++) {
                const T total = totals.of[i] + sums.of[i];
                sums.of[i] -= total - totals.of[i];
                totals.of[i] = total;
            }
        }
        __syncthreads();
    }
    const T scale = !arguments.inverse && output == 0 ? T(ROOT_HALF) : 1;
#pragma unroll
    for (u32 i = 0; i < DIRECT_LINES; i++) {
        if (busy && output < n && first_line + i * groups < arguments.line_count) {
            arguments.to[starts[i] + u64(output) * step] = totals.of[i] * scale;
        }
    }
}

}  // namespace dct

#define DIRECT_KERNELS(suffix, T)                                                                                  \
    extern "C" __global__ void __launch_bounds__(dct::THREADS) dct_small_##suffix(dct::SmallArguments<T> arguments) { \
        dct::transform_small(arguments);                                                                           \
    }                                                                                                              \
    extern "C" __global__ void __launch_bounds__(dct::THREADS) dct_direct_##suffix(dct::DirectArguments<T> arguments) { \
        dct::transform_directly(arguments);                                                                        \
    }

DIRECT_KERNELS(f32, float)
DIRECT_KERNELS(f64, double)
