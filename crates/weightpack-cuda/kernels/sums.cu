// Sums over runs of device memory: a chunk's checksum, the digest of a stretch of a base, and a count of repeats.
#include "digest.cuh"
#include "xxh3.cuh"

// Mirrors `Run` in src/sums.rs. A block of threads takes one.
struct Run {
    u64 address, len;
    // Zero at the launch.
    u64 sum;
};

// For runs of more than 240 bytes.
extern "C" __global__ void __launch_bounds__(xxh3::THREADS) take_checksums(Run* runs) {
    const Run run = runs[blockIdx.x];
    if (run.len <= 240) return;
    const u8* bytes = reinterpret_cast<const u8*>(run.address);
    const u64 hash = (run.address | run.len) % 8 == 0 ? xxh3::long_hash<xxh3::read_aligned_u64>(bytes, run.len)
                                                      : xxh3::long_hash<xxh3::read_u64_by_bytes>(bytes, run.len);
    if (threadIdx.x == 0) runs[blockIdx.x].sum = hash;
}

extern "C" __global__ void __launch_bounds__(xxh3::THREADS) take_digests(Run* runs) {
    const u8* bytes = reinterpret_cast<const u8*>(runs[blockIdx.x].address);
    const u64 sum = sum_of_shares(digest_share<xxh3::THREADS>(bytes, 0, runs[blockIdx.x].len, threadIdx.x));
    if (lane_id() == 0) atomicAdd(&runs[blockIdx.x].sum, sum);
}

// Takes one word in every 128 bytes, and counts those that repeat an earlier one. A word is compared with the first that
// hashes alike, so the count is the same in every run. The runs start at a multiple of 8.
extern "C" __global__ void __launch_bounds__(xxh3::THREADS) count_repeats(Run* runs) {
    constexpr u32 STRIDE = 128 / 8, SLOTS = 4096;
    __shared__ u32 firsts[SLOTS];
    const u64* words = reinterpret_cast<const u64*>(runs[blockIdx.x].address);
    const u32 samples = runs[blockIdx.x].len / (8 * STRIDE);
    const auto first_like = [&](u64 word) { return firsts + (word * 0x9e3779b97f4a7c15 >> 52); };
    for (u32 slot = threadIdx.x; slot < SLOTS; slot += xxh3::THREADS) firsts[slot] = ~0u;
    __syncthreads();
    for (u32 i = threadIdx.x; i < samples; i += xxh3::THREADS) atomicMin(first_like(words[i * STRIDE]), i);
    __syncthreads();
    u32 repeats = 0;
    for (u32 i = threadIdx.x; i < samples; i += xxh3::THREADS) {
        const u64 word = words[i * STRIDE];
        const u32 first = *first_like(word);
        repeats += first < i && words[first * STRIDE] == word;
    }
    repeats = running_sum(repeats);
    if (lane_id() == LANES - 1) atomicAdd(&runs[blockIdx.x].sum, u64(repeats));
}
