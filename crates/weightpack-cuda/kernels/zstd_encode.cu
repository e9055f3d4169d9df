// The stages of the Zstandard encoder, in the order in which they run. Each has a warp for each block.
#include "zstd_code_literals.cuh"
#include "zstd_code_sequences.cuh"

constexpr u32 CODE_WARPS = 4;

extern "C" __global__ void __launch_bounds__(LANES) zstd_match(Job* jobs, Slot* slots) {
    __shared__ uint4 table[sizeof(u16) << HASH_BITS >> 4];
    Job& job = jobs[blockIdx.x];
    MatchFinder finder = {reinterpret_cast<u16*>(table), global(job.in), job.len, slots[blockIdx.x]};
    finder.run(job);
}

struct Coders {
    union {
        LiteralCoder literals;
        SequenceCoder sequences;
    };
    u32 stage[STAGE_WORDS];
};

extern "C" __global__ void __launch_bounds__(CODE_WARPS* LANES, 8) zstd_code(Job* jobs, u32 count, Slot* slots) {
    __shared__ Coders all_coders[CODE_WARPS];
    const u32 index = warp_in_grid();
    if (index >= count) return;
    Coders& coders = all_coders[warp_id()];
    const Job job = jobs[index];
    Slot& slot = slots[index];

    // Bytes of few values, such as 4-bit weights, are full of matches that cost more than they save. So a block is
    // coded again without them if that is sure to be smaller. It takes at least a bit for each byte.
    constexpr u32 MOST_OVERHEAD = 144;
    u32 coded = job.len;
#pragma unroll 1
    for (u32 matches = job.matches;; matches = 0) {
        const u8* literals = matches > 0 ? slot.literals : job.in;
        const u32 literal_count = matches > 0 ? job.literals : job.len;
        const LiteralCoder::Plan plan = coders.literals.plan(literals, literal_count);
        if (coded < job.len && plan.bits / 8 + MOST_OVERHEAD >= coded) break;
        BlockWriter writer = {coders.stage, slot.coded, job.len};
        coders.literals.write(writer, literals, literal_count, plan);
        __syncwarp();
        coders.sequences.write(writer, slot.matches, matches);
        __syncwarp();
        coded = writer.at;
        if (matches == 0 || 8 * coded < job.len) break;
    }
    if (lane_id() == 0) jobs[index].coded = coded < job.len ? coded : 0;
}

// A block on its way to its frame, with the headers that go before it.
struct Delivery {
    const u8* from;
    u8* to;
    u32 len;
    u8 header_len, header[19];
};

extern "C" __global__ void zstd_deliver(const Delivery* deliveries, u32 count) {
    const u32 index = warp_in_grid();
    if (index >= count) return;
    const Delivery& delivery = deliveries[index];
    if (lane_id() < delivery.header_len) delivery.to[lane_id()] = delivery.header[lane_id()];
    warp_move(delivery.to + delivery.header_len, delivery.from, delivery.len);
}
