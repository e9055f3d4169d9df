// Encodes the tensor codec, always as one coded part of 32 symbols. A block of threads takes a chunk: it chooses
// the model, and then each warp encodes blocks of values.
//
// States and raw rows have a size that the model fixes, so they go straight to the end of the chunk's output.
// The streams wait in shared memory, or in scratch memory for what does not fit, and are then gathered in front of
// them. A payload therefore starts anywhere.
#include "rans_model.cuh"

// These mirror src/rans/encoder.rs.
constexpr u32 MOST_BLOCKS = 24, WORD_ROOM = 7168, PATCH_ROOM = 256;

struct Job {
    u64 source, out;
    u32 len, width;
    u32 start, payload_len;
    u64 checksum;
};

struct alignas(16) Scratch {
    u16 words[WORD_ROOM];  // filled from the end
    uint2 patches[PATCH_ROOM];  // positions and values, likewise
};

struct Totals {
    u32 words[MOST_BLOCKS], patches[MOST_BLOCKS];
    u32 pending[MOST_BLOCKS];  // how many of the words, from the first on, are still in shared memory
    u64 checksums[MOST_BLOCKS];
    u32 overflowed;
};

// A group's symbols, a byte each, four steps to a word. Each lane reads back only what it wrote.
using Symbols = u32[8][LANES];

// Each warp has an equal share of the dynamic shared memory for pending words, which it fills from the end. The
// least share has room for 16 steps of 12-bit symbols and for what the last flush left.
constexpr u32 LEAST_SHARE = 16 * (2 * 13 * LANES / 16 + 1);

template <class T>
INLINE T& pending(u32 offset) {
    DYNAMIC_SHARED(pending_words);
    return *reinterpret_cast<T*>(reinterpret_cast<u8*>(pending_words) + offset);
}

template <u32 WIDTH>
struct BlockEncoder {
    static constexpr u32 BITS = 8 * WIDTH, PER_WORD = 4 / WIDTH, VALUE = 0xffffffffu >> (32 - BITS);
    static constexpr u32 SPREAD = 0xffffffffu / VALUE;

    const Model& model;
    Symbols& symbols;
    Scratch& scratch;
    u32 pending_start, pending_end, next = pending_end;  // byte offsets in the dynamic shared memory
    u32 words_start = WORD_ROOM, patches_start = PATCH_ROOM;
    u32 minus_two = -opaque_power(1), upper_lanes = ALL_LANES << lane_id();
    u64 checksum = 0;

    // Stores all pending words. Those of a unit that is not full stay pending too, and are stored again.
    INLINE void flush() {
        __syncwarp();
        const u32 len = pending_end - next, units = (len + 15) / 16, whole = len / 16;
        uint4* end = reinterpret_cast<uint4*>(scratch.words + words_start);
#pragma unroll 1
        for (u32 unit = lane_id() + 1; unit <= units; unit += LANES) *(end - unit) = pending<uint4>(pending_end - 16 * unit);
        const u32 kept = pending<u32>(pending_end - 16 * units + lane_id() % 4 * 4 - (units == 0 ? 16 : 0));
        __syncwarp();
        if (lane_id() < 4) pending<u32>(pending_end - 16 + 4 * lane_id()) = kept;
        __syncwarp();
        words_start -= 8 * whole;
        next += 16 * whole;
    }

    INLINE u32 pending_count() const { return (pending_end - next) / 2; }
    INLINE u32 word_count() const { return WORD_ROOM - words_start + pending_count(); }

    INLINE u8* symbols_of(u32 row) { return reinterpret_cast<u8*>(&symbols[row / WIDTH][lane_id()]) + row % WIDTH * PER_WORD; }

    // Splits a group into symbols and raw rows, and notes the rows that hold misfits. `index` counts the lane's
    // first word within the chunk. Returns the last raw row, which the caller stores.
    INLINE u32 separate(const Split split, const u32* values, u32 index, u32* raw, u32& misfit_rows) {
        const u32 field = split.shift - split.low, field_mask = ones(field) * SPREAD;
        const u32 flip = split.flip * SPREAD, base = split.base * SPREAD, low_mask = ones(split.low) * SPREAD;
        const u32 key_mask = (VALUE >> split.sign >> split.shift) * SPREAD;
        u32 signs = 0, pending = 0, offset = 0, last = 0;
        constexpr u32 AT_ONCE = WIDTH == 2 ? 16 : 8;
#pragma unroll 1
        for (u32 first = 0; first < BITS; first += AT_ONCE) {
            u32 words[AT_ONCE];
#pragma unroll
            for (u32 i = 0; i < AT_ONCE; i++) words[i] = __ldcs(values + (first + i) * LANES);
#pragma unroll
            for (u32 i = 0; i < AT_ONCE; i++) {
                const u32 row = first + i, word = words[i] ^ flip;
                checksum += u64(words[i]) * (2 * (index + row * LANES) + 1);
                // A key below the base borrows from its neighbour, but then the row is done again anyway.
                const u32 keys = (word >> split.shift & key_mask) - base;
                if ((keys & ~(31 * SPREAD)) | (word & low_mask)) misfit_rows |= 1u << row;
                if (WIDTH == 1) *reinterpret_cast<u32*>(symbols_of(row)) = keys;
                if (WIDTH == 2) *reinterpret_cast<u16*>(symbols_of(row)) = __byte_perm(keys, 0, 0x20);
                if (WIDTH == 4) *symbols_of(row) = keys;
                signs = signs >> 1 | (word & SPREAD << (BITS - 1));

                const u32 bits = word >> split.low & field_mask;
                if (offset + field < BITS) {
                    pending |= bits << offset;
                    offset += field;
                } else {
                    const u32 room = BITS - offset, fitting = bits & ones(room) * SPREAD;
                    last = pending | fitting << offset;
                    if (split.sign || row + 1 < BITS) __stcs(raw, last);
                    raw += LANES;
                    pending = (bits ^ fitting) >> room;
                    offset = field - room;
                }
            }
        }
        return split.sign ? signs : last;
    }

    // The same for a group that is in registers, and a split that drops no bits and has a flip only if it has no
    // sign. With its shifts known the work halves.
    template <u32 FIELD, u32 SIGN>
    INLINE u32 separate_known(const u32 (&words)[BITS], u32* raw, u32& misfit_rows) {
        constexpr u32 ROWS = FIELD + SIGN, ABOVE_SYMBOL = (VALUE >> SIGN >> (FIELD + 5) << (FIELD + 5)) * SPREAD;
        u32 rows[ROWS] = {};
#pragma unroll
        for (u32 row = 0; row < BITS; row++) {
            const u32 word = words[row], first = row * FIELD / BITS, offset = row * FIELD % BITS;
            // Each field keeps the bits below it, and is followed by others that overwrite what it leaves above.
            rows[first] = offset == 0 ? word : select_bits(ones(offset) * SPREAD, rows[first], word << offset);
            if (offset + FIELD > BITS) rows[(first + 1) % FIELD] = word >> (BITS - offset);
            if (SIGN) rows[ROWS - 1] = select_bits(ones(row) * SPREAD, rows[ROWS - 1], word >> (BITS - 1 - row));
        }
#pragma unroll
        for (u32 row = 0; row + 1 < ROWS; row++) __stcs(raw + row * LANES, rows[row]);

        const u32 base = (model.split.base << FIELD) * SPREAD, flip = SIGN ? 0 : model.split.flip * SPREAD;
        u32 keys[BITS], any_key = 0;
#pragma unroll
        for (u32 row = 0; row < BITS; row++) {
            keys[row] = (words[row] ^ flip) - base;
            any_key |= keys[row];
        }
#pragma unroll
        for (u32 quad = 0; quad < 8; quad++) {
            const u32 first = keys[WIDTH * quad], last = keys[WIDTH * quad + WIDTH - 1];
            symbols[quad][lane_id()] = WIDTH == 1 ? first >> FIELD : __byte_perm(first << (8 - FIELD), last << (8 - FIELD), 0x7531);
        }
        if (__any_sync(ALL_LANES, any_key & ABOVE_SYMBOL)) {
#pragma unroll
            for (u32 row = 0; row < BITS; row++) {
                if (keys[row] & ABOVE_SYMBOL) misfit_rows |= 1u << row;
            }
        }
        return rows[ROWS - 1];
    }

    // Moves a row's misfits to the patches, which go backwards like everything else. Returns false if they overflow.
    INLINE bool patch(u32 word, u32 row, u32 group) {
        const Split split = model.split;
        u32 misfits = 0;
#pragma unroll
        for (u32 i = 0; i < PER_WORD; i++) {
            const u32 value = ((word >> i * BITS) ^ split.flip) & VALUE >> split.sign;
            const u32 symbol = (value >> split.shift) - split.base;
            const bool fits = symbol < LANES && (value & ones(split.low)) == 0;
            symbols_of(row)[i] = fits ? symbol : model.commonest;
            misfits |= !fits << i;
        }
        const u32 through = running_sum(__popc(misfits)), total = __shfl_sync(ALL_LANES, through, LANES - 1);
        if (total > patches_start) return false;
        patches_start -= total;
        uint2* place = scratch.patches + patches_start + through - __popc(misfits);
#pragma unroll
        for (u32 i = 0; i < PER_WORD; i++) {
            if (misfits >> i & 1) *place++ = {group * 1024 + (row * LANES + lane_id()) * PER_WORD + i, word >> i * BITS};
        }
        return true;
    }

    // `entry` is the symbol's `frequency << 20 | byte offset of its slots`, and `inverse` 2^32 over its frequency.
    INLINE void step(u32& state, u32 entry, u32 inverse) {
        const bool full = (state | ones(20)) >= entry;
        const u32 kept = full ? state >> 16 : state;
        // The quotient may be one short, which the table makes up for. The offset is that of the symbol's slots
        // plus twice the remainder: the 2^20 cancels the frequency in `entry`.
        const u32 quotient = __umulhi(kept, inverse);
        const u32 offset = (entry + 2 * kept) + (quotient * -2u - (1u << 20)) * (entry >> 20);
        // The next step waits for this load and not for the store, so the load goes first.
        const u32 slot = *reinterpret_cast<const volatile u16*>(reinterpret_cast<const u8*>(model.slots) + offset);
        const u32 givers = __ballot_sync(ALL_LANES, full);
        const u32 place = next + minus_two * __popc(givers & upper_lanes);
        next += minus_two * __popc(givers);
#ifdef __CUDA_ARCH__
        // The compiler's own form compares twice.
        asm volatile("{ .reg .pred p; setp.ge.u32 p, %2, %3; @p st.shared.u16 [%0], %1; }"
                     :: "r"(u32(__cvta_generic_to_shared(&pending<u16>(place)))), "h"(u16(state)), "r"(state | ones(20)), "r"(entry) : "memory");
#else
        if (full) pending<u16>(place) = state;
#endif
        state = quotient * SLOTS + slot;
    }

    // Takes a group's symbols, last first. Each lane has the entry and the inverse of the symbol of its number.
    INLINE void encode_symbols(u32& state, u32 entry, u32 inverse) {
#pragma unroll 1
        for (u32 half = 2; half-- > 0;) {
            if (__all_sync(ALL_LANES, next < pending_start + LEAST_SHARE)) flush();
            u32 fours[4];
#pragma unroll
            for (u32 quad = 0; quad < 4; quad++) fours[quad] = symbols[4 * half + quad][lane_id()];
            // A shuffle ignores all but the low five bits of its index. Each pair is a step ahead of its use.
            const auto look_up = [&](u32 i) {
                const u32 symbol = fours[i / 4] >> i % 4 * 8;
                return uint2{__shfl_sync(ALL_LANES, entry, symbol), __shfl_sync(ALL_LANES, inverse, symbol)};
            };
            uint2 ahead = look_up(15);
#pragma unroll
            for (u32 i = 16; i-- > 0;) {
                const uint2 symbol = ahead;
                if (i > 0) ahead = look_up(i - 1);
                step(state, symbol.x, symbol.y);
            }
        }
    }

    // Whether `separate_known` has the model's split: one of the two that are usual for bf16, or FP8's or int8's.
    INLINE bool is_known() const {
        const Split split = model.split;
        const bool is_usual = WIDTH == 1 ? split.shift + split.sign == 3 : split.sign && (split.shift == 6 || split.shift == 7);
        return __all_sync(ALL_LANES, is_usual && split.low == 0 && (!split.sign || split.flip == 0));
    }

    // `index` counts the block's first word within the chunk. Returns false if the scratch memory overflows.
    INLINE bool encode(const u32* source, u32 index, u32 groups, u32* fixed) {
        if constexpr (WIDTH < 4) {
            if (is_known()) return encode_groups<true>(source, index, groups, fixed);
        }
        return encode_groups<false>(source, index, groups, fixed);
    }

    template <bool KNOWN>
    INLINE bool encode_groups(const u32* source, u32 index, u32 groups, u32* fixed) {
        const u32 lane = lane_id(), frequency = model.frequencies[lane];
        const u32 entry = frequency << 20 | 4 * model.firsts[lane], inverse = 0xffffffffu / frequency;
        const u32 raw_rows = model.split.shift - model.split.low + model.split.sign;
        const bool has_odd_shift = __all_sync(ALL_LANES, model.split.shift % 2);
        // With a known split, the next group, which arrives while this one's symbols are being encoded.
        u32 state = 0, words[BITS];
        const auto load = [&](u32 group) {
            const u32* values = source + (index + group * BITS * LANES + lane);
#pragma unroll
            for (u32 row = 0; row < BITS; row++) words[row] = __ldcs(values + row * LANES);
        };
        if (KNOWN) load(groups - 1);
        for (u32 group = groups; group-- > 0;) {
            const u32 first = index + group * BITS * LANES + lane;
            u32* raw = fixed + (1 + group * raw_rows) * LANES;
            u32 misfit_rows = 0, last;
#pragma unroll
            for (u32 row = 0; KNOWN && row < BITS; row++) checksum += u64(words[row]) * (2 * (first + row * LANES) + 1);
#ifdef __CUDA_ARCH__
            // Summing later, as the compiler would, keeps the words in registers that the split needs.
            asm volatile("" : "+l"(checksum));
#endif
            if constexpr (!KNOWN) {
                last = separate(model.split, source + first, first, raw + lane, misfit_rows);
            } else if constexpr (WIDTH == 1) {
                last = has_odd_shift ? separate_known<3, 0>(words, raw + lane, misfit_rows)
                                     : separate_known<2, 1>(words, raw + lane, misfit_rows);
            } else {
                last = has_odd_shift ? separate_known<7, 1>(words, raw + lane, misfit_rows)
                                     : separate_known<6, 1>(words, raw + lane, misfit_rows);
            }
            u32* last_row = raw + raw_rows * LANES - LANES;
            if (group + 1 == groups) {
                state = 0x10000 | last >> 16;
                if (raw_rows > 0) reinterpret_cast<u16*>(last_row)[lane] = last;
            } else if (raw_rows > 0) {
                __stcs(last_row + lane, last);
            }
            if (__any_sync(ALL_LANES, misfit_rows)) {
                misfit_rows = __shfl_sync(ALL_LANES, warp_or(misfit_rows), 0);
                while (misfit_rows != 0) {
                    const u32 row = 31 - __clz(misfit_rows);
                    misfit_rows ^= 1u << row;
                    if (!patch(__ldg(source + first + row * LANES), row, group)) return false;
                }
            }
            if (word_count() + 1024 > WORD_ROOM) return false;
            if (KNOWN && group > 0) load(group - 1);
#pragma unroll
            for (u32 i = 0; i < WIDTH; i++) {
                if (!KNOWN && group > 0) prefetch(source + first - BITS * LANES + 256 * i + 7 * lane);
            }
            encode_symbols(state, entry, inverse);
        }
        fixed[lane] = state;
        return true;
    }
};

// Copies with the whole warp, four bytes to a lane. It may read two bytes to either side of the source.
INLINE void copy_words(u16* to, const u16* from, u32 count) {
    const u32 head = min(count, u32(u64(to) / 2 % 2)), pairs = (count - head) / 2, skew = u64(from + head) / 2 % 2;
    if (lane_id() == 0 && head) to[0] = from[0];
    if (lane_id() == 1 && (count - head) % 2) to[count - 1] = from[count - 1];
    const u32* source = reinterpret_cast<const u32*>(from + head - skew);
#pragma unroll 1
    for (u32 first = lane_id(); first < pairs; first += 8 * LANES) {
        u32 batch[8];
#pragma unroll
        for (u32 i = 0; i < 8; i++) {
            const u32 at = min(first + i * LANES, pairs - 1);
            batch[i] = __funnelshift_r(source[at], source[at + skew], 16 * skew);
        }
#pragma unroll
        for (u32 i = 0; i < 8; i++) {
            if (first + i * LANES < pairs) __stcs(reinterpret_cast<u32*>(to + head) + first + i * LANES, batch[i]);
        }
    }
}

// Writes the payload's header and table. Each lane writes its symbol's frequency at `frequency_at`.
INLINE void write_header(u8* out, const Model& model, u32 width, u32 block_groups, u32 frequency_at) {
    const Split split = model.split;
    const u32 lane = lane_id(), frequency = model.frequencies[lane];
    const u32 first = 1 | 2 << 8 | width << 16 | 31 << 24;
    const u32 second = split.shift | split.low << 8 | split.sign << 16 | block_groups << 24;
    const u64 bytes = lane < 8 ? u64(second) << 32 | first : u64(split.flip) << 16 | split.base;
    if (lane < 14) out[lane] = u8(bytes >> lane % 8 * 8);
    out[frequency_at] = frequency < 128 ? frequency : frequency | 128;
    if (frequency >= 128) out[frequency_at + 1] = frequency >> 7;
}

__shared__ Model model;
__shared__ Totals totals;
__shared__ union {
    Census census;  // until the model is chosen
    Symbols symbols[WARPS];
} work;

// `following` is the job that this block of threads takes next, if any, and `share` each warp's bytes for pending words.
template <u32 WIDTH>
INLINE void encode_chunk(Job& job, const Job* following, u8* out, Scratch* scratch, u32 share) {
    const u8* source = reinterpret_cast<const u8*>(job.source);
    const u32 len = __shfl_sync(ALL_LANES, job.len, 0);
    constexpr u32 GROUP_LEN = 1024 * WIDTH, BLOCK_GROUPS = WIDTH == 1 ? 16 : 8;
    if (threadIdx.x == 0) totals.overflowed = 0;
    if (threadIdx.x == 0 && following) prefetch(following);
    choose_model<WIDTH>(source, len, work.census, model);
    const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / LANES, 0), lane = lane_id();
    const u32 groups = len / GROUP_LEN, blocks = (groups + BLOCK_GROUPS - 1) / BLOCK_GROUPS, tail = len % GROUP_LEN;
    const u32 raw_rows = model.split.shift - model.split.low + model.split.sign, states_len = raw_rows > 0 ? 64 : 128;
    // A symbol takes five of a value's bits, so the rest always fits.
    const u32 fixed_len = blocks * states_len + groups * raw_rows * 128, fixed = (len - tail - fixed_len) / 32 * 32;
    for (u32 block = warp; block < blocks; block += WARPS) {
        BlockEncoder<WIDTH> encoder{model, work.symbols[warp], scratch[block], warp * share, (warp + 1) * share};
        u32* states = reinterpret_cast<u32*>(out + fixed + block * (states_len + BLOCK_GROUPS * raw_rows * 128));
        const bool fits = encoder.encode(reinterpret_cast<const u32*>(source), block * BLOCK_GROUPS * GROUP_LEN / 4,
                                         min(BLOCK_GROUPS, groups - block * BLOCK_GROUPS), states);
        const u64 checksum = warp_sum(encoder.checksum);
        const bool is_warps_last = block + WARPS >= blocks;
        if (fits && !is_warps_last) encoder.flush();
        if (lane == 0) {
            if (!fits) atomicOr(&totals.overflowed, 1);
            totals.words[block] = encoder.word_count();
            totals.pending[block] = is_warps_last ? encoder.pending_count() : 0;
            totals.patches[block] = PATCH_ROOM - encoder.patches_start;
            totals.checksums[block] = checksum;
        }
    }
    if (following && following->width == WIDTH) prefetch_sample<WIDTH>(reinterpret_cast<const uint4*>(following->source), following->len);
    __syncthreads();

    // Every warp works out the layout. A lane stands for the symbol and the block of its number.
    const u32 words = lane < blocks ? totals.words[lane] : 0, patches = lane < blocks ? totals.patches[lane] : 0;
    const u32 long_frequencies = __ballot_sync(ALL_LANES, model.frequencies[lane] >= 128);
    const u32 directory = 14 + LANES + __popc(long_frequencies), streams = (directory + 4 * blocks + 1) / 2 * 2;
    const u32 stream_len = (2 * words + (2 + WIDTH) * patches + 1) / 2 * 2;
    const u32 stream_end = streams + running_sum(stream_len), end = __shfl_sync(ALL_LANES, stream_end, LANES - 1);
    const u32 front_len = (end + 31) / 32 * 32;
    if (totals.overflowed || front_len >= fixed) return;
    u8* front = out + fixed - front_len;
    if (warp == WARPS - 1) {
        write_header(front, model, WIDTH, BLOCK_GROUPS, 14 + lane + __popc(long_frequencies & ones(lane)));
        for (u32 i = 0; i < 4 && lane < blocks; i++) front[directory + 4 * lane + i] = u8((patches << 16 | words) >> 8 * i);
        if (lane == 0 && directory % 2) front[streams - 1] = 0;
        if (end + lane < front_len) front[end + lane] = 0;
        warp_copy(out + fixed + fixed_len, source + len - tail, tail);
        // The tail is in no group, so its bytes join the checksum here, each at its place in its word.
        u64 checksum = lane < blocks ? totals.checksums[lane] : 0;
#pragma unroll 1
        for (u32 at = len - tail + lane; at < len; at += LANES) checksum += (u64(source[at]) << 8 * (at % 4)) * (at / 4 * 2 + 1);
        checksum = warp_sum(checksum);
        if (lane == 0) job.start = fixed - front_len, job.payload_len = front_len + fixed_len + tail, job.checksum = checksum;
    }
    for (u32 block = warp; block < blocks; block += WARPS) {
        const u32 word_count = totals.words[block], patch_count = totals.patches[block];
        u8* to = front + __shfl_sync(ALL_LANES, stream_end - stream_len, block);
        const u32 pending_count = totals.pending[block], flushed = word_count - pending_count;
        copy_words(reinterpret_cast<u16*>(to), &pending<u16>((warp + 1) * share - 2 * pending_count), pending_count);
        copy_words(reinterpret_cast<u16*>(to) + pending_count, scratch[block].words + WORD_ROOM - flushed, flushed);
        to += 2 * word_count;
#pragma unroll 1
        for (u32 i = lane; i < patch_count; i += LANES) {
            const uint2 patch = scratch[block].patches[PATCH_ROOM - patch_count + i];
#pragma unroll
            for (u32 byte = 0; byte < 2 + WIDTH; byte++) to[i * (2 + WIDTH) + byte] = u8((u64(patch.y) << 16 | patch.x) >> 8 * byte);
        }
        if (lane == 0 && (2 + WIDTH) * patch_count % 2) to[(2 + WIDTH) * patch_count] = 0;
    }
}

// Takes the jobs of one width. It leaves a job's `payload_len` at zero if its chunk does not suit this encoder.
template <u32 WIDTH>
INLINE void encode_jobs(Job* jobs, u32 count, u8* outs, Scratch* scratch, u32 share) {
    for (u32 index = blockIdx.x; index < count; index += gridDim.x) {
        Job& job = jobs[index];
        if (__shfl_sync(ALL_LANES, job.width, 0) != WIDTH) continue;
        const Job* following = index + gridDim.x < count ? &job + gridDim.x : nullptr;
        encode_chunk<WIDTH>(job, following, outs + job.out, scratch + blockIdx.x * MOST_BLOCKS, share);
        __syncthreads();
    }
}

// Each width has a kernel of its own, since together they would need more registers than there are.
extern "C" __global__ void __launch_bounds__(THREADS, 2) rans_encode_1(Job* jobs, u32 count, u8* outs, Scratch* scratch, u32 share) {
    encode_jobs<1>(jobs, count, outs, scratch, share);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) rans_encode_2(Job* jobs, u32 count, u8* outs, Scratch* scratch, u32 share) {
    encode_jobs<2>(jobs, count, outs, scratch, share);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) rans_encode_4(Job* jobs, u32 count, u8* outs, Scratch* scratch, u32 share) {
    encode_jobs<4>(jobs, count, outs, scratch, share);
}
