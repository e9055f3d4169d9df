// Checks and expands V3-A streams that lie whole in device memory. docs/hct.md has their layout.
//
// The host has made sure that each stream has the length that its counts imply. No byte of a stream moves an access,
// apart from the bitmap's, and a stream is expanded only if that has exactly as many marks as there are values.
#include "hct_marks.cuh"
#include "xxh3.cuh"

namespace hct {

// Mirrors `Job` in src/hct/unwrap.rs, which describes the fields.
struct Job {
    const u8* stream;
    u32* ranks;
    float* output;
    u32 positions, kept, first, later, fragments, first_block, is_misshapen, is_infinite;

    INLINE const u8* bitmap() const { return stream + 42; }
    INLINE u32 bitmap_len() const { return u32((u64(positions) + 7) / 8); }
    INLINE u32 blocks() const { return (positions - 1) / BLOCK + 1; }

    // A record and a later payload's fields, 24 bytes, lie before each later fragment's values.
    INLINE const u8* value(u32 rank, u32 fragment) const { return bitmap() + bitmap_len() + 2 * u64(rank) + 24 * fragment; }
};

constexpr u32 CHECKERS = xxh3::THREADS;
using xxh3::read_u64;

// A word of the bitmap, less what lies past its last byte.
INLINE u32 bitmap_word(const Job& job, u32 number) {
    const u32 at = 4 * number, len = job.bitmap_len();
    if (at >= len) return 0;
    const u32 word = u32(read_u64(job.bitmap() + at));
    return len - at < 4 ? word & ones(8 * (len - at)) : word;
}

// The host has read the first fragment's record and fields.
INLINE void check_fragment(Job& job, u32 number) {
    const u32 start = number == 0 ? 0 : job.first + (number - 1) * job.later;
    const u32 count = number == 0 ? job.first : min(job.later, job.kept - start);
    const u8* payload = number == 0 ? job.stream + 18 : job.value(start, number) - 8;
    const u32 len = u32(job.value(start + count, number) - payload);
    const u64 hash = xxh3::long_hash(payload, len), fields = number | job.fragments << 16 | u64(count) << 32;
    if (threadIdx.x > 0) return;
    const bool has_fields = number == 0 || read_u64(payload) == fields;
    if (hash != read_u64(payload - 12) || u32(read_u64(payload - 4)) != len || !has_fields) job.is_misshapen = 1;
}

// Finds the number of marks before each block, and checks their sum and the padding.
INLINE void rank_blocks(Job& job) {
    const u32 blocks = job.blocks();
    for (u32 block = threadIdx.x / LANES; block < blocks; block += CHECKERS / LANES) {
        u32 count = 0;
#pragma unroll
        for (u32 word = 0; word < THREADS; word += LANES) count += __popc(bitmap_word(job, block * THREADS + word + lane_id()));
        count = running_sum(count);
        if (lane_id() == LANES - 1) job.ranks[block] = count;
    }
    __syncthreads();
    if (threadIdx.x >= LANES) return;
    u64 total = 0;
    for (u32 block = lane_id(); block - lane_id() < blocks; block += LANES) {
        const u32 count = block < blocks ? job.ranks[block] : 0, through = running_sum(count);
        if (block < blocks) job.ranks[block] = u32(total) + through - count;
        total += __shfl_sync(ALL_LANES, through, LANES - 1);
    }
    const u32 padding = job.bitmap()[job.bitmap_len() - 1] >> ((job.positions - 1) % 8 + 1);
    if (lane_id() == 0 && (total != job.kept || padding != 0)) job.is_misshapen = 1;
}

}  // namespace hct

// Each stream has `shares` blocks of threads: one for its bitmap, and one for each fragment.
extern "C" __global__ void __launch_bounds__(hct::CHECKERS) hct_check_streams(hct::Job* jobs, u32 shares) {
    hct::Job& job = jobs[blockIdx.x / shares];
    const u32 share = blockIdx.x % shares;
    if (share == 0) {
        hct::rank_blocks(job);
    } else if (share <= job.fragments) {
        hct::check_fragment(job, share - 1);
    }
}

// Gives each position of each sound stream its coefficient or zero.
extern "C" __global__ void __launch_bounds__(hct::THREADS) hct_expand_streams(hct::Job* jobs, u32 count) {
    using namespace hct;
    __shared__ Marks marks;
    u32 index = 0;
    for (u32 step = 1u << (31 - __clz(count)); step > 0; step /= 2) {
        if (index + step < count && jobs[index + step].first_block <= blockIdx.x) index += step;
    }
    const Job job = jobs[index];
    if (job.is_misshapen) return;
    const u32 block = blockIdx.x - job.first_block, first_rank = job.ranks[block];
    marks.set(bitmap_word(job, block * THREADS + threadIdx.x));

    const u32 start = block * BLOCK, len = min(BLOCK, job.positions - start);
    const auto fragment_of = [&](u32 rank) { return rank < job.first ? 0 : (rank - job.first) / job.later + 1; };
    // Nearly every block lies in one fragment, and needs no division for each value.
    const u32 usual = fragment_of(first_rank);
    const u64 usual_end = job.first + u64(usual) * job.later;
    bool is_infinite = false;
#pragma unroll 8
    for (u32 i = threadIdx.x; i < len; i += THREADS) {
        u16 half = 0;
        if (marks.has(i)) {
            const u32 rank = first_rank + marks.rank(i);
            half = __ldg(reinterpret_cast<const u16*>(job.value(rank, rank < usual_end ? usual : fragment_of(rank))));
        }
        is_infinite |= (half & 0x7c00) == 0x7c00;
        job.output[start + i] = from_half(half);
    }
    if (is_infinite) jobs[index].is_infinite = 1;
}
