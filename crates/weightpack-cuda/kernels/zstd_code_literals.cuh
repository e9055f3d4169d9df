// Writes the literals section of a block, with one warp.
#pragma once

#include "zstd_writer.cuh"

struct LiteralCoder {
    static constexpr u32 LONGEST = 11, ROWS = 256 / LANES;

    // Leaves in rising order of count, and then the nodes in the order in which they are made.
    struct Tree {
        u32 counts[512];
        u16 parents[512];
        u8 symbols[256];
    };

    struct Code {
        u32 codes[256];  // a code, above its length in four bits
        u32 weight_counts[LONGEST + 1];
        FseEncoder<6> fse;
        u8 description[256];
    };

    u32 histogram[256];
    u8 lengths[256];
    union {
        Tree tree;
        Code table;
    };

    INLINE void count(const u8* bytes, u32 len) {
        for (u32 i = lane_id(); i < 256; i += LANES) histogram[i] = 0;
        __syncwarp();
        const u32 head = min(len, u32(-u64(bytes) % 16)), units = (len - head) / 16,
                  tail = head + 16 * units + lane_id();
        if (lane_id() < head) atomicAdd(&histogram[bytes[lane_id()]], 1u);
        if (tail < len) atomicAdd(&histogram[bytes[tail]], 1u);
#pragma unroll 2
        for (u32 unit = lane_id(); unit < units; unit += LANES) {
            const uint4 loaded = __ldg(reinterpret_cast<const uint4*>(bytes + head) + unit);
            const u32 words[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
            for (u32 i = 0; i < 16; i++) atomicAdd(&histogram[words[i / 4] >> i % 4 * 8 & 255], 1u);
        }
        __syncwarp();
    }

    // Sorts the symbols that occur, and returns their number.
    INLINE u32 sort() {
        u32 keys[ROWS], ranks[ROWS] = {}, present = 0;
#pragma unroll
        for (u32 row = 0; row < ROWS; row++)
            keys[row] = histogram[row * LANES + lane_id()] << 8 | (row * LANES + lane_id());
        for (u32 other = 0; other < 256; other++) {
            if (histogram[other] == 0) continue;
            present++;
#pragma unroll
            for (u32 row = 0; row < ROWS; row++) ranks[row] += (histogram[other] << 8 | other) < keys[row];
        }
#pragma unroll
        for (u32 row = 0; row < ROWS; row++) {
            lengths[keys[row] & 255] = 0;
            if (keys[row] >> 8 != 0) tree.symbols[ranks[row]] = keys[row];
        }
        __syncwarp();
        return present;
    }

    // Huffman's method, with every count raised to `least`. Returns the longest length.
    INLINE u32 grow_tree(u32 leaves, u32 least) {
        for (u32 leaf = lane_id(); leaf < leaves; leaf += LANES)
            tree.counts[leaf] = max(histogram[tree.symbols[leaf]], least);
        __syncwarp();
        const u32 root = 2 * leaves - 2;
        for (u32 made = leaves, leaf = 0, node = leaves; lane_id() == 0 && made <= root; made++) {
            u32 sum = 0;
#pragma unroll
            for (u32 i = 0; i < 2; i++) {
                const u32 leaf_count = leaf < leaves ? tree.counts[leaf] : ~0u,
                          node_count = node < made ? tree.counts[node] : ~0u;
                tree.parents[leaf_count <= node_count ? leaf++ : node++] = made;
                sum += min(leaf_count, node_count);
            }
            tree.counts[made] = sum;
        }
        __syncwarp();
        u32 longest = 0;
        for (u32 leaf = lane_id(); leaf < leaves; leaf += LANES) {
            u32 depth = 0;
            for (u32 node = leaf; node != root; node = tree.parents[node]) depth++;
            lengths[tree.symbols[leaf]] = depth;
            longest = max(longest, depth);
        }
        __syncwarp();
        return warp_max(longest);
    }

    // The bits that the counted bytes take, and the longest code. A lone symbol has a length of zero.
    struct Plan {
        u32 bits, longest;
    };

    INLINE Plan plan(const u8* bytes, u32 len) {
        count(bytes, len);
        const u32 leaves = sort();
        if (leaves < 2) return {0, 0};
        // Making the rarest symbols seem less rare flattens the tree until it is shallow enough.
        u32 longest = grow_tree(leaves, 0), bits = 0;
        for (u32 least = (len >> LONGEST) + 1; longest > LONGEST; least += least / 4 + 1)
            longest = grow_tree(leaves, least);
        for (u32 symbol = lane_id(); symbol < 256; symbol += LANES) bits += histogram[symbol] * lengths[symbol];
        return {warp_sum(bits), longest};
    }

    // Assigns the codes, and returns the last symbol that has one.
    INLINE u32 assign(u32 longest) {
        u32 last = 0, coded = 0;
        for (u32 length = longest, code = 0; length > 0; length--, code /= 2) {
            const u32 first_code = code;
            for (u32 symbol = lane_id(); symbol < 256; symbol += LANES) {
                const u32 found = lanes_where(lengths[symbol] == length);
                if (lengths[symbol] == length) {
                    table.codes[symbol] = (code + __popc(found & lanes_below())) << 4 | length;
                    last = max(last, symbol);
                }
                code += __popc(found);
            }
            if (lane_id() == 0) table.weight_counts[longest + 1 - length] = code - first_code;
            coded += code - first_code;
        }
        last = warp_max(last);
        if (lane_id() == 0) table.weight_counts[0] = last + 1 - coded;
        __syncwarp();
        return last;
    }

    // Describes the weights of the symbols before `last`, with one thread. Returns the length, or zero if it cannot.
    INLINE u32 describe(u32 last, u32 longest) {
        const auto weight = [&](u32 symbol) { return lengths[symbol] == 0 ? 0 : longest + 1 - lengths[symbol]; };
        const u32 direct_len = last <= 128 ? (last + 1) / 2 : 128;
        table.weight_counts[weight(last)]--;
        if (table.weight_counts[weight(0)] < last) {
            auto& fse = table.fse;
            SerialWriter writer = {table.description + 1};
            fse.normalise(table.weight_counts, longest + 1, last, 6);
            fse.describe(writer);
            fse.build();
            u32 state = fse.last_state(weight(last - 1)), other = fse.last_state(weight(last - 2));
            for (u32 symbol = last - 2; symbol-- > 0;) {
                u32 moved = state;
                const u32 bits = fse.step(moved, fse.rule(weight(symbol)));
                writer.bits(bits >> 4, bits & 15);
                state = other;
                other = moved;
            }
            writer.bits(state, 6);
            writer.bits(other, 6);
            writer.bits(1, 1);
            writer.pad();
            table.description[0] = writer.len;
            if (writer.len < direct_len) return 1 + writer.len;
        }
        if (last > 128) return 0;
        table.description[0] = 127 + last;
        for (u32 i = 0; i < direct_len; i++)
            table.description[1 + i] = weight(2 * i) << 4 | (2 * i + 1 < last ? weight(2 * i + 1) : 0);
        return 1 + direct_len;
    }

    // A stream is read backwards, so its last symbol is written first.
    INLINE void write_stream(BlockWriter& writer, const u8* bytes, int len) const {
        constexpr int EACH = 5;
        const auto fetch = [&](int end, u32(&symbols)[EACH]) {
#pragma unroll
            for (int i = 0; i < EACH; i++) symbols[i] = end - i > 0 ? __ldg(bytes + end - i - 1) : 256;
        };
        u32 symbols[EACH];
        fetch(len - EACH * int(lane_id()), symbols);
        for (; len > 0; len -= EACH * LANES) {
            u64 bits = 0;
            u32 count = 0;
#pragma unroll
            for (int i = 0; i < EACH; i++) {
                const u32 code = symbols[i] < 256 ? table.codes[symbols[i]] : 0;
                bits |= u64(code >> 4) << count;
                count += code & 15;
            }
            fetch(len - EACH * int(LANES + lane_id()), symbols);
            writer.bits(bits, count);
        }
        writer.end_stream();
    }

    // `plan` must be the latest one, and made for these bytes.
    INLINE void write(BlockWriter& writer, const u8* bytes, u32 len, Plan plan) {
        const u32 streams = len < 1024 ? 1 : 4, layout = len < 1024 ? 0 : len < 16384 ? 2 : 3;
        u32 described = 0;
        if (plan.longest > 0 && plan.bits / 8 + 16 < len) {
            const u32 last = assign(plan.longest);
            described = from_lane(lane_id() == 0 ? describe(last, plan.longest) : 0, 0);
            __syncwarp();
        }
        if (described == 0 || described + plan.bits / 8 + 12 >= len) {
            const u32 kind = plan.longest == 0 && len > 0 ? RUN : RAW;
            writer.number(len < 32 ? len << 3 | kind : len << 4 | (len < 4096 ? 4 : 12) | kind, len < 32     ? 1
                                                                                                : len < 4096 ? 2
                                                                                                             : 3);
            return writer.bytes(bytes, kind == RUN ? 1 : len);
        }
        const u32 header_at = writer.at, header_len = layout == 0 ? 3 : 2 + layout,
                  part = (len + streams - 1) / streams;
        writer.at += header_len;
        writer.bytes(table.description, described);
        const u32 sizes_at = writer.at;
        writer.at += 2 * (streams - 1);
#pragma unroll 1
        for (u32 stream = 0; stream < streams; stream++) {
            const u32 start = writer.at;
            write_stream(writer, bytes + stream * part, min(part, len - stream * part));
            if (stream < streams - 1) writer.set(sizes_at + 2 * stream, writer.at - start, 2);
        }
        const u64 stored = writer.at - header_at - header_len;
        writer.set(header_at, HUFFMAN | layout << 2 | len << 4 | stored << (4 * header_len + 2), header_len);
    }
};
