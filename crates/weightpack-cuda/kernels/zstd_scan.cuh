// The headers of Zstandard frames, blocks and sections.
#pragma once

#include "zstd_walk.cuh"

struct ZstdHeaders {
    const Dictionary* dictionary;
    // The latest description of each table. A length of zero means that there is none.
    const u8* tables[TABLES];
    u32 lens[TABLES];

    INLINE ZstdHeaders(const Dictionary* dictionary, const Descriptions& carried) : dictionary(dictionary) {
#pragma unroll
        for (u32 table = 0; table < TABLES; table++) {
            tables[table] = carried.bytes[table];
            lens[table] = carried.lens[table];
        }
    }

    INLINE bool open_frame(Cursor& cursor) const {
        if (!cursor.has(4)) return false;
        const u8* header = cursor.here();
        if (Cursor::is_skippable(load(header))) return cursor.skip_frame();
        if (load(header) != 0xfd2fb528) return cursor.fail(UNKNOWN_MAGIC);
        if (!cursor.has(5)) return false;
        const u32 flags = header[4], single_segment = flags >> 5 & 1;
        if (flags & 8) return cursor.fail(BAD_FRAME_HEADER);
        const u32 id_at = 6 - single_segment, id_len = 1 << (flags & 3) >> 1;
        const u32 size_len = flags >> 6 ? 1 << (flags >> 6) : single_segment;
        if (!cursor.has(id_at + id_len + size_len)) return false;

        cursor.needed_dictionary = load(header + id_at, id_len);
        if (cursor.needed_dictionary != 0 && cursor.needed_dictionary != dictionary->id)
            return cursor.fail(NEEDS_DICTIONARY);
        const u64 size = load<u64>(header + id_at + id_len, size_len) + (size_len == 2 ? 256 : 0);
        if (size == UNDECLARED) return cursor.fail(WRONG_SIZE);
        const u64 window = single_segment ? size : u64(8 + (header[5] & 7)) << (7 + (header[5] >> 3));
        const u32 descriptor = single_segment ? WHOLE_FRAME : header[5];
        cursor.frame = {size_len ? size : UNDECLARED, u32(min(window, u64(128 << 10))),
                        OPEN | FIRST | (flags & 4 ? CONTENT_CHECKSUM : 0u) | descriptor << WINDOW_SHIFT};
        cursor.at += id_at + id_len + size_len;
        return true;
    }

    INLINE bool next_block(Cursor& cursor, Block& block, bool is_mine) const {
        while (!(cursor.frame.flags & OPEN)) {
            if (cursor.finished() || !open_frame(cursor)) return false;
        }
        if (!cursor.has(3)) return false;
        const u32 header = load(cursor.here(), 3), last = header & 1, type = header >> 1 & 3, size = header >> 3;
        if (type == 3 || size > cursor.frame.most) return cursor.fail(BAD_BLOCK_HEADER);
        const u32 stored = type == RUN ? 1 : size, trailer = last && cursor.frame.flags & CONTENT_CHECKSUM ? 4 : 0;
        if (!cursor.has(3 + stored + trailer)) return false;
        if (is_mine) {
            block.frame = cursor.frame;
            block.frame.flags |= last ? LAST : 0u;
            block.source = cursor.here() + 3;
            block.kind = type;
            block.stored = stored;
            block.literals = size;
            block.checksum = load(block.source + stored, trailer);
        }
        cursor.frame.flags &= last ? 0 : ~FIRST;
        cursor.at += 3 + stored + trailer;
        return true;
    }

    // Reads the headers of a compressed block's two sections, and returns whether they fit.
    INLINE static bool read_sections(Block& block) {
        const u64 word = load<u64>(block.source, min(block.stored, 5u));
        const u32 layout = word >> 2 & 3;
        block.kind = word & 3;
        if (block.kind == RAW || block.kind == RUN) {
            block.literals_at = layout == 1 ? 2 : layout == 3 ? 3 : 1;
            block.literals = (u32(word) & ones(8 * block.literals_at)) >> (layout & 1 ? 4 : 3);
            block.literals_len = block.kind == RAW ? block.literals : 1;
        } else {
            const u32 bits = layout < 2 ? 10 : 6 + 4 * layout;
            block.literals_at = layout < 2 ? 3 : 2 + layout;
            block.literals = word >> 4 & ones(bits);
            block.literals_len = word >> (4 + bits) & ones(bits);
        }
        const u32 at = block.literals_at + block.literals_len;
        if (at >= block.stored || block.literals > block.frame.most) return false;

        const u32 bytes = load_within(block.source, at, block.stored), first = bytes & 255;
        const u32 count = first < 128   ? first
                          : first < 255 ? (first - 128) << 8 | (bytes >> 8 & 255)
                                        : (bytes >> 8 & 0xffff) + 0x7f00;
        block.sequences_at = at + (first < 128 ? 1 : first < 255 ? 2 : 3);
        if (count == 0) return block.sequences_at == block.stored;
        if (block.sequences_at >= block.stored || count > block.frame.most / 3) return false;
        block.sequences = count;
        return (block.source[block.sequences_at] & 3) == 0;
    }

    // Finds the latest description of a table for each lane's block. `own` is the block's, if it has one.
    INLINE void inherit(Block& block, u32 table, const u8* own, u32 own_len) {
        const bool sets = own || block.frame.flags & FIRST;
        const u64 address = u64(own ? own : dictionary->descriptions.bytes[table]);
        const u32 len = own ? min(own_len, DESCRIPTION) : dictionary->descriptions.lens[table];
        const u32 setters = lanes_where(sets) & lanes_up_to(), latest = highest_bit(setters | 1);
        const u64 set_address = from_lane(address, latest);
        const u32 set_len = from_lane(len, latest);
        block.tables[table] = setters ? reinterpret_cast<const u8*>(set_address) : tables[table];
        block.table_lens[table] = setters ? set_len : lens[table];
        tables[table] = reinterpret_cast<const u8*>(from_lane(u64(block.tables[table]), LANES - 1));
        lens[table] = from_lane(u32(block.table_lens[table]), LANES - 1);
    }

    INLINE u32 inspect(Block& block, bool found) {
        constexpr u32 COMPRESSED = 2, REPEAT = 3;
        u32 status = found && block.kind == COMPRESSED && !read_sections(block) ? BAD_SECTION : GOOD;
        block.len = block.literals;
        const bool has_weights = status == GOOD && block.kind == HUFFMAN;
        inherit(block, WEIGHTS, has_weights ? block.source + block.literals_at : nullptr, block.literals_len);
        if (block.kind == TREELESS && block.table_lens[WEIGHTS] == 0) status = MISSING_TABLE;
        const u8* modes = block.source + block.sequences_at;
#pragma unroll
        for (u32 table = 0; table < WEIGHTS; table++) {
            const bool describes = block.sequences > 0 && (*modes >> (6 - 2 * table) & 3) != REPEAT;
            inherit(block, table, describes ? modes : nullptr, block.stored - block.sequences_at);
            if (block.sequences > 0 && block.table_lens[table] == 0) status = MISSING_TABLE;
        }
        return status;
    }

    // The input may be gone by the next round, so the descriptions are copied.
    INLINE void save(Descriptions& saved) const {
#pragma unroll
        for (u32 table = 0; table < TABLES; table++) {
            if (lane_id() == 0) saved.lens[table] = lens[table];
            for (u32 i = lane_id(); i < lens[table]; i += LANES) saved.bytes[table][i] = tables[table][i];
        }
    }
};
