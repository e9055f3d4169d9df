// Widens int8 values to f16 or bf16, multiplying each row by its scale.
#include "half.cuh"

constexpr u32 THREADS = 256;
constexpr u32 DEPTH = 16;

INLINE u16 round_to_bf16(float value) {
    const u32 bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Does the values from `first` to `end`. A block reads all of its values before it writes any, so the two
// ranges may overlap within one block.
extern "C" __global__ void __launch_bounds__(THREADS)
    blob_scale(const signed char* values, u32 first, u32 end, u32 columns, const float* scales, u32 is_bf16, u16* out) {
    const u64 start = first + u64(blockIdx.x) * THREADS * DEPTH + threadIdx.x;
    float products[DEPTH];
#pragma unroll
    for (u32 i = 0; i < DEPTH; i++) {
        const u64 at = start + i * THREADS;
        products[i] = at < end ? values[at] * scales[u32(at) / columns] : 0;
    }
    __syncthreads();
#pragma unroll
    for (u32 i = 0; i < DEPTH; i++) {
        const u64 at = start + i * THREADS;
        if (at < end) out[at] = is_bf16 ? round_to_bf16(products[i]) : to_half(products[i]);
    }
}
