// Runs a launch block by block, and turns a kernel's faults into errors. Rust calls the functions
// at the end.

#include <setjmp.h>
#include <signal.h>

#include <cstdarg>
#include <cstdio>
#include <deque>
#include <list>
#include <mutex>

#include "block.h"
#include "memory.h"

namespace emulator {

__thread Fiber* self;

namespace {

constexpr size_t STACK_BYTES = 64 << 10;

struct Machine : Block {
    Machine(bool reverse, size_t max_shared) : reverse(reverse), shared_region(max_shared, 16) {}

    bool reverse;
    Region shared_region;
    std::list<Region> allocations;
    std::deque<Region> stacks;
    std::vector<Fiber> fibers;

    const Kernel* kernel = nullptr;
    const void* params = nullptr;
    Context host;
    sigjmp_buf on_failure;
    char error[400];

    // The i-th of n threads or blocks to run.
    uint64_t in_order(uint64_t i, uint64_t n) const { return reverse ? n - 1 - i : i; }
};

Machine& running() { return *static_cast<Machine*>(self->block); }

[[noreturn]] void run_fiber() {
    Machine& machine = running();
    machine.kernel->run(machine.params);
    // Leaving counts as a barrier, so a thread that skips a real one is an error.
    Fiber* fiber = self;
    arrive_at_barrier(fiber, site(EXIT, 0));
    if (fiber->last_in_block) switch_context(&fiber->context, &machine.host);
    else yield_to(fiber, fiber->next_in_block);
    __builtin_trap();
}

bool link_fibers(Machine& machine, uint32_t threads) {
    while (machine.stacks.size() < threads)
        if (!machine.stacks.emplace_back(STACK_BYTES, 16).start) return false;
    if (machine.fibers.size() < threads) machine.fibers.resize(threads);
    for (uint32_t turn = 0; turn < threads; turn++) {
        Fiber& fiber = machine.fibers[turn];
        fiber.block = &machine;
        fiber.next_in_warp = &machine.fibers[turn / 32 * 32 + (turn + 1) % 32];
        fiber.next_in_block = &machine.fibers[(turn + 1) % threads];
        fiber.index = {uint32_t(machine.in_order(turn, threads)), 0};
        fiber.first_in_warp = turn % 32 == 0;
        fiber.last_in_warp = turn % 32 == 31;
        fiber.in_first_warp = turn < 32;
        fiber.last_in_block = turn == threads - 1;
    }
    return true;
}

[[gnu::noinline]] void run_block(Machine& machine) {
    machine.shared_region.reuse(machine.shared_bytes);
    machine.shared = machine.shared_region.start;
    for (uint32_t turn = 0; turn < machine.size.x; turn++) {
        Fiber& fiber = machine.fibers[turn];
        // Staggered tops spread the stacks over the cache's sets. A call would have pushed 8 bytes.
        char* top = machine.stacks[turn].start + STACK_BYTES - turn * 13 * 64 % 4096 - 8;
        fiber.context = {top, nullptr, reinterpret_cast<void*>(run_fiber)};
        fiber.committed_groups = 0;
        fiber.copies.clear();
    }
    self = &machine.fibers[0];
    switch_context(&machine.host, &self->context);
    if (!machine.shared_region.canaries_intact()) fail("the block wrote outside shared memory");
}

struct sigaction previous_actions[NSIG];

void on_signal(int number, siginfo_t* info, void* context) {
    if (self) {
        // The kernels are compiled to trap on a misaligned access.
        if (number == SIGILL) fail("misaligned access");
        if (number == SIGFPE) fail("integer division by zero");
        fail("illegal access at %p", info->si_addr);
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

void fail(const char* format, ...) {
    Machine& machine = running();
    int used = snprintf(machine.error, sizeof machine.error, "block (%u, %u), thread %u: ",
                        machine.index.x, machine.index.y, self->index.x);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(machine.error + used, sizeof machine.error - used, format, arguments);
    va_end(arguments);
    self = nullptr;
    siglongjmp(machine.on_failure, 1);
}

void diverged(uint32_t site, uint32_t expected) {
    static const char* const names[STOP_KINDS] = {
        "the kernel's end", "a barrier", "a shuffle", "a ballot", "an mma", "an ldmatrix"};
    char places[2][64];
    for (int i = 0; i < 2; i++) {
        uint32_t stop = (i ? expected : site) % STOP_KINDS, line = (i ? expected : site) / STOP_KINDS;
        snprintf(places[i], sizeof places[i], stop == EXIT ? "%s" : "%s on line %u", names[stop], line);
    }
    fail("diverged: it reached %s, and others reached %s", places[0], places[1]);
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
    if (!link_fibers(*machine, threads)) return "no memory for the threads' stacks";
    machine->kernel = kernel;
    machine->params = params;
    machine->grid = {grid_x, grid_y};
    machine->size = {threads, 1};
    machine->shared_bytes = shared_bytes;
    machine->fetched_bytes = 0;
    if (sigsetjmp(machine->on_failure, 0)) return machine->error;
    const uint64_t blocks = uint64_t(grid_x) * grid_y;
    for (uint64_t turn = 0; turn < blocks; turn++) {
        uint64_t block = machine->in_order(turn, blocks);
        machine->index = {uint32_t(block % grid_x), uint32_t(block / grid_x)};
        run_block(*machine);
    }
    self = nullptr;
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
