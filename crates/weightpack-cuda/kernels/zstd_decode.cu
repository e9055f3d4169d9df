// The stages of the Zstandard decoder, in the order in which they run.
#include "zstd_checksum.cuh"
#include "zstd_execute.cuh"
#include "zstd_links.cuh"
#include "zstd_literals.cuh"
#include "zstd_place.cuh"
#include "zstd_scan.cuh"
#include "zstd_sequences.cuh"

extern "C" __global__ void zstd_scan(const Task* tasks, u32 count, const Dictionary* dictionary, const Carry* before,
                                     u32 most_blocks, u32 most_sequences, Survey* surveys, const Piece* pieces,
                                     Block* blocks, Outcome* outcomes, Carry* after) {
    ZstdHeaders headers(dictionary, before->descriptions);
    scan(headers, tasks, count, before, most_blocks, most_sequences, surveys, pieces, blocks, outcomes, after);
}

// One warp for eight blocks.
extern "C" __global__ void __launch_bounds__(LANES)
    zstd_measure(Block* blocks, u32 count, uint2* lists, Outcome* outcomes) {
    __shared__ SequenceTables tables[TEAMS];
    __shared__ LengthCodes codes;
    const u32 team = lane_id() / TEAM, index = blockIdx.x * TEAMS + team;
    Block* block = index < count && blocks[index].sequences > 0 ? blocks + index : nullptr;
    if (!any_lane(block != nullptr)) return;
    codes.fill();
    decode_sequences(block, tables[team], codes, lists, outcomes);
}

extern "C" __global__ void zstd_place(const Task* tasks, const Piece* pieces, u32 count, Block* blocks,
                                      Outcome* outcomes, const Dictionary* dictionary, const Carry* before,
                                      Carry* after) {
    place(tasks, pieces, count, blocks, outcomes, dictionary, before, after);
}

// Four warps for each block.
extern "C" __global__ void __launch_bounds__(STREAMS* LANES, 8)
    zstd_literals(const Task* __restrict__ tasks, const Piece* __restrict__ pieces, const Block* __restrict__ blocks,
                  Outcome* outcomes) {
    const Block& block = blocks[blockIdx.x];
    report(outcomes, block, decode_literals(block, tasks[pieces[block.piece].task]));
}

// The block's literals are at the end of its output. Those after its last sequence are thus in place already.
template <Mode MODE>
INLINE u32 execute_block(const Block& block, const uint2* lists, const Dictionary* dictionary, u32* links) {
    __shared__ Runs runs;
    const u32 count = block.sequences, long_field = block.long_field;
    if (count == 0) return GOOD;
    const u8* dictionary_end = reinterpret_cast<const u8*>(dictionary + 1) + dictionary->len;
    Executor<MODE> executor = {runs, block.out, links, block.len, block.history, dictionary_end, dictionary->len};
    const u8* literals = block.out + block.len - block.literals;
    const uint2* list = lists + block.first_sequence;
    uint2 next = list[min(lane_id(), count - 1)];
    for (u32 first = 0; first < count; first += LANES) {
        const u32 index = first + lane_id();
        const uint2 packed = next;
        next = list[min(index + LANES, count - 1)];
        Sequence sequence = {};
        if (index < count) {
            sequence.literal_len = (packed.y & 0xffff) + (long_field == 2 * index ? 0x10000 : 0);
            sequence.match_len = (packed.y >> 16) + (long_field == 2 * index + 1 ? 0x10003 : 3);
            sequence.distance = packed.x;
            if (packed.x >= FARTHEST)
                sequence.distance = settle(packed.x, block.offsets[0], block.offsets[1], block.offsets[2]);
        }
        const u32 used = running_sum(sequence.literal_len);
        sequence.literals = literals + (used - sequence.literal_len);
        literals += from_lane(used, LANES - 1);
        if (const u32 status = executor.execute(sequence)) return status;
    }
    return GOOD;
}

// A warp for each of the blocks from `first` to `end`. That of a frame's first block runs the whole frame.
extern "C" __global__ void __launch_bounds__(LANES, 20)
    zstd_execute(const Block* __restrict__ blocks, u32 first, u32 end, const Piece* pieces, Outcome* outcomes,
                 const uint2* __restrict__ lists, const Dictionary* __restrict__ dictionary) {
    const u32 index = first + blockIdx.x;
    if (index >= end) return;
    follow_frame(blocks, index, pieces, outcomes,
                 [&](const Block& block) { return execute_block<Mode::COPY>(block, lists, dictionary, nullptr); });
}

// A warp for each block of a span. The links are zero at first.
extern "C" __global__ void __launch_bounds__(LANES)
    zstd_link(const Block* __restrict__ blocks, u32 first, u32 end, const Piece* pieces, Outcome* outcomes,
              const uint2* __restrict__ lists, const Dictionary* __restrict__ dictionary, u32 widest, u32* links) {
    const u32 index = first + blockIdx.x;
    if (index >= end || blocks[index].kind == ABANDONED) return;
    const Links place(blocks, index, pieces, first, widest, links);
    report(outcomes, blocks[index], execute_block<Mode::LINK>(blocks[index], lists, dictionary, place.of_block));
}

extern "C" __global__ void __launch_bounds__(CHASE_THREADS)
    zstd_chase(const Block* __restrict__ blocks, const Piece* __restrict__ pieces, u32 first, u32 widest, u32* links) {
    chase(blocks, pieces, first, widest, links);
}

// A warp for each block.
extern "C" __global__ void __launch_bounds__(HASH_WARPS* LANES)
    zstd_check(const Block* blocks, u32 count, Outcome* outcomes, u32 longest, LongFrame* long_frames) {
    const u32 index = warp_in_grid();
    if (index < count) check_content<Xxh64>(blocks[index], outcomes, longest, long_frames);
}
