// Choosing a chunk's split and table from a sample of it. The whole block of threads takes part.
// All arithmetic is on integers, so every GPU makes the same choice.
#pragma once
#include "rans_common.cuh"

constexpr u32 WARPS = 16, THREADS = WARPS * LANES;
constexpr u32 SLOTS = 4096, BUCKET = SLOTS / LANES;
// A symbol comes from at most this many bits below a float's sign.
constexpr u32 KEY_BITS = 10, KEYS = 1 << KEY_BITS;

struct Split {
    u32 shift, low, sign, base, flip;
};

struct Model {
    Split split;
    u32 frequencies[LANES];
    // For each symbol, the sum of the frequencies before it.
    u32 firsts[LANES];
    // From twice that sum on, a symbol's slots by rank, and then the same again plus 4,096.
    u16 slots[2 * SLOTS];
    // The symbol that stands in for a patched value.
    u32 commonest;
};

template <class T, class Join>
INLINE T warp_join(T value, Join join) {
#pragma unroll
    for (u32 by = 1; by < LANES; by *= 2) value = join(value, __shfl_xor_sync(ALL_LANES, value, by));
    return value;
}

template <class T>
INLINE T warp_sum(T value) {
    return warp_join(value, [](T a, T b) { return a + b; });
}

INLINE u32 warp_max(u32 value) {
    return warp_join(value, [](u32 a, u32 b) { return max(a, b); });
}

INLINE u32 warp_or(u32 value) {
    return warp_join(value, [](u32 a, u32 b) { return a | b; });
}

// count * log2(count), with eight binary places, for a count under 2^15.
INLINE u32 weighted_log(u32 count) {
    const u32 exponent = 31 - __clz(count | 1), x = count << (15 - exponent) & ones(15);
    // A cubic that is within 0.002 of log2(1 + x).
    const u32 bend = (x * (32768 - x) >> 15) * (13867 - (5218 * x >> 15)) >> 15;
    return (count * exponent << 8) + (count * (x + bend) >> 7);
}

struct Census {
    // The counts of the keys, then in place the number of values up to and with each key. Bytes have three
    // sets of keys: magnitudes from 0, unsigned values from 256, and two's complement ones from 512.
    u32 keys[KEYS];
    u32 warp_totals[WARPS];
    u32 ever_set, ever_clear;
    u32 costs[WARPS];

    INLINE u32 between(u32 first, u32 end) const { return keys[end - 1] - (first > 0 ? keys[first - 1] : 0); }
};

// A chunk's sample is 8,192 values: for each thread, as many units of 16 bytes as a value has bytes. Returns the
// place of one of this thread's.
template <u32 WIDTH>
INLINE u32 sampled_unit(u32 number, u32 len) {
    // Memory delivers 64 bytes for any part of them, so neighbours take a run. Bytes would have too few runs.
    constexpr u32 RUN = WIDTH == 1 ? 1 : 4, RUNS = WIDTH * THREADS / RUN;
    // One run in each equal span, at an offset that follows no stride.
    const u32 run = (number * THREADS + threadIdx.x) / RUN, jitter = run * 0x9e3779b9u >> 24;
    return RUN * u32((u64(run * 256 + jitter) * (len / 16 / RUN)) / (RUNS * 256)) + threadIdx.x % RUN;
}

template <u32 WIDTH>
INLINE void prefetch_sample(const uint4* source, u32 len) {
#pragma unroll
    for (u32 i = 0; i < WIDTH; i++) prefetch(source + sampled_unit<WIDTH>(i, len));
}

template <u32 WIDTH>
INLINE void take_census(const uint4* source, u32 len, Census& census) {
    constexpr u32 BITS = 8 * WIDTH;
    const u32 thread = threadIdx.x, warp = thread / LANES;
    uint4 samples[WIDTH];
#pragma unroll
    for (u32 i = 0; i < WIDTH; i++) samples[i] = __ldg(source + sampled_unit<WIDTH>(i, len));
    census.keys[2 * thread] = census.keys[2 * thread + 1] = 0;
    if (thread == 0) census.ever_set = census.ever_clear = 0;
    __syncthreads();
    u32 set = 0, clear = 0;
#pragma unroll
    for (const uint4& sample : samples) {
        const u32 words[] = {sample.x, sample.y, sample.z, sample.w};
#pragma unroll
        for (u32 i = 0; i < 16 / WIDTH; i++) {
            const u32 value = words[i * WIDTH / 4] >> i * BITS % 32;
            set |= value;
            clear |= ~value;
            atomicAdd(&census.keys[WIDTH == 1 ? 256 + value % 256 : (value >> (BITS - 1 - KEY_BITS) % 32) % KEYS], 1);
        }
    }
    set = warp_or(set);
    clear = warp_or(clear);
    if (lane_id() == 0) {
        atomicOr(&census.ever_set, set);
        atomicOr(&census.ever_clear, clear);
    }
    __syncthreads();
    const auto count = [&](u32 key) {
        if (WIDTH > 1 || key / 256 == 1) return census.keys[key];
        return key < 128 ? census.keys[256 + key] + census.keys[384 + key] : key / 256 == 2 ? census.keys[256 + (key % 256 ^ 128)] : 0;
    };
    const u32 odd = count(2 * thread + 1);
    u32 through = running_sum(count(2 * thread) + odd);
    if (lane_id() == LANES - 1) census.warp_totals[warp] = through;
    __syncthreads();
    through += warp_sum(lane_id() < warp ? census.warp_totals[lane_id()] : 0);
    census.keys[2 * thread] = through - odd;
    census.keys[2 * thread + 1] = through;
    __syncthreads();
}

// Lays frequencies out by the alias method, as the format defines it, and fills in the model's table.
// A lane holds the symbol and the bucket of its number.
INLINE void lay_out(u32 frequency, u32 (&buckets)[LANES], Model& model) {
    const u32 lane = lane_id();
    // A stack whose entries were pushed in rising order is a mask. A donor that runs short is popped at once.
    u32 waiting = __ballot_sync(ALL_LANES, frequency < BUCKET), ample = ~waiting;
    u32 left = frequency, own = 0, alias = lane, fallen = LANES;
    while (waiting != 0 || fallen < LANES) {
        const u32 bucket = fallen < LANES ? fallen : 31 - __clz(waiting), donor = 31 - __clz(ample);
        waiting &= ~(1u << bucket);
        const u32 kept = __shfl_sync(ALL_LANES, left, bucket);
        const u32 stock = __shfl_sync(ALL_LANES, left, donor) - (BUCKET - kept);
        if (lane == bucket) own = kept, alias = donor;
        if (lane == donor) left = stock;
        fallen = stock < BUCKET ? donor : LANES;
        if (stock < BUCKET) ample &= ~(1u << donor);
    }
    const u32 first = running_sum(frequency) - frequency;
    u32 alias_rank = __shfl_sync(ALL_LANES, own, alias);
#pragma unroll 8
    for (u32 other = 0; other < LANES; other++) {
        const u32 gift = __shfl_sync(ALL_LANES, alias << 8 | (BUCKET - own), other);
        if (other < lane && gift >> 8 == alias) alias_rank += gift & 255;
    }
    model.frequencies[lane] = frequency;
    model.firsts[lane] = first;
    buckets[lane] = alias_rank << 16 | alias << 8 | own;
}

// Each warp prices one split, and the one with the cheapest makes the model.
template <u32 WIDTH>
INLINE void choose_model(const u8* source, u32 len, Census& census, Model& model) {
    constexpr u32 BITS = 8 * WIDTH, TOP = 1u << (BITS - 1);
    __shared__ u32 buckets[LANES];
    take_census<WIDTH>(reinterpret_cast<const uint4*>(source), len, census);
    const u32 warp = threadIdx.x / LANES, lane = lane_id();
    const u32 varying = census.ever_set & census.ever_clear, always = ~census.ever_clear;
    // Bytes have four levels for each set of keys. A level halves the keys.
    const u32 set = WIDTH == 1 ? warp / 4 : 0, level = WIDTH == 1 ? warp % 4 : warp, origin = 256 * set;
    const u32 key_count = WIDTH > 1 ? KEYS : set == 0 ? 128 : set < 3 ? 256 : 0, keys = key_count >> level;
    Split split = {};
    u32 count = 0, inside = 0, cost = ~0u;
    if (keys >= LANES) {
        const auto window = [&](u32 first, u32 end) { return census.between(origin + (first << level), origin + (end << level)); };
        u32 fullest = 0;
        for (u32 base = lane; base + LANES <= keys; base += LANES) fullest = max(fullest, window(base, base + LANES) * KEYS + base);
        fullest = warp_max(fullest);
        inside = fullest / KEYS;
        split.base = fullest % KEYS;
        split.shift = (WIDTH == 1 ? 0 : BITS - 1 - KEY_BITS) + level;
        split.low = min(split.shift, u32(__ffs(varying | TOP) - 1));
        split.sign = WIDTH == 1 ? set == 0 : (varying & TOP) != 0;
        split.flip = (always & ones(split.low)) | (WIDTH == 1 ? (set == 2) * TOP : always & TOP);
        count = window(split.base + lane, split.base + lane + 1);
        const u32 seen = window(0, keys), plain = seen * (split.shift - split.low + split.sign) + (seen - inside) * (16 + BITS);
        const u32 whole = weighted_log(inside), parts = warp_sum(weighted_log(count));
        cost = (plain << 8) + max(whole, parts) - parts;
    }
    if (lane == 0) census.costs[warp] = cost / WARPS * WARPS + warp;
    __syncthreads();
    if (~warp_max(~census.costs[lane % WARPS]) % WARPS == warp) {
        // Each symbol keeps a slot, since the sample may have missed it. The commonest makes the sum right.
        u32 frequency = max(1u, (count * SLOTS + inside / 2) / inside);
        const u32 commonest = warp_max(frequency * LANES + lane) % LANES, sum = warp_sum(frequency);
        if (lane == commonest) {
            frequency += SLOTS - sum;
            model.commonest = commonest;
            model.split = split;
        }
        lay_out(frequency, buckets, model);
    }
    __syncthreads();
    const u32 own = buckets[lane] & 255, alias = buckets[lane] >> 8 & 255, alias_rank = buckets[lane] >> 16;
    for (u32 offset = warp; offset < BUCKET; offset += WARPS) {
        const u32 symbol = offset < own ? lane : alias, rank = offset < own ? offset : alias_rank + offset - own;
        u16* place = model.slots + 2 * model.firsts[symbol] + rank;
        place[0] = offset * LANES + lane;
        place[model.frequencies[symbol]] = SLOTS + offset * LANES + lane;
    }
    __syncthreads();
}
