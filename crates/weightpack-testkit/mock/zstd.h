// Intrinsics that only the Zstandard kernels use.
#pragma once

inline unsigned __match_any_sync(unsigned mask, unsigned value) {
    const uint64_t* values = simt::exchange(mask, value);
    unsigned alike = 0;
    for (unsigned lane = 0; lane < 32; lane++) alike |= unsigned(values[lane] == value) << lane;
    return alike;
}
