// Division by a number that the host knows.
#pragma once

#include "warp.cuh"

namespace dct {

// Exact while the divisor and the dividend are at most 2^15.
struct Divisor {
    // `magic` is 2^31 / value, rounded up.
    u32 value, magic;

    INLINE u32 divide(u32 x) const {
#ifdef DCT_SHAPE
        return x / value;
#else
        return __umulhi(2 * x, magic);
#endif
    }
};

}  // namespace dct
