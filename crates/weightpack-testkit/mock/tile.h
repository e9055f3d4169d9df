// The host's forms of the PTX in tile_ampere.cuh and tile_hopper.cuh.
//
// Each asynchronous instruction takes effect at whichever moment would expose a missing wait. A bulk copy lands at once.
// `copy_async` spoils its target at once and lands only when it is waited for. `wgmma` and `store_box` read their operands
// only when they are waited for.
#pragma once

#include <cassert>

#include "simt.h"

namespace simt {
// A thread's asynchronous work of each kind is waited for in groups.
enum Unit { COPIES, PRODUCTS, BOXES, UNITS };
void defer(Unit unit, std::function<void()> work);
void commit(Unit unit);
void finish_all_but(Unit unit, unsigned groups);
void defer_wgmma(unsigned tokens, float* sums, const unsigned* weights, uint64_t descriptor);
}  // namespace simt

unsigned shared_address(const void* pointer);
void copy_async(uint4* to, const void* from, bool exists = true);
inline void commit_copies() { simt::commit(simt::COPIES); }
template <unsigned PENDING> void wait_for_copies() { simt::finish_all_but(simt::COPIES, PENDING); }
uint4 load_matrices(const uint4* row);
void mma(float* sums, const unsigned* weights, unsigned input_low, unsigned input_high);
unsigned round_pair(float low, float high);

#include "../../weightpack-cuda/kernels/tile_hopper.cuh"

inline bool elect_lane() { return __syncwarp(), lane_id() == 0; }
void init_barrier(Barrier barrier, u32 arrivals);
inline void publish_barriers() {}
void arrive_expecting(Barrier barrier, u32 bytes);
inline void arrive(Barrier barrier) { arrive_expecting(barrier, 0); }
bool has_phase_ended(Barrier barrier, u32 parity);
void wait_for_phase(Barrier barrier, u32 parity);

inline u64 cache_policy(bool) { return 0; }
void copy_bulk(u32 to, const void* from, u32 bytes, Barrier barrier, u64 policy);
inline void prefetch_map(const TensorMap*) {}
void copy_box(u32 to, const TensorMap* map, u32 column, u32 row, Barrier barrier);
inline void publish_shared() {}
void store_box(const TensorMap* map, u32 column, u32 row, u32 from);
template <u32 PENDING> void wait_for_boxes() { simt::finish_all_but(simt::BOXES, PENDING); }

inline void sync_threads(u32 number, u32 threads) { simt::numbered_barrier(number, threads); }
inline void sync_cluster() { simt::cluster_barrier(); }
float2 load_from_block(const float2* place, u32 rank);

template <u32 COUNT> void lower_registers() {}
template <u32 COUNT> void raise_registers() {}
template <class T> void fence_register(T&) {}
inline void begin_wgmma() {}
inline void commit_wgmma() { simt::commit(simt::PRODUCTS); }
template <u32 TOKENS> void wgmma(float* sums, const u32* weights, u64 input) { simt::defer_wgmma(TOKENS, sums, weights, input); }

template <u32 PENDING>
void wait_for_wgmma() {
    simt::finish_all_but(simt::PRODUCTS, PENDING);
    __syncwarp();
}
