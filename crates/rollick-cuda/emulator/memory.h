// Memory in which a stray access shows.

#pragma once

#include <cstddef>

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

void zero(char* start, size_t bytes);

}  // namespace emulator
