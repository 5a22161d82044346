// One thread block as a set of fibers.
//
// The lanes of a warp take turns from one collective to the next, and a warp runs on until a
// barrier. So the first warp is as far ahead of the last as the barriers let it be.

#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace emulator {

struct Kernel {
    const char* name;
    void (*run)(const void* params);
    uint32_t params_bytes;
    uint32_t max_threads;
    const Kernel* next;
};

struct Dim {
    uint32_t x, y;
};

// Where a thread stops. Threads that wait for each other must agree on the kind and the line.
enum Stop : uint32_t { EXIT, BARRIER, SHUFFLE, BALLOT, MMA, LDMATRIX, STOP_KINDS };

constexpr uint32_t site(Stop stop, uint32_t line) { return line * STOP_KINDS + stop; }

// What the lanes of the running warp hand to a collective, and what they get back. Results are
// written only when the last lane arrives, by when every lane has read the previous ones.
struct alignas(32) Exchange {
    uint32_t a[16][8];    // [row][pair along k]
    uint32_t b[2][8][8];  // [product][pair along k][column]
    float c[2][16][8];    // [product][row][column]; a lane touches only its own elements
    uint32_t loaded[32][4];
    const void* rows[32];
    uint64_t offered[32];
    uint64_t shared[32];
    uint32_t votes;
};

struct Block {
    Exchange exchange;
    Dim index, size, grid;
    char* shared;
    size_t shared_bytes;
    uint32_t warp_site, block_site;
    // By cp.async, in the whole launch so far.
    uint64_t fetched_bytes;
};

struct Context {
    void *rsp, *rbp, *rip;
};

struct Copy {
    void* to;
    uint64_t group;
    uint64_t data[2];
};

struct Fiber {
    Context context;
    Block* block;
    // Both are rings, in running order.
    Fiber *next_in_warp, *next_in_block;
    Dim index;
    bool first_in_warp, last_in_warp, in_first_warp, last_in_block;
    uint64_t committed_groups;
    std::vector<Copy> copies;
};

// Null outside a launch.
extern __thread Fiber* self __attribute__((visibility("hidden")));

// Ends the launch with an error that names the kernel and the thread.
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));
[[noreturn]] void diverged(uint32_t site, uint32_t expected);

void multiply_tiles(Exchange& exchange, int products);
void load_matrices(Block& block);
void start_copy(void* shared, const void* global, bool valid);
void land_copies(uint32_t groups_left);

// Inline, with every register clobbered, so the compiler saves only the live ones. All lanes resume
// at one address, which makes the jump predictable.
[[gnu::always_inline]] inline void switch_context(Context* from, Context* to) {
    asm volatile(
        "lea 1f(%%rip), %%rax\n\t"
        "mov %%rsp, 0(%0)\n\t"
        "mov %%rbp, 8(%0)\n\t"
        "mov %%rax, 16(%0)\n\t"
        "mov 0(%1), %%rsp\n\t"
        "mov 8(%1), %%rbp\n\t"
        "jmp *16(%1)\n"
        "1:"
        : "+D"(from), "+S"(to)
        :
        : "memory", "cc", "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14",
          "r15", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9",
          "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15");
}

[[gnu::always_inline]] inline void yield_to(Fiber* from, Fiber* to) {
    self = to;
    switch_context(&from->context, &to->context);
}

[[gnu::always_inline]] inline void agree(bool first, uint32_t& expected, uint32_t site) {
    if (first) expected = site;
    else if (expected != site) diverged(site, expected);
}

// Waits for the rest of the warp. The last lane to arrive does the work for all.
template <class Work> [[gnu::always_inline]] inline void meet_warp(uint32_t site, Work work) {
    Fiber* fiber = self;
    agree(fiber->first_in_warp, fiber->block->warp_site, site);
    if (fiber->last_in_warp) work();
    yield_to(fiber, fiber->next_in_warp);
}

[[gnu::always_inline]] inline void arrive_at_barrier(Fiber* fiber, uint32_t site) {
    agree(fiber->first_in_warp, fiber->block->warp_site, site);
    if (fiber->last_in_warp) agree(fiber->in_first_warp, fiber->block->block_site, site);
}

[[gnu::always_inline]] inline void meet_block(uint32_t site) {
    Fiber* fiber = self;
    arrive_at_barrier(fiber, site);
    yield_to(fiber, fiber->next_in_block);
}

}  // namespace emulator
