// One thread block as a set of fibers.
//
// The lanes of a warp take turns from one collective to the next, and a warp runs on until a
// barrier. So the first warp is as far ahead of the last as the barriers let it be.
//
// A lane that stops only leaves its operands in its `Fiber`. After the last lane, the host's own
// stack checks that they all agree, and does the work for the whole warp.

#pragma once

#include <cstddef>
#include <cstdint>

#include "memory.h"

// The emulator's own code inside a kernel. Its pointers need no check of their alignment.
#define TRUSTED inline __attribute__((always_inline, no_sanitize("alignment")))

namespace emulator {

constexpr uint32_t LANES = 32;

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
enum Stop : uint32_t { EXIT, BARRIER, SHUFFLE, BALLOT, MMA, LDMATRIX, STOP_KINDS = 8 };

constexpr uint32_t site(Stop stop, uint32_t line) { return line * STOP_KINDS + stop; }

struct Block {
    Dim index, size, grid;
    char* shared;
    size_t shared_bytes;
    // What copies in flight will bring to shared memory, at the same offsets.
    char* in_flight;
    // By cp.async, in the whole launch so far.
    uint64_t fetched_bytes;
    // Of the running warp's last shuffle and ballot. They are written only once every lane has
    // stopped again, and so has read the previous ones.
    uint64_t shuffled[LANES];
    uint32_t votes;
    bool any_vote;
};

struct Context {
    void *rsp, *rbp, *rip;
};

struct Copy {
    uint32_t offset, group;
};

struct alignas(64) Fiber {
    Context context;
    // The next lane's, or after a warp's last lane the host's.
    Context* next;
    uint32_t site, thread;
    // Of the collective at `site`.
    union {
        uint64_t offered;
        const void* row;
    };
    void* results;
    alignas(16) uint32_t a[4], b[4];
    Block* block;
    // The copies in flight, oldest first, and the end of the room for them.
    Copy *oldest_copy, *next_copy, *copies_end;
    uint32_t committed_groups;
};

// None of these changes while a kernel's function runs on a fiber, so the compiler may ask once.
[[gnu::const]] Fiber* this_fiber() noexcept;
[[gnu::const]] Block* block_of(const Fiber*) noexcept;
[[gnu::const]] Context* next_of(const Fiber*) noexcept;
[[gnu::const]] uint32_t thread_of(const Fiber*) noexcept;
[[gnu::const, gnu::assume_aligned(16)]] char* shared_of(const Block*) noexcept;

TRUSTED Block* this_block() { return block_of(this_fiber()); }
TRUSTED char* shared_start() { return shared_of(this_block()); }

// Ends the launch with an error that names the kernel and the thread.
[[noreturn]] void fail(const Fiber& fiber, const char* format, ...)
    __attribute__((format(printf, 2, 3)));

// These take a warp's fibers, by lane.
void multiply_tiles(Fiber* lanes);
void load_matrices(const Block& block, Fiber* lanes);

[[noreturn]] void fail_shared(const Block& block, const Fiber& fiber, size_t offset,
                              const char* instruction);
void make_room_for_copy(Fiber& fiber);

// Whether these are 16 aligned bytes of shared memory. The rotation makes a misaligned offset huge.
TRUSTED bool is_shared_vector(const Block& block, size_t offset) {
    return (offset >> 4 | offset << 60) < block.shared_bytes / 16;
}

// On a GPU the bytes arrive at any time before the wait, so neither old nor new ones may be read.
TRUSTED void start_copy(void* shared, const void* global, bool valid) {
    Block& block = *this_block();
    Fiber& fiber = *this_fiber();
    const size_t offset = uintptr_t(shared) - uintptr_t(shared_start());
    if (!is_shared_vector(block, offset)) fail_shared(block, fiber, offset, "cp.async");
    if (uintptr_t(global) % 16) fail(fiber, "cp.async from %p is misaligned", global);
    if (__builtin_expect(fiber.next_copy == fiber.copies_end, false)) make_room_for_copy(fiber);
    *fiber.next_copy++ = {uint32_t(offset), fiber.committed_groups};
    if (valid) {
        // Later lanes mostly read on from here.
        __builtin_prefetch(static_cast<const char*>(global) + 192);
        __builtin_memcpy(block.in_flight + offset, global, 16);
        block.fetched_bytes += 16;
    } else {
        __builtin_memset(block.in_flight + offset, 0, 16);
    }
    __builtin_memset(shared, POISON, 16);
}

TRUSTED void land_copies(uint32_t groups_left) {
    Fiber& fiber = *this_fiber();
    Copy *copy = fiber.oldest_copy, *const end = fiber.next_copy;
    const uint32_t committed = fiber.committed_groups;
    char *const to = shared_start(), *const from = this_block()->in_flight;
    for (; copy != end && copy->group + groups_left < committed; ++copy) {
        const size_t offset = copy->offset;
        __builtin_memcpy(to + offset, from + offset, 16);
    }
    fiber.oldest_copy = copy;
}

// Inline, with every register clobbered, so the compiler saves only the live ones. All lanes resume
// at one address, which makes the jump predictable.
TRUSTED void switch_context(Context* from, Context* to) {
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

// Returns once the rest of the warp or block has stopped there too, and the work is done.
TRUSTED void stop_at(Fiber& fiber, uint32_t site) {
    fiber.site = site;
    switch_context(&fiber.context, next_of(&fiber));
}

}  // namespace emulator
