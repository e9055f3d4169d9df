// Lets CUDA C++ compile and run as host code: a fibre for each thread of a block, and a rendezvous for each
// collective. A collective that some lane never reaches aborts the test.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
// One block runs at a time.
#define __shared__ static

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct Dim3 { unsigned x, y, z; };

extern Dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace simt {
// Runs `kernel` in every thread of the grid.
void run(unsigned blocks, unsigned threads, const std::function<void()>& kernel);
// Gives the warp this lane's value, waits for all 32, and returns them.
const uint64_t* exchange(unsigned mask, uint64_t value);
void block_barrier();
[[noreturn]] void fail(const char* message);
}  // namespace simt

using std::max;
using std::min;

inline void __syncthreads() { simt::block_barrier(); }
inline void __syncwarp(unsigned mask = ~0u) { simt::exchange(mask, 0); }

template <class T>
T __shfl_sync(unsigned mask, T value, unsigned lane) {
    uint64_t bits = 0;
    std::memcpy(&bits, &value, sizeof value);
    std::memcpy(&value, simt::exchange(mask, bits) + lane % 32, sizeof value);
    return value;
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
    const uint64_t* votes = simt::exchange(mask, vote);
    unsigned ballot = 0;
    for (unsigned lane = 0; lane < 32; lane++) ballot |= unsigned(votes[lane]) << lane;
    return ballot;
}

inline bool __all_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote) == ~0u; }
inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote) != 0; }

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    const uint64_t bytes = uint64_t(high) << 32 | low;
    unsigned result = 0;
    for (unsigned i = 0; i < 4; i++) result |= unsigned(bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
    return result;
}

template <class T> T __ldg(const T* address) { return *address; }
template <class T> T __ldcs(const T* address) { return *address; }
template <class T> void __stwb(T* address, T value) { *address = value; }
template <class T> void __stcs(T* address, T value) { *address = value; }
