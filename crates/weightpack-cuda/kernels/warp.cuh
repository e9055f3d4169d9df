// Types, constants and warp-wide steps that all kernels share.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

constexpr u32 LANES = 32;
constexpr u32 ALL_LANES = 0xffffffffu;

#define INLINE __device__ __forceinline__

// Declares the block's dynamic shared memory, as an array of uint4. The tests' host build has its own form.
#ifndef DYNAMIC_SHARED
#define DYNAMIC_SHARED(name) extern __shared__ uint4 name[]
#endif

INLINE u32 lane_id() { return threadIdx.x % LANES; }

// This warp's number in the grid.
INLINE u64 warp_number() { return u64(blockIdx.x) * (blockDim.x / LANES) + threadIdx.x / LANES; }

// The low `count` bits, for a count under 32.
INLINE constexpr u32 ones(u32 count) { return (1u << count) - 1; }

// The bits of `ones` where the mask is set, and of `zeros` elsewhere. It is one instruction, which the compiler
// would split in two.
INLINE u32 select_bits(u32 mask, u32 ones, u32 zeros) {
#ifdef __CUDA_ARCH__
    u32 bits;
    asm("lop3.b32 %0, %1, %2, %3, 0xe2;" : "=r"(bits) : "r"(ones), "r"(mask), "r"(zeros));
    return bits;
#else
    return (ones & mask) | (zeros & ~mask);
#endif
}

// Starts memory on its way to the L2 cache.
INLINE void prefetch(const void* address) {
#ifdef __CUDA_ARCH__
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// The sum over this lane and those below it.
INLINE u32 running_sum(u32 value) {
#pragma unroll
    for (u32 by = 1; by < LANES; by *= 2) {
        const u32 lower = __shfl_up_sync(ALL_LANES, value, by);
        if (lane_id() >= by) value += lower;
    }
    return value;
}

// Copies with the whole warp, in the widest unit that the two addresses' alignments have in common.
template <class Unit>
INLINE void copy_as(u8* to, const u8* from, u32 len) {
    const u32 head = min(len, u32(-u64(to) % sizeof(Unit)));
    const u32 units = (len - head) / sizeof(Unit);
    const u32 tail = head + units * sizeof(Unit);
    if (lane_id() < head) to[lane_id()] = from[lane_id()];
#pragma unroll 4
    for (u32 i = lane_id(); i < units; i += LANES) {
        reinterpret_cast<Unit*>(to + head)[i] = __ldg(reinterpret_cast<const Unit*>(from + head) + i);
    }
    if (tail + lane_id() < len) to[tail + lane_id()] = from[tail + lane_id()];
}

// `from` must not be written during the launch.
INLINE void warp_copy(u8* to, const u8* from, u32 len) {
    const u32 skew = u32(u64(to) ^ u64(from));
    if (skew % 16 == 0) {
        copy_as<uint4>(to, from, len);
    } else if (skew % 4 == 0) {
        copy_as<u32>(to, from, len);
    } else {
        copy_as<u8>(to, from, len);
    }
}
