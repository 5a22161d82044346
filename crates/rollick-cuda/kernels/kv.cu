// Writes to the KV cache.
//
// A layer's cache is [block][KV head][keys, values][head_dim / 16] fragments. Tokens are the
// outputs of a key fragment and the inputs of a value fragment.

// What becomes of a row's queries, keys and values, which come in that order.
struct Rope {
    const float* angles;  // [position][cosines, sines]
    const float* q_norm;  // Both null, or neither.
    const float* k_norm;
    u16* queries;
    u16* cache;
    u32 heads;
    u32 kv_heads;
    u32 head_dim;
    u32 turned;           // How many of a head's values rotate.
    u32 norms_all_heads;  // A norm spans all queries or all keys, and not one head.
    float eps;
    float clip;
    u32 unused;
};

constexpr u16 BF16_MAX = 0x7f7f;

// A warp norms, clips, rotates and stores the head at `x`, in global or shared memory.
DEVICE void place_head(const Rope& p, const float* x, u32 head, u32 row, u32 position, u32 place) {
    const u32 lane = threadIdx.x % WARP, size = p.head_dim, token = place % BLOCK_SIZE;
    const bool is_query = head < p.heads, is_value = head >= p.heads + p.kv_heads;
    const u32 own = is_query ? head : head - p.heads - (is_value ? p.kv_heads : 0);
    auto clipped = [&](float value) {
        return value > p.clip ? p.clip : value < -p.clip ? -p.clip : value;
    };
    u16* keys = p.cache + ((u64)(place / BLOCK_SIZE) * p.kv_heads + own) * (2 * size * BLOCK_SIZE);
    if (is_value) {
        // Earlier rows of a chunk multiply this value by zero, so it must be finite. The largest
        // finite one still overflows the next norm of a row that gives it weight.
        for (u32 d = lane; d < size; d += WARP) {
            const float value = clipped(x[d]);
            keys[size * BLOCK_SIZE + d / 16 * FRAGMENT + fragment_index(d % 16, token)] =
                fabsf(value) < 1e38f ? to_bf16(value) : BF16_MAX;
        }
        return;
    }

    const float* weight = is_query ? p.q_norm : p.k_norm;
    float scale = 1.0f;
    if (weight) {
        const u32 before = p.norms_all_heads ? own * size : 0;
        const u32 span = p.norms_all_heads ? (is_query ? p.heads : p.kv_heads) * size : size;
        const float* first = x - before;
        float squares = 0.0f;
        for (u32 i = lane; i < span; i += WARP) squares = fmaf(first[i], first[i], squares);
        scale = inverse_rms(warp_reduce<WARP>(squares, Sum{}), span, p.eps);
        weight += before;
    }
    auto normed = [&](u32 d) { return clipped(weight ? x[d] * scale * weight[d] : x[d]); };
    auto store = [&](u32 d, float value) {
        if (is_query)
            p.queries[((u64)row * p.heads + head) * size + d] = to_bf16(value);
        else
            keys[d / 16 * FRAGMENT + fragment_index(token, d % 16)] = to_bf16(value);
    };
    const u32 half = p.turned / 2;
    const float* angles = p.angles + (u64)position * p.turned;
    for (u32 d = lane; d < half; d += WARP) {
        const float cosine = angles[d], sine = angles[half + d];
        const float first = normed(d), second = normed(half + d);
        store(d, first * cosine - second * sine);
        store(half + d, second * cosine + first * sine);
    }
    for (u32 d = p.turned + lane; d < size; d += WARP) store(d, normed(d));
}

struct RopeParams {
    Rope rope;
    const Row* rows;
    const float* qkv;
    u32 qkv_stride;
    u32 unused;
};

// For the layers whose product cannot do this itself, as a head or a norm spans several tiles.
KERNEL(rope_and_store, RopeParams, 128) {
    const u32 head = blockIdx.y * (blockDim.x / WARP) + threadIdx.x / WARP;
    const Row& row = p.rows[blockIdx.x];
    if (!row.is_live() || head >= p.rope.heads + 2 * p.rope.kv_heads) return;
    const float* x = p.qkv + (u64)blockIdx.x * p.qkv_stride + head * p.rope.head_dim;
    place_head(p.rope, x, head, blockIdx.x, row.position, row.place);
}

struct CopyParams {
    const u32* pairs;  // From, to. A copy from NONE clears.
    Vec4* cache;
    u32 blocks;
    u32 block_vectors;
};

// A block copies one layer of one KV block.
KERNEL(copy_blocks, CopyParams, 256) {
    Vec4* layer = p.cache + (u64)blockIdx.y * p.blocks * p.block_vectors;
    const u64 from = p.pairs[2 * blockIdx.x], to = p.pairs[2 * blockIdx.x + 1];
    for (u32 i = threadIdx.x; i < p.block_vectors; i += blockDim.x)
        layer[to * p.block_vectors + i] = from == NONE ? Vec4{} : layer[from * p.block_vectors + i];
}
