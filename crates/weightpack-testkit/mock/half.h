// The host's form of the PTX in half.cuh.
#pragma once

#include "simt.h"

// For finite values, which is all that a checked stream holds.
inline float from_half(unsigned short half) {
    const int exponent = half >> 10 & 31, fraction = half & 1023;
    const float magnitude = std::ldexp(float(exponent ? 1024 + fraction : fraction), max(exponent, 1) - 25);
    return half >> 15 ? -magnitude : magnitude;
}

inline unsigned short to_half(float value) {
    const int sign = std::signbit(value) << 15;
    if (!(std::fabs(value) < 65520)) return sign | (value != value ? 0x7fff : 0x7c00);
    const int exponent = value == 0 ? -14 : max(std::ilogb(value), -14);
    return sign | (((exponent + 14) << 10) + int(std::nearbyint(std::ldexp(std::fabs(value), 10 - exponent))));
}
