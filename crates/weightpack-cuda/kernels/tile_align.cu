// Copies a product's input to where each token is aligned to 16 bytes, and pads the tokens with zeros.
#include "warp.cuh"

extern "C" __global__ void tile_align(const u16* input, u16* aligned, u64 tokens, u32 columns, u32 stride) {
    const u64 at = u64(blockIdx.x) * blockDim.x + threadIdx.x, token = at / stride;
    const u32 column = at % stride;
    if (token < tokens) aligned[at] = column < columns ? input[token * columns + column] : 0;
}
