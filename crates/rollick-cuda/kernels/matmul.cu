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

// Writes one lane's share of 16 rows by 16 outputs.
DEVICE void finish_fragment(const MatmulParams& p, const float (&sums)[2][4], u32 row, u32 output) {
    UNROLL
    for (u32 half = 0; half < 2; half++) {
        u64 own_row = row + threadIdx.x % WARP / 4 + 8 * half;
        if (own_row >= p.rows) continue;
        u32 pair = threadIdx.x % 4 * 2;
        Float2 x[2];
        UNROLL
        for (u32 i = 0; i < 4; i++) {
            float bias = p.bias ? p.bias[output + i / 2 * 8 + pair + i % 2] : 0.0f;
            x[i / 2].x[i % 2] = sums[i / 2][2 * half + i % 2] + bias;
        }
        if (p.mode == GATE) {
            u32 gated = pack_bf16(silu(x[0].x[0]) * x[1].x[0], silu(x[0].x[1]) * x[1].x[1]);
            ((u32*)p.out)[(own_row * p.out_stride + output / 2 + pair) / 2] = gated;
            continue;
        }
        UNROLL
        for (u32 i = 0; i < 2; i++) {
            Float2* out = (Float2*)p.out + (own_row * p.out_stride + output + 8 * i + pair) / 2;
            Float2 old = p.mode == ADD ? *out : Float2{{0.0f, 0.0f}};
            *out = Float2{{old.x[0] + x[i].x[0], old.x[1] + x[i].x[1]}};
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

    auto fetch = [&](u32 stage) {
        Vec4* to = shared_memory<Vec4>() + stage % STAGES * STAGE;
        UNROLL
        for (u32 round = 0; round < WEIGHTS / THREADS; round++) {
            u32 i = round * THREADS + threadIdx.x;
            u64 fragment = (u64)(first_fragment + i / (K * WARP)) * (p.inputs / 16) + stage * K;
            copy_async(to + i, p.weights + fragment * WARP + i % (K * WARP), true);
        }
        UNROLL
        for (u32 round = 0; round < ROWS * ROW_CHUNKS / THREADS; round++) {
            u32 i = round * THREADS + threadIdx.x, row = i / ROW_CHUNKS, chunk = i % ROW_CHUNKS;
            bool valid = first_row + row < p.rows;
            const Vec4* from = p.input + (u64)(valid ? first_row + row : 0) * (p.inputs / 8);
            // The swizzle puts the 8 rows of an `ldmatrix` in different banks.
            Vec4* place = to + WEIGHTS + row * ROW_CHUNKS + (chunk ^ row % 8);
            copy_async(place, from + stage * ROW_CHUNKS + chunk, valid);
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
            for (u32 n = 0; n < N; n++) fragments[n] = from[((warp_fragment + n) * K + k) * WARP + lane];
            UNROLL
            for (u32 m = 0; m < M; m++) {
                u32 rows[4], row = warp_row + 16 * m + lane % 16;
                ldmatrix_x4(rows, from + WEIGHTS + row * ROW_CHUNKS + ((2 * k + lane / 16) ^ row % 8));
                UNROLL
                for (u32 n = 0; n < N; n++) mma_fragment(sums[m][n], rows, fragments[n]);
            }
        }
    }
    UNROLL
    for (u32 m = 0; m < M; m++) {
        UNROLL
        for (u32 n = 0; n < N; n++) {
            u32 output = (first_fragment + warp_fragment + n) * 16;
            finish_fragment(p, sums[m][n], first_row + warp_row + 16 * m, output);
        }
    }
}

// Named by rows and outputs. src/matrix.rs lists the same shapes.
KERNEL(matmul_16x32, MatmulParams, 64) { matmul<1, 2, 1, 1, 8, 6>(p); }
KERNEL(matmul_64x32, MatmulParams, 128) { matmul<4, 1, 1, 2, 4, 7>(p); }
KERNEL(matmul_64x64, MatmulParams, 128) { matmul<2, 2, 2, 2, 4, 5>(p); }
KERNEL(matmul_128x128, MatmulParams, 256) { matmul<2, 4, 4, 2, 4, 3>(p); }
