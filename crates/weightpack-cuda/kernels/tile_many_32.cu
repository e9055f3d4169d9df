// Each size is a module of its own, so that the driver compiles only those that are used.
#include "tile_many.cuh"

MANY_KERNEL(32)
