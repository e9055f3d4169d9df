// The fibres behind simt.h, for x86-64. Built without sanitizers, since it swaps stacks.
#include "simt.h"

#include <cstdio>
#include <cstdlib>

Dim3 threadIdx, blockIdx, blockDim, gridDim;

// Saves the callee-saved registers and the stack pointer in *from, and resumes the stack `to`.
extern "C" void simt_switch(void** from, void* to);
asm(R"(
    .pushsection .text
    .hidden simt_switch
    .globl simt_switch
simt_switch:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
    .popsection
)");

namespace simt {
namespace {

constexpr unsigned STACK_WORDS = 8192 + 8, BARRIERS = 16;

struct Rendezvous {
    unsigned arrived = 0, round = 0;
};

struct Warp : Rendezvous {
    // A lane may enter the next round while others still read this one's values.
    uint64_t values[2][32];
};

alignas(16) void* stacks[MAX_FIBRES][STACK_WORDS];
void* saved[MAX_FIBRES];
void* launcher;
bool finished[MAX_FIBRES];
Warp warps[MAX_CLUSTER][MAX_THREADS / 32];
Rendezvous barriers[MAX_CLUSTER][BARRIERS], cluster;
Launch launch;
unsigned fibres, first_block, running, stalls;
const std::function<void()>* body;

unsigned rank() { return blockIdx.x - first_block; }

void enter_first_fibre() {
    fibre = 0;
    threadIdx = {};
    blockIdx = {first_block};
    dynamic_shared = launch.shared[0];
}

void yield() {
    if (++stalls > 2 * fibres) fail("threads wait at a collective that the others never reach");
    const unsigned me = fibre;
    do {
        if (++fibre == fibres) {
            enter_first_fibre();
        } else if (++threadIdx.x == blockDim.x) {
            threadIdx.x = 0;
            blockIdx.x++;
            dynamic_shared = launch.shared[rank()];
        }
    } while (finished[fibre]);
    if (fibre != me) simt_switch(&saved[me], saved[fibre]);
}

// The number of parties may fall while some wait.
void meet(Rendezvous& point, const unsigned& parties) {
    const unsigned round = point.round;
    stalls = 0;
    point.arrived++;
    while (point.round == round) {
        if (point.arrived == parties) {
            point = {0, round + 1};
        } else {
            yield();
        }
    }
}

void start() {
    (*body)();
    finished[fibre] = true;
    stalls = 0;
    if (--running == 0) simt_switch(&saved[fibre], launcher);
    yield();
}

}  // namespace

void fail(const char* message) {
    std::fprintf(stderr, "mock CUDA driver: %s\n", message);
    std::abort();
}

const uint64_t* exchange(unsigned mask, uint64_t value) {
    if (mask != ~0u) fail("only whole warps can take part in a collective");
    Warp& warp = warps[rank()][threadIdx.x / 32];
    uint64_t* values = warp.values[warp.round % 2];
    values[threadIdx.x % 32] = value;
    meet(warp, 32);
    return values;
}

void* dynamic_shared;
unsigned fibre;

void pause() {
    stalls = 0;
    yield();
}

void wait_until(const std::function<bool()>& holds) {
    while (!holds()) yield();
    stalls = 0;
}

void block_barrier() { numbered_barrier(0, blockDim.x); }
void numbered_barrier(unsigned number, unsigned threads) { meet(barriers[rank()][number], threads); }
void cluster_barrier() { meet(cluster, running); }

void* shared_of_block(unsigned rank) {
    if (rank >= launch.cluster) fail("the cluster has no such block");
    const bool* first = finished + rank * blockDim.x;
    if (std::find(first, first + blockDim.x, false) == first + blockDim.x) fail("a block's memory is read after its end");
    return launch.shared[rank];
}

void run(const Launch& shape, const std::function<void()>& kernel) {
    launch = shape;
    fibres = launch.cluster * launch.threads;
    const bool fits = launch.threads <= MAX_THREADS && launch.cluster <= MAX_CLUSTER && fibres <= MAX_FIBRES;
    if (launch.blocks == 0 || fibres == 0 || !fits || launch.blocks % launch.cluster) fail("the launch has an invalid shape");
    body = &kernel;
    gridDim = {launch.blocks, 1, 1};
    blockDim = {launch.threads, 1, 1};
    for (first_block = 0; first_block < launch.blocks; first_block += launch.cluster) {
        for (unsigned each = 0; each < fibres; each++) {
            // Six registers, then the address to resume at, placed so that the stack is aligned as after a call.
            void** top = stacks[each] + STACK_WORDS;
            top[-2] = reinterpret_cast<void*>(start);
            saved[each] = top - 8;
            finished[each] = false;
        }
        running = fibres;
        enter_first_fibre();
        simt_switch(&launcher, saved[0]);
    }
}

}  // namespace simt
