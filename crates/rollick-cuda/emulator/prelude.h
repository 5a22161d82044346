// The host's version of kernels/prelude.cuh. Fragment layouts follow the PTX ISA's sections
// "Matrix Fragments for mma.m16n8k16 with floating point type" and "ldmatrix".

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;

struct alignas(16) Vec4 { u32 w[4]; };
struct alignas(16) Float4 { float x[4]; };
struct alignas(8) Float2 { float x[2]; };

#define DEVICE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 8")
#define UNROLL_BY_4
#define ROLLED
// Other fibers write through the same pointers.
#define __restrict__

#define threadIdx (::emulator::self->index)
#define blockIdx (::emulator::self->block->index)
#define blockDim (::emulator::self->block->size)
#define gridDim (::emulator::self->block->grid)

using emulator::meet_warp;

const emulator::Kernel* newest_kernel = nullptr;

template <class Params, void (*Body)(Params)> struct Registered : emulator::Kernel {
    Registered(const char* name, u32 max_threads)
        : Kernel{name, start, sizeof(Params), max_threads, newest_kernel} {
        newest_kernel = this;
    }
    static void start(const void* bytes) {
        Params params;
        __builtin_memcpy((void*)&params, bytes, sizeof params);
        Body(params);
    }
};

#define KERNEL(name, Params, max_threads, ...)                     \
    void name(const Params p);                                     \
    Registered<Params, name> registered_##name(#name, max_threads); \
    void name(const Params p)

template <class To, class From> DEVICE To same_bits(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    __builtin_memcpy(&to, &from, sizeof to);
    return to;
}

DEVICE float as_float(u32 bits) { return same_bits<float>(bits); }
DEVICE u32 as_bits(float value) { return same_bits<u32>(value); }
DEVICE double as_double(u64 bits) { return same_bits<double>(bits); }
DEVICE u64 as_bits(double value) { return same_bits<u64>(value); }

template <class T> DEVICE T* shared_memory() {
    return reinterpret_cast<T*>(emulator::self->block->shared);
}

DEVICE void __syncthreads(u32 line = __builtin_LINE()) {
    emulator::meet_block(site(emulator::BARRIER, line));
}

DEVICE u32 emulated_lane() { return threadIdx.x % 32; }
DEVICE emulator::Exchange& warp_exchange() { return emulator::self->block->exchange; }

template <class T> DEVICE T value_of_lane(T value, u32 source, u32 line) {
    static_assert(sizeof(T) == 4 || sizeof(T) == 8);
    auto& x = warp_exchange();
    __builtin_memcpy(&x.offered[emulated_lane()], &value, sizeof value);
    meet_warp(site(emulator::SHUFFLE, line),
              [&] { __builtin_memcpy(x.shared, x.offered, sizeof x.shared); });
    __builtin_memcpy(&value, &x.shared[source % 32], sizeof value);
    return value;
}

template <class T> DEVICE T shuffle_xor(T value, u32 mask, u32 line = __builtin_LINE()) {
    return value_of_lane(value, emulated_lane() ^ mask, line);
}

template <class T> DEVICE T shuffle_up(T value, u32 delta, u32 line = __builtin_LINE()) {
    u32 lane = emulated_lane();
    return value_of_lane(value, lane < delta % 32 ? lane : lane - delta, line);
}

DEVICE u32 ballot(bool vote, u32 line = __builtin_LINE()) {
    auto& x = warp_exchange();
    x.offered[emulated_lane()] = vote;
    meet_warp(site(emulator::BALLOT, line), [&] {
        x.votes = 0;
        for (u32 lane = 0; lane < 32; lane++) x.votes |= x.offered[lane] << lane;
    });
    return x.votes;
}

// Products that share A take one meeting of the warp, which is most of their cost.
template <u32 N>
DEVICE void emulated_mma(float (*c)[4], const u32 (&a)[4], const u32* b, u32 line) {
    auto& x = warp_exchange();
    const u32 group = emulated_lane() / 4, in_group = emulated_lane() % 4;
    // A register holds the elements at k = 2 * pair and 2 * pair + 1.
    x.a[group][in_group] = a[0];
    x.a[group + 8][in_group] = a[1];
    x.a[group][in_group + 4] = a[2];
    x.a[group + 8][in_group + 4] = a[3];
    float *upper = &x.c[0][group][2 * in_group], *lower = &x.c[0][group + 8][2 * in_group];
    UNROLL
    for (u32 n = 0; n < N; n++) {
        x.b[n][in_group][group] = b[2 * n];
        x.b[n][in_group + 4][group] = b[2 * n + 1];
        __builtin_memcpy(upper + n * 16 * 8, &c[n][0], 8);
        __builtin_memcpy(lower + n * 16 * 8, &c[n][2], 8);
    }
    meet_warp(site(emulator::MMA, line), [&] { multiply_tiles(x, N); });
    UNROLL
    for (u32 n = 0; n < N; n++) {
        __builtin_memcpy(&c[n][0], upper + n * 16 * 8, 8);
        __builtin_memcpy(&c[n][2], lower + n * 16 * 8, 8);
    }
}

DEVICE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1, u32 line = __builtin_LINE()) {
    const u32 b[2] = {b0, b1};
    emulated_mma<1>(&c, a, b, line);
}

DEVICE void mma_fragment(float (&c)[2][4], const u32 (&a)[4], const Vec4 fragment,
                         u32 line = __builtin_LINE()) {
    emulated_mma<2>(c, a, fragment.w, line);
}

DEVICE void ldmatrix_x4(u32 (&r)[4], const void* shared_row, u32 line = __builtin_LINE()) {
    auto& x = warp_exchange();
    const u32 lane = emulated_lane();
    x.rows[lane] = shared_row;
    meet_warp(site(emulator::LDMATRIX, line), [] { load_matrices(*emulator::self->block); });
    // Lanes 8m to 8m + 7 named the rows of matrix m, and four lanes in turn share a row.
    const u32* word = &x.loaded[0][0] + lane;
    r[0] = word[0], r[1] = word[32], r[2] = word[64], r[3] = word[96];
}

DEVICE void copy_async(void* shared, const void* global, bool valid) {
    emulator::start_copy(shared, global, valid);
}

DEVICE void copy_commit() { emulator::self->committed_groups++; }

template <int N> DEVICE void copy_wait() { emulator::land_copies(N); }

DEVICE u32 atomic_add(u32* address, u32 value) {
    u32 old = *address;
    *address = old + value;
    return old;
}

DEVICE u64 atomic_add(u64* address, u64 value) { return (*address += value) - value; }

// Blocks run one after another, so all memory is coherent.
DEVICE void fence() {}
template <class T> DEVICE T load_coherent(const T* address) { return *address; }

__thread bool block_vote;

DEVICE bool any_in_block(bool vote, u32 line = __builtin_LINE()) {
    __syncthreads(line);
    block_vote = false;
    __syncthreads(line);
    block_vote |= vote;
    __syncthreads(line);
    return block_vote;
}

DEVICE u32 rounded_to_bf16(float value) {
    u32 bits = as_bits(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

DEVICE u32 pack_bf16(float low, float high) {
    return rounded_to_bf16(low) | rounded_to_bf16(high) << 16;
}

DEVICE float bf16_low(u32 pair) { return as_float(pair << 16); }
DEVICE float bf16_high(u32 pair) { return as_float(pair & 0xffff0000u); }

DEVICE float exp2_fast(float x) { return x < -126.0f ? 0.0f : __builtin_exp2f(x); }

DEVICE u32 leading_zeros(u32 bits) { return bits ? __builtin_clz(bits) : 32; }
DEVICE u64 mul_high(u64 a, u64 b) { return (unsigned __int128)a * b >> 64; }

// What CUDA builds in.

DEVICE float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
DEVICE float sqrtf(float x) { return __builtin_sqrtf(x); }
DEVICE float fabsf(float x) { return __builtin_fabsf(x); }
DEVICE float ceil(float x) { return __builtin_ceilf(x); }
DEVICE double ceil(double x) { return __builtin_ceil(x); }

// As on a GPU, a NaN loses to a number, and -0 is less than +0.
DEVICE float fmaxf(float a, float b) {
    if (a == b) return as_float(as_bits(a) & as_bits(b));
    return a > b || b != b ? a : b;
}

DEVICE float fminf(float a, float b) { return -fmaxf(-a, -b); }

template <class A, class B> DEVICE auto min(A a, B b) -> decltype(a | b) {
    decltype(a | b) x = a, y = b;
    return x < y ? x : y;
}

template <class A, class B> DEVICE auto max(A a, B b) -> decltype(a | b) {
    decltype(a | b) x = a, y = b;
    return x < y ? y : x;
}
