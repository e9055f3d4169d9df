// The headers of LZ4 frames, in the current and the legacy format.
#pragma once

#include "zstd_checksum.cuh"
#include "zstd_walk.cuh"

struct Lz4Headers {
    static constexpr u32 MAGIC = 0x184d2204, LEGACY_MAGIC = 0x184c2102, LEGACY_BLOCK = 8 << 20;
    // What a legacy block that does not compress grows to.
    static constexpr u32 LEGACY_STORED = LEGACY_BLOCK + LEGACY_BLOCK / 255 + 16;

    INLINE static bool open_frame(Cursor& cursor) {
        const u8* header = cursor.here();
        const u32 magic = load(header);
        if (Cursor::is_skippable(magic)) return cursor.skip_frame();
        if (magic == LEGACY_MAGIC) {
            cursor.frame = {UNDECLARED, LEGACY_BLOCK, OPEN | FIRST | INDEPENDENT | LEGACY};
            cursor.at += 4;
            return true;
        }
        if (magic != MAGIC) return cursor.fail(UNKNOWN_MAGIC);
        if (!cursor.has(6)) return false;
        const u32 flags = header[4], block_size = header[5], size_len = flags & 8, id_len = 4 * (flags & 1);
        if ((flags & 0xc2) != 0x40 || (block_size & 0xcf) != 0x40) return cursor.fail(BAD_FRAME_HEADER);
        const u32 len = 2 + size_len + id_len;
        if (!cursor.has(5 + len)) return false;
        if ((Xxh32::finish(Xxh32::P5 + len, header + 4, len) >> 8 & 255) != header[4 + len])
            return cursor.fail(BAD_FRAME_HEADER);
        cursor.needed_dictionary = load(header + 6 + size_len, id_len);
        if (id_len > 0) return cursor.fail(NEEDS_DICTIONARY);
        const u64 size = load<u64>(header + 6, size_len);
        if (size == UNDECLARED) return cursor.fail(WRONG_SIZE);
        cursor.frame = {size_len ? size : UNDECLARED, 256u << 2 * (block_size >> 4),
                        OPEN | FIRST | (flags & 32 ? INDEPENDENT : 0u) | (flags & 16 ? BLOCK_CHECKSUM : 0u) |
                            (flags & 4 ? CONTENT_CHECKSUM : 0u)};
        cursor.at += 5 + len;
        return true;
    }

    // A frame's end mark counts as an empty last block.
    INLINE bool next_block(Cursor& cursor, Block& block, bool is_mine) const {
        u32 word;
        for (;;) {
            if (cursor.finished() || !cursor.has(4)) return false;
            word = load(cursor.here());
            // A legacy frame ends at whatever cannot be the size of a block.
            if (cursor.frame.flags & LEGACY && word > LEGACY_STORED) cursor.frame.flags = 0;
            if (cursor.frame.flags & OPEN) break;
            if (!open_frame(cursor)) return false;
        }
        const u32 flags = cursor.frame.flags, stored = word & ones(31);
        const bool legacy = flags & LEGACY, last = word == 0 && !legacy;
        if (!legacy && stored > cursor.frame.most) return cursor.fail(BAD_BLOCK_HEADER);
        const u32 trailer = flags & (last ? CONTENT_CHECKSUM : BLOCK_CHECKSUM) ? 4 : 0;
        if (!cursor.has(4 + stored + trailer)) return false;
        if (is_mine) {
            block.frame = cursor.frame;
            block.frame.flags |= last ? LAST : 0u;
            block.source = cursor.here() + 4;
            block.kind = last || word >> 31 ? RAW : LZ4;
            block.stored = stored;
            block.len = block.kind == RAW ? stored : 0;
            block.checksum = load(block.source + stored, trailer);
        }
        cursor.frame.flags &= last ? 0 : ~FIRST;
        cursor.at += 4 + stored + trailer;
        return true;
    }

    // Blocks have no sections, and pass on no tables.
    INLINE u32 inspect(Block&, bool) const { return GOOD; }
    INLINE void save(Descriptions&) const {}
};
