// The phases of a line's DCT by FFT, wherever the FFT's points are kept.
//
// With the even values first and the odd ones after them in reverse, the DCT is the FFT of the line, turned by a
// quarter of a sample. An even line is read as half as many complex points. No two lines share an FFT, so neither
// a NaN nor a rounding error passes from one to another.
//
//     forward:  gather -> FFT, in frequency -> turn
//     inverse:  unturn -> FFT, in time -> scatter
//
// The transform is orthonormal, so each inverse phase is the transpose of a forward one and has the same tables.
// The inverse works on conjugates, which lets it keep the forward FFT. The FFT is in place: its bins lie in
// digit-reversed order, where `turn` and `unturn` find them.
//
// A `Work` holds the points. It gives `at(p)`, the place of point p; `twiddle`; and `pair(k)`.
#pragma once

#include "dct_butterfly.cuh"

namespace dct {

// One thread's share of a line: of any phase's items, it takes `worker`, `worker + workers` and so on.
template <class T>
struct Line {
    const T* from;
    T* to;
    // Values in the line, and the distance between them.
    u32 n, step;
    u32 worker, workers;

    INLINE T read(u32 i) const { return from[u64(i) * step]; }
    INLINE void write(u32 i, T value) const { to[u64(i) * step] = value; }
    INLINE u32 points() const { return n % 2 == 0 ? n / 2 : n; }
};

// Where line `index` starts. Rows have a step of 1, and columns that of their matrix's width.
INLINE u64 line_start(u32 index, u32 n, u32 step) { return u64(index / step) * n * step + index % step; }

// Two bins that give the same outputs, and the factors of their sum and their difference.
template <class T>
struct Pair {
    Complex<T> sum, difference;
    Complex<T>*low, *high;
};

template <class T>
struct alignas(16) Quad {
    T a, b, c, d;
};

// Loads several items before it uses any, to keep more reads in flight.
template <u32 BATCH, class T, class Load, class Use>
INLINE void batched(const Line<T>& line, u32 count, Load load, Use use) {
    for (u32 first = line.worker; first < count; first += BATCH * line.workers) {
        decltype(load(0)) items[BATCH];
#pragma unroll
        for (u32 i = 0; i < BATCH; i++) items[i] = load(min(first + i * line.workers, count - 1));
#pragma unroll
        for (u32 i = 0; i < BATCH; i++) {
            if (first + i * line.workers < count) use(first + i * line.workers, items[i]);
        }
    }
}

template <class T>
INLINE bool has_aligned_quads(const Line<T>& line, const T* start) {
    return line.step == 1 && line.n % 4 == 0 && u64(start) % alignof(Quad<T>) == 0;
}

INLINE u32 reordered(u32 i, u32 n) { return i % 2 == 0 ? i / 2 : n - 1 - i / 2; }

template <class T, class Work>
INLINE void gather(const Line<T>& line, const Work& work) {
    const u32 n = line.n;
    if (n % 2 == 1) {
        const auto use = [&](u32 i, T value) { *work.at(reordered(i, n)) = {value, 0}; };
        return batched<4>(line, n, [&](u32 i) { return line.read(i); }, use);
    }
    const auto use = [&](u32 j, Quad<T> quad) {
        *work.at(j) = {quad.a, quad.c};
        *work.at(n / 2 - 1 - j) = {quad.d, quad.b};
    };
    if (has_aligned_quads(line, line.from)) {
        return batched<4>(line, n / 4, [&](u32 j) { return reinterpret_cast<const Quad<T>*>(line.from)[j]; }, use);
    }
    const auto load = [&](u32 j) {
        return Quad<T>{line.read(4 * j), line.read(4 * j + 1), line.read(4 * j + 2), line.read(4 * j + 3)};
    };
    batched<4>(line, n / 4, load, use);
    if (n % 4 == 2 && line.worker == 0) *work.at(n / 4) = {line.read(n - 2), line.read(n - 1)};
}

template <class T, class Work>
INLINE void scatter(const Line<T>& line, const Work& work) {
    const u32 n = line.n;
    if (n % 2 == 1) {
        for (u32 i = line.worker; i < n; i += line.workers) line.write(i, work.at(reordered(i, n))->x);
        return;
    }
    const bool aligned = has_aligned_quads(line, line.to);
    for (u32 j = line.worker; j < n / 4; j += line.workers) {
        const Complex<T> low = *work.at(j), high = *work.at(n / 2 - 1 - j);
        if (aligned) {
            reinterpret_cast<Quad<T>*>(line.to)[j] = {low.x, -high.y, -low.y, high.x};
        } else {
            line.write(4 * j, low.x);
            line.write(4 * j + 1, -high.y);
            line.write(4 * j + 2, -low.y);
            line.write(4 * j + 3, high.x);
        }
    }
    if (n % 4 == 2 && line.worker == 0) {
        line.write(n - 2, work.at(n / 4)->x);
        line.write(n - 1, -work.at(n / 4)->y);
    }
}

// For an even n = 2 h, bins k and h - k give outputs k, n - k, h - k and h + k. Bins 0 and h / 2 are each their
// own partner, so they make up pair 0 and give outputs 0, h, h / 2 and n - h / 2. An odd h has no bin h / 2.
INLINE Quad<u32> outputs_of_pair(u32 k, u32 n) {
    const u32 h = n / 2;
    return k == 0 ? Quad<u32>{0, h, h / 2, h + h / 2} : Quad<u32>{k, n - k, h - k, h + k};
}

template <class T, class Work>
INLINE void turn(const Line<T>& line, const Work& work) {
    const u32 n = line.n, pairs = (line.points() + 1) / 2;
    const auto load = [&](u32 k) { return work.pair(k); };
    if (n % 2 == 1) {
        return batched<2>(line, pairs, load, [&](u32 k, Pair<T> pair) {
            const Complex<T> turned = *pair.low * pair.sum;
            line.write(k, turned.x);
            if (k > 0) line.write(n - k, -turned.y);
        });
    }
    batched<4>(line, pairs, load, [&](u32 k, Pair<T> pair) {
        const Complex<T> low = *pair.low, high = conjugate(*pair.high);
        Quad<T> values;
        if (k == 0) {
            const Complex<T> middle = high * pair.difference;
            values = {(low.x + low.y) * pair.sum.x, (low.x - low.y) * pair.sum.x, middle.x, -middle.y};
        } else {
            const Complex<T> even = (low + high) * pair.sum, odd = (low - high) * pair.difference;
            const Complex<T> plus = even + odd, minus = (even - odd) * T(ROOT_HALF);
            values = {plus.x, -plus.y, minus.x - minus.y, minus.x + minus.y};
        }
        const Quad<u32> places = outputs_of_pair(k, n);
        line.write(places.a, values.a);
        line.write(places.b, values.b);
        if (k > 0 || n % 4 == 0) {
            line.write(places.c, values.c);
            line.write(places.d, values.d);
        }
    });
}

template <class T, class Work>
INLINE void unturn(const Line<T>& line, const Work& work) {
    const u32 n = line.n, pairs = (line.points() + 1) / 2;
    if (n % 2 == 1) {
        const auto load = [&](u32 k) { return Complex<T>{line.read(k), k > 0 ? line.read(n - k) : 0}; };
        return batched<2>(line, pairs, load, [&](u32 k, Complex<T> values) {
            const Pair<T> pair = work.pair(k);
            if (k > 0) *pair.high = {0, 0};
            *pair.low = values * pair.sum;
        });
    }
    struct Item {
        Quad<T> values;
        Pair<T> pair;
    };
    const auto load = [&](u32 k) {
        const Quad<u32> at = outputs_of_pair(k, n);
        return Item{{line.read(at.a), line.read(at.b), line.read(at.c), line.read(at.d)}, work.pair(k)};
    };
    batched<4>(line, pairs, load, [&](u32 k, const Item& item) {
        const Quad<T> v = item.values;
        const Pair<T> pair = item.pair;
        if (k == 0) {
            *pair.low = Complex<T>{v.a + v.b, v.b - v.a} * pair.sum.x;
            if (n % 4 == 0) *pair.high = conjugate(Complex<T>{v.c, v.d} * pair.difference);
        } else {
            const Complex<T> plus = {v.a, v.b}, minus = Complex<T>{v.c + v.d, v.c - v.d} * T(ROOT_HALF);
            const Complex<T> even = (plus + minus) * pair.sum, odd = (plus - minus) * pair.difference;
            *pair.low = even + odd;
            *pair.high = conjugate(even - odd);
        }
    });
}

// Multiplies v[r] by the r-th power of butterfly j's root. Six powers are fetched, and the rest are one product.
template <class T, int R, class Work, class Stage>
INLINE void twiddle(Complex<T> (&v)[R], const Work& work, const Stage& stage, u32 j) {
    Complex<T> low[4], high;
#pragma unroll
    for (int r = 1; r < R; r++) {
        if (r < 4) {
            v[r] = v[r] * (low[r] = work.twiddle(stage, r, j));
        } else if (r % 4 == 0) {
            v[r] = v[r] * (high = work.twiddle(stage, r, j));
        } else {
            v[r] = v[r] * (low[r % 4] * high);
        }
    }
}

// Stops the compiler from working out early what depends on a value, and then having to spill it.
INLINE void forget(u32& value) {
#ifndef DCT_SHAPE
    asm volatile("" : "+r"(value));
#endif
}

// One stage of an FFT of `length` points. A butterfly's points are `span` apart, and lie `stride` places apart.
template <int R, class T, class Work, class Stage>
INLINE void butterflies(const Line<T>& line, const Work& work, Stage stage, u32 length, bool in_time) {
    for (u32 index = line.worker; index * R < length; index += line.workers) {
        const u32 span = stage.span.value;
        forget(stage.stride);
        forget(stage.span.value);
        const u32 group = stage.span.divide(index), j = index - group * span;
        Complex<T>* const first = work.at(group * span * R + j);
        Complex<T> v[R];
#pragma unroll
        for (int r = 0; r < R; r++) v[r] = first[r * stage.stride];
        if (span > 1 && in_time) twiddle(v, work, stage, j);
        dft(v);
        if (span > 1 && !in_time) twiddle(v, work, stage, j);
#pragma unroll
        for (int r = 0; r < R; r++) first[r * stage.stride] = v[r];
    }
}

template <class T, class Work, class Stage>
INLINE void run_stage(const Line<T>& line, const Work& work, const Stage& stage, u32 length, bool in_time) {
    switch (stage.radix) {
        case 2: return butterflies<2>(line, work, stage, length, in_time);
        case 3: return butterflies<3>(line, work, stage, length, in_time);
        case 4: return butterflies<4>(line, work, stage, length, in_time);
        case 5: return butterflies<5>(line, work, stage, length, in_time);
        case 7: return butterflies<7>(line, work, stage, length, in_time);
        case 8: return butterflies<8>(line, work, stage, length, in_time);
        case 9: return butterflies<9>(line, work, stage, length, in_time);
        case 11: return butterflies<11>(line, work, stage, length, in_time);
        case 13: return butterflies<13>(line, work, stage, length, in_time);
        case 16: return butterflies<16>(line, work, stage, length, in_time);
    }
}

// A number of points with a larger prime factor takes Bluestein's convolution, which leaves bins in natural order:
//
//     chirp_in -> FFT, in frequency -> filter -> FFT, in time -> chirp_out

template <class T, class Work>
INLINE void chirp_in(const Line<T>& line, const Work& work, const Complex<T>* chirp, u32 length) {
    for (u32 p = line.worker; p < length; p += line.workers) {
        *work.at(p) = p < line.points() ? *work.at(p) * chirp[p] : Complex<T>{0, 0};
    }
}

template <class T, class Work>
INLINE void filter(const Line<T>& line, const Work& work, const Complex<T>* response, u32 length) {
    for (u32 p = line.worker; p < length; p += line.workers) *work.at(p) = conjugate(*work.at(p) * response[p]);
}

template <class T, class Work>
INLINE void chirp_out(const Line<T>& line, const Work& work, const Complex<T>* chirp) {
    for (u32 p = line.worker; p < line.points(); p += line.workers) *work.at(p) = conjugate(*work.at(p)) * chirp[p];
}

}  // namespace dct
