// The tensor cores, barriers and copy engine behind tile.h, as the PTX reference describes them.
#include "tile.h"

#include <array>
#include <vector>

#include "tensor_map.h"

namespace {

// The address of a block's dynamic shared memory. It has no more alignment than a kernel may assume.
constexpr u32 SHARED_START = 1024 + 16;

u8* shared_at(u32 address) { return static_cast<u8*>(simt::dynamic_shared) + (address - SHARED_START); }

// The 128-byte swizzle permutes the vectors of each row by the row's place among eight.
u8* swizzled(u32 address) { return shared_at(address ^ (address >> 3 & 0x70)); }

struct Deferred {
    std::function<void()> work;
    unsigned group;
};

struct Queue {
    std::vector<Deferred> items;
    unsigned open_group = 0;
};

Queue queues[simt::MAX_FIBRES][simt::UNITS];

// One row of an operand: its 16 values.
using Row = std::array<float, 16>;

void put_pair(Row& row, unsigned column, u32 pair) {
    row[column] = __uint_as_float(pair << 16);
    row[column + 1] = __uint_as_float(pair & 0xffff0000u);
}

// Lanes hold rows in fours. Lane `t` of a four has columns 2t and 2t + 1 in one register, and 8 further in another.
template <size_t COUNT>
std::array<Row, COUNT> collect_rows(u32 left, u32 right, unsigned first) {
    const uint64_t* lanes = simt::exchange(ALL_LANES, u64(right) << 32 | left);
    std::array<Row, COUNT> rows;
    for (unsigned lane = 0; lane < 4 * COUNT; lane++) {
        put_pair(rows[lane / 4], lane % 4 * 2, lanes[4 * first + lane]);
        put_pair(rows[lane / 4], lane % 4 * 2 + 8, lanes[4 * first + lane] >> 32);
    }
    return rows;
}

// The lane's two rows of weights.
std::array<Row, 2> collect_weights(const u32* weights) {
    const Row upper = collect_rows<1>(weights[0], weights[2], lane_id() / 4)[0];
    return {upper, collect_rows<1>(weights[1], weights[3], lane_id() / 4)[0]};
}

void add_products(float* sums, const std::array<Row, 2>& weights, const std::array<Row, 2>& tokens) {
    for (unsigned i = 0; i < 4; i++) {
        float sum = 0;
        for (unsigned column = 0; column < 16; column++) sum += weights[i / 2][column] * tokens[i % 2][column];
        sums[i] += sum;
    }
}

struct BarrierState {
    u16 arrivals, missing;
    u32 phase : 1;
    int bytes : 31;

    static BarrierState& of(Barrier barrier) { return *reinterpret_cast<BarrierState*>(shared_at(barrier.address)); }

    void add_bytes(int more) {
        bytes += more;
        if (missing == 0 && bytes == 0) *this = {arrivals, arrivals, phase ^ 1u, 0};
    }
};

// Calls `action(value in shared memory, value in the matrix or null)` for each place in a box.
template <class Action>
void for_each_in_box(const BoxedMatrix& matrix, u32 shared, u64 left, u64 top, Action action) {
    if (shared % 1024) simt::fail("a swizzled box is not aligned");
    for (u32 row = 0; row < matrix.box_rows; row++) {
        for (u32 column = 0; column < 64; column++) {
            const bool is_inside = top + row < matrix.rows && left + column < matrix.columns;
            u8* global = is_inside ? matrix.address + (top + row) * matrix.row_bytes + 2 * (left + column) : nullptr;
            action(*reinterpret_cast<u16*>(swizzled(shared + row * 128 + 2 * column)), reinterpret_cast<u16*>(global));
        }
    }
}

u32 round_to_bf16(float value) {
    const u32 bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace

void simt::defer(Unit unit, std::function<void()> work) {
    Queue& queue = queues[fibre][unit];
    queue.items.push_back({std::move(work), queue.open_group});
}

void simt::commit(Unit unit) { queues[fibre][unit].open_group++; }

void simt::finish_all_but(Unit unit, unsigned groups) {
    Queue& queue = queues[fibre][unit];
    auto item = queue.items.begin();
    for (; item != queue.items.end() && item->group + groups < queue.open_group; ++item) item->work();
    queue.items.erase(queue.items.begin(), item);
}

void simt::defer_wgmma(unsigned tokens, float* sums, const unsigned* weights, uint64_t descriptor) {
    if (descriptor >> 62 != 1) fail("only the 128-byte swizzle is known here");
    const u32 start = (descriptor & 0x3fff) << 4, group_stride = (descriptor >> 32 & 0x3fff) << 4;
    defer(PRODUCTS, [=] {
        const auto rows = collect_weights(weights);
        for (unsigned group = 0; group < tokens / 8; group++) {
            std::array<Row, 2> inputs;
            for (unsigned i = 0; i < 16; i++) {
                const u32 token = lane_id() % 4 * 2 + i / 8, address = start + group * group_stride + token * 128 + i % 8 * 4;
                put_pair(inputs[i / 8], i % 8 * 2, *reinterpret_cast<u32*>(swizzled(address)));
            }
            add_products(sums + 4 * group, rows, inputs);
        }
    });
}

unsigned shared_address(const void* pointer) { return static_cast<const u8*>(pointer) - shared_at(SHARED_START) + SHARED_START; }

void copy_async(uint4* to, const void* from, bool exists) {
    *to = {~0u, ~0u, ~0u, ~0u};
    simt::defer(simt::COPIES, [=] { *to = exists ? *static_cast<const uint4*>(from) : uint4{}; });
}

uint4 load_matrices(const uint4* row) {
    const uint64_t* rows = simt::exchange(ALL_LANES, uint64_t(row));
    const auto word = [&](u32 matrix) { return reinterpret_cast<const u32*>(rows[matrix * 8 + lane_id() / 4])[lane_id() % 4]; };
    return {word(0), word(1), word(2), word(3)};
}

void mma(float* sums, const unsigned* weights, unsigned input_low, unsigned input_high) {
    const auto rows = collect_weights(weights);
    add_products(sums, rows, collect_rows<2>(input_low, input_high, lane_id() % 4 * 2));
}

unsigned round_pair(float low, float high) { return round_to_bf16(low) | round_to_bf16(high) << 16; }

void init_barrier(Barrier barrier, u32 arrivals) { BarrierState::of(barrier) = {u16(arrivals), u16(arrivals), 0, 0}; }

void arrive_expecting(Barrier barrier, u32 bytes) {
    BarrierState& state = BarrierState::of(barrier);
    if (state.missing-- == 0) simt::fail("too many threads arrive at a barrier");
    state.add_bytes(bytes);
}

bool has_phase_ended(Barrier barrier, u32 parity) { return BarrierState::of(barrier).phase != parity; }

void wait_for_phase(Barrier barrier, u32 parity) {
    simt::wait_until([=] { return has_phase_ended(barrier, parity); });
}

void copy_bulk(u32 to, const void* from, u32 bytes, Barrier barrier, u64) {
    if ((to | u64(from) | bytes) % 16) simt::fail("a bulk copy is not aligned");
    std::memcpy(shared_at(to), from, bytes);
    BarrierState::of(barrier).add_bytes(-bytes);
}

void copy_box(u32 to, const TensorMap* map, u32 column, u32 row, Barrier barrier) {
    const BoxedMatrix& matrix = *reinterpret_cast<const BoxedMatrix*>(map);
    for_each_in_box(matrix, to, column, row, [](u16& shared, const u16* global) { shared = global ? *global : 0; });
    BarrierState::of(barrier).add_bytes(-128 * matrix.box_rows);
}

void store_box(const TensorMap* map, u32 column, u32 row, u32 from) {
    simt::defer(simt::BOXES, [=, matrix = *reinterpret_cast<const BoxedMatrix*>(map)] {
        for_each_in_box(matrix, from, column, row, [](u16 shared, u16* global) { if (global) *global = shared; });
    });
    simt::commit(simt::BOXES);
}

float2 load_from_block(const float2* place, u32 rank) {
    return *reinterpret_cast<const float2*>(static_cast<u8*>(simt::shared_of_block(rank)) + (shared_address(place) - SHARED_START));
}
