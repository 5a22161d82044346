// The embedding and the RMS norm, with a block for each row.

struct EmbedParams {
    Row* rows;
    const Slot* slots;
    const u16* table;  // Packed as the weights of a product, which a tied head is.
    float* hidden;
    u32 width;  // With its padding.
    u32 unused;
};

// The first kernel of a step: it settles which rows are live.
KERNEL(embed, EmbedParams, 1024) {
    Row& row = p.rows[blockIdx.x];
    bool live = row.slot >= 0 && !p.slots[row.slot].over;
    if (threadIdx.x == 0) row.live = live;
    if (!live) return;
    u32 token = row.token >= 0 ? row.token : p.slots[row.slot].last_token;
    const u16* fragments = p.table + (u64)(token / 16) * p.width * 16;
    for (u32 i = threadIdx.x; i < p.width; i += blockDim.x) {
        u16 weight = fragments[i / 16 * FRAGMENT + fragment_index(token % 16, i % 16)];
        p.hidden[(u64)blockIdx.x * p.width + i] = bf16_low(weight);
    }
}

struct NormParams {
    const Float4* hidden;
    const Float4* weight;
    const Output* gather;  // If not null, it names the row that each block reads.
    u64* normed;
    u32 width;  // With its padding, which is zero in both operands.
    u32 size;
    float eps;
    u32 unused;
};

KERNEL(rms_norm, NormParams, 1024) {
    const u32 vectors = p.width / 4;
    const Float4* row =
        p.hidden + (u64)(p.gather ? p.gather[blockIdx.x].row : blockIdx.x) * vectors;
    float squares = 0.0f;
    for (u32 i = threadIdx.x; i < vectors; i += blockDim.x) {
        Float4 x = row[i];
        UNROLL
        for (u32 j = 0; j < 4; j++) squares = fmaf(x.x[j], x.x[j], squares);
    }
    float scale = 1.0f / sqrtf(block_reduce(squares, Sum{}) / p.size + p.eps);
    for (u32 i = threadIdx.x; i < vectors; i += blockDim.x) {
        Float4 x = row[i], weight = p.weight[i];
        UNROLL
        for (u32 j = 0; j < 4; j++) x.x[j] = x.x[j] * scale * weight.x[j];
        u64 low = pack_bf16(x.x[0], x.x[1]), high = pack_bf16(x.x[2], x.x[3]);
        p.normed[(u64)blockIdx.x * vectors + i] = low | high << 32;
    }
}
