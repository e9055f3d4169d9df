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

constexpr unsigned MAX_THREADS = 1024, STACK_WORDS = 8192 + 8;

struct Rendezvous {
    unsigned arrived = 0, round = 0;
};

struct Warp : Rendezvous {
    // A lane may enter the next round while others still read this one's values.
    uint64_t values[2][32];
};

alignas(16) void* stacks[MAX_THREADS][STACK_WORDS];
void* saved[MAX_THREADS];
void* launcher;
bool finished[MAX_THREADS];
Warp warps[MAX_THREADS / 32];
Rendezvous block;
unsigned running, stalls;
const std::function<void()>* body;

void yield() {
    if (++stalls > 2 * blockDim.x) fail("threads wait at a collective that the others never reach");
    const unsigned me = threadIdx.x;
    do {
        threadIdx.x = threadIdx.x + 1 == blockDim.x ? 0 : threadIdx.x + 1;
    } while (finished[threadIdx.x]);
    if (threadIdx.x != me) simt_switch(&saved[me], saved[threadIdx.x]);
}

void meet(Rendezvous& point, unsigned parties) {
    const unsigned round = point.round;
    stalls = 0;
    if (++point.arrived == parties) point = {0, round + 1};
    while (point.round == round) yield();
}

void start() {
    (*body)();
    finished[threadIdx.x] = true;
    stalls = 0;
    if (--running == 0) simt_switch(&saved[threadIdx.x], launcher);
    yield();
}

}  // namespace

void fail(const char* message) {
    std::fprintf(stderr, "mock CUDA driver: %s\n", message);
    std::abort();
}

const uint64_t* exchange(unsigned mask, uint64_t value) {
    if (mask != ~0u) fail("only whole warps can take part in a collective");
    Warp& warp = warps[threadIdx.x / 32];
    uint64_t* values = warp.values[warp.round % 2];
    values[threadIdx.x % 32] = value;
    meet(warp, 32);
    return values;
}

void* dynamic_shared;

void pause() {
    stalls = 0;
    yield();
}

void block_barrier() { meet(block, blockDim.x); }

void run(unsigned blocks, unsigned threads, const std::function<void()>& kernel) {
    if (blocks == 0 || threads == 0 || threads > MAX_THREADS) fail("the launch has an invalid shape");
    body = &kernel;
    gridDim = {blocks, 1, 1};
    blockDim = {threads, 1, 1};
    for (blockIdx = {}; blockIdx.x < blocks; blockIdx.x++) {
        for (unsigned thread = 0; thread < threads; thread++) {
            // Six registers, then the address to resume at, placed so that the stack is aligned as after a call.
            void** top = stacks[thread] + STACK_WORDS;
            top[-2] = reinterpret_cast<void*>(start);
            saved[thread] = top - 8;
            finished[thread] = false;
        }
        running = threads;
        threadIdx = {};
        simt_switch(&launcher, saved[0]);
    }
}

}  // namespace simt
