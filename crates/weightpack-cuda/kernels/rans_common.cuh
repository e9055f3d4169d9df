// What the tensor codec's kernels share.
#pragma once
#include "warp.cuh"

// Returns 2^power in a way that the compiler cannot see through. Multiplying by it then stays a multiplication,
// on a unit that has room, and does not become a shift on the one that limits the kernel.
INLINE u32 opaque_power(u32 power) { return blockDim.y << power; }

// Multiplying a mask of lanes by this drops this lane and those above.
INLINE u32 lower_lanes_factor() { return opaque_power(31 - lane_id()) * 2; }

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
