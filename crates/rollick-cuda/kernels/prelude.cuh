// Everything that the kernels ask of the hardware. emulator/prelude.h has the same API for the host.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;

struct alignas(16) Vec4 { u32 w[4]; };
struct alignas(16) Float4 { float x[4]; };
struct alignas(8) Float2 { float x[2]; };

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define UNROLL_BY_4 _Pragma("unroll 4")
#define ROLLED _Pragma("unroll 1")
// The most threads in a block, and optionally how many blocks must fit on a multiprocessor.
#define KERNEL(name, Params, ...) \
    extern "C" __global__ void __launch_bounds__(__VA_ARGS__) name(const Params p)

extern __shared__ Vec4 dynamic_shared[];

template <class T> DEVICE T* shared_memory() { return reinterpret_cast<T*>(dynamic_shared); }

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// All 32 lanes must make these calls together.

constexpr u32 ALL_LANES = 0xffffffffu;

template <class T> DEVICE T shuffle_xor(T value, u32 mask) {
    return __shfl_xor_sync(ALL_LANES, value, mask);
}

// The first `delta` lanes keep their own value.
template <class T> DEVICE T shuffle_up(T value, u32 delta) {
    return __shfl_up_sync(ALL_LANES, value, delta);
}

DEVICE u32 ballot(bool vote) { return __ballot_sync(ALL_LANES, vote); }

// c (16 x 8, f32) += a (16 x 16, bf16) * b (16 x 8, bf16).
DEVICE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The same for two B operands, which are the halves of `fragment`.
DEVICE void mma_fragment(float (&c)[2][4], const u32 (&a)[4], const Vec4 fragment) {
    mma(c[0], a, fragment.w[0], fragment.w[1]);
    mma(c[1], a, fragment.w[2], fragment.w[3]);
}

// Lane 8m + i names row i of matrix m. Lane 4i + j gets word j of that row in r[m].
DEVICE void ldmatrix_x4(u32 (&r)[4], const void* shared_row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared_address(shared_row))
                 : "memory");
}

// Starts a copy of 16 aligned bytes. When not `valid`, it reads nothing and writes zeros.
DEVICE void copy_async(void* shared, const void* global, bool valid) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(shared_address(shared)), "l"(__cvta_generic_to_global(global)),
                   "r"(valid ? 16 : 0)
                 : "memory");
}

DEVICE void copy_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's committed groups but the newest N.
template <int N> DEVICE void copy_wait() {
    asm volatile("cp.async.wait_group %0;" : : "n"(N) : "memory");
}

DEVICE u32 atomic_add(u32* address, u32 value) { return atomicAdd(address, value); }
DEVICE u64 atomic_add(u64* address, u64 value) { return atomicAdd(address, value); }

// Other blocks see this thread's earlier writes before its later ones.
DEVICE void fence() { __threadfence(); }

// Goes past L1, which may not have what another block of this launch wrote.
template <class T> DEVICE T load_coherent(const T* address) { return __ldcg(address); }
DEVICE Float4 load_coherent(const Float4* address) {
    const float4 x = __ldcg(reinterpret_cast<const float4*>(address));
    return Float4{{x.x, x.y, x.z, x.w}};
}

// It is a barrier too.
DEVICE bool any_in_block(bool vote) { return __syncthreads_or(vote); }

DEVICE float as_float(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 as_bits(float value) { return __float_as_uint(value); }
DEVICE double as_double(u64 bits) { return __longlong_as_double((i64)bits); }
DEVICE u64 as_bits(double value) { return (u64)__double_as_longlong(value); }

// Rounds to nearest even.
DEVICE u32 pack_bf16(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE float bf16_low(u32 pair) { return as_float(pair << 16); }
DEVICE float bf16_high(u32 pair) { return as_float(pair & 0xffff0000u); }

// Within 2 ulp; a subnormal result becomes zero.
DEVICE float exp2_fast(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

DEVICE u32 leading_zeros(u32 bits) { return __clz((int)bits); }
DEVICE u64 mul_high(u64 a, u64 b) { return __umul64hi(a, b); }
