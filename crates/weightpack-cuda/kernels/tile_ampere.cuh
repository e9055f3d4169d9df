// The instructions of compute 8.0 that the products use. The tests' host build has its own forms.
#pragma once
#include "warp.cuh"

#ifdef __CUDACC__
INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Starts copying 16 bytes to shared memory, or writing zeros there if the source does not exist.
INLINE void copy_async(uint4* to, const void* from, bool exists = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from), "r"(exists ? 16 : 0)
                 : "memory");
}

// Closes a group of this thread's copies.
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING groups of this thread's copies are unfinished.
template <u32 PENDING>
INLINE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Loads four 8 x 8 matrices as tensor-core operands. Each lane names one row of one of them.
INLINE uint4 load_matrices(const uint4* row) {
    uint4 operands;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(operands.x), "=r"(operands.y), "=r"(operands.z), "=r"(operands.w)
                 : "r"(shared_address(row))
                 : "memory");
    return operands;
}

// Adds the product of 16 x 16 weights and 8 tokens to the sums.
INLINE void mma(float* sums, const u32* weights, u32 input_low, u32 input_high) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "r"(input_low), "r"(input_high));
}

// Rounds two sums to a pair of bf16.
INLINE u32 round_pair(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}
#endif

// On Hopper a product may start while the kernel before it still runs, and fetch weights meanwhile. It must call
// `wait_for_previous_kernel` before it touches any other memory, and before it ends.
INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
