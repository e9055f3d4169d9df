// What the stages of the Zstandard and LZ4 decoders pass to each other. `standard/decode/records.rs` mirrors it.
#pragma once

#include "zstd_warp.cuh"

// Where an item has several faults, the largest number is reported.
enum Status : u32 {
    GOOD,
    BAD_CHECKSUM,
    BAD_MATCH,
    BAD_LITERAL_STREAM,
    BAD_HUFFMAN_TABLE,
    NO_ROOM,
    WRONG_SIZE,
    LONG_BLOCK,
    BAD_SEQUENCE_STREAM,
    BAD_FSE_TABLE,
    MISSING_TABLE,
    BAD_SECTION,
    BAD_BLOCK_HEADER,
    BAD_FRAME_HEADER,
    INPUT_CHANGED,
    NEEDS_DICTIONARY,
    TRUNCATED,
    UNKNOWN_MAGIC,
};

// An item, or what is left of it. Its next `in_len` bytes are on the device, out of `in_left`.
struct Task {
    const u8* in;
    u64 in_len, in_left;
    u8* out;
    u64 out_len;
};

// What a walk over a task's headers found.
struct Survey {
    u64 consumed;  // or the dictionary that is needed
    u32 blocks, sequences;
    u32 chained;  // blocks that may copy from earlier ones
    u32 widest;   // the most that a block may decode to
    u32 finished;
    u32 status;
};

// A task's place in one round of decoding.
struct Piece {
    u32 task, first_block, blocks, first_sequence, sequences;
};

struct Outcome {
    u64 len;
    u32 status, unused;
};

constexpr u64 UNDECLARED = ~0ull;

// What a frame's header says of its blocks.
struct Frame {
    u64 declared;
    u32 most;  // bytes that a block may decode to
    u32 flags;
};

enum Flag : u32 {
    FIRST = 1,  // of its frame
    LAST = 2,
    CONTENT_CHECKSUM = 4,
    BLOCK_CHECKSUM = 8,
    INDEPENDENT = 16,
    LEGACY = 32,
    OPEN = 64,  // more blocks of the frame are to come
};

// A Zstandard frame's window descriptor is kept above its flags, for a host that decodes it in parts.
constexpr u32 WINDOW_SHIFT = 8, WHOLE_FRAME = 255;

// How a block's literals are stored. Those of a raw or run block are all its bytes.
enum Kind : u32 { RAW, RUN, HUFFMAN, TREELESS, LZ4, ABANDONED };

// The three FSE tables are in the order of their descriptions.
enum Table : u32 { LITERAL_LENGTHS, OFFSETS, MATCH_LENGTHS, WEIGHTS, TABLES };

struct Block {
    Frame frame;
    const u8* source;
    u8* out;
    u64 history;  // bytes of the frame before this block
    u32 piece, kind, stored, len, checksum;
    u32 literals, literals_at, literals_len;
    u32 sequences, sequences_at, first_sequence;
    u32 long_field;  // twice the sequence whose length passes 16 bits, plus one if that is its match's
    u32 offsets[3];  // the recent offsets after the block; once it is placed, those before it
    // Where each table was last described. For FSE tables that is the byte of modes.
    u16 table_lens[TABLES];
    const u8* tables[TABLES];
};
static_assert(sizeof(Block) == 144, "the host allocates blocks");

constexpr u32 DESCRIPTION = 256;

struct Descriptions {
    u32 lens[TABLES];
    u8 bytes[TABLES][DESCRIPTION];
};

// The state of an item between two rounds. Zeros are the state at its start.
struct Carry {
    Frame frame;
    u64 produced, frame_start;
    u32 offsets[3], unused;
    Descriptions descriptions;
};
static_assert(sizeof(Carry) == 1088, "the host allocates two");

// The state at the start of a Zstandard frame. The content follows.
struct Dictionary {
    u32 id, len, offsets[3];
    Descriptions descriptions;
};

// Blocks are decoded before the offsets that they inherit are known. Values from `FARTHEST` up stand for one of
// those, less a small number.
constexpr u32 FARTHEST = 0xf0000000u;

INLINE u32 inherited(u32 which) { return ~(which << 20); }

INLINE u32 settle(u32 offset, u32 first, u32 second, u32 third) {
    if (offset < FARTHEST) return offset;
    const u32 which = ~offset >> 20, less = ~offset & ones(20);
    const u32 value = which == 0 ? first : which == 1 ? second : third;
    return value > less ? value - less : 0;
}

INLINE void report(Outcome* outcomes, const Block& block, u32 status) {
    if (status != GOOD) atomicMax(&outcomes[block.piece].status, status);
}
