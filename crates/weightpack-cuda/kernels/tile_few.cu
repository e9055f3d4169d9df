// The product for few tokens, for compute 8.0 and later.
#include "tile_few.cuh"

FEW_KERNELS(tile_few)
