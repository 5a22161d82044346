// Causal attention over paged KV, the same for prefill and decode.
//
// A query is one head of one row. Up to 16 queries of a sequence that share a KV head are the rows
// of each `mma`, so they read its keys and values once. Warp w takes the KV blocks whose index is
// w modulo 4, with a running softmax of its own, and the four results merge in order. All of that
// depends on absolute positions alone, and a block that a query does not see leaves it untouched.

// Queries are numbered by row, then by head within the group.
struct QueryTile {
    u32 first;
    u32 count;
};

struct AttentionParams {
    const Row* rows;
    const QueryTile* tiles;
    const u32* tables;
    const u32* queries;
    const Vec4* cache;
    u32* out;
    u32 group;
    u32 window;
    u32 out_stride;
    float scale;  // log2(e) / sqrt(head_dim)
};

constexpr u32 ATTENTION_WARPS = 4, ATTENTION_STAGES = 2;

// One warp's result for one query. Its size spreads a fragment's rows over the banks.
template <u32 D> struct Partial {
    Float2 sums[D / 2];
    float max, total, unused[6];
};

DEVICE u32 first_visible(u32 position, u32 window) {
    return position >= window ? position + 1 - window : 0;
}

template <u32 D> DEVICE void attention(const AttentionParams& p) {
    constexpr u32 FRAGMENTS = D / 16;
    const u32 warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, pair = lane % 4;
    const u32 kv_head = blockIdx.y, kv_heads = gridDim.y;
    const QueryTile tile = p.tiles[blockIdx.x];
    const Row first_row = p.rows[tile.first / p.group];
    if (!first_row.live) return;
    auto position_of = [&](u32 query) {
        return first_row.position + query / p.group - tile.first / p.group;
    };

    // A lane has a part of two queries. Those past the tile's end repeat its last.
    u32 queries[FRAGMENTS][4], positions[2];
    UNROLL
    for (u32 q = 0; q < 2; q++) {
        u32 query = tile.first + min(lane / 4 + 8 * q, tile.count - 1);
        positions[q] = position_of(query);
        u64 head = ((u64)(query / p.group) * kv_heads + kv_head) * p.group + query % p.group;
        UNROLL
        for (u32 i = 0; i < 2 * FRAGMENTS; i++) {
            queries[i / 2][i % 2 * 2 + q] = p.queries[head * (D / 2) + 4 * i + pair];
        }
    }

    float sums[FRAGMENTS][2][4] = {}, totals[2] = {};
    float maxima[2] = {negative_infinity(), negative_infinity()};
    const u32 begin = first_visible(first_row.position, p.window) / BLOCK_SIZE;
    const u32 last = position_of(tile.first + tile.count - 1) / BLOCK_SIZE;
    const u32 first = begin + (warp - begin) % ATTENTION_WARPS;

    // A warp's next block is on its way while it works. A lane copies just what it will read
    // itself, so it waits for no other.
    auto stage_of = [&](u32 index) {
        u32 stage = warp * ATTENTION_STAGES + index / ATTENTION_WARPS % ATTENTION_STAGES;
        return shared_memory<Vec4>() + stage * (2 * FRAGMENTS * WARP) + lane;
    };
    auto block_at = [&](u32 index) { return p.tables[first_row.table + min(index, last)]; };
    auto fetch = [&](u32 index, u64 block) {
        const Vec4* stored = p.cache + (block * kv_heads + kv_head) * (2 * FRAGMENTS * WARP) + lane;
        if (index <= last) {
            UNROLL
            for (u32 i = 0; i < 2 * FRAGMENTS; i++)
                copy_async(stage_of(index) + i * WARP, stored + i * WARP, true);
        }
        copy_commit();
    };
    UNROLL
    for (u32 i = 0; i < ATTENTION_STAGES; i++) {
        fetch(first + i * ATTENTION_WARPS, block_at(first + i * ATTENTION_WARPS));
    }

    for (u32 index = first; index <= last; index += ATTENTION_WARPS) {
        const u32 ahead = index + ATTENTION_STAGES * ATTENTION_WARPS, block_ahead = block_at(ahead);
        const Vec4 *keys = stage_of(index), *values = keys + FRAGMENTS * WARP;
        copy_wait<ATTENTION_STAGES - 1>();
        float scores[2][4] = {};
        UNROLL
        for (u32 i = 0; i < FRAGMENTS; i++) mma_fragment(scores, queries[i], keys[i * WARP]);

        u32 weights[4];
        UNROLL
        for (u32 q = 0; q < 2; q++) {
            float x[4], best = maxima[q];
            UNROLL
            for (u32 i = 0; i < 4; i++) {
                u32 position = index * BLOCK_SIZE + i / 2 * 8 + 2 * pair + i % 2;
                bool seen =
                    position <= positions[q] && position >= first_visible(positions[q], p.window);
                x[i] = seen ? scores[i / 2][2 * q + i % 2] * p.scale : negative_infinity();
                best = fmaxf(best, x[i]);
            }
            best = warp_reduce<4>(best, Max{});
            float base = best == negative_infinity() ? 0.0f : best,
                  decay = exp2_fast(maxima[q] - base);
            maxima[q] = best;
            totals[q] *= decay;
            UNROLL
            for (u32 i = 0; i < 2; i++) {
                u32 rounded = pack_bf16(exp2_fast(x[2 * i] - base), exp2_fast(x[2 * i + 1] - base));
                weights[2 * i + q] = rounded;
                totals[q] += bf16_low(rounded) + bf16_high(rounded);
            }
            UNROLL
            for (u32 i = 0; i < 4 * FRAGMENTS; i++) sums[i / 4][i / 2 % 2][2 * q + i % 2] *= decay;
        }
        UNROLL
        for (u32 i = 0; i < FRAGMENTS; i++) mma_fragment(sums[i], weights, values[i * WARP]);
        fetch(ahead, block_ahead);
    }
    // The results take the place of the stages.
    __syncthreads();

    Partial<D>* partials = shared_memory<Partial<D>>();
    UNROLL
    for (u32 q = 0; q < 2; q++) {
        Partial<D>& own = partials[warp * 16 + lane / 4 + 8 * q];
        float total = warp_reduce<4>(totals[q], Sum{});
        if (pair == 0) own.max = maxima[q], own.total = total;
        UNROLL
        for (u32 i = 0; i < 2 * FRAGMENTS; i++) {
            own.sums[4 * i + pair] =
                Float2{{sums[i / 2][i % 2][2 * q], sums[i / 2][i % 2][2 * q + 1]}};
        }
    }
    __syncthreads();

    for (u32 i = threadIdx.x; i < tile.count * (D / 2); i += blockDim.x) {
        const Partial<D>* parts = partials + i / (D / 2);
        float best = negative_infinity(), total = 0.0f, low = 0.0f, high = 0.0f;
        UNROLL
        for (u32 w = 0; w < ATTENTION_WARPS; w++) best = fmaxf(best, parts[16 * w].max);
        UNROLL
        for (u32 w = 0; w < ATTENTION_WARPS; w++) {
            float weight = exp2_fast(parts[16 * w].max - best);
            Float2 sum = parts[16 * w].sums[i % (D / 2)];
            total = fmaf(weight, parts[16 * w].total, total);
            low = fmaf(weight, sum.x[0], low);
            high = fmaf(weight, sum.x[1], high);
        }
        u32 query = tile.first + i / (D / 2), head = kv_head * p.group + query % p.group;
        u64 start = (u64)(query / p.group) * p.out_stride + head * D;
        p.out[start / 2 + i % (D / 2)] = pack_bf16(low / total, high / total);
    }
}

KERNEL(attention_64, AttentionParams, 128) { attention<64>(p); }
KERNEL(attention_128, AttentionParams, 128) { attention<128>(p); }
