// Writes the sequences section of a block, with one warp. Three lanes each run the state of one table.
#pragma once

#include "zstd_matches.cuh"
#include "zstd_writer.cuh"

INLINE u32 literal_length_code(u32 len) {
    return len < 16   ? len
           : len < 24 ? 8 + len / 2
           : len < 32 ? 14 + len / 4
           : len < 48 ? 18 + len / 8
                      : 19 + highest_bit(len);
}

// For a length less three.
INLINE u32 match_length_code(u32 len) {
    return len < 32   ? len
           : len < 40 ? 16 + len / 2
           : len < 48 ? 26 + len / 4
           : len < 64 ? 32 + len / 8
           : len < 96 ? 36 + len / 16
                      : 36 + highest_bit(len);
}

// A sequence's three numbers and their codes.
struct Fields {
    u32 values[3], codes[3];

    // What earlier blocks leave as recent offsets is not known, so only the previous match's is ever repeated.
    INLINE Fields(const Match* matches, u32 index) {
        const Match match = matches[index];
        const bool repeats = index > 0 && match.literal_len > 0 && matches[index - 1].distance == match.distance;
        codes[LITERAL_LENGTHS] = literal_length_code(values[LITERAL_LENGTHS] = match.literal_len);
        codes[OFFSETS] = highest_bit(values[OFFSETS] = repeats ? 1 : match.distance + 3);
        codes[MATCH_LENGTHS] = match_length_code(values[MATCH_LENGTHS] = match.match_len - 3);
    }

    // The extra bits are a value's lowest, since each code starts at a multiple of its range.
    INLINE void append_extra(u32 table, u64& bits, u32& count) const {
        const u32 extra = table == OFFSETS ? codes[table] : extra_bits(table, codes[table]);
        bits |= u64(values[table] & ones(extra)) << count;
        count += extra;
    }
};

struct SequenceCoder {
    // With fewer sequences, a description costs more than it saves.
    static constexpr u32 FEWEST_TO_DESCRIBE = 48;

    struct Setup {
        u32 histograms[3][64];
        u8 descriptions[3][96];
    };

    FseEncoder<9> tables[3];
    union {
        Setup setup;
        // For 32 sequences: the rule of each code, whose first word then gives way to the bits of its state.
        uint2 steps[3][LANES + 1];
    };

    // Chooses and builds one table, and returns its mode.
    INLINE u32 prepare(u32 table, u32 count, u32 some_code, SerialWriter& description) {
        FseEncoder<9>& fse = tables[table];
        const u32 mode = count > 2 && setup.histograms[table][some_code] == count ? 1
                         : count < FEWEST_TO_DESCRIBE                             ? 0
                                                                                  : 2;
        if (mode == 0) {
            fse.distribution.predefine(table);
        } else if (mode == 1) {
            fse.distribution.give_all_to(some_code);
            description.bits(some_code, 8);
        } else {
            fse.normalise(setup.histograms[table], symbols_of(table), count,
                          min(max(highest_bit(count) - 2, 6u), most_log_of(table)));
            fse.describe(description);
        }
        fse.build();
        return mode;
    }

    INLINE void write(BlockWriter& writer, const Match* matches, u32 count) {
        writer.number(count < 128 ? count : (count >> 8 | 128) | (count & 255) << 8, count < 128 ? 1 : 2);
        if (count == 0) return;
        const u32 lane = lane_id();
        for (u32 i = lane; i < 3 * 64; i += LANES) setup.histograms[i / 64][i % 64] = 0;
        __syncwarp();
        for (u32 index = lane; index < count; index += LANES) {
            const Fields fields(matches, index);
#pragma unroll
            for (u32 table = 0; table < 3; table++) atomicAdd(&setup.histograms[table][fields.codes[table]], 1u);
        }
        __syncwarp();

        const Fields last(matches, count - 1);
        SerialWriter description = {setup.descriptions[lane % 3]};
        u32 mode = 0, state = 0;
        if (lane < 3) {
            const u32 code = lane == 0 ? last.codes[0] : lane == 1 ? last.codes[1] : last.codes[2];
            mode = prepare(lane, count, code, description) << (6 - 2 * lane);
            state = tables[lane].last_state(code);
        }
        __syncwarp();
        writer.number(warp_sum(mode), 1);
#pragma unroll 1
        for (u32 table = 0; table < 3; table++)
            writer.bytes(setup.descriptions[table], from_lane(description.len, table));

        // The stream is read backwards, so the first lane takes the last sequence.
        for (u32 done = 0; done < count; done += LANES) {
            const u32 batch = min(LANES, count - done), skip = done == 0;
            const Fields fields(matches, count - 1 - done - min(lane, batch - 1));
            __syncwarp();
#pragma unroll
            for (u32 table = 0; table < 3; table++) steps[table][lane] = tables[table].rule(fields.codes[table]);
            __syncwarp();
#pragma unroll 4
            for (u32 i = skip; lane < 3 && i < batch; i++) steps[lane][i].x = tables[lane].step(state, steps[lane][i]);
            __syncwarp();
            u64 bits = 0;
            u32 bit_count = 0;
            const auto append_state = [&](u32 table) {
                bits |= u64(steps[table][lane].x >> 4) << bit_count;
                bit_count += steps[table][lane].x & 15;
            };
            if (lane >= skip && lane < batch)
                append_state(OFFSETS), append_state(MATCH_LENGTHS), append_state(LITERAL_LENGTHS);
            if (lane < batch)
                fields.append_extra(LITERAL_LENGTHS, bits, bit_count),
                    fields.append_extra(MATCH_LENGTHS, bits, bit_count);
            write_with_offsets(writer, fields, lane < batch, bits, bit_count);
        }
        const u32 source = lane == 0 ? MATCH_LENGTHS : lane == 1 ? OFFSETS : LITERAL_LENGTHS;
        const u32 log = lane < 3 ? tables[source].distribution.log : 0;
        writer.bits(from_lane(state, source) & ones(log), log);
        writer.end_stream();
    }

    // With its offset a sequence can pass 64 bits. Then the lanes take turns.
    INLINE static void write_with_offsets(BlockWriter& writer, const Fields& fields, bool present, u64 bits,
                                          u32 count) {
        u64 offset = 0;
        u32 offset_count = 0;
        if (present) fields.append_extra(OFFSETS, offset, offset_count);
        if (!any_lane(count + offset_count > 64)) return writer.bits(bits | offset << count, count + offset_count);
#pragma unroll 1
        for (u32 turn = 0; turn < 2 * LANES; turn++) {
            const bool mine = turn / 2 == lane_id();
            writer.bits(!mine ? 0 : turn % 2 ? offset : bits, !mine ? 0 : turn % 2 ? offset_count : count);
        }
    }
};
