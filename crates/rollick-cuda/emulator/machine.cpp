// Runs a launch block by block, and turns a kernel's faults into errors. Rust calls the functions
// at the end.

#include <setjmp.h>
#include <signal.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <list>
#include <mutex>
#include <vector>

#include "block.h"
#include "memory.h"

namespace emulator {
namespace {

constexpr uint32_t MAX_THREADS = 1024;

struct Machine : Block {
    Machine(bool reverse, size_t max_shared)
        : reverse(reverse), shared_region(max_shared, 16), in_flight_bytes(max_shared + 4096) {}

    bool reverse;
    Region shared_region;
    std::vector<char> in_flight_bytes;
    std::list<Region> allocations;

    // By thread. A fiber lasts as long as the machine, and runs that thread of every block.
    Stacks stacks{MAX_THREADS};
    Fiber fibers[MAX_THREADS];
    std::vector<Copy> copies[MAX_THREADS];
    uint32_t started = 0;

    const Kernel* kernel = nullptr;
    std::vector<std::max_align_t> params;
    Context host;
    sigjmp_buf on_failure;
    char error[400];

    // The i-th of n threads or blocks to run.
    uint64_t in_order(uint64_t i, uint64_t n) const { return reverse ? n - 1 - i : i; }
};

// Null outside a launch.
__thread Machine* running;

[[noreturn]] void run_fiber() {
    Machine& machine = *running;
    Fiber& fiber = *this_fiber();
    std::vector<Copy>& copies = machine.copies[fiber.thread];
    for (;;) {
        fiber.committed_groups = 0;
        fiber.oldest_copy = fiber.next_copy = copies.data();
        machine.kernel->run(machine.params.data());
    }
}

bool start_fibers(Machine& machine, uint32_t threads) {
    for (uint32_t& thread = machine.started; thread < threads; thread++) {
        char* top = machine.stacks.open(thread);
        if (!top) return false;
        Fiber& fiber = machine.fibers[thread] = {};
        // A call would have pushed 8 bytes.
        fiber.context = {top - 8, nullptr, reinterpret_cast<void*>(run_fiber)};
        fiber.block = &machine;
        fiber.thread = thread;
        const bool is_last = thread % LANES == machine.in_order(LANES - 1, LANES);
        fiber.next = is_last ? &machine.host : &(&fiber)[machine.reverse ? -1 : 1].context;
    }
    return true;
}

void agree(const Fiber& fiber, uint32_t expected) {
    if (fiber.site == expected) return;
    static const char* const names[] = {"the kernel's end", "a barrier", "a shuffle",
                                        "a ballot",         "an mma",    "an ldmatrix"};
    char places[2][64];
    for (int i = 0; i < 2; i++) {
        const uint32_t site = i ? expected : fiber.site, stop = site % STOP_KINDS;
        snprintf(places[i], sizeof places[i], stop == EXIT ? "%s" : "%s on line %u", names[stop],
                 site / STOP_KINDS);
    }
    fail(fiber, "diverged: it reached %s, and others reached %s", places[0], places[1]);
}

// Runs the warp up to a barrier or the kernel's end, and returns the lane that got there first.
const Fiber& run_warp(Machine& machine, Fiber* lanes) {
    Fiber& first = lanes[machine.in_order(0, LANES)];
    for (;;) {
        switch_context(&machine.host, &first.context);
        uint32_t differences = 0;
#pragma GCC unroll 32
        for (uint32_t lane = 0; lane < LANES; lane++) differences |= lanes[lane].site ^ first.site;
        for (uint32_t turn = 0; differences && turn < LANES; turn++)
            agree(lanes[machine.in_order(turn, LANES)], first.site);

        switch (first.site % STOP_KINDS) {
            case SHUFFLE:
#pragma GCC unroll 32
                for (uint32_t lane = 0; lane < LANES; lane++)
                    machine.shuffled[lane] = lanes[lane].offered;
                break;
            case BALLOT: {
                uint32_t votes = 0;
#pragma GCC unroll 32
                for (uint32_t lane = 0; lane < LANES; lane++) votes |= lanes[lane].offered << lane;
                machine.votes = votes;
                break;
            }
            case MMA:
                multiply_tiles(lanes);
                break;
            case LDMATRIX:
                load_matrices(machine, lanes);
                break;
            default:
                return first;
        }
    }
}

[[gnu::noinline]] void run_block(Machine& machine) {
    machine.shared_region.reuse(machine.shared_bytes);
    machine.shared = machine.shared_region.start;
    // A quarter of a page from shared memory, so that the two use different sets of the cache.
    char* spare = machine.in_flight_bytes.data();
    machine.in_flight = spare + (uintptr_t(machine.shared) + 1024 - uintptr_t(spare)) % 4096;
    const uint32_t warps = machine.size.x / LANES;
    uint32_t reached;
    do {
        for (uint32_t turn = 0; turn < warps; turn++) {
            Fiber* lanes = machine.fibers + machine.in_order(turn, warps) * LANES;
            const Fiber& first = run_warp(machine, lanes);
            if (turn == 0) reached = first.site;
            agree(first, reached);
        }
    } while (reached != site(EXIT, 0));
    if (!machine.shared_region.canaries_intact())
        fail(machine.fibers[0], "the block wrote outside shared memory");
}

struct sigaction previous_actions[NSIG];

void on_signal(int number, siginfo_t* info, void* context) {
    if (running) {
        const uintptr_t stack = static_cast<ucontext_t*>(context)->uc_mcontext.gregs[REG_RSP];
        const size_t thread = running->stacks.index_of(stack);
        // The host's stack works for a whole warp.
        const Fiber& fiber = running->fibers[thread < running->started ? thread : 0];
        // The kernels are compiled to trap on a misaligned access.
        if (number == SIGILL) fail(fiber, "misaligned access");
        if (number == SIGFPE) fail(fiber, "integer division by zero");
        fail(fiber, "illegal access at %p", info->si_addr);
    }
    const struct sigaction& previous = previous_actions[number];
    if (previous.sa_flags & SA_SIGINFO) return previous.sa_sigaction(number, info, context);
    sigaction(number, &previous, nullptr);
    raise(number);
}

void catch_signals() {
    struct sigaction action = {};
    action.sa_sigaction = on_signal;
    // The handler leaves by a jump, which would leave the signal blocked.
    action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
    for (int number : {SIGSEGV, SIGBUS, SIGILL, SIGFPE})
        sigaction(number, &action, &previous_actions[number]);
}

}  // namespace

Fiber* this_fiber() noexcept {
    Machine& machine = *running;
    return &machine.fibers[machine.stacks.index_of(uintptr_t(__builtin_frame_address(0)))];
}

Block* block_of(const Fiber* fiber) noexcept { return fiber->block; }
Context* next_of(const Fiber* fiber) noexcept { return fiber->next; }
uint32_t thread_of(const Fiber* fiber) noexcept { return fiber->thread; }
char* shared_of(const Block* block) noexcept { return block->shared; }

// Moves the copies in flight to the front, and leaves at least as much room after them.
void make_room_for_copy(Fiber& fiber) {
    std::vector<Copy>& copies = running->copies[fiber.thread];
    const size_t count = fiber.next_copy - fiber.oldest_copy;
    if (count) memmove(copies.data(), fiber.oldest_copy, count * sizeof(Copy));
    copies.resize(std::max(copies.size(), 2 * count + 1));
    fiber.oldest_copy = copies.data();
    fiber.next_copy = copies.data() + count;
    fiber.copies_end = copies.data() + copies.size();
}

void fail(const Fiber& fiber, const char* format, ...) {
    Machine& machine = *running;
    int used = snprintf(machine.error, sizeof machine.error, "block (%u, %u), thread %u: ",
                        machine.index.x, machine.index.y, fiber.thread);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(machine.error + used, sizeof machine.error - used, format, arguments);
    va_end(arguments);
    running = nullptr;
    siglongjmp(machine.on_failure, 1);
}

extern "C" {

Machine* rollick_emulator_new(bool reverse, size_t max_shared) {
    static std::once_flag once;
    std::call_once(once, catch_signals);
    auto* machine = new Machine(reverse, max_shared);
    if (machine->shared_region.start) return machine;
    delete machine;
    return nullptr;
}

void rollick_emulator_delete(Machine* machine) { delete machine; }

char* rollick_emulator_alloc(Machine* machine, size_t bytes) {
    char* start = machine->allocations.emplace_back(bytes, 256).start;
    if (!start) machine->allocations.pop_back();
    return start;
}

void rollick_emulator_free(Machine* machine, const char* start) {
    machine->allocations.remove_if([=](const Region& region) { return region.start == start; });
}

void rollick_emulator_free_all(Machine* machine) { machine->allocations.clear(); }

void rollick_emulator_zero(char* start, size_t bytes) { zero(start, bytes); }

// What the last launch fetched by cp.async.
uint64_t rollick_emulator_fetched(const Machine* machine) { return machine->fetched_bytes; }

// Returns null, or an error that is valid until the next call. A machine that failed may only be
// deleted.
const char* rollick_emulator_run(Machine* machine, const Kernel* kernel, const void* params,
                                 uint32_t grid_x, uint32_t grid_y, uint32_t threads,
                                 uint32_t shared_bytes) {
    if (!start_fibers(*machine, threads)) return "no memory for the threads' stacks";
    machine->kernel = kernel;
    // The caller's bytes need not be aligned.
    machine->params.resize(kernel->params_bytes / sizeof(std::max_align_t) + 1);
    memcpy(machine->params.data(), params, kernel->params_bytes);
    machine->grid = {grid_x, grid_y};
    machine->size = {threads, 1};
    machine->shared_bytes = shared_bytes;
    machine->fetched_bytes = 0;
    if (sigsetjmp(machine->on_failure, 0)) return machine->error;
    running = machine;
    const uint64_t blocks = uint64_t(grid_x) * grid_y;
    for (uint64_t turn = 0; turn < blocks; turn++) {
        uint64_t block = machine->in_order(turn, blocks);
        machine->index = {uint32_t(block % grid_x), uint32_t(block / grid_x)};
        run_block(*machine);
    }
    running = nullptr;
    for (const Region& region : machine->allocations) {
        if (region.canaries_intact()) continue;
        snprintf(machine->error, sizeof machine->error,
                 "wrote outside the allocation of %zu bytes at %p", region.bytes, region.start);
        return machine->error;
    }
    return nullptr;
}
}

}  // namespace emulator
