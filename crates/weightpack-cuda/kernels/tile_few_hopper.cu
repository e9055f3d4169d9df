// The product for few tokens, compiled for Hopper so that it can start before the previous kernel has ended.
#include "tile_few.cuh"

FEW_KERNELS(tile_few_hopper)
