// Undoes the filters around the tensor codec. A warp takes a span of one task's values.
//
// The host has validated everything in a task. The only positions that come from the payload are those of a
// difference's spare bits, which read as zeros past their end.
#include "warp.cuh"

constexpr u32 WARPS = 4;
constexpr u32 SPAN = 4096;
// A lane loads this many values before it uses the first.
constexpr u32 AHEAD = 4;
constexpr u32 TINY_BITS = 3;

enum Kind : u8 { OFFSETS, DIFFERENCE, LOSSY, RECORDS };

// Mirrors `Task` in src/filter/batch.rs, which describes the fields.
struct alignas(8) Task {
    u64 out, source;
    u32 start, end, len;
    u32 columns, first, row_list, column_list;
    u32 step, spare, spare_len;
    u8 kind, width, mantissa, bit;
    u32 unused;
};

template <class Value>
constexpr u32 TOP = 8 * sizeof(Value) - 1;

template <class Value>
constexpr u32 BIAS = sizeof(Value) == 1 ? 0x80 : 0x8000;

template <class Value>
INLINE int as_signed(u32 word) {
    return int(word << (31 - TOP<Value>)) >> (31 - TOP<Value>);
}

template <class Value>
INLINE Value load_unaligned(const u8* from) {
    if (u64(from) % sizeof(Value) == 0) return *reinterpret_cast<const Value*>(from);
    u32 value = 0;
    for (u32 byte = 0; byte < sizeof(Value); byte++) value |= u32(from[byte]) << 8 * byte;
    return value;
}

// Writes as much of the chunk's value `index` as the task wants.
template <class Value>
INLINE void store(const Task& task, u32 index, u32 value) {
    const u32 at = index * sizeof(Value);
    const u64 to = task.out + at - task.start;
    if (at >= task.start && at + sizeof(Value) <= task.end && to % sizeof(Value) == 0) {
        *reinterpret_cast<Value*>(to) = value;
        return;
    }
#pragma unroll 1
    for (u32 byte = 0; byte < sizeof(Value); byte++) {
        if (at + byte >= task.start && at + byte < task.end) *reinterpret_cast<u8*>(to + byte) = value >> 8 * byte;
    }
}

// Stores `convert(filtered value, base, row's entry, column's entry, is inside the chunk)` for each value of a span.
// All lanes make every call, in the order of the values.
template <class Value, bool HAS_BASE, class Convert>
INLINE void convert_span(const Task& task, const short* lists, u32 span, Convert convert) {
    const u32 end = min(task.len / u32(sizeof(Value)), (span + 1) * SPAN);
    const u32 place = task.first + span * SPAN + lane_id();
    u32 row = place / task.columns, column = place % task.columns;
#pragma unroll 1
    for (u32 from = span * SPAN; from < end; from += AHEAD * LANES) {
        u32 values[AHEAD] = {}, bases[AHEAD] = {};
        int rows[AHEAD] = {}, columns[AHEAD] = {};
#pragma unroll
        for (u32 i = 0; i < AHEAD; i++) {
            const u32 index = from + i * LANES + lane_id();
            if (index < end) {
                values[i] = reinterpret_cast<const Value*>(task.source)[index];
                rows[i] = __ldg(lists + task.row_list + row);
                if (HAS_BASE) bases[i] = load_unaligned<Value>(reinterpret_cast<u8*>(task.out) + index * sizeof(Value));
                if (!HAS_BASE) columns[i] = __ldg(lists + task.column_list + column);
            }
            // A row has at least 64 values.
            column += LANES;
            if (column >= task.columns) column -= task.columns, row++;
        }
#pragma unroll
        for (u32 i = 0; i < AHEAD; i++) {
            const u32 index = from + i * LANES + lane_id();
            const u32 value = convert(values[i], bases[i], rows[i], columns[i], index < end);
            if (index < end) store<Value>(task, index, value);
        }
    }
}

template <class Value>
INLINE void undo_offsets(const Task& task, const short* lists, u32 span) {
    const u32 unit = task.mantissa ? task.mantissa - 2 : 0, summed = task.mantissa ? ones(TOP<Value>) : ~0u;
    const u32 sign = task.bit, under = ones(sign);
    convert_span<Value, false>(task, lists, span, [&](u32 value, u32, int row, int column, bool) {
        value = (value >> sign) << TOP<Value> | (value >> 1 & ~under) | (value & under);
        return ((value + (u32(row + (column >> 1)) << unit)) & summed) | ((value ^ u32(column) << TOP<Value>) & ~summed);
    });
}

INLINE u32 round_off(u32 bits, u32 count) { return (bits + ones(count - 1) + (bits >> count & 1)) >> count; }

INLINE u32 to_f16(u32 bits) {
    const u32 magnitude = min(bits & ones(31), 0x477fe000u);
    const u32 denormal = __float_as_uint(__uint_as_float(magnitude) + 0.5f) - 0x3f000000;
    return bits >> 31 << 15 | (magnitude < 113 << 23 ? denormal : round_off(magnitude - (112 << 23), 13));
}

template <class Value>
INLINE void undo_lossy(const Task& task, const short* lists, u32 span) {
    convert_span<Value, false>(task, lists, span, [&](u32 steps, u32, int row, int column, bool) {
        const float step = __uint_as_float(task.step + (u32(row + column) << 20));
        const u32 bits = __float_as_uint(float(as_signed<Value>(steps - BIAS<Value>)) * step);
        return sizeof(Value) == 4 ? bits : task.mantissa == 7 ? round_off(bits, 16) : to_f16(bits);
    });
}

// The base is what the target holds.
template <class Value>
INLINE void undo_difference(const Task& task, const u8* input, const short* lists, u32 span) {
    const u8* spare = input + task.spare;
    const u32 low = task.bit, mantissa = task.mantissa - low, magnitudes = ones(TOP<Value>) >> low;
    u32 position = 0;
    if (task.spare_len) position = 8 * min(load_unaligned<u32>(spare + task.spare_len + 4 * span), task.spare_len);
    convert_span<Value, true>(task, lists, span, [&](u32 difference, u32 base, u32 grain, int, bool is_inside) {
        if (!task.mantissa) return base + difference - BIAS<Value>;
        const u32 magnitude = base >> low & magnitudes, exponent = min(max(magnitude >> mantissa, 1u) - 1, grain);
        const u32 from = (magnitude - (exponent << mantissa)) >> min(grain - exponent, 31u);
        const int level = as_signed<Value>((from ^ as_signed<Value>(base) >> 31) + difference - BIAS<Value>);
        const u32 rung = level ^ level >> 31;
        u32 count = min(mantissa + __clz(min(rung, 1u << mantissa)) - 31, grain);
        u32 foot = (((grain - count) << mantissa) + (rung << count)) & magnitudes;
        if (rung == 0 && magnitude == 0) {
            foot = count = 0;
        } else if (rung == 0 && grain > mantissa + 1) {
            foot = (grain - min(grain, mantissa + ones(TINY_BITS))) << mantissa;
            count = mantissa + TINY_BITS;
        }
        count = is_inside ? count : 0;

        const u32 through = running_sum(count), at = position + through - count;
        position += __shfl_sync(ALL_LANES, through, LANES - 1);
        u64 bits = 0;
#pragma unroll
        for (u32 byte = 0; byte < sizeof(Value) + 1; byte++) {
            if (at / 8 + byte < task.spare_len) bits |= u64(__ldg(spare + at / 8 + byte)) << 8 * byte;
        }
        return (foot << low | u32(level) >> 31 << TOP<Value>) + ((u32(bits >> at % 8) & ones(count)) << low);
    });
}

// For records, `columns` is their length, and the scales are the `step` bytes from `first` on.
INLINE void undo_records(const Task& task, u32 span) {
    const u8* source = reinterpret_cast<const u8*>(task.source);
    const u32 scales = task.step, others = task.columns - scales, rest = task.len / task.columns * scales;
#pragma unroll 4
    for (u32 at = max(span * SPAN, task.start) + lane_id(); at < min((span + 1) * SPAN, task.end); at += LANES) {
        const u32 record = at / task.columns, byte = at % task.columns;
        const u32 from = byte - task.first < scales ? record * scales + byte - task.first
                                                    : rest + record * others + byte - (byte < task.first ? 0 : scales);
        reinterpret_cast<u8*>(task.out)[at - task.start] = __ldg(source + from);
    }
}

template <class Value>
INLINE void undo_as(const Task& task, const u8* input, const short* lists, u32 span) {
    if (task.kind == OFFSETS) undo_offsets<Value>(task, lists, span);
    if (task.kind == DIFFERENCE) undo_difference<Value>(task, input, lists, span);
    if (task.kind == LOSSY && sizeof(Value) > 1) undo_lossy<Value>(task, lists, span);
}

// Each task has `blocks` blocks, which is enough for the longest. Its addresses count from `origin`.
extern "C" __global__ void __launch_bounds__(WARPS* LANES)
    filter_undo(const u8* __restrict__ input, const Task* __restrict__ tasks, const short* __restrict__ lists,
                u32 blocks, u64 origin) {
    Task task = tasks[blockIdx.x / blocks];
    task.out += origin;
    task.source += origin;
    const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / LANES, 0);
    const u32 span = task.start / task.width / SPAN + blockIdx.x % blocks * WARPS + warp;
    if (span * SPAN * task.width >= task.end) return;
    if (task.kind == RECORDS) {
        undo_records(task, span);
    } else if (task.width == 1) {
        undo_as<u8>(task, input, lists, span);
    } else if (task.width == 2) {
        undo_as<u16>(task, input, lists, span);
    } else {
        undo_as<u32>(task, input, lists, span);
    }
}
