// What the DCT's kernels need beyond simt.h.
#pragma once

#define __grid_constant__
#define __noinline__

inline void sincospi(double half_turns, double* sine, double* cosine) {
    const long double angle = 3.14159265358979323846264338327950288L * half_turns;
    *sine = double(sinl(angle));
    *cosine = double(cosl(angle));
}
