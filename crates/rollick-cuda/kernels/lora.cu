// LoRA adapters, unmerged. `lora_reduce` multiplies rows by A, and the product's own kernel adds
// their multiple of B.
//
// Sixteen rows pass through the tensor cores once for each adapter among them, and each keeps the
// result of its own. So rows need no sorting, and a row's company changes none of its bits.

// An adapter starts with one of these for each linear map. Offsets count vectors from that start.
struct LowRank {
    u32 a;          // [fragments][inputs / 16] fragments
    u32 b;          // [outputs / 16][fragments] fragments
    u32 fragments;  // The rank over 16. Zero if the adapter leaves this map alone.
    u32 unused;
};

struct Lora {
    const LowRank* const* adapters;  // Null if the step has none.
    u32* reduced;                    // [row][stride] pairs of bf16
    u32 stride;
    u32 linear;  // That of the first expert, if there are several.
};

// Calls `visit(adapter, its start, its LowRank)` for each adapter that these 16 rows use here.
template <class Visit>
DEVICE void for_each_adapter(const Lora& lora, u32 expert, const TileRow* rows, Visit visit) {
    const u32 own = rows[threadIdx.x % 16].adapter;
    for (u32 left = ballot(own != NONE); left != 0;) {
        const u32 adapter = rows[(31 - leading_zeros(left)) % 16].adapter;
        left &= ballot(own != adapter);
        const LowRank* start = lora.adapters[adapter];
        const LowRank map = start[lora.linear + expert];
        if (map.fragments) visit(adapter, (const Vec4*)start + threadIdx.x % WARP, map);
    }
}

// Step `k` of a product whose rows are in global memory: this lane's upper and lower one.
DEVICE void mma_rows(float (&sums)[2][4], const u32* upper, const u32* lower, u32 k, Vec4 weights) {
    const u32 at = 8 * k + threadIdx.x % 4;
    const u32 rows[4] = {upper[at], lower[at], upper[at + 4], lower[at + 4]};
    mma_fragment(sums, rows, weights);
}

struct ReduceParams {
    Operand operand;
    Lora lora;
};

constexpr u32 REDUCE_WARPS = 8;

struct ReduceScratch {
    float sums[REDUCE_WARPS][8][WARP];
    TileRow rows[16];
};

// A block has 16 rows and every `gridDim.y`th fragment of the rank. Its warps split the inputs.
KERNEL(lora_reduce, ReduceParams, 256) {
    ReduceScratch& scratch = *shared_memory<ReduceScratch>();
    const Operand& operand = p.operand;
    const u32 warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, steps = operand.inputs / 16;
    const u32 strips = operand.tile_rows / 16, first = blockIdx.x % strips * 16;
    const RowGroup group = operand.group(blockIdx.x / strips);
    if (first >= group.count) return;
    if (threadIdx.x < 16) scratch.rows[threadIdx.x] = operand.describe(group, first + threadIdx.x);
    __syncthreads();
    auto input = [&](u32 i) {
        return (const u32*)(operand.input + (u64)operand.input_row(group, first + i) * 2 * steps);
    };
    const u32 *upper = input(lane / 4), *lower = input(lane / 4 + 8);
    auto reduce = [&](u32 adapter, const Vec4* start, LowRank map) {
        for (u32 fragment = blockIdx.y; fragment < map.fragments; fragment += gridDim.y) {
            const Vec4* weights = start + map.a + fragment * steps * WARP;
            float sums[2][4] = {};
            UNROLL_BY_4
            for (u32 k = warp; k < steps; k += REDUCE_WARPS)
                mma_rows(sums, upper, lower, k, weights[k * WARP]);
            __syncthreads();
            UNROLL
            for (u32 i = 0; i < 8; i++) scratch.sums[warp][i][lane] = sums[i / 4][i % 4];
            __syncthreads();
            // Each of four warps adds up a quarter of the square.
            const TileRow& row = scratch.rows[lane / 4 + warp % 2 * 8];
            if (warp >= 4 || row.adapter != adapter) continue;
            float low = 0.0f, high = 0.0f;
            for (auto& part : scratch.sums)
                low += part[2 * warp][lane], high += part[2 * warp + 1][lane];
            const u32 pair = fragment * 8 + warp / 2 * 4 + lane % 4;
            p.lora.reduced[(u64)row.out * p.lora.stride + pair] = pack_bf16(low, high);
        }
    };
    for_each_adapter(p.lora, group.expert, scratch.rows, reduce);
}

// Adds the adapters' terms to a block's tile of results.
DEVICE void lora_expand(const Lora& lora, RowGroup group, u32 tile, const TileRow* rows,
                        ResultRow* results) {
    constexpr u32 ACROSS = TILE / 16;
    const u32 lane = threadIdx.x % WARP, squares = (group.count + 15) / 16 * ACROSS;
    for (u32 square = threadIdx.x / WARP; square < squares; square += blockDim.x / WARP) {
        const u32 first = square / ACROSS * 16, upper = first + lane / 4, column = square % ACROSS;
        auto reduced = [&](u32 i) { return lora.reduced + (u64)rows[i].out * lora.stride; };
        auto expand = [&](u32 adapter, const Vec4* start, LowRank map) {
            const Vec4* weights = start + map.b + (tile * ACROSS + column) * map.fragments * WARP;
            float sums[2][4] = {};
            for (u32 k = 0; k < map.fragments; k++)
                mma_rows(sums, reduced(upper), reduced(upper + 8), k, weights[k * WARP]);
            UNROLL
            for (u32 i = 0; i < 8; i++) {
                const u32 row = upper + i / 2 % 2 * 8;
                float& result = results[row].x[column * 16 + i / 4 * 8 + lane % 4 * 2 + i % 2];
                if (rows[row].adapter == adapter)
                    result = fmaf(sums[i / 4][i % 4], rows[row].scale, result);
            }
        };
        for_each_adapter(lora, group.expert, rows + first, expand);
    }
}
