#include "memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

namespace emulator {
namespace {

constexpr size_t PAGE = 4096, GUARD = 16 << 20, CANARY = 256, POISON_FILE = 2 << 20;
constexpr int READ_WRITE = PROT_READ | PROT_WRITE;

size_t round_up(size_t n, size_t unit) { return (n + unit - 1) / unit * unit; }

// Private mappings of one file of poison cost no memory until they are written.
bool map_poison(char* start, size_t bytes) {
    static const int file = [] {
        std::vector<char> poison(POISON_FILE, char(POISON));
        int file = memfd_create("poison", MFD_CLOEXEC);
        return write(file, poison.data(), POISON_FILE) == ssize_t(POISON_FILE) ? file : -1;
    }();
    for (size_t done = 0; done < bytes; done += POISON_FILE) {
        size_t part = std::min(bytes - done, POISON_FILE);
        if (mmap(start + done, part, READ_WRITE, MAP_PRIVATE | MAP_FIXED, file, 0) == MAP_FAILED)
            return false;
    }
    return true;
}

char* reserve(size_t bytes) {
    void* start = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return start == MAP_FAILED ? nullptr : static_cast<char*>(start);
}

bool is_poison(const char* start, size_t bytes) {
    return bytes == 0 || (*start == char(POISON) && memcmp(start, start + 1, bytes - 1) == 0);
}

}  // namespace

Region::Region(size_t bytes, size_t alignment) : bytes(bytes), alignment(alignment) {
    size_t usable = round_up(CANARY + round_up(bytes, alignment), PAGE);
    mapped_bytes = GUARD + usable + GUARD;
    mapping = reserve(mapped_bytes);
    if (!mapping) return;
    guard = mapping + GUARD + usable;
    if (map_poison(mapping + GUARD, usable)) start = guard - round_up(bytes, alignment);
}

Region::~Region() {
    if (mapping) munmap(mapping, mapped_bytes);
}

void Region::reuse(size_t new_bytes) {
    bytes = new_bytes;
    start = guard - round_up(bytes, alignment);
    memset(start - CANARY, POISON, CANARY + (guard - start));
}

bool Region::canaries_intact() const {
    return is_poison(start - CANARY, CANARY) && is_poison(start + bytes, guard - start - bytes);
}

Stacks::Stacks(size_t most) : mapping(reserve(most * STRIDE)), mapped_bytes(most * STRIDE) {}

Stacks::~Stacks() {
    if (mapping) munmap(mapping, mapped_bytes);
}

char* Stacks::open(size_t index) {
    if (!mapping) return nullptr;
    char* top = mapping + (index + 1) * STRIDE;
    // Staggered tops spread the stacks over the cache's sets.
    return map_poison(top - BYTES, BYTES) ? top - index * 13 * 64 % PAGE : nullptr;
}

void zero(char* start, size_t bytes) {
    // Fresh pages in the middle keep a large buffer lazy.
    if (bytes >= POISON_FILE) {
        size_t head = round_up(uintptr_t(start), PAGE) - uintptr_t(start);
        size_t middle = (bytes - head) / PAGE * PAGE;
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
        if (mmap(start + head, middle, READ_WRITE, flags, -1, 0) != MAP_FAILED) {
            memset(start, 0, head);
            memset(start + head + middle, 0, bytes - head - middle);
            return;
        }
    }
    memset(start, 0, bytes);
}

}  // namespace emulator
