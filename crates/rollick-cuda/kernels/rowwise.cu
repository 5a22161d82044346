// The writers of the residual stream that have a block for each row.

struct EmbedParams {
    Stream stream;
    Row* rows;
    const Slot* slots;
    const u32* tables;
    const u32* table;  // Packed as the weights of a product, which a tied head is.
};

// The first kernel of a step: it settles which rows are live.
KERNEL(embed, EmbedParams, 1024) {
    Row& row = p.rows[blockIdx.x];
    const bool live = row.slot >= 0 && !p.slots[row.slot].over;
    if (threadIdx.x == 0) {
        const u32 block = row.table + row.position / BLOCK_SIZE;
        row.place = live ? p.tables[block] * BLOCK_SIZE + row.position % BLOCK_SIZE : NONE;
    }
    if (!live) return;
    const u32 token = row.token >= 0 ? row.token : p.slots[row.slot].last_token;
    const u32 width = p.stream.tiles * TILE;
    const u32* fragments = p.table + (u64)(token / 16) * width * 8;
    for (u32 i = 4 * threadIdx.x; i < width; i += 4 * blockDim.x) {
        auto pair = [&](u32 at) {
            return fragments[(at / 16 * FRAGMENT + fragment_index(token % 16, at % 16)) / 2];
        };
        const u32 low = pair(i), high = pair(i + 2);
        const Float4 x = {{bf16_low(low), bf16_high(low), bf16_low(high), bf16_high(high)}};
        p.stream.write(blockIdx.x, i / TILE, Float4{}, x);
    }
}

struct AddParams {
    Stream stream;
    const Row* rows;
    const Float4* routed;  // [row][top_k]
    const float* weights;  // [row][top_k + 1], or null for a dense term alone.
    const Float4* dense;   // May be null. It has the last weight.
    const Float4* norm;    // Of the sum. May be null.
    u32 top_k;
    u32 size;
    float eps;
    u32 unused;
};

// For what a product cannot add itself: a sum of experts, or a result that is normed first.
KERNEL(add_to_stream, AddParams, 1024) {
    const u64 row = blockIdx.x;
    const u32 vectors = p.stream.tiles * WARP;
    if (!p.rows[row].is_live()) return;
    auto sum_at = [&](u32 i) {
        Float4 sum = {};
        auto add = [&](u32 choice, Float4 term) {
            const float weight = p.weights ? p.weights[row * (p.top_k + 1) + choice] : 1.0f;
            UNROLL
            for (u32 j = 0; j < 4; j++) sum.x[j] = fmaf(weight, term.x[j], sum.x[j]);
        };
        UNROLL_BY_4
        for (u32 k = 0; k < p.top_k; k++) add(k, p.routed[(row * p.top_k + k) * vectors + i]);
        if (p.dense) add(p.top_k, p.dense[row * vectors + i]);
        return sum;
    };
    float scale = 0.0f;
    if (p.norm) {
        for (u32 i = threadIdx.x; i < vectors; i += blockDim.x) {
            const Float4 x = sum_at(i);
            UNROLL
            for (u32 j = 0; j < 4; j++) scale = fmaf(x.x[j], x.x[j], scale);
        }
        scale = inverse_rms(block_reduce(scale, Sum{}), p.size, p.eps);
    }
    for (u32 i = threadIdx.x; i < vectors; i += blockDim.x) {
        Float4 x = sum_at(i);
        if (p.norm) {
            const Float4 weight = p.norm[i];
            UNROLL
            for (u32 j = 0; j < 4; j++) x.x[j] = x.x[j] * scale * weight.x[j];
        }
        p.stream.write(row, i / WARP, p.stream.hidden[row * vectors + i], x);
    }
}
