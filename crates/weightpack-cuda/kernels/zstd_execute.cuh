// Carries out sequences, 32 at a time, for Zstandard and LZ4.
//
// The work is shared out by output byte, not by sequence, so lanes stay busy whatever the lengths. A sequence is
// up to three runs, each a plain copy: its literals, the part of its match that lies in the dictionary, and the rest.
// Each warp is a thread block of its own, so one that has a long frame holds no room for others that have finished.
#pragma once

#include "zstd_records.cuh"

constexpr u32 TILE_ROWS = 16;
// Bytes whose loads are all in flight together.
constexpr u32 TILE = TILE_ROWS * LANES;
constexpr u32 LONG_RUN = 256;

enum class Mode {
    MEASURE,  // write nothing
    COPY,     // write everything; all earlier output must be complete
    LINK,     // write the literals, and for each byte of a match its distance
};

struct Runs {
    i64 shifts[3 * LANES];  // from a run's destination to its source
    u32 ends[3 * LANES];
    u32 distances[3 * LANES];  // zero, unless the source is earlier output
    u32 starts[TILE_ROWS];     // a bit for each byte of the tile that starts a run
    u8 bytes[TILE];
};

// One lane's sequence. Lanes without one have lengths of zero.
struct Sequence {
    const u8* literals;
    u32 literal_len, match_len, distance;
};

template <Mode MODE>
struct Executor {
    Runs& runs;
    u8* out;
    u32* links;
    u32 room;
    u64 history;
    const u8* dictionary_end;
    u32 dictionary_len;

    INLINE void long_run(u32 at, u32 len, i64 shift, u32 distance) const {
        if (MODE == Mode::LINK && distance != 0) {
            for (u32 i = lane_id(); i < len; i += LANES) links[at + i] = distance;
            return;
        }
        // A match that overlaps itself repeats, so each pass can copy all that the earlier ones made.
        for (u32 done = 0; done < len && shift != 0;) {
            const u32 step = distance == 0 ? len : min(u64(len - done), u64(distance) + done);
            warp_move(global(out + at + done), global(out + at + shift), step);
            done += step;
        }
    }

    INLINE void tile(u32 at, u32 len, u32 first_run) const {
        // A cell holds a byte, or `PENDING` plus the earlier byte of this tile that it copies.
        constexpr u32 PENDING = 256;
        u8* here = global(out + at);
        u32 cells[TILE_ROWS];
#pragma unroll
        for (u32 row = 0; row < TILE_ROWS; row++) {
            // Branching only now and then lets the rows in between overlap.
            if (row % 4 == 0 && row * LANES >= len) break;
            const u32 i = row * LANES + lane_id(), starts = runs.starts[row];
            const u32 run = first_run + __popc(starts & lanes_up_to());
            first_run += __popc(starts);
            const i64 source = runs.shifts[run] + i;
            bool waits = u64(source) < i && i < len;
            if (MODE == Mode::LINK) {
                waits = runs.distances[run] != 0;
                if (waits && i < len) links[at + i] = runs.distances[run];
            }
            cells[row] = waits ? PENDING + (MODE == Mode::COPY ? u32(source) : 0) : 0;
            if (!waits && i < len) cells[row] = here[source];
        }
        __syncwarp();  // Zstandard's literals may lie in the tile itself
#pragma unroll
        for (u32 row = 0; row < TILE_ROWS; row++) {
            if (row * LANES >= len) break;
            const u32 i = row * LANES + lane_id();
            u32 cell = cells[row];
            if (MODE == Mode::COPY) {
                if (cell - PENDING < row * LANES) cell = runs.bytes[cell - PENDING];
                while (any_lane(cell >= PENDING)) {
                    const u32 earlier = from_lane(cell, cell);
                    if (cell >= PENDING) cell = earlier;
                }
                runs.bytes[i] = cell;
            }
            if (i < len && (MODE == Mode::COPY || cell < PENDING)) here[i] = cell;
            if (MODE == Mode::COPY) __syncwarp();
        }
    }

    // The lengths must add up to less than 4 GiB.
    INLINE u32 execute(const Sequence& sequence) {
        const u32 end = running_sum(sequence.literal_len + sequence.match_len), total = from_lane(end, LANES - 1);
        if (total > room) return NO_ROOM;
        room -= total;
        if (MODE == Mode::MEASURE) return GOOD;

        const u32 match_start = end - sequence.match_len, distance = sequence.distance;
        const u32 outside = distance - min(u64(distance), history + match_start);
        if (any_lane(sequence.match_len > 0 && (distance == 0 || outside > dictionary_len))) return BAD_MATCH;
        const u32 borrowed = dictionary_len > 0 ? min(outside, sequence.match_len) : 0;
        const u32 bounds[4] = {match_start - sequence.literal_len, match_start, match_start + borrowed, end};
        const i64 shifts[3] = {i64(u64(sequence.literals) - u64(out + bounds[0])),
                               i64(u64(dictionary_end) - outside - u64(out + match_start)), -i64(distance)};
        const auto exists = [&](u32 kind) { return bounds[kind] < bounds[kind + 1]; };
        const auto count_runs = [&](u32 lanes, u32 up_to) {
            const auto count = [&](u32 kind) {
                return __popc(lanes_where(exists(kind) && bounds[kind] <= up_to) & lanes);
            };
            return count(0) + count(2) + (dictionary_len > 0 ? count(1) : 0);
        };
        u32 index = count_runs(lanes_below(), total);
#pragma unroll
        for (u32 kind = 0; kind < 3; kind++) {
            if (!exists(kind)) continue;
            runs.shifts[index] = shifts[kind];
            runs.ends[index] = bounds[kind + 1];
            runs.distances[index++] = kind == 2 ? distance : 0;
        }

        for (u32 at = 0; at < total;) {
            const u32 run = count_runs(ALL_LANES, at) - 1;
            if (lane_id() < TILE_ROWS) runs.starts[lane_id()] = 0;
            __syncwarp();
            u32 len = runs.ends[run] - at;
            if (len >= LONG_RUN) {
                long_run(at, len, runs.shifts[run], runs.distances[run]);
            } else {
                len = min(TILE, total - at);
#pragma unroll
                for (u32 kind = 0; kind < 3; kind++) {
                    const u32 i = bounds[kind] - at;
                    if (exists(kind) && i - 1 < len - 1) atomicOr(&runs.starts[i / LANES], 1u << i % LANES);
                }
                __syncwarp();
                tile(at, len, run);
            }
            __syncwarp();
            at += len;
        }
        out += total;
        history += total;
        if (MODE == Mode::LINK) links += total;
        return GOOD;
    }
};

// Calls `decode` on the blocks from `index` to the end of their frame, if no earlier block of the piece leads there.
template <class Decode>
INLINE void follow_frame(const Block* blocks, u32 index, const Piece* pieces, Outcome* outcomes, Decode decode) {
    const Block& head = blocks[index];
    if (head.kind == ABANDONED) return;
    const Piece& piece = pieces[head.piece];
    if (!(head.frame.flags & (FIRST | INDEPENDENT)) && index != piece.first_block) return;
    for (const u32 end = piece.first_block + piece.blocks; index < end; index++) {
        const u32 status = decode(blocks[index]);
        if (status != GOOD) return report(outcomes, head, status);
        if (blocks[index].frame.flags & (LAST | INDEPENDENT)) return;
    }
}
