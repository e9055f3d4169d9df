// FSE tables, and the codes of literal and match lengths.
#pragma once

#include "zstd_records.cuh"

constexpr u32 MOST_SYMBOLS = 53;

INLINE u32 symbols_of(u32 table) { return table == LITERAL_LENGTHS ? 36 : table == OFFSETS ? 32 : MOST_SYMBOLS; }
INLINE u32 most_log_of(u32 table) { return table == OFFSETS ? 8 : 9; }

// How many bits of the stream tell apart the lengths that share a code.
INLINE u32 extra_bits(u32 table, u32 code) {
    if (table == LITERAL_LENGTHS) return code < 16 ? 0 : code < 25 ? 0x433221111ull >> 4 * (code - 16) & 15 : code - 19;
    return code < 32 ? 0 : code < 43 ? 0x54433221111ull >> 4 * (code - 32) & 15 : code - 36;
}

// The shortest length with a code. Match lengths are counted from three, their least.
INLINE u32 first_length(u32 table, u32 code) {
    u32 length = 0;
    for (u32 lower = 0; lower < code; lower++) length += 1 << extra_bits(table, lower);
    return length;
}

// How the states of a table are shared among symbols. A count of -1 is one state, at the table's end.
struct Distribution {
    short counts[MOST_SYMBOLS];
    u8 symbols, log;

    INLINE void predefine(u32 table) {
        // Each digit is a count, and a zero stands for -1.
        const char* digits = table == LITERAL_LENGTHS ? "432222222222211122222222232111110000"
                             : table == OFFSETS       ? "11111122211111111111111100000"
                                                      : "14322222211111111111111111111111111111111111110000000";
        for (symbols = 0; digits[symbols]; symbols++)
            counts[symbols] = digits[symbols] == '0' ? -1 : digits[symbols] - '0';
        log = table == OFFSETS ? 5 : 6;
    }

    INLINE void give_all_to(u32 symbol) {
        for (u32 i = 0; i <= symbol; i++) counts[i] = i == symbol;
        symbols = symbol + 1;
        log = 0;
    }

    // Reads a description, and returns its length in bytes, or zero if it is invalid.
    INLINE u32 read(const u8* bytes, u32 len, u32 most_symbols, u32 most_log) {
        const auto bits_at = [&](u32 bit) { return load_within(bytes, bit / 8, len) >> bit % 8; };
        log = 5 + (bits_at(0) & 15);
        if (log > most_log) return 0;
        u32 bit = 4, symbol = 0;
        for (u32 left = 1 << log; left > 0;) {
            if (symbol >= most_symbols) return 0;
            // The count plus one is at most `left + 1`. The smallest values take a bit less than the others.
            const u32 width = highest_bit(left + 1), short_values = (2 << width) - left - 2, word = bits_at(bit);
            u32 value = word & ones(width);
            bit += width;
            if (value >= short_values) {
                bit++;
                if (word >> width & 1) value += (1 << width) - short_values;
            }
            counts[symbol++] = short(value) - 1;
            left -= value == 0 ? 1 : value - 1;
            for (bool repeats = value == 1; repeats; bit += 2) {
                const u32 zeros = bits_at(bit) & 3;
                if (symbol + zeros > most_symbols) return 0;
                for (u32 i = 0; i < zeros; i++) counts[symbol++] = 0;
                repeats = zeros == 3;
            }
        }
        symbols = symbol;
        return (bit + 7) / 8 <= len ? (bit + 7) / 8 : 0;
    }

    // Writes each state's symbol.
    template <class T>
    INLINE void spread(T* states) const {
        const u32 size = 1 << log, step = size / 2 + size / 8 + 3;
        u32 common = size, state = 0;
        for (u32 symbol = 0; symbol < symbols; symbol++) {
            if (counts[symbol] < 0) states[--common] = symbol;
        }
        // One flat loop, so that lanes with different tables stay together.
        int left = 0;
        for (u32 placed = 0, next = 0; placed < common;) {
            if (left <= 0) left = counts[next++];
            if (left > 0) {
                if (state < common) {
                    states[state] = next - 1;
                    placed++;
                    left--;
                }
                state = (state + step) & (size - 1);
            }
        }
    }

    // Makes a decoding table, and uses up the counts. An entry holds a symbol in six bits, under a rank: the next
    // state is the rank, extended with stream bits until it reaches the table's size, less that size.
    INLINE void make_table(u16* states) {
        spread(states);
        for (u32 state = 0; state < 1u << log; state++) {
            const u32 symbol = states[state], rank = max(int(counts[symbol]), 1);
            counts[symbol] = rank + 1;
            states[state] = rank << 6 | symbol;
        }
    }
};

INLINE u32 state_bits(u32 entry, u32 log) { return log + 6 - highest_bit(entry); }

// `bits` has the stream's `count` bits at its low end.
INLINE u32 next_state(u32 entry, u32 log, u32 count, u32 bits) {
    return (entry >> 6 << count) + (bits & ones(count)) - (1 << log);
}
