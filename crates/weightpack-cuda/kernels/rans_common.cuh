// What the tensor codec's kernels share.
#pragma once
#include "warp.cuh"

// Returns 2^power in a way that the compiler cannot see through. Multiplying by it then stays a multiplication,
// on a unit that has room, and does not become a shift on the one that limits the kernel.
INLINE u32 opaque_power(u32 power) { return blockDim.y << power; }

// Multiplying a mask of lanes by this drops this lane and those above.
INLINE u32 lower_lanes_factor() { return opaque_power(31 - lane_id()) * 2; }
