// Copies pinned host memory to the device. Unlike the copy engine, it can tell the host that it has finished with no
// call to the driver, and several such copies overlap on the bus.
#pragma once

#include "warp.cuh"

namespace fetch {
// As in src/rans/bounce.rs.
constexpr u32 BLOCKS = 16, THREADS = 256;
// A read across the bus takes over a microsecond, so each thread has several under way.
constexpr u32 READS = 4;
}  // namespace fetch

// `len` counts vectors. `done` is null, or has a word in host memory for each block, which sets it to `turn` at its end.
extern "C" __global__ void __launch_bounds__(fetch::THREADS)
    fetch_from_host(const uint4* from, uint4* to, u32 len, volatile u32* done, u32 turn) {
    using namespace fetch;
    for (u32 at = blockIdx.x * THREADS * READS + threadIdx.x; at < len; at += BLOCKS * THREADS * READS) {
        uint4 vectors[READS];
#pragma unroll
        for (u32 read = 0; read < READS; read++)
            if (at + read * THREADS < len) vectors[read] = from[at + read * THREADS];
#pragma unroll
        for (u32 read = 0; read < READS; read++)
            if (at + read * THREADS < len) to[at + read * THREADS] = vectors[read];
    }
    __syncthreads();
    if (done && threadIdx.x == 0) {
        __threadfence_system();
        done[blockIdx.x] = turn;
    }
}
