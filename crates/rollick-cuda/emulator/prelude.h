// The host's version of kernels/prelude.cuh.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;

struct alignas(16) Vec4 { u32 w[4]; };
struct alignas(16) Float4 { float x[4]; };
#pragma GCC diagnostic ignored "-Wdeprecated-copy"
struct alignas(8) Float2 {
    float x[2];
    // One load of what two stores have just written would stall the CPU.
    void operator=(const Float2& other) { x[0] = other.x[0], x[1] = other.x[1]; }
};

#define DEVICE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 8")
#define UNROLL_BY_4
#define ROLLED
// Other fibers write through the same pointers.
#define __restrict__

#define threadIdx (::emulator::Dim{thread_of(this_fiber()), 0})
#define blockIdx (block_dim(&::emulator::Block::index))
#define blockDim (block_dim(&::emulator::Block::size))
#define gridDim (block_dim(&::emulator::Block::grid))

using emulator::Fiber;
using emulator::this_block;
using emulator::this_fiber;

TRUSTED emulator::Dim block_dim(emulator::Dim emulator::Block::*which) {
    return this_block()->*which;
}

const emulator::Kernel* newest_kernel = nullptr;

template <class Params, void (*Body)(const Params&)> struct Registered : emulator::Kernel {
    Registered(const char* name, u32 max_threads)
        : Kernel{name, start, sizeof(Params), max_threads, newest_kernel} {
        newest_kernel = this;
    }
    [[gnu::flatten]] static void start(const void* params) {
        // Asking first spares a call in each branch of the body.
        asm volatile("" : : "g"(next_of(this_fiber())), "g"(threadIdx.x),
                     "g"(emulator::shared_start()));
        Body(*static_cast<const Params*>(params));
        // Leaving counts as a barrier, so a thread that skips a real one is an error.
        stop_at(*this_fiber(), site(emulator::EXIT, 0));
    }
};

#define KERNEL(name, Params, max_threads, ...)                      \
    inline void name(const Params& p);                              \
    Registered<Params, name> registered_##name(#name, max_threads); \
    inline void name(const Params& p)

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
    return reinterpret_cast<T*>(emulator::shared_start());
}

TRUSTED void __syncthreads(u32 line = __builtin_LINE()) {
    stop_at(*this_fiber(), site(emulator::BARRIER, line));
}

DEVICE u32 emulated_lane() { return threadIdx.x % 32; }

template <class T> TRUSTED T value_of_lane(T value, u32 source, u32 line) {
    static_assert(sizeof(T) == 4 || sizeof(T) == 8);
    Fiber& fiber = *this_fiber();
    u64 bits = 0;
    __builtin_memcpy(&bits, &value, sizeof value);
    fiber.offered = bits;
    stop_at(fiber, site(emulator::SHUFFLE, line));
    __builtin_memcpy(&value, &this_block()->shuffled[source % 32], sizeof value);
    return value;
}

template <class T> DEVICE T shuffle_xor(T value, u32 mask, u32 line = __builtin_LINE()) {
    return value_of_lane(value, emulated_lane() ^ mask, line);
}

template <class T> DEVICE T shuffle_up(T value, u32 delta, u32 line = __builtin_LINE()) {
    u32 lane = emulated_lane();
    return value_of_lane(value, lane < delta % 32 ? lane : lane - delta, line);
}

TRUSTED u32 ballot(bool vote, u32 line = __builtin_LINE()) {
    Fiber& fiber = *this_fiber();
    fiber.offered = vote;
    stop_at(fiber, site(emulator::BALLOT, line));
    return this_block()->votes;
}

TRUSTED void mma_fragment(float (&c)[2][4], const u32 (&a)[4], const Vec4 fragment,
                          u32 line = __builtin_LINE()) {
    Fiber& fiber = *this_fiber();
    __builtin_memcpy(fiber.a, a, sizeof a);
    __builtin_memcpy(fiber.b, &fragment, sizeof fragment);
    fiber.results = c;
    stop_at(fiber, site(emulator::MMA, line));
}

DEVICE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1, u32 line = __builtin_LINE()) {
    float both[2][4] = {{c[0], c[1], c[2], c[3]}};
    mma_fragment(both, a, Vec4{{b0, b1}}, line);
    __builtin_memcpy(c, both, sizeof c);
}

TRUSTED void ldmatrix_x4(u32 (&r)[4], const void* shared_row, u32 line = __builtin_LINE()) {
    Fiber& fiber = *this_fiber();
    fiber.row = shared_row;
    fiber.results = r;
    stop_at(fiber, site(emulator::LDMATRIX, line));
}

DEVICE void copy_async(void* shared, const void* global, bool valid) {
    emulator::start_copy(shared, global, valid);
}

TRUSTED void copy_commit() { this_fiber()->committed_groups++; }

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

TRUSTED bool any_in_block(bool vote, u32 line = __builtin_LINE()) {
    __syncthreads(line);
    this_block()->any_vote = false;
    __syncthreads(line);
    this_block()->any_vote |= vote;
    __syncthreads(line);
    return this_block()->any_vote;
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
