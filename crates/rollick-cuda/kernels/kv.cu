// Writes to the KV cache.
//
// A layer's cache is [block][KV head][keys, values][head_dim / 16] fragments. Tokens are the
// outputs of a key fragment and the inputs of a value fragment.

struct RopeParams {
    const Row* rows;
    const u32* tables;
    const float* qkv;
    const float* angles;  // [position][cosines, sines]
    const float* q_norm;  // Both null, or neither.
    const float* k_norm;
    u16* queries;
    u16* cache;
    u32 heads;
    u32 kv_heads;
    u32 qkv_stride;
    float eps;
};

// A warp norms and rotates one query head, or one key head, which it stores with its values.
template <u32 D> DEVICE void rope_and_store(const RopeParams& p) {
    constexpr u32 EACH = D / WARP;
    const u32 lane = threadIdx.x % WARP,
              head = blockIdx.y * (blockDim.x / WARP) + threadIdx.x / WARP;
    const Row row = p.rows[blockIdx.x];
    if (!row.live || head >= p.heads + p.kv_heads) return;
    const float* from = p.qkv + (u64)blockIdx.x * p.qkv_stride + head * D + lane;
    float x[EACH], squares = 0.0f;
    UNROLL
    for (u32 i = 0; i < EACH; i++) {
        x[i] = from[i * WARP];
        squares = fmaf(x[i], x[i], squares);
    }
    if (p.q_norm) {
        const float* weight = head < p.heads ? p.q_norm : p.k_norm;
        float scale = 1.0f / sqrtf(warp_reduce<WARP>(squares, Sum{}) / D + p.eps);
        UNROLL
        for (u32 i = 0; i < EACH; i++) x[i] = x[i] * scale * weight[i * WARP + lane];
    }
    const float* angles = p.angles + (u64)row.position * D + lane;
    UNROLL
    for (u32 i = 0; i < EACH / 2; i++) {
        float cosine = angles[i * WARP], sine = angles[D / 2 + i * WARP];
        float first = x[i], second = x[i + EACH / 2];
        x[i] = first * cosine - second * sine;
        x[i + EACH / 2] = second * cosine + first * sine;
    }
    if (head < p.heads) {
        u16* query = p.queries + ((u64)blockIdx.x * p.heads + head) * D + lane;
        UNROLL
        for (u32 i = 0; i < EACH; i++) query[i * WARP] = to_bf16(x[i]);
        return;
    }

    const u64 block = p.tables[row.table + row.position / BLOCK_SIZE];
    u16* keys = p.cache + (block * p.kv_heads + head - p.heads) * (2 * D * BLOCK_SIZE);
    u16* values = keys + D * BLOCK_SIZE;
    const u32 token = row.position % BLOCK_SIZE;
    UNROLL
    for (u32 i = 0; i < EACH; i++) {
        // Attention multiplies unseen values by zero, so the cache must never hold one that is not
        // finite. The NaN goes into the key, where it reaches just the rows that see this token.
        float value = from[p.kv_heads * D + i * WARP];
        bool finite = fabsf(value) < 1e38f;
        u32 d = i * WARP + lane, fragment = d / 16 * FRAGMENT;
        keys[fragment + fragment_index(token, d % 16)] = finite ? to_bf16(x[i]) : (u16)0x7fc0;
        values[fragment + fragment_index(d % 16, token)] = finite ? to_bf16(value) : (u16)0;
    }
}

KERNEL(rope_and_store_64, RopeParams, 128) { rope_and_store<64>(p); }
KERNEL(rope_and_store_128, RopeParams, 128) { rope_and_store<128>(p); }

struct CopyParams {
    const u32* pairs;  // From, to.
    Vec4* cache;
    u32 blocks;
    u32 block_vectors;
};

// A block copies one layer of one KV block.
KERNEL(copy_blocks, CopyParams, 256) {
    Vec4* layer = p.cache + (u64)blockIdx.y * p.blocks * p.block_vectors;
    const Vec4* from = layer + (u64)p.pairs[2 * blockIdx.x] * p.block_vectors;
    Vec4* to = layer + (u64)p.pairs[2 * blockIdx.x + 1] * p.block_vectors;
    for (u32 i = threadIdx.x; i < p.block_vectors; i += blockDim.x) to[i] = from[i];
}
