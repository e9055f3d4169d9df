// Builds a Huffman decoding table from its description, with a block of four warps.
#pragma once

#include "zstd_fse.cuh"

constexpr u32 STREAMS = 4;
// Blocks describe codes of up to 11 bits, but dictionaries with 12 are in use.
constexpr u32 LONGEST_CODE = 12;

INLINE u32 description_len(u32 first_byte) { return 1 + (first_byte < 128 ? first_byte : (first_byte - 126) / 2); }

struct HuffmanTable {
    // A symbol over its length, for each value of the next `bits` bits.
    u16 entries[1 << LONGEST_CODE];
    u32 bits, shortest;
};

struct HuffmanBuilder {
    u8 description[132], weights[256], sorted[256];
    u16 states[64];
    Distribution distribution;
    // For each weight: how many symbols have it, and where they start in `sorted` and in the table.
    u32 counts[16], first_symbol[16], first_entry[16];
    u32 stored;

    // Decodes FSE-coded weights with one thread. Returns their number, or zero.
    INLINE u32 decode_weights() {
        const u32 len = description[0], used = distribution.read(description + 1, len, 16, 6);
        if (used == 0 || used == len || description[len] == 0) return 0;
        distribution.make_table(states);
        const u8* stream = description + 1 + used;
        const u32 log = distribution.log;
        int bit = 8 * (len - used - 1) + highest_bit(description[len]) - 2 * log;
        if (bit < 0) return 0;
        const auto bits_at = [&](u32 at) { return u32(stream[at / 8] | stream[at / 8 + 1] << 8) >> at % 8; };
        // Two states take turns. When one runs out of bits, the other gives the last weight.
        u32 entry = states[bits_at(bit + log) & ones(log)], other = states[bits_at(bit) & ones(log)];
#pragma unroll 2
        for (u32 count = 0; count < 254; count++) {
            weights[count] = entry & 63;
            const u32 taken = state_bits(entry, log);
            bit -= taken;
            if (bit < 0) {
                weights[count + 1] = other & 63;
                return count + 2;
            }
            const u32 next = states[next_state(entry, log, taken, bits_at(bit))];
            entry = other;
            other = next;
        }
        return 0;
    }

    // Adds the last weight, which completes the code, and lays the weights out. Returns the longest length, or zero.
    INLINE u32 complete(u32 longest) {
        u32 used = 0;
        for (u32 weight = 1; weight < 16; weight++) used += counts[weight] << (weight - 1);
        if (used == 0) return 0;
        const u32 bits = highest_bit(used) + 1, missing = (1 << bits) - used;
        if (bits > longest || (missing & (missing - 1)) != 0) return 0;
        weights[stored] = highest_bit(missing) + 1;
        counts[weights[stored]]++;
        first_symbol[1] = first_entry[1] = 0;
        for (u32 weight = 1; weight <= bits; weight++) {
            first_symbol[weight + 1] = first_symbol[weight] + counts[weight];
            first_entry[weight + 1] = first_entry[weight] + (counts[weight] << (weight - 1));
        }
        return counts[1] > 0 ? bits : 0;
    }

    // Returns whether the description is valid. All threads get the same answer.
    INLINE bool build(const u8* bytes, u32 len, u32 longest, HuffmanTable& table) {
        constexpr u32 THREADS = STREAMS * LANES;
        const u32 thread = threadIdx.x;
        for (u32 i = thread; i < sizeof description; i += THREADS) description[i] = i < len ? bytes[i] : 0;
        if (thread < 16) counts[thread] = 0;
        __syncthreads();
        const u32 first = description[0];
        if (description_len(first) > len) return false;
        if (first >= 128) weights[thread] = description[1 + thread / 2] >> (thread % 2 ? 0 : 4) & 15;
        if (thread == 0) stored = first < 128 ? decode_weights() : first - 127;
        __syncthreads();
        for (u32 symbol = thread; symbol < 256; symbol += THREADS) {
            if (symbol >= stored) weights[symbol] = 0;
            if (weights[symbol] != 0) atomicAdd(&counts[weights[symbol]], 1u);
        }
        __syncthreads();
        if (thread == 0) table.bits = complete(longest);
        __syncthreads();
        const u32 bits = table.bits;
        if (bits == 0) return false;

        for (u32 weight = 1 + warp_id(); weight <= bits; weight += STREAMS) {
            for (u32 symbol = lane_id(), at = first_symbol[weight]; at < first_symbol[weight + 1]; symbol += LANES) {
                const u32 found = lanes_where(weights[symbol] == weight);
                if (weights[symbol] == weight) sorted[at + __popc(found & lanes_below())] = symbol;
                at += __popc(found);
            }
        }
        __syncthreads();
        for (u32 entry = thread, weight = 1; entry < 1u << bits; entry += THREADS) {
            while (entry >= first_entry[weight + 1]) weight++;
            const u32 symbol = sorted[first_symbol[weight] + ((entry - first_entry[weight]) >> (weight - 1))];
            table.entries[entry] = symbol << 8 | (bits + 1 - weight);
            if (entry == ones(bits)) table.shortest = bits + 1 - weight;
        }
        __syncthreads();
        return true;
    }
};
