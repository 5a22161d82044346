// Memory in which a stray access shows.

#pragma once

#include <cstddef>
#include <cstdint>

namespace emulator {

// Repeated, this byte is a NaN in every float format and a wild index in every integer one.
constexpr int POISON = 0xff;

// Poisoned bytes that end as near a guard page as their alignment allows. The gap, and a stretch
// before the start, are canaries.
class Region {
public:
    // `start` is null if the system refuses.
    Region(size_t bytes, size_t alignment);
    Region(const Region&) = delete;
    ~Region();

    // Moves `start`, so that the last `bytes` are in use, and poisons them. They must fit.
    void reuse(size_t bytes);
    bool canaries_intact() const;

    char* start = nullptr;
    size_t bytes;

private:
    size_t alignment, mapped_bytes;
    char *mapping = nullptr, *guard = nullptr;
};

// Stacks in one mapping, each above a stretch that faults. An address tells which stack it is in.
class Stacks {
public:
    explicit Stacks(size_t most);
    Stacks(const Stacks&) = delete;
    ~Stacks();

    // Maps and poisons one stack, and returns its top. Null if the system refuses.
    char* open(size_t index);
    size_t index_of(uintptr_t address) const { return (address - uintptr_t(mapping)) / STRIDE; }

private:
    // An odd number of pages spreads the stacks over the sets of the TLB.
    static constexpr size_t BYTES = 64 << 10, STRIDE = 2 * BYTES + 4096;

    char* mapping = nullptr;
    size_t mapped_bytes;
};

void zero(char* start, size_t bytes);

}  // namespace emulator
