// Decodes the sequences of a block into a list. A stream is serial, so a warp runs eight blocks side by side.
#pragma once

#include "zstd_fse.cuh"

// Lanes for each block. Three build a table each, all load the stream, and the first decodes it.
constexpr u32 TEAM = 4;
constexpr u32 TEAMS = LANES / TEAM;
constexpr u32 WINDOW_WORDS = 64;
constexpr u32 LONGEST_SEQUENCE_BITS = 89;
constexpr u32 SEQUENCES_A_WINDOW = 80;

struct SequenceTables {
    u16 states[512 + 256 + 512];
    union {
        Distribution distributions[3];
        // A field of no bits may start at the very top, and `bits_at` reads two words for it.
        u32 window[WINDOW_WORDS + 2];
    };

    INLINE u16* of(u32 table) { return states + (table == LITERAL_LENGTHS ? 0 : table == OFFSETS ? 512 : 768); }
    INLINE u32 bits_at(u32 bit) const { return __funnelshift_r(window[bit / 32], window[bit / 32 + 1], bit); }
};

// For literal and match lengths: the first length of each code, above its number of extra bits.
struct LengthCodes {
    u32 literal[64], match[64];

    INLINE void fill() {
        for (u32 code = lane_id(); code < MOST_SYMBOLS; code += LANES) {
            if (code < symbols_of(LITERAL_LENGTHS)) {
                literal[code] = first_length(LITERAL_LENGTHS, code) << 8 | extra_bits(LITERAL_LENGTHS, code);
            }
            match[code] = first_length(MATCH_LENGTHS, code) << 8 | extra_bits(MATCH_LENGTHS, code);
        }
    }
};

// Reads the descriptions after a byte of modes, up to that of table `last`. Returns where that ends, or zero.
INLINE u32 read_descriptions(const u8* modes, u32 len, u32 last, Distribution& distribution) {
    enum Mode { PREDEFINED, SINGLE, DESCRIBED };
    u32 at = 1;
#pragma unroll 1
    for (u32 table = 0; table <= last; table++) {
        const u32 mode = *modes >> (6 - 2 * table) & 3;
        if (mode == PREDEFINED) {
            if (table == last) distribution.predefine(table);
        } else if (mode == SINGLE) {
            if (at >= len || modes[at] >= symbols_of(table)) return 0;
            distribution.give_all_to(modes[at++]);
        } else if (mode == DESCRIBED) {
            const u32 used = distribution.read(modes + at, len - at, symbols_of(table), most_log_of(table));
            if (used == 0) return 0;
            at += used;
        }
    }
    return at;
}

// The progress of the lane that decodes.
struct SequenceDecoder {
    u32 logs[3], states[3] = {};
    u32 recent[3] = {inherited(0), inherited(1), inherited(2)};
    u32 done = 0, literals = 0, matched = 0, long_field = ~0u;

    INLINE u32 start(const SequenceTables& tables, u32 bit) {
#pragma unroll
        for (u32 table = 0; table < 3; table++) states[table] = tables.bits_at(bit -= logs[table]) & ones(logs[table]);
        return bit;
    }

    INLINE u32 take_offset(u32 field, bool no_literals) {
        const u32 which = field > 3 ? 4 : field - 1 + no_literals;
        // A distance that would read as an inherited offset is made invalid. libzstd stops at half of that.
        u32 offset = field - 3 < FARTHEST ? field - 3 : 0;
        offset = which == 3 ? max(recent[0], 1u) - 1 : offset;
        offset = which == 2 ? recent[2] : offset;
        offset = which == 1 ? recent[1] : offset;
        offset = which == 0 ? recent[0] : offset;
        recent[2] = which >= 2 ? recent[1] : recent[2];
        recent[1] = which >= 1 ? recent[0] : recent[1];
        return recent[0] = offset;
    }

    // Decodes downwards from `bit` of the window while that is safe, and returns where it stopped.
    INLINE u32 run(SequenceTables& tables, const LengthCodes& codes, u32 bit, u32 count, uint2* list) {
        const u32 stop = min(count, done + SEQUENCES_A_WINDOW);
        u32 before_states = bit;
        for (; done < stop && bit >= LONGEST_SEQUENCE_BITS; done++) {
            u32 entries[3], counts[3];
#pragma unroll
            for (u32 table = 0; table < 3; table++) {
                entries[table] = tables.of(table)[states[table]];
                counts[table] = state_bits(entries[table], logs[table]);
            }
            const u32 literal = codes.literal[entries[LITERAL_LENGTHS] & 63],
                      match = codes.match[entries[MATCH_LENGTHS] & 63];
            const u32 offset_bits = entries[OFFSETS] & 63, literal_bits = literal & 255, match_bits = match & 255;
            const u32 offset_word = tables.bits_at(bit - offset_bits);
            before_states = bit - offset_bits - match_bits - literal_bits;
            const u32 length_word = tables.bits_at(before_states);
            bit = before_states - counts[0] - counts[1] - counts[2];
            const u32 word = tables.bits_at(bit);
            const auto advance = [&](u32 table, u32 skip) {
                states[table] = next_state(entries[table], logs[table], counts[table], word >> skip);
            };
            advance(OFFSETS, 0);
            advance(MATCH_LENGTHS, counts[OFFSETS]);
            advance(LITERAL_LENGTHS, counts[OFFSETS] + counts[MATCH_LENGTHS]);

            const u32 literal_len = (literal >> 8) + (length_word & ones(literal_bits));
            const u32 match_len = (match >> 8) + (length_word >> literal_bits & ones(match_bits));
            const u32 offset = take_offset(1u << offset_bits | (offset_word & ones(offset_bits)), literal_len == 0);
            if ((literal_len | match_len) >> 16) long_field = 2 * done + (match_len >> 16 != 0);
            list[done] = {offset, __byte_perm(literal_len, match_len, 0x5410)};
            literals += literal_len;
            matched += match_len + 3;
        }
        // The last sequence is not followed by new states.
        return done == count ? before_states : bit;
    }
};

// Loads the stream's bytes below bit `left`, and returns the stream's bit at which the window starts.
INLINE int load_window(u32* window, const u8* stream, u32 len, int left) {
    const int end = (left + 7) / 8, start = end + int(-u64(stream + end) % 4) - 4 * int(WINDOW_WORDS);
    const u32 member = lane_id() % TEAM;
    if (start >= 0 && start + 4 * WINDOW_WORDS <= len) {
        u32 words[WINDOW_WORDS / TEAM];
#pragma unroll
        for (u32 i = 0; i < WINDOW_WORDS / TEAM; i++)
            words[i] = reinterpret_cast<const u32*>(stream + start)[TEAM * i + member];
#pragma unroll
        for (u32 i = 0; i < WINDOW_WORDS / TEAM; i++) window[TEAM * i + member] = words[i];
    } else {
#pragma unroll 4
        for (u32 i = member; i < WINDOW_WORDS; i += TEAM) window[i] = load_within(stream, start + 4 * int(i), len);
    }
    return 8 * start;
}

// Lists a block's sequences, and sets its decoded length and its last offsets. `block` may be null.
INLINE void decode_sequences(Block* block, SequenceTables& tables, const LengthCodes& codes, uint2* lists,
                             Outcome* outcomes) {
    const u32 member = lane_id() % TEAM, leader = lane_id() - member;
    u32 end = 1, log = 0;
    if (block) {
        // The fourth lane finds the end of the block's own descriptions, where the stream starts.
        Distribution spare;
        Distribution& distribution = member < 3 ? tables.distributions[member] : spare;
        const u8* modes = member < 3 ? block->tables[member] : block->source + block->sequences_at;
        const u32 len = member < 3 ? block->table_lens[member] : block->stored - block->sequences_at;
        distribution.give_all_to(0);
        end = read_descriptions(modes, len, min(member, 2u), distribution);
        if (member < 3 && end != 0) {
            log = distribution.log;
            distribution.make_table(tables.of(member));
        }
    }
    u32 status = lanes_where(end == 0) >> leader & ones(TEAM) ? BAD_FSE_TABLE : GOOD;
    SequenceDecoder decoder = {{from_lane(log, leader), from_lane(log, leader + 1), from_lane(log, leader + 2)}};
    end = from_lane(end, leader + 3);

    const u8* stream = nullptr;
    u32 len = 0, count = 0, most = 0;
    int left = 0;
    if (block && status == GOOD) {
        stream = block->source + block->sequences_at + end;
        len = block->stored - block->sequences_at - end;
        const u32 marker = len > 0 ? stream[len - 1] : 0;
        if (marker == 0) status = BAD_SEQUENCE_STREAM;
        left = 8 * (len - 1) + highest_bit(marker | 1);
        count = block->sequences;
        most = block->frame.most - block->literals;
        lists += block->first_sequence;
    }
    for (bool busy = block && status == GOOD; any_lane(busy);) {
        __syncwarp();
        const int start = busy ? load_window(tables.window, global(stream), len, left) : 0;
        __syncwarp();
        if (busy && member == 0) {
            const u32 bit = decoder.done == 0 ? decoder.start(tables, left - start) : left - start;
            left = start + int(decoder.run(tables, codes, bit, count, lists));
            if (decoder.matched > most) status = LONG_BLOCK;
            if (left < 0 || (decoder.done == count && left > 0) || decoder.literals > block->literals)
                status = BAD_SEQUENCE_STREAM;
            if (status != GOOD || decoder.done == count) left = -1;
        }
        left = from_lane(left, leader);
        busy = busy && left >= 0;
    }
    if (!block || member != 0) return;
    report(outcomes, *block, status);
    block->len = status == GOOD ? block->literals + decoder.matched : 0;
    block->long_field = decoder.long_field;
#pragma unroll
    for (u32 i = 0; i < 3; i++) block->offsets[i] = decoder.recent[i];
}
