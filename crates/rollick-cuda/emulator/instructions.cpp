// The work behind mma, ldmatrix and cp.async.

#include <immintrin.h>

#include <cstring>

#include "block.h"
#include "memory.h"

namespace emulator {
namespace {

// Widens eight pairs of bf16.
void widen(const uint32_t (&pairs)[8], __m256& low, __m256& high) {
    __m256i bits = _mm256_load_si256(reinterpret_cast<const __m256i*>(pairs));
    low = _mm256_castsi256_ps(_mm256_slli_epi32(bits, 16));
    high = _mm256_castsi256_ps(_mm256_and_si256(bits, _mm256_set1_epi32(0xffff0000)));
}

void check_shared(const Block& block, const void* address, const char* instruction) {
    size_t offset = uintptr_t(address) - uintptr_t(block.shared);
    if (offset >= block.shared_bytes || block.shared_bytes - offset < 16)
        fail("%s at byte %td is outside shared memory", instruction, ptrdiff_t(offset));
    if (offset % 16) fail("%s at byte %zu of shared memory is misaligned", instruction, offset);
}

}  // namespace

// Every element is the same chain of operations along k, wherever it is in the tile.
void multiply_tiles(Exchange& x, int products) {
    __m256 even[16], odd[16];
    for (int row = 0; row < 16; row++) widen(x.a[row], even[row], odd[row]);
    for (int half = 0; half < 2 * products; half++) {
        const int n = half / 2, top = half % 2 * 8;
        __m256 sums[8];
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++) sums[i] = _mm256_load_ps(x.c[n][top + i]);
        for (int pair = 0; pair < 8; pair++) {
            __m256 b_even, b_odd;
            widen(x.b[n][pair], b_even, b_odd);
#pragma GCC unroll 8
            for (int i = 0; i < 8; i++) {
                sums[i] = _mm256_fmadd_ps(_mm256_set1_ps(even[top + i][pair]), b_even, sums[i]);
                sums[i] = _mm256_fmadd_ps(_mm256_set1_ps(odd[top + i][pair]), b_odd, sums[i]);
            }
        }
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++) _mm256_store_ps(x.c[n][top + i], sums[i]);
    }
}

void load_matrices(Block& block) {
    Exchange& x = block.exchange;
    for (int lane = 0; lane < 32; lane++) {
        check_shared(block, x.rows[lane], "ldmatrix");
        memcpy(x.loaded[lane], x.rows[lane], 16);
    }
}

// On a GPU the bytes arrive at any time before the wait, so neither old nor new ones may be read.
void start_copy(void* shared, const void* global, bool valid) {
    Fiber& fiber = *self;
    check_shared(*fiber.block, shared, "cp.async");
    if (uintptr_t(global) % 16) fail("cp.async from %p is misaligned", global);
    Copy& copy = fiber.copies.emplace_back();
    copy.to = shared;
    copy.group = fiber.committed_groups;
    if (valid) {
        memcpy(copy.data, global, 16);
        fiber.block->fetched_bytes += 16;
    }
    memset(shared, POISON, 16);
}

void land_copies(uint32_t groups_left) {
    Fiber& fiber = *self;
    auto copy = fiber.copies.begin();
    for (; copy != fiber.copies.end() && copy->group + groups_left < fiber.committed_groups; ++copy)
        memcpy(copy->to, copy->data, 16);
    fiber.copies.erase(fiber.copies.begin(), copy);
}

}  // namespace emulator
