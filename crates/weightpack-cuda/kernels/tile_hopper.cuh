// The instructions of compute 9.0 that the products use. The tests' host build has its own forms.
#pragma once
#include "tile_ampere.cuh"

// The driver's description of an array, for the copy engine.
struct alignas(64) TensorMap {
    u64 opaque[16];
};

// A barrier in shared memory. A phase ends when its threads have arrived and the bytes that it expects have landed.
// It takes 8 bytes. Here and below, a place in shared memory is its `shared_address`.
struct Barrier {
    u32 address;
};

#ifdef __CUDACC__
// True in one lane of the warp, all of which must call it.
INLINE bool elect_lane() {
    u32 is_elected;
    asm volatile("{ .reg .pred chosen; elect.sync _|chosen, 0xffffffff; selp.u32 %0, 1, 0, chosen; }" : "=r"(is_elected));
    return is_elected;
}

INLINE void init_barrier(Barrier barrier, u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier.address), "r"(arrivals) : "memory");
}

// Lets the copy engine see the barriers that this thread has initialised.
INLINE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

INLINE void arrive(Barrier barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier.address) : "memory");
}

INLINE void arrive_expecting(Barrier barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier.address), "r"(bytes)
                 : "memory");
}

// Waits until the latest phase of this parity has ended. A new barrier counts as having ended an odd one.
INLINE void wait_for_phase(Barrier barrier, u32 parity) {
    asm volatile(
        "{ .reg .pred ended;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "@!ended bra again; }" ::"r"(barrier.address), "r"(parity)
        : "memory");
}

INLINE bool has_phase_ended(Barrier barrier, u32 parity) {
    u32 has_ended;
    asm volatile("{ .reg .pred ended; mbarrier.test_wait.parity.shared::cta.b64 ended, [%1], %2; selp.u32 %0, 1, 0, ended; }"
                 : "=r"(has_ended)
                 : "r"(barrier.address), "r"(parity)
                 : "memory");
    return has_ended;
}

// Whether the L2 cache should drop what a copy reads before anything else.
INLINE u64 cache_policy(bool is_read_once) {
    u64 first, normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
    return is_read_once ? first : normal;
}

INLINE void copy_bulk(u32 to, const void* from, u32 bytes, Barrier barrier, u64 policy) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(barrier.address), "l"(policy)
                 : "memory");
}

INLINE void prefetch_map(const TensorMap* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory"); }

// Copies a box of the array, with zeros for what lies outside.
INLINE void copy_box(u32 to, const TensorMap* map, u32 column, u32 row, Barrier barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
                 ::"r"(to), "l"(map), "r"(column), "r"(row), "r"(barrier.address)
                 : "memory");
}

// Lets the copy engine see what this thread has written to shared memory.
INLINE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Starts writing a box of the array, apart from what lies outside.
INLINE void store_box(const TensorMap* map, u32 column, u32 row, u32 from) {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3]; cp.async.bulk.commit_group;"
                 ::"l"(map), "r"(column), "r"(row), "r"(from)
                 : "memory");
}

// Waits until at most PENDING of this thread's boxes are still to be read from shared memory.
template <u32 PENDING>
INLINE void wait_for_boxes() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory"); }

// One of the block's numbered barriers, for this many threads. Number 0 is that of `__syncthreads`.
INLINE void sync_threads(u32 number, u32 threads) { asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory"); }

// A barrier for the threads of the cluster that have not ended.
INLINE void sync_cluster() { asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory"); }

// Reads the same place in the shared memory of another block of the cluster.
INLINE float2 load_from_block(const float2* place, u32 rank) {
    float2 value;
    asm volatile(
        "{ .reg .b32 there; mapa.shared::cluster.u32 there, %2, %3; ld.shared::cluster.v2.f32 {%0, %1}, [there]; }"
        : "=f"(value.x), "=f"(value.y)
        : "r"(shared_address(place)), "r"(rank)
        : "memory");
    return value;
}

// A whole warpgroup gives up registers, or takes those that another gave up.
template <u32 COUNT>
INLINE void lower_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <u32 COUNT>
INLINE void raise_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// A group of `wgmma` runs in the background. Its registers may not be touched until it has been waited for.
INLINE void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <u32 PENDING>
INLINE void wait_for_wgmma() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Keeps the compiler from moving a register's reads and writes past this point.
INLINE void fence_register(float& value) { asm volatile("" : "+f"(value)::"memory"); }
INLINE void fence_register(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

// Adds the product of 64 x 16 weights, in a warpgroup's registers, and TOKENS tokens, in shared memory, to the sums.
template <u32 TOKENS>
INLINE void wgmma(float* sums, const u32* weights, u64 input);

// The instruction names each of its registers, so the lists are built up by size.
#define SUMS_4(at) "+f"(sums[at]), "+f"(sums[at + 1]), "+f"(sums[at + 2]), "+f"(sums[at + 3])
#define SUMS_8(at) SUMS_4(at), SUMS_4(at + 4)
#define SUMS_16(at) SUMS_8(at), SUMS_8(at + 8)
#define SUMS_32(at) SUMS_16(at), SUMS_16(at + 16)
#define SUMS_64(at) SUMS_32(at), SUMS_32(at + 32)
#define NAMES_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define NAMES_64 NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_128 NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
    ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define NAMES_160 NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define NAMES_176 NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define NAMES_192 NAMES_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define NAMES_256 NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
    ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define WGMMA(TOKENS, OPERANDS, ...)                                                                        \
    template <>                                                                                             \
    INLINE void wgmma<TOKENS>(float* sums, const u32* weights, u64 input) {                                 \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #TOKENS "k16.f32.bf16.bf16 {" NAMES_##TOKENS "}, " \
                     OPERANDS ", 1, 1, 1, 0;"                                                               \
                     : __VA_ARGS__                                                                          \
                     : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "l"(input));     \
    }
WGMMA(32, "{%16,%17,%18,%19}, %20", SUMS_16(0))
WGMMA(64, "{%32,%33,%34,%35}, %36", SUMS_32(0))
WGMMA(128, "{%64,%65,%66,%67}, %68", SUMS_64(0))
WGMMA(160, "{%80,%81,%82,%83}, %84", SUMS_64(0), SUMS_16(64))
WGMMA(176, "{%88,%89,%90,%91}, %92", SUMS_64(0), SUMS_16(64), SUMS_8(80))
WGMMA(192, "{%96,%97,%98,%99}, %100", SUMS_64(0), SUMS_32(64))
WGMMA(256, "{%128,%129,%130,%131}, %132", SUMS_64(0), SUMS_64(64))
#endif

// Describes tokens in shared memory to `wgmma`: rows of 128 bytes with the copy engine's 128-byte swizzle, in groups of
// eight that lie 1,024 bytes apart. The first must be aligned to that. Adding 2 moves on by 16 columns.
INLINE u64 describe_input(u32 input) {
    return ((input & 0x3ffff) >> 4 | 1 << 16) | u64(1024 >> 4) << 32 | u64(1) << 62;
}
