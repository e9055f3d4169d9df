// The walk over an item's headers, which runs twice: to count its blocks, and then to list them.
#pragma once

#include "zstd_records.cuh"

constexpr u32 MOST_SEQUENCES = (128 << 10) / 3;

// A position among the frames of a task. All lanes hold the same one.
struct Cursor {
    const Task task;
    Frame frame;
    u64 at = 0;
    u32 status = GOOD, needed_dictionary = 0;

    INLINE const u8* here() const { return task.in + at; }
    INLINE bool finished() const { return at == task.in_left && (!(frame.flags & OPEN) || frame.flags & LEGACY); }

    INLINE bool fail(u32 why) {
        status = why;
        return false;
    }

    // Whether the next `len` bytes are on the device. If they exist but are not, the walk just stops.
    INLINE bool has(u64 len) { return at + len <= task.in_len || (at + len > task.in_left && fail(TRUNCATED)); }

    INLINE static bool is_skippable(u32 magic) { return magic >> 4 == 0x184d2a5; }

    INLINE bool skip_frame() {
        if (!has(8)) return false;
        const u64 end = at + 8 + load(here() + 4);
        if (end > task.in_left) return fail(TRUNCATED);
        at = end;
        return true;
    }
};

// `Format` has `next_block`, which all lanes call to find a block, and `inspect`, in which each lane looks into
// one of up to 32 blocks. With `blocks`, the piece's are written there.
template <class Format>
INLINE Survey walk(Format& format, Cursor& cursor, u32 most_blocks, u32 most_sequences, u32 piece_index,
                   const Piece& piece, Block* blocks) {
    Survey survey = {};
    for (bool more = true; more && survey.status == GOOD;) {
        const u32 room =
            min(min(LANES, most_blocks - survey.blocks), (most_sequences - survey.sequences) / MOST_SEQUENCES);
        Block mine = {};
        u32 count = 0;
        while (count < room && format.next_block(cursor, mine, lane_id() == count)) count++;
        more = count > 0 && count == room;

        const bool found = lane_id() < count;
        survey.status = max(cursor.status, warp_max(format.inspect(mine, found)));
        const u32 sequences = survey.sequences + running_sum(mine.sequences), index = survey.blocks + lane_id();
        if (blocks && found && index < piece.blocks) {
            mine.piece = piece_index;
            mine.first_sequence = piece.first_sequence + sequences - mine.sequences;
            blocks[piece.first_block + index] = mine;
        }
        survey.blocks += count;
        survey.sequences = from_lane(sequences, LANES - 1);
        survey.chained +=
            __popc(lanes_where(mine.sequences > 0 || (mine.kind == LZ4 && !(mine.frame.flags & INDEPENDENT))));
        survey.widest = max(survey.widest, warp_max(mine.frame.most));
    }
    survey.consumed = survey.status == NEEDS_DICTIONARY ? cursor.needed_dictionary : cursor.at;
    survey.finished = cursor.finished();
    return survey;
}

// A warp for each task. Without `pieces` it surveys the tasks; with them it lists their blocks.
template <class Format>
INLINE void scan(Format& format, const Task* tasks, u32 count, const Carry* before, u32 most_blocks, u32 most_sequences,
                 Survey* surveys, const Piece* pieces, Block* blocks, Outcome* outcomes, Carry* after) {
    const u32 index = warp_in_grid();
    if (index >= count) return;
    const Piece piece = pieces ? pieces[index] : Piece{index};
    Cursor cursor = {tasks[piece.task], before->frame};
    const Survey survey = walk(format, cursor, most_blocks, most_sequences, index, piece, blocks);
    if (!pieces) {
        if (lane_id() == 0) surveys[index] = survey;
        return;
    }
    // The two walks differ only if the input was written to in between, as by another item's output.
    const bool same = survey.status == GOOD && survey.blocks == piece.blocks && survey.sequences == piece.sequences &&
                      survey.widest == surveys[piece.task].widest;
    __syncwarp();
    for (u32 i = lane_id(); !same && i < piece.blocks; i += LANES) {
        blocks[piece.first_block + i] = {};
        blocks[piece.first_block + i].piece = index;
    }
    if (lane_id() == 0) outcomes[index] = {0, same ? GOOD : INPUT_CHANGED};
    if (after) {
        if (lane_id() == 0) after->frame = cursor.frame;
        format.save(after->descriptions);
    }
}
