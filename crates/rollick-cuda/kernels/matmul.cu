// Rows of activations times a packed matrix, on the tensor cores.
//
// Each output is one chain of `mma`s along its inputs, in order. The tile shapes differ only in
// which chains share a block, so the choice of shape changes no bit.

struct MatmulParams {
    const Vec4* weights;  // [outputs / 16][inputs / 16] fragments
    const float* bias;    // May be null.
    const Vec4* input;    // [rows][inputs] bf16
    void* out;
    u32 rows;
    u32 inputs;  // A multiple of 128, as the outputs are.
    u32 out_stride;
    u32 mode;
};
// Under GATE a fragment is 8 gates and their 8 values, and the result is bf16. Otherwise it is f32.
constexpr u32 STORE = 0, ADD = 1, GATE = 2;

DEVICE float silu(float x) { return x / (1.0f + exp2_fast(-x * LOG2_E)); }

// A lane has two neighbouring outputs in each quarter of a square: `half` picks the rows and `side`
// the outputs. Null past the last row.
DEVICE Float2* place_of(const MatmulParams& p, u32 row, u32 output, u32 half, u32 side) {
    u64 own_row = row + threadIdx.x % WARP / 4 + 8 * half;
    u64 index = own_row * p.out_stride + output + 8 * side + threadIdx.x % 4 * 2;
    return own_row < p.rows ? (Float2*)p.out + index / 2 : nullptr;
}

DEVICE void add_bias_and_residual(const MatmulParams& p, float (&sums)[2][4], u32 row, u32 output) {
    UNROLL
    for (u32 i = 0; i < 4; i++) {
        const u32 half = i / 2, side = i % 2;
        const Float2* old = place_of(p, row, output, half, side);
        Float2 bias = {}, residual = {};
        if (p.bias) bias = ((const Float2*)p.bias)[output / 2 + 4 * side + threadIdx.x % 4];
        if (p.mode == ADD && old) residual = *old;
        UNROLL
        for (u32 j = 0; j < 2; j++)
            sums[side][2 * half + j] = sums[side][2 * half + j] + bias.x[j] + residual.x[j];
    }
}

DEVICE void store_square(const MatmulParams& p, const float (&sums)[2][4], u32 row, u32 output) {
    UNROLL
    for (u32 half = 0; half < 2; half++) {
        const u64 own_row = row + threadIdx.x % WARP / 4 + 8 * half;
        const float *left = sums[0] + 2 * half, *right = sums[1] + 2 * half;
        if (own_row >= p.rows) continue;
        if (p.mode == GATE) {
            u32 gated = pack_bf16(silu(left[0]) * right[0], silu(left[1]) * right[1]);
            ((u32*)p.out)[(own_row * p.out_stride + output / 2) / 2 + threadIdx.x % 4] = gated;
        } else {
            *place_of(p, row, output, half, 0) = Float2{{left[0], left[1]}};
            *place_of(p, row, output, half, 1) = Float2{{right[0], right[1]}};
        }
    }
}

// A block is WARPS_M by WARPS_N warps, and a warp does M by N squares of 16. A stage of the
// pipeline holds K steps of 16 inputs.
template <u32 WARPS_M, u32 WARPS_N, u32 M, u32 N, u32 K, u32 STAGES>
DEVICE void matmul(const MatmulParams& p) {
    constexpr u32 THREADS = WARPS_M * WARPS_N * WARP, ROWS = WARPS_M * M * 16;
    constexpr u32 WEIGHTS = WARPS_N * N * K * WARP, ROW_CHUNKS = 2 * K;
    constexpr u32 STAGE = WEIGHTS + ROWS * ROW_CHUNKS;
    const u32 warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    // Blocks that run together share their weights, which are the larger operand.
    const u32 first_row = blockIdx.x * ROWS, first_fragment = blockIdx.y * WARPS_N * N;
    const u32 warp_row = warp / WARPS_N * M * 16, warp_fragment = warp % WARPS_N * N;
    const u32 stages = p.inputs / (16 * K);

    // Offsets from these fit in 32 bits, which spares registers.
    const Vec4* weights = p.weights + (u64)first_fragment * (p.inputs / 16) * WARP;
    const Vec4* input = p.input + (u64)first_row * (p.inputs / 8);
    auto fetch = [&](u32 stage) {
        Vec4* to = shared_memory<Vec4>() + stage % STAGES * STAGE;
        UNROLL
        for (u32 round = 0; round < WEIGHTS / THREADS; round++) {
            u32 i = round * THREADS + threadIdx.x;
            u32 fragment = i / (K * WARP) * (p.inputs / 16) + stage * K;
            copy_async(to + i, weights + (fragment * WARP + i % (K * WARP)), true);
        }
        UNROLL
        for (u32 round = 0; round < ROWS * ROW_CHUNKS / THREADS; round++) {
            u32 i = round * THREADS + threadIdx.x, row = i / ROW_CHUNKS, chunk = i % ROW_CHUNKS;
            bool valid = first_row + row < p.rows;
            u32 offset = (valid ? row : 0) * (p.inputs / 8) + stage * ROW_CHUNKS + chunk;
            // The swizzle puts the 8 rows of an `ldmatrix` in different banks.
            Vec4* place = to + WEIGHTS + row * ROW_CHUNKS + (chunk ^ row % 8);
            copy_async(place, input + offset, valid);
        }
    };

    for (u32 stage = 0; stage < STAGES - 1; stage++) {
        if (stage < stages) fetch(stage);
        copy_commit();
    }
    float sums[M][N][2][4] = {};
    for (u32 stage = 0; stage < stages; stage++) {
        copy_wait<STAGES - 2>();
        // This stage has landed for all, and all have left the one that is fetched over next.
        __syncthreads();
        if (stage + STAGES - 1 < stages) fetch(stage + STAGES - 1);
        copy_commit();
        if (first_row + warp_row >= p.rows) continue;

        const Vec4* from = shared_memory<Vec4>() + stage % STAGES * STAGE;
        UNROLL
        for (u32 k = 0; k < K; k++) {
            Vec4 fragments[N];
            UNROLL
            for (u32 n = 0; n < N; n++)
                fragments[n] = from[((warp_fragment + n) * K + k) * WARP + lane];
            UNROLL
            for (u32 m = 0; m < M; m++) {
                u32 rows[4], row = warp_row + 16 * m + lane % 16;
                ldmatrix_x4(rows,
                            from + WEIGHTS + row * ROW_CHUNKS + ((2 * k + lane / 16) ^ row % 8));
                UNROLL
                for (u32 n = 0; n < N; n++) mma_fragment(sums[m][n], rows, fragments[n]);
            }
        }
    }
    // All loads come before any store, or each would have to wait for the store before it.
    const u32 row = first_row + warp_row, output = (first_fragment + warp_fragment) * 16;
    UNROLL
    for (u32 i = 0; i < M * N; i++)
        add_bias_and_residual(p, sums[i / N][i % N], row + i / N * 16, output + i % N * 16);
    UNROLL
    for (u32 i = 0; i < M * N; i++)
        store_square(p, sums[i / N][i % N], row + i / N * 16, output + i % N * 16);
}

// Hopper has shared memory for two of the widest blocks at a time. Raising that kernel's bound on
// threads makes the compiler leave registers for both.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ == 900
constexpr u32 WIDE_BLOCKS = 2;
#else
constexpr u32 WIDE_BLOCKS = 1;
#endif

// Named by rows and outputs. src/matrix.rs lists the same shapes.
KERNEL(matmul_16x32, MatmulParams, 64) { matmul<1, 2, 1, 1, 8, 6>(p); }
KERNEL(matmul_64x32, MatmulParams, 128) { matmul<4, 1, 1, 2, 4, 7>(p); }
KERNEL(matmul_64x64, MatmulParams, 128) { matmul<2, 2, 2, 2, 4, 5>(p); }
KERNEL(matmul_128x128, MatmulParams, 256 * WIDE_BLOCKS) { matmul<2, 4, 4, 2, 4, 3>(p); }
