// Gives each block its place in the output and the offsets that it inherits, once all lengths are known.
#pragma once

#include "zstd_records.cuh"

// Turns the offsets that the lanes' blocks leave into those that they start with.
INLINE void pass_offsets(Block* block, u32 flags, const Dictionary* dictionary, u32 (&recent)[3]) {
    const bool changes = block && block->sequences > 0;
    u32 mine[3];
#pragma unroll
    for (u32 i = 0; i < 3; i++) mine[i] = changes ? block->offsets[i] : inherited(i);
    const u32 firsts = lanes_where(flags & FIRST);
    for (u32 turns = firsts | lanes_where(changes); turns != 0; turns &= turns - 1) {
        const u32 turn = __ffs(turns) - 1;
        u32 before[3];
#pragma unroll
        for (u32 i = 0; i < 3; i++) before[i] = firsts >> turn & 1 ? dictionary->offsets[i] : recent[i];
#pragma unroll
        for (u32 i = 0; i < 3; i++) {
            recent[i] = settle(from_lane(mine[i], turn), before[0], before[1], before[2]);
            if (lane_id() == turn) block->offsets[i] = before[i];
        }
    }
}

// A warp for each piece. The blocks of a piece that has failed are abandoned, so later stages see only blocks
// that lie within their item's output. LZ4 has no `dictionary`.
INLINE void place(const Task* tasks, const Piece* pieces, u32 count, Block* all_blocks, Outcome* outcomes,
                  const Dictionary* dictionary, const Carry* before, Carry* after) {
    const u32 index = warp_in_grid();
    if (index >= count) return;
    const Piece piece = pieces[index];
    const Task& task = tasks[piece.task];
    Block* blocks = all_blocks + piece.first_block;
    u64 produced = before->produced, frame_start = before->frame_start;
    u32 recent[3] = {before->offsets[0], before->offsets[1], before->offsets[2]};
    u32 status = outcomes[index].status;

    for (u32 first = 0; first < piece.blocks; first += LANES) {
        Block* block = first + lane_id() < piece.blocks ? blocks + first + lane_id() : nullptr;
        const u32 len = block ? block->len : 0, flags = block ? block->frame.flags : 0;
        const u64 end = produced + running_sum(len), start = end - len;
        const u32 openers = lanes_where(flags & FIRST) & lanes_up_to();
        const u64 opened_at = from_lane(start, highest_bit(openers | 1)), my_frame = openers ? opened_at : frame_start;
        if (block) {
            block->out = task.out + start;
            block->history = start - my_frame;
            const u64 declared = block->frame.declared, size = end - my_frame;
            if (declared != UNDECLARED && (flags & LAST ? size != declared : size > declared))
                status = max(status, u32(WRONG_SIZE));
            if (end > task.out_len) status = max(status, u32(NO_ROOM));
        }
        if (dictionary) pass_offsets(block, flags, dictionary, recent);
        produced = from_lane(end, LANES - 1);
        frame_start = from_lane(my_frame, LANES - 1);
    }

    status = warp_max(status);
    for (u32 i = lane_id(); status != GOOD && i < piece.blocks; i += LANES) blocks[i].kind = ABANDONED;
    __syncwarp();
    if (lane_id() != 0) return;
    outcomes[index] = {produced, status};
    if (!after) return;
    after->produced = produced;
    after->frame_start = frame_start;
#pragma unroll
    for (u32 i = 0; i < 3; i++) after->offsets[i] = recent[i];
}
