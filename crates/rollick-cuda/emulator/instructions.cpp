// The work behind mma and ldmatrix. Fragment layouts follow the PTX ISA's sections "Matrix
// Fragments for mma.m16n8k16 with floating point type" and "ldmatrix".

#include <immintrin.h>

#include "block.h"

namespace emulator {
namespace {

__m128i load(const void* bytes) { return _mm_loadu_si128(static_cast<const __m128i*>(bytes)); }

// Each 128-bit half of the result is the bf16 values at these four places of that half, widened.
template <int A, int B, int C, int D> __m256 widen(__m256i values) {
    auto bytes = [](int place) { return (2 * place + 1) << 24 | 2 * place << 16 | 0x8080; };
    const __m256i order = _mm256_setr_epi32(bytes(A), bytes(B), bytes(C), bytes(D), bytes(A),
                                            bytes(B), bytes(C), bytes(D));
    return _mm256_castsi256_ps(_mm256_shuffle_epi8(values, order));
}

// Lane 4g + t has rows g and g + 8 of A, and column g of each B, at k = 2t, 2t + 1, 2t + 8 and
// 2t + 9. Its eight sums are those rows at columns 2t and 2t + 1 of each product, and stay in one
// vector. The four lanes of one g are a quad.
using Columns = __m256[16][4];  // [k][t]
using Sums = __m256[4];         // [t]

float* sums_of(const Fiber& lane) { return static_cast<float*>(lane.results); }

// Whether every bit of one operand is zero in N lanes.
template <int N> bool is_zero(const Fiber* lanes, uint32_t (Fiber::*operand)[4]) {
    __m128i bits = _mm_setzero_si128();
#pragma GCC unroll 32
    for (int lane = 0; lane < N; lane++) bits |= load(lanes[lane].*operand);
    return _mm_testz_si128(bits, bits);
}

void widen_columns(const Fiber* lanes, Columns& columns) {
    for (int t = 0; t < 4; t++) {
#pragma GCC unroll 4
        for (int pair = 0; pair < 4; pair++) {
            const __m128i even = load(lanes[8 * t + pair].b), odd = load(lanes[8 * t + 4 + pair].b);
            const __m256i both =
                _mm256_setr_m128i(_mm_unpacklo_epi32(even, odd), _mm_unpackhi_epi32(even, odd));
            columns[2 * pair][t] = widen<0, 2, 0, 2>(both);
            columns[2 * pair + 1][t] = widen<1, 3, 1, 3>(both);
            columns[2 * pair + 8][t] = widen<4, 6, 4, 6>(both);
            columns[2 * pair + 9][t] = widen<5, 7, 5, 7>(both);
        }
    }
}

// Every sum is the same chain of operations along k, wherever it is in the tile.
[[gnu::always_inline]] inline void add_products(const Fiber* quad, const Columns& columns,
                                                Sums& sums) {
#pragma GCC unroll 16
    for (int k = 0; k < 16; k++) {
        const __m256i a = _mm256_broadcastsi128_si256(load(quad[k % 8 / 2].a));
        const __m256 rows = k < 8 ? (k % 2 ? widen<1, 1, 3, 3>(a) : widen<0, 0, 2, 2>(a))
                                  : (k % 2 ? widen<5, 5, 7, 7>(a) : widen<4, 4, 6, 6>(a));
#pragma GCC unroll 4
        for (int t = 0; t < 4; t++) sums[t] = _mm256_fmadd_ps(rows, columns[k][t], sums[t]);
    }
}

void add_to(const Fiber& lane, __m256 term) {
    _mm256_storeu_ps(sums_of(lane), _mm256_loadu_ps(sums_of(lane)) + term);
}

}  // namespace

// A small model's tiles are mostly padding. Rows of zeros add +0, -0 or NaN to a sum, which depends
// on the column alone. So their chain is run once, from -0, which adds nothing.
void multiply_tiles(Fiber* lanes) {
    if (is_zero<LANES>(lanes, &Fiber::b) && is_zero<LANES>(lanes, &Fiber::a)) {
#pragma GCC unroll 32
        for (uint32_t lane = 0; lane < LANES; lane++) add_to(lanes[lane], _mm256_setzero_ps());
        return;
    }
    Columns columns;
    widen_columns(lanes, columns);
    const __m256 nothing = _mm256_set1_ps(-0.0f);
    Sums of_zeros = {nothing, nothing, nothing, nothing};
    bool has_seen_zeros = false;
    for (const Fiber* quad = lanes; quad != lanes + LANES; quad += 4) {
        if (is_zero<4>(quad, &Fiber::a)) {
            if (!has_seen_zeros) add_products(quad, columns, of_zeros);
            has_seen_zeros = true;
#pragma GCC unroll 4
            for (int t = 0; t < 4; t++) add_to(quad[t], of_zeros[t]);
            continue;
        }
        Sums sums;
#pragma GCC unroll 4
        for (int t = 0; t < 4; t++) sums[t] = _mm256_loadu_ps(sums_of(quad[t]));
        add_products(quad, columns, sums);
#pragma GCC unroll 4
        for (int t = 0; t < 4; t++) _mm256_storeu_ps(sums_of(quad[t]), sums[t]);
    }
}

// Lane 8m + i names row i of matrix m. Lane 4i + j gets word j of that row, for each m.
void load_matrices(const Block& block, Fiber* lanes) {
    for (int i = 0; i < 8; i++) {
        __m128 words[4];
#pragma GCC unroll 4
        for (int m = 0; m < 4; m++) {
            const Fiber& lane = lanes[8 * m + i];
            const size_t offset = uintptr_t(lane.row) - uintptr_t(block.shared);
            if (!is_shared_vector(block, offset)) fail_shared(block, lane, offset, "ldmatrix");
            words[m] = _mm_castsi128_ps(load(lane.row));
        }
        _MM_TRANSPOSE4_PS(words[0], words[1], words[2], words[3]);
#pragma GCC unroll 4
        for (int j = 0; j < 4; j++)
            _mm_storeu_ps(static_cast<float*>(lanes[4 * i + j].results), words[j]);
    }
}

void fail_shared(const Block& block, const Fiber& fiber, size_t offset, const char* instruction) {
    if (offset >= block.shared_bytes || block.shared_bytes - offset < 16)
        fail(fiber, "%s at byte %td is outside shared memory", instruction, ptrdiff_t(offset));
    fail(fiber, "%s at byte %zu of shared memory is misaligned", instruction, offset);
}

}  // namespace emulator
