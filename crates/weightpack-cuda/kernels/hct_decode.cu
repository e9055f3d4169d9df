// The steps of HCT's decoding on either side of the inverse DCT. The layout of a piece is in src/hct/piece.rs.
#include "hct_marks.cuh"

namespace hct {

INLINE u16 to_bfloat(float value) {
    const u32 bits = __float_as_uint(value);
    return u16(value != value ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

}  // namespace hct

// Gives each of `len` positions its coefficient or zero. `ranks` has the number of values before each block and
// after the last. The inputs may lie in host memory, so each byte is read once and in wide units.
extern "C" __global__ void __launch_bounds__(hct::THREADS)
    hct_expand(const u32* ranks, const u32* bitmap, const uint4* values, u32 value_bytes, float* output, u32 len) {
    using namespace hct;
    DYNAMIC_SHARED(staged);
    __shared__ Marks marks;
    __shared__ u32 bounds[2];
    if (threadIdx.x < 2) bounds[threadIdx.x] = ranks[blockIdx.x + threadIdx.x] * value_bytes;
    marks.set(bitmap[blockIdx.x * THREADS + threadIdx.x]);

    const u32 first = bounds[0] / 16, units = (bounds[1] + 15) / 16 - first;
#pragma unroll 4
    for (u32 i = threadIdx.x; i < units; i += THREADS) staged[i] = __ldg(values + first + i);
    __syncthreads();

    const u32 start = blockIdx.x * BLOCK, count = min(BLOCK, len - start), skipped = bounds[0] % 16 / value_bytes;
    for (u32 i = threadIdx.x; i < count; i += THREADS) {
        const u32 at = skipped + marks.rank(i);
        float value = 0;
        if (marks.has(i)) {
            value = value_bytes == 2 ? from_half(reinterpret_cast<const u16*>(staged)[at])
                                     : reinterpret_cast<const float*>(staged)[at];
        }
        output[start + i] = value;
    }
}

// Rounds to the nearest f16 or bf16, ties to even.
extern "C" __global__ void __launch_bounds__(hct::THREADS)
    hct_narrow(const float* input, u16* output, u64 len, u32 to_bf16) {
    const u64 start = u64(blockIdx.x) * hct::BLOCK;
    const u32 count = u32(min(u64(hct::BLOCK), len - start));
#pragma unroll 8
    for (u32 i = threadIdx.x; i < count; i += hct::THREADS) {
        const float value = __ldg(input + start + i);
        output[start + i] = to_bf16 ? hct::to_bfloat(value) : to_half(value);
    }
}
