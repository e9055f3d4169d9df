// Complex numbers, and DFTs of up to 16 points in registers.
#pragma once

#include "warp.cuh"

namespace dct {

constexpr double ROOT_HALF = 0.70710678118654752440;

template <class T>
struct alignas(2 * sizeof(T)) Complex {
    T x, y;
};

template <class T> INLINE Complex<T> operator+(Complex<T> a, Complex<T> b) { return {a.x + b.x, a.y + b.y}; }
template <class T> INLINE Complex<T> operator-(Complex<T> a, Complex<T> b) { return {a.x - b.x, a.y - b.y}; }
template <class T> INLINE Complex<T> operator*(Complex<T> a, T b) { return {a.x * b, a.y * b}; }
template <class T> INLINE Complex<T> conjugate(Complex<T> a) { return {a.x, -a.y}; }
template <class T> INLINE Complex<T> times_minus_i(Complex<T> a) { return {a.y, -a.x}; }

template <class T>
INLINE Complex<T> operator*(Complex<T> a, Complex<T> b) {
    return {a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x};
}

// sin(pi a / b) at compile time, for |a| <= 2 b. The angle is folded into a quarter turn before the series.
INLINE constexpr double sine(int a, int b) {
    if (a < 0) a += 2 * b;
    if (2 * a > 3 * b) {
        a -= 2 * b;
    } else if (2 * a > b) {
        a = b - a;
    }
    const double angle = 3.14159265358979323846 * a / b;
    double sum = 1;
    for (int term = 26; term > 0; term -= 2) sum = 1 - sum * angle * angle / (term * (term + 1));
    return angle * sum;
}

// exp(-2 pi i k / R).
template <class T, int R>
struct Roots {
    T x[R] = {}, y[R] = {};

    INLINE constexpr Roots() {
        for (int k = 0; k < R; k++) {
            x[k] = T(sine(R - 4 * k, 2 * R));
            y[k] = T(-sine(2 * k, R));
        }
    }
};

// The forward DFT, in place and in natural order.
template <class T, int R>
INLINE void dft(Complex<T> (&v)[R]) {
    if constexpr (R == 2) {
        const Complex<T> sum = v[0] + v[1];
        v[1] = v[0] - v[1];
        v[0] = sum;
    } else if constexpr (R % 2 == 1) {
        // Outputs k and R - k share their products, by way of the sums and differences of inputs j and R - j.
        constexpr Roots<T, R> roots;
        const Complex<T> first = v[0];
        Complex<T> sums[R / 2], differences[R / 2];
#pragma unroll
        for (int j = 1; j <= R / 2; j++) {
            sums[j - 1] = v[j] + v[R - j];
            differences[j - 1] = v[j] - v[R - j];
            v[0] = v[0] + sums[j - 1];
        }
#pragma unroll
        for (int k = 1; k <= R / 2; k++) {
            Complex<T> even = first + sums[0] * roots.x[k], odd = differences[0] * roots.y[k];
#pragma unroll
            for (int j = 2; j <= R / 2; j++) {
                even = even + sums[j - 1] * roots.x[j * k % R];
                odd = odd + differences[j - 1] * roots.y[j * k % R];
            }
            v[k] = even - times_minus_i(odd);
            v[R - k] = even + times_minus_i(odd);
        }
    } else {
        constexpr Roots<T, R> roots;
        constexpr int A = R == 16 ? 4 : 2, B = R / A;
        Complex<T> rows[A][B];
#pragma unroll
        for (int b = 0; b < B; b++) {
            Complex<T> column[A];
#pragma unroll
            for (int a = 0; a < A; a++) column[a] = v[a * B + b];
            dft(column);
#pragma unroll
            for (int a = 0; a < A; a++) {
                rows[a][b] = a * b == 0       ? column[a]
                             : 4 * a * b == R ? times_minus_i(column[a])
                                              : column[a] * Complex<T>{roots.x[a * b], roots.y[a * b]};
            }
        }
#pragma unroll
        for (int a = 0; a < A; a++) {
            dft(rows[a]);
#pragma unroll
            for (int b = 0; b < B; b++) v[a + A * b] = rows[a][b];
        }
    }
}

}  // namespace dct
