// Rows of activations times a packed matrix, on the tensor cores.
//
// The matrix's shape cuts its inputs into slices. An output is one chain of `mma`s along each
// slice, and then the sum of the slices in order. A large step gives a block all the slices of its
// tile, and a small one gives each slice a block. Neither that nor the number of rows in a tile
// changes a bit.

struct MatmulParams {
    Operand operand;
    Lora lora;
    Stream stream;        // For ADD.
    Rope rope;            // For ROTATE.
    const Vec4* weights;  // [outputs / 16][inputs / 16] fragments
    const float* bias;    // May be null.
    void* out;            // For STORE and the gates.
    Float4* partials;     // Where the blocks of a tile leave their slices.
    u32* arrival_counts;
    u64 expert_bytes;  // From one expert's weights and bias to the next's.
    u32 out_stride;
    u32 mode;
    u32 slice_stages;
    u32 blocks_per_tile;  // One, or the number of slices.
};
// STORE writes f32. Under the gates a fragment is 8 gates and their 8 values, and the result is
// bf16.
constexpr u32 STORE = 0, ADD = 1, ROTATE = 2, SILU_GATE = 3, GELU_GATE = 4;

// The inputs in one stage of the pipeline.
constexpr u32 STAGE_INPUTS = 64;

// With tanh: x / 2 * (1 + tanh(y)) is x * sigmoid(2y).
DEVICE float gelu(float x) { return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x)); }

DEVICE void write_gated(const MatmulParams& p, u32 tile, u32 row, const float* x) {
    const u32 lane = threadIdx.x % WARP;
    const Float2* pairs = (const Float2*)x + lane / 4 * 8 + lane % 4;
    const Float2 gate = pairs[0], value = pairs[4];
    auto gated = [&](u32 i) {
        return (p.mode == SILU_GATE ? silu(gate.x[i]) : gelu(gate.x[i])) * value.x[i];
    };
    u32* out = (u32*)p.out + (u64)row * (p.out_stride / 2) + tile * WARP + lane;
    out[0] = pack_bf16(gated(0), gated(1));
    // The next product reads whole tiles, and the buffer has held rows of other widths.
    if (tile % 2 == 0 && tile + 1 == gridDim.y / p.blocks_per_tile) out[WARP] = 0;
}

// Each warp takes whole rows of the block's results to where they belong.
template <u32 ROWS, u32 WARPS>
DEVICE void write_results(const MatmulParams& p, u32 tile, const TileRow* rows,
                          const ResultRow* results) {
    const u32 warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    auto own = [&](u32 i) { return ((const Float4*)results[i].x)[lane]; };
    if (p.mode == ADD) {
        // Loads come in runs, or each would have to wait for the store before it.
        constexpr u32 RUN = ROWS / WARPS < 8 ? ROWS / WARPS : 8;
        ROLLED
        for (u32 first = warp; first < ROWS; first += RUN * WARPS) {
            Float4 old[RUN];
            UNROLL
            for (u32 j = 0; j < RUN; j++)
                old[j] = p.stream.hidden[p.stream.index(rows[first + j * WARPS].out, tile)];
            UNROLL
            for (u32 j = 0; j < RUN; j++) {
                const u32 i = first + j * WARPS;
                if (rows[i].place != NONE) p.stream.write(rows[i].out, tile, old[j], own(i));
            }
        }
        return;
    }
    ROLLED
    for (u32 i = warp; i < ROWS; i += WARPS) {
        const TileRow row = rows[i];
        if (row.place == NONE) continue;
        if (p.mode == STORE) {
            ((Float4*)p.out)[(u64)row.out * (p.out_stride / 4) + tile * WARP + lane] = own(i);
        } else if (p.mode == ROTATE) {
            const Rope& rope = p.rope;
            for (u32 start = 0; start < TILE; start += rope.head_dim) {
                const u32 head = (tile * TILE + start) / rope.head_dim;
                if (head < rope.heads + 2 * rope.kv_heads)
                    place_head(rope, results[i].x + start, head, row.out, row.position, row.place);
            }
        } else {
            write_gated(p, tile, row.out, results[i].x);
        }
    }
}

// Gives the last block of a tile the sum of all its blocks' slices. False in the others.
template <u32 SQUARES>
DEVICE bool join_slices(const MatmulParams& p, bool has_rows, float (&totals)[SQUARES][2][4]) {
    const u32 blocks = p.blocks_per_tile, slice = blockIdx.y % blocks;
    const u32 tile = blockIdx.y / blocks * gridDim.x + blockIdx.x;
    auto place = [&](u32 slice, u32 i) {
        return p.partials + ((tile * blocks + slice) * 2 * SQUARES + i) * blockDim.x + threadIdx.x;
    };
    if (has_rows) {
        UNROLL
        for (u32 i = 0; i < 2 * SQUARES; i++) {
            float (&x)[4] = totals[i / 2][i % 2];
            *place(slice, i) = Float4{{x[0], x[1], x[2], x[3]}};
            x[0] = x[1] = x[2] = x[3] = 0.0f;
        }
    }
    if (!is_last_to_arrive(p.arrival_counts + tile, blocks)) return false;
    for (u32 from = 0; has_rows && from < blocks; from++) {
        UNROLL
        for (u32 i = 0; i < 2 * SQUARES; i++) {
            const Float4 x = load_coherent(place(from, i));
            UNROLL
            for (u32 j = 0; j < 4; j++) totals[i / 2][i % 2][j] += x.x[j];
        }
    }
    return true;
}

// A block is WARPS_M by 4 warps, and a warp does M by 2 squares of 16. A kernel that is not SLICED
// needs half the registers, and takes only matrices of one slice.
template <u32 WARPS_M, u32 M, u32 STAGES, bool SLICED> DEVICE void matmul(const MatmulParams& p) {
    constexpr u32 WARPS_N = 4, N = 2, K = STAGE_INPUTS / 16;
    constexpr u32 THREADS = WARPS_M * WARPS_N * WARP, ROWS = WARPS_M * M * 16;
    constexpr u32 WEIGHTS = WARPS_N * N * K * WARP, ROW_CHUNKS = 2 * K;
    constexpr u32 STAGE = WEIGHTS + ROWS * ROW_CHUNKS, ROW_ROUNDS = ROWS * ROW_CHUNKS / THREADS;
    const Operand& operand = p.operand;
    // Blocks that run together share their weights, which are the larger operand.
    const RowGroup group = operand.group(blockIdx.x);
    if (group.count == 0) return;
    const u32 warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const u32 warp_row = warp / WARPS_N * M * 16, warp_fragment = warp % WARPS_N * N;
    const u32 blocks = SLICED ? p.blocks_per_tile : 1, tile = blockIdx.y / blocks;
    const u32 steps = operand.inputs / 16, begin = blockIdx.y % blocks * p.slice_stages;
    const u32 end = blocks == 1 ? steps / K : min(steps / K, begin + p.slice_stages);
    const bool has_rows = warp_row < group.count;
    TileRow* rows = (TileRow*)(shared_memory<Vec4>() + STAGES * STAGE);

    const Vec4* weights =
        p.weights + group.expert * (p.expert_bytes / 16) + (u64)tile * (TILE / 16) * steps * WARP;
    // Offsets fit in 32 bits, which spares registers.
    u32 sources[ROW_ROUNDS];
    UNROLL
    for (u32 round = 0; round < ROW_ROUNDS; round++) {
        const u32 i = round * THREADS + threadIdx.x;
        sources[round] = operand.input_row(group, i / ROW_CHUNKS) * 2 * steps + i % ROW_CHUNKS;
    }
    auto fetch = [&](u32 stage) {
        Vec4* to = shared_memory<Vec4>() + stage % STAGES * STAGE;
        UNROLL
        for (u32 round = 0; round < WEIGHTS / THREADS; round++) {
            u32 i = round * THREADS + threadIdx.x, fragment = i / (K * WARP) * steps + stage * K;
            copy_async(to + i, weights + (fragment * WARP + i % (K * WARP)), true);
        }
        UNROLL
        for (u32 round = 0; round < ROW_ROUNDS; round++) {
            u32 i = round * THREADS + threadIdx.x, row = i / ROW_CHUNKS, chunk = i % ROW_CHUNKS;
            // The swizzle puts the 8 rows of an `ldmatrix` in different banks.
            copy_async(to + WEIGHTS + row * ROW_CHUNKS + (chunk ^ row % 8),
                       operand.input + (sources[round] + stage * ROW_CHUNKS), row < group.count);
        }
    };
    for (u32 stage = begin; stage < begin + STAGES - 1; stage++) {
        if (stage < end) fetch(stage);
        copy_commit();
    }
    if (threadIdx.x < ROWS) rows[threadIdx.x] = operand.describe(group, threadIdx.x);

    auto multiply = [&](u32 from_stage, u32 to_stage, float (&sums)[M* N][2][4]) {
        ROLLED
        for (u32 stage = from_stage; stage < to_stage; stage++) {
            copy_wait<STAGES - 2>();
            // This stage has landed for all, and all have left the one that is fetched over next.
            __syncthreads();
            if (stage + STAGES - 1 < end) fetch(stage + STAGES - 1);
            copy_commit();
            if (!has_rows) continue;

            const Vec4* from = shared_memory<Vec4>() + stage % STAGES * STAGE;
            UNROLL
            for (u32 k = 0; k < K; k++) {
                Vec4 fragments[N];
                UNROLL
                for (u32 n = 0; n < N; n++)
                    fragments[n] = from[((warp_fragment + n) * K + k) * WARP + lane];
                UNROLL
                for (u32 m = 0; m < M; m++) {
                    u32 left[4], row = warp_row + 16 * m + lane % 16, chunk = 2 * k + lane / 16;
                    ldmatrix_x4(left, from + WEIGHTS + row * ROW_CHUNKS + (chunk ^ row % 8));
                    UNROLL
                    for (u32 n = 0; n < N; n++) mma_fragment(sums[m * N + n], left, fragments[n]);
                }
            }
        }
    };
    float totals[M * N][2][4] = {};
    if constexpr (SLICED) {
        for (u32 stage = begin; stage < end; stage += p.slice_stages) {
            float sums[M * N][2][4] = {};
            multiply(stage, min(end, stage + p.slice_stages), sums);
            UNROLL
            for (u32 i = 0; i < 8 * M * N; i++)
                totals[i / 8][i / 4 % 2][i % 4] += sums[i / 8][i / 4 % 2][i % 4];
        }
        if (blocks > 1 && !join_slices(p, has_rows, totals)) return;
    } else {
        multiply(begin, end, totals);
    }

    // The results take the place of the stages.
    __syncthreads();
    ResultRow* results = shared_memory<ResultRow>();
    const float* bias = p.bias + group.expert * (p.expert_bytes / 4) + tile * TILE;
    UNROLL
    for (u32 i = 0; i < 2 * N; i++) {
        const u32 column = warp_fragment * 16 + 8 * i + lane % 4 * 2;
        const Float2 shift = p.bias ? *(const Float2*)(bias + column) : Float2{};
        UNROLL
        for (u32 j = 0; j < 2 * M; j++) {
            const u32 row = warp_row + 8 * j + lane / 4;
            const float *sum = totals[j / 2 * N + i / 2][i % 2] + j % 2 * 2,
                        scale = rows[row].scale;
            *(Float2*)(results[row].x + column) =
                Float2{{fmaf(sum[0], scale, shift.x[0]), fmaf(sum[1], scale, shift.x[1])}};
        }
    }
    __syncthreads();
    if (p.lora.adapters) {
        lora_expand(p.lora, group, tile, rows, results);
        __syncthreads();
    }
    write_results<ROWS, THREADS / WARP>(p, tile, rows, results);
}

// Hopper has shared memory for two of the widest blocks at a time.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ == 900
constexpr u32 WIDE_BLOCKS = 2;
#else
constexpr u32 WIDE_BLOCKS = 1;
#endif

// Named by their rows. src/tiling.rs lists the same shapes.
KERNEL(matmul_16, MatmulParams, 128, 3) { matmul<1, 1, 4, true>(p); }
KERNEL(matmul_64, MatmulParams, 256, 2) { matmul<2, 2, 4, true>(p); }
KERNEL(matmul_128, MatmulParams, 256, WIDE_BLOCKS) { matmul<2, 4, 3, false>(p); }
KERNEL(matmul_128_sliced, MatmulParams, 256, 1) { matmul<2, 4, 3, true>(p); }
