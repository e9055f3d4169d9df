// Decoding one block's symbols with a warp.
#pragma once
#include "rans_common.cuh"

// The tests' host build links all kernel files together, and each needs its own shared memory. For the GPU, the
// compiler would put a hash of this file's path into the names.
#ifndef __CUDA_ARCH__
namespace {
#endif

constexpr u32 WARPS = 4;
constexpr u32 STEPS = 32;  // in a group
constexpr u32 ROW = 128;

enum Kind : u8 { COPY, FILL, CODED };

// Mirrors `Task` in src/rans/plan.rs, which describes the fields.
struct alignas(8) Task {
    u64 out;
    u32 source, start, end, item;
    u8 kind, stride, width, shift, low, sign, wide, groups;
    u32 words, words_end, table, base, flip, patches;
};

// Returns the entry of a state's slot: `frequency << 20 | rank << BUCKET_BITS | symbol`.
//
// The bucket's first word has that form for its own symbol, with the first offset of the alias for a rank. The
// second word is what to add to get the alias's.
template <u32 BUCKET_BITS>
INLINE u32 entry_in(uint2 bucket, u32 state) {
    u32 entry = select_bits(ones(12) ^ ones(BUCKET_BITS), state, bucket.x);
#ifdef __CUDA_ARCH__
    // The compiler's own form takes an instruction more.
    asm("{ .reg .pred p; setp.ge.u32 p, %0, %1; @p add.u32 %0, %0, %2; }" : "+r"(entry) : "r"(bucket.x), "r"(bucket.y));
#else
    if (entry >= bucket.x) entry += bucket.y;
#endif
    return entry;
}

// A table of 32 symbols, of which each lane keeps the bucket of its own number.
struct NarrowTable {
    static constexpr u32 BUCKET_BITS = 5;
    uint2 bucket;

    // A shuffle ignores all but the low five bits of its index.
    INLINE u32 entry(u32 state) const {
        return entry_in<BUCKET_BITS>({__shfl_sync(ALL_LANES, bucket.x, state), __shfl_sync(ALL_LANES, bucket.y, state)}, state);
    }
};

struct WideTable {
    static constexpr u32 BUCKET_BITS = 8;
    const uint2* buckets;

    INLINE u32 entry(u32 state) const { return entry_in<BUCKET_BITS>(__ldg(buckets + state % 256), state); }
};

// The next state is `frequency * quotient + rank`. Shifting an entry down to its rank leaves the frequency above
// that, which taking this from the quotient makes up for.
template <class Table>
constexpr u32 QUOTIENT_BIAS = 1u << (20 - Table::BUCKET_BITS);

template <class Table>
INLINE u32 state_after(u32 entry, u32 biased_quotient) {
    return (entry >> 20) * biased_quotient + (entry >> Table::BUCKET_BITS);
}

// The low bytes of four entries, which hold their symbols.
INLINE u32 low_bytes(const u32 (&entries)[4]) {
    return __byte_perm(__byte_perm(entries[0], entries[1], 0x40), __byte_perm(entries[2], entries[3], 0x40), 0x5410);
}

// A step takes at most a word for each lane, and half a ring holds what a burst of steps can need. Long bursts take
// fewer instructions and more registers.
constexpr u32 SHORT_BURST = 8, LONG_BURST = 16;

// For each warp, a ring of two halves and then a copy of the first half, so that a burst can read straight on with
// no wrapping. A lane that takes no word may read the one before, so a ring has 16 bytes in front.
__shared__ uint4 word_rings[WARPS][1 + 3 * LONG_BURST * LANES * sizeof(u16) / 16];
__shared__ uint4 entry_rings[WARPS][1 + 3 * SHORT_BURST * LANES * sizeof(u32) / 16];

// Keeps a warp's ring filled from its block's words. Each word becomes a `Cell`.
template <class Cell, u32 BURST>
struct Ring {
    static constexpr u32 HALF = BURST * LANES * sizeof(Cell), STREAM_HALF = BURST * LANES * 2;
    static constexpr u32 ROOM = sizeof(Cell) == 2 ? sizeof word_rings[0] : sizeof entry_rings[0];
    // A piece of the stream is what becomes 16 bytes of cells.
    static constexpr u32 GROWTH = sizeof(Cell) / 2, PIECE_LEN = 16 / GROWTH, PIECES = HALF / (16 * LANES);
    struct Share {
        uint4 pieces[PIECES];  // a piece of eight bytes takes `x` and `y`
    };

    const u8* from;    // this lane's next piece
    int left;          // the stream's bytes from there on
    u32 start;         // of the ring. Byte offsets compile to cheaper accesses than pointers do
    u32 next;          // the first cell that no lane has taken
    u32 limit = start; // where the half that was filled last begins
    u32 half = 0;      // that half's offset in the ring
    Share ahead = {};  // this lane's share of the next half, on its way from memory

    // The stream is fetched from the 16-byte boundary at or before its first word.
    template <class ToCells>
    INLINE Ring(u32 warp, const u8* input, const Task& task, ToCells to_cells)
        : from(input + task.words / 16 * 16 + PIECE_LEN * lane_id()),
          left(task.words_end - task.words / 16 * 16 - PIECE_LEN * lane_id()),
          start(warp * ROOM + 16), next(start + task.words % 16 * GROWTH) {
        // Both halves are asked for before either is waited for.
        fetch();
        const Share first = ahead;
        fetch();
        store(first, false, to_cells);
        __syncwarp();
    }

    template <class T>
    static INLINE T& at(u32 offset) {
        u8* rings = sizeof(Cell) == 2 ? reinterpret_cast<u8*>(word_rings) : reinterpret_cast<u8*>(entry_rings);
        return *reinterpret_cast<T*>(rings + offset);
    }

    INLINE void fetch() {
#pragma unroll
        for (u32 i = 0; i < PIECES; i++) {
            const u32 offset = i * PIECE_LEN * LANES;
            if (left <= int(offset)) continue;
            if (GROWTH == 1) {
                ahead.pieces[i] = __ldcs(reinterpret_cast<const uint4*>(from + offset));
            } else {
                const uint2 piece = __ldcs(reinterpret_cast<const uint2*>(from + offset));
                ahead.pieces[i] = {piece.x, piece.y};
            }
        }
        from += STREAM_HALF;
        left -= STREAM_HALF;
        // A short half lasts less long than a load takes while memory is busy.
        const u32 offset = (16 - PIECE_LEN) * lane_id();
        if (BURST == SHORT_BURST && left > int(offset)) prefetch(from + offset);
    }

    template <class ToCells>
    INLINE void store(const Share& share, bool with_copy, ToCells to_cells) {
#pragma unroll
        for (u32 i = 0; i < PIECES; i++) {
            const u32 place = start + half + 16 * (i * LANES + lane_id());
            const uint4 cells = to_cells(share.pieces[i]);
            at<uint4>(place) = cells;
            if (with_copy) at<uint4>(place + 2 * HALF) = cells;
        }
    }

    // Makes the cells of the next burst readable.
    template <class ToCells>
    INLINE void prepare(ToCells to_cells) {
        if (next < limit) return;
        half ^= HALF;
        __syncwarp();
        // The last half is past the stream's end, and looking it up would be for nothing.
        if (sizeof(Cell) == 2 || __any_sync(ALL_LANES, left + int(STREAM_HALF) > 0)) store(ahead, half == 0, to_cells);
        fetch();
        if (half != 0) {
            next -= limit - start;
            limit = start;
        }
        limit += HALF;
        __syncwarp();
    }

    // `from` is two halves past the one at `limit`.
    INLINE bool is_used_up() const { return (left + PIECE_LEN * lane_id() + 2 * STREAM_HALF) * GROWTH == next - limit; }
};

// A lane's state and the block's words, with the fewest instructions for a step.
template <u32 BURST>
struct Stream {
    static INLINE uint4 as_they_are(uint4 words) { return words; }

    u32 state;
    Ring<u16, BURST> ring;
    u32 half_word = opaque_power(16);
    // Adding zero hides from the compiler that the lanes agree.
    u32 word_len = opaque_power(1) + threadIdx.y;
    // Multiplying a mask of lanes by this drops those above this one.
    u32 lanes_so_far = opaque_power(31 - lane_id());

    INLINE Stream(u32 warp, const u8* input, const Task& task, u32 state) : state(state), ring(warp, input, task, as_they_are) {}

    INLINE void prepare() { ring.prepare(as_they_are); }

    // Takes a symbol, and deals words in lane order to the states that have fallen below 2^16. Returns its entry.
    template <class Table>
    INLINE u32 step(const Table& table) {
        const u32 entry = table.entry(state);
        state = state_after<Table>(entry, (state >> 12) - QUOTIENT_BIAS<Table>);
        const bool empty = state < 0x10000;
        const u32 after = ring.next + word_len * __popc(__ballot_sync(ALL_LANES, empty) * lanes_so_far);
        const u32 word = (&ring.template at<volatile u16>(after))[-1];
        state = empty ? state * half_word + word : state;
        ring.next = __shfl_sync(ALL_LANES, after, LANES - 1);
        return entry;
    }
};

// The same for 32 symbols, with the shortest wait from one step to the next, and a few more instructions.
//
// A state that takes a word has its next slot from that word alone. So the ring holds the words' entries, looked up
// ahead of time, and taking one runs beside the other lanes' lookups and not before them.
struct EagerStream {
    // With a larger one, `entry_of` could carry into the frequency.
    static constexpr u32 MAX_FREQUENCY = 2048;
    static constexpr u32 BIAS = QUOTIENT_BIAS<NarrowTable>;

    struct ToEntries {
        NarrowTable table;

        // The word's top four bits are part of the quotient. Their share of the next state joins the rank.
        INLINE u32 entry_of(u32 word) const {
            const u32 entry = table.entry(word);
            return entry + (entry >> 20) * (word >> 7 & 15 << 5);
        }

        INLINE uint4 operator()(uint4 words) const {
            return {entry_of(words.x), entry_of(words.x >> 16), entry_of(words.y), entry_of(words.y >> 16)};
        }
    };

    NarrowTable table;
    u32 last_word;  // counted back from the stream's end by this lane's number
    Ring<u32, SHORT_BURST> ring;
    u32 drained = 0;  // the state after the last step, before it took any word
    u32 entry, quotient;
    u32 sixteen = opaque_power(4), lower_lanes = lower_lanes_factor();

    INLINE bool suits_table() const { return __all_sync(ALL_LANES, table.bucket.x >> 20 <= MAX_FREQUENCY); }

    INLINE EagerStream(u32 warp, const u8* input, const Task& task, u32 state, NarrowTable table)
        : table(table),
          last_word(task.words_end - task.words > 2 * lane_id() ? __ldg(reinterpret_cast<const u16*>(input + task.words_end) - 1 - lane_id()) : 0),
          ring(warp, input, task, ToEntries{table}), entry(table.entry(state)), quotient((state >> 12) - BIAS) {}

    INLINE void prepare() { ring.prepare(ToEntries{table}); }

    INLINE u32 step() {
        const u32 taken = entry;
        drained = state_after<NarrowTable>(entry, quotient);
        const bool empty = drained < 0x10000;
        const u32 takers = __ballot_sync(ALL_LANES, empty);
        const u32& of_word = ring.at<u32>(ring.next + 4 * __popc(takers * lower_lanes));
        entry = table.entry(drained);
#ifdef __CUDA_ARCH__
        // The compiler's own form takes two instructions more.
        asm volatile("{ .reg .pred p; setp.lt.u32 p, %2, 65536; shr.u32 %1, %2, 12; add.u32 %1, %1, %5;"
                     "  @p mad.lo.u32 %1, %2, %4, %5; @p ld.shared.u32 %0, [%3]; }"
                     : "+r"(entry), "=r"(quotient)
                     : "r"(drained), "r"(u32(__cvta_generic_to_shared(&of_word))), "r"(sixteen), "n"(-int(BIAS))
                     : "memory");
#else
        quotient = (empty ? drained * sixteen : drained >> 12) - BIAS;
        if (empty) entry = of_word;
#endif
        ring.next += 4 * __popc(takers);
        return taken;
    }

    // The state after the block's last step.
    INLINE u32 final_state() const {
        const bool empty = drained < 0x10000;
        const u32 word = __shfl_sync(ALL_LANES, last_word, __popc(__ballot_sync(ALL_LANES, empty) >> lane_id()) - 1);
        return empty ? drained << 16 | word : drained;
    }
};

#ifndef __CUDA_ARCH__
}  // namespace
#endif
