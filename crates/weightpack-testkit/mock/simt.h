// Lets CUDA C++ compile and run as host code: a fibre for each thread of a block, and a rendezvous for each
// collective. A collective that some lane never reaches aborts the test.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <utility>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
// One block runs at a time, apart from those of a cluster, which have only dynamic shared memory.
#define __shared__ static
#define __constant__
#define __grid_constant__
#define DYNAMIC_SHARED(name) uint4* const name = static_cast<uint4*>(simt::dynamic_shared)

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct Dim3 { unsigned x, y, z; };

extern Dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace simt {
constexpr unsigned MAX_THREADS = 1024, MAX_CLUSTER = 8, MAX_FIBRES = 4096;

struct Launch {
    unsigned blocks, threads, cluster;
    // The dynamic shared memory of each block of a cluster.
    void* shared[MAX_CLUSTER];
};

// Runs `kernel` in every thread of the grid.
void run(const Launch& launch, const std::function<void()>& kernel);
// This thread's number within its cluster.
extern unsigned fibre;
// Gives the warp this lane's value, waits for all 32, and returns them.
const uint64_t* exchange(unsigned mask, uint64_t value);
void block_barrier();
void numbered_barrier(unsigned number, unsigned threads);
// For the threads of the cluster that have not ended.
void cluster_barrier();
void* shared_of_block(unsigned rank);
// Lets other threads run until this holds. If none of them gets any further meanwhile, the test aborts.
void wait_until(const std::function<bool()>& holds);
// Lets the block's other threads run, for a thread that waits on memory.
void pause();
extern void* dynamic_shared;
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

template <class T>
T __shfl_xor_sync(unsigned mask, T value, unsigned bits) { return __shfl_sync(mask, value, threadIdx.x ^ bits); }

template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned by) {
    return __shfl_sync(mask, value, threadIdx.x % 32 < by ? threadIdx.x : threadIdx.x - by);
}

template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned by) {
    return __shfl_sync(mask, value, threadIdx.x % 32 + by > 31 ? threadIdx.x : threadIdx.x + by);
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

inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
inline unsigned long long __umul64hi(uint64_t a, uint64_t b) { return __uint128_t(a) * b >> 64; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) { return (uint64_t(high) << 32 | low) >> by % 32; }
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned by) { return (uint64_t(high) << 32 | low) << by % 32 >> 32; }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }

// Fibres switch only at collectives, so plain operations are atomic.
template <class T> T atomicAdd(T* at, std::common_type_t<T> value) { return std::exchange(*at, *at + value); }
template <class T> T atomicOr(T* at, std::common_type_t<T> value) { return std::exchange(*at, *at | value); }
template <class T> T atomicMax(T* at, std::common_type_t<T> value) { return std::exchange(*at, T(max(*at, value))); }
template <class T> T atomicMin(T* at, std::common_type_t<T> value) { return std::exchange(*at, T(min(*at, value))); }
inline void __threadfence() {}
inline void __threadfence_system() {}
inline void __nanosleep(unsigned) { simt::pause(); }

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
