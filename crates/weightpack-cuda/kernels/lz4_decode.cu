// The LZ4 decoder: one kernel for bare blocks, and for frames the same stages as Zstandard's.
#include "lz4_block.cuh"
#include "lz4_scan.cuh"
#include "zstd_links.cuh"
#include "zstd_place.cuh"

template <Mode MODE>
INLINE void decode_bare(const Task* tasks, u32 count, Outcome* outcomes) {
    const u32 index = blockIdx.x;
    if (index >= count) return;
    const Task task = tasks[index];
    u32 produced = 0, status = LONG_BLOCK;
    if (task.in_len <= LONGEST_BLOCK) {
        status = decode_lz4<MODE>(task.in, task.in_len, task.out, min(task.out_len, u64(LONGEST_BLOCK)), 0, nullptr,
                                  produced);
    }
    if (status == NO_ROOM && task.out_len > LONGEST_BLOCK) status = LONG_BLOCK;
    if (lane_id() == 0) outcomes[index] = {produced, status};
}

// A warp for each task.
extern "C" __global__ void __launch_bounds__(LANES, 24) lz4_bare(const Task* tasks, u32 count, Outcome* outcomes) {
    decode_bare<Mode::COPY>(tasks, count, outcomes);
}

extern "C" __global__ void __launch_bounds__(LANES) lz4_measure_bare(const Task* tasks, u32 count, Outcome* outcomes) {
    decode_bare<Mode::MEASURE>(tasks, count, outcomes);
}

extern "C" __global__ void lz4_scan(const Task* tasks, u32 count, const Dictionary*, const Carry* before,
                                    u32 most_blocks, u32 most_sequences, Survey* surveys, const Piece* pieces,
                                    Block* blocks, Outcome* outcomes, Carry* after) {
    Lz4Headers headers;
    scan(headers, tasks, count, before, most_blocks, most_sequences, surveys, pieces, blocks, outcomes, after);
}

// A warp for each block.
extern "C" __global__ void __launch_bounds__(LANES) lz4_measure(Block* blocks, u32 count, uint2*, Outcome* outcomes) {
    const u32 index = blockIdx.x;
    if (index >= count || blocks[index].kind != LZ4) return;
    Block& block = blocks[index];
    u32 len = 0;
    const u32 status =
        decode_lz4<Mode::MEASURE>(block.source, block.stored, nullptr, block.frame.most, 0, nullptr, len);
    report(outcomes, block, status == NO_ROOM ? LONG_BLOCK : status == TRUNCATED ? BAD_SEQUENCE_STREAM : status);
    if (lane_id() == 0) block.len = len;
}

extern "C" __global__ void lz4_place(const Task* tasks, const Piece* pieces, u32 count, Block* blocks,
                                     Outcome* outcomes, const Dictionary*, const Carry* before, Carry* after) {
    place(tasks, pieces, count, blocks, outcomes, nullptr, before, after);
}

// Copies stored blocks, with `parts` warps for each.
extern "C" __global__ void lz4_stored(const Block* blocks, u32 count, u32 parts) {
    const u32 warp = warp_in_grid(), index = warp / parts;
    if (index >= count || blocks[index].kind != RAW) return;
    const Block& block = blocks[index];
    const u32 part = (block.len + parts - 1) / parts, start = min(block.len, warp % parts * part);
    warp_move(block.out + start, block.source + start, min(part, block.len - start));
}

template <Mode MODE>
INLINE u32 decode_in_frame(const Block& block, u32* links) {
    if (block.kind != LZ4) return GOOD;
    const u64 history = block.frame.flags & INDEPENDENT ? 0 : block.history;
    u32 produced;
    return decode_lz4<MODE>(block.source, block.stored, block.out, block.len, history, links, produced);
}

// A warp for each of the blocks from `first` to `end`. Where they are linked, the first runs the whole frame.
extern "C" __global__ void __launch_bounds__(LANES, 24)
    lz4_execute(const Block* blocks, u32 first, u32 end, const Piece* pieces, Outcome* outcomes, const uint2*,
                const Dictionary*) {
    const u32 index = first + blockIdx.x;
    if (index >= end) return;
    follow_frame(blocks, index, pieces, outcomes,
                 [](const Block& block) { return decode_in_frame<Mode::COPY>(block, nullptr); });
}

// A warp for each block of a span. The links are zero at first.
extern "C" __global__ void __launch_bounds__(LANES)
    lz4_link(const Block* blocks, u32 first, u32 end, const Piece* pieces, Outcome* outcomes, const uint2*,
             const Dictionary*, u32 widest, u32* links) {
    const u32 index = first + blockIdx.x;
    if (index >= end || blocks[index].kind != LZ4) return;
    const Links place(blocks, index, pieces, first, widest, links);
    report(outcomes, blocks[index], decode_in_frame<Mode::LINK>(blocks[index], place.of_block));
}

extern "C" __global__ void __launch_bounds__(CHASE_THREADS)
    lz4_chase(const Block* __restrict__ blocks, const Piece* __restrict__ pieces, u32 first, u32 widest, u32* links) {
    chase(blocks, pieces, first, widest, links);
}

// A warp for each block.
extern "C" __global__ void __launch_bounds__(HASH_WARPS* LANES)
    lz4_check(const Block* blocks, u32 count, Outcome* outcomes, u32 longest, LongFrame* long_frames) {
    const u32 index = warp_in_grid();
    if (index >= count || blocks[index].kind == ABANDONED) return;
    const Block& block = blocks[index];
    if (block.frame.flags & LAST) return check_content<Xxh32>(block, outcomes, longest, long_frames);
    if (block.frame.flags & BLOCK_CHECKSUM && warp_hash<Xxh32>(block.source, block.stored) != block.checksum) {
        report(outcomes, block, BAD_CHECKSUM);
    }
}
