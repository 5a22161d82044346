// Causal attention over paged KV.
//
// A query is one head of one row. Its result is a running softmax over each segment of the context,
// and then the merge of those segments in order. Segments and their steps lie at absolute
// positions, and one that a query does not see leaves it untouched. So it changes no bit which
// queries share a block, or whether a block takes all of their segments (prefill) or one (decode).

constexpr u32 SEGMENT = 256, STEP = 2 * BLOCK_SIZE;

// Queries that read the same KV: those of one chunk, or in a segment that they share, of several.
// They are numbered by their row's place in `members`, and then by head within the KV head's group.
struct Task {
    u32 first;
    u32 count;
    u32 segment;
};

struct AttentionParams {
    const Row* rows;
    const Task* tasks;   // The `count` of the first is that of the tasks after it.
    const u32* members;  // A task's chunks are in the order of their first positions.
    const u32* tables;
    const u32* queries;
    const Vec4* cache;
    const float* gates;  // [row][gate_stride]. May be null.
    Float2* partial_sums;
    Float2* partial_masses;  // The maximum and the total.
    u32* out;
    u32 heads;
    u32 kv_heads;
    u32 head_dim;
    u32 window;  // Under 2^31.
    u32 gate_stride;
    u32 out_stride;
    float scale;  // Of the scores, times log2(e).
    u32 unused;
};

DEVICE u32 first_visible(u32 position, u32 window) {
    return position >= window ? position + 1 - window : 0;
}

// What a softmax subtracts. With nothing seen yet, it must not be infinite.
DEVICE float base_of(float max) { return max == negative_infinity() ? 0.0f : max; }

// One query's merge of its segments.
struct Merge {
    float max = negative_infinity(), total = 0.0f, keep = 0.0f, take = 0.0f;

    DEVICE void begin_segment(float its_max, float its_total) {
        const float best = fmaxf(max, its_max);
        keep = exp2_fast(max - base_of(best)), take = exp2_fast(its_max - base_of(best));
        max = best;
        add(total, its_total);
    }
    DEVICE void add(float& sum, float term) const { sum = fmaf(take, term, sum * keep); }
};

DEVICE void write_attended(const AttentionParams& p, u64 row, u32 column, float low, float high,
                           float total) {
    low /= total, high /= total;
    if (p.gates) {
        const Float2 gate = *(const Float2*)(p.gates + row * p.gate_stride + column);
        low *= sigmoid(gate.x[0]), high *= sigmoid(gate.x[1]);
    }
    p.out[(row * p.out_stride + column) / 2] = pack_bf16(low, high);
}

// Brings a task's keys and values into shared memory, a step at a time.
template <u32 D, u32 THREADS, u32 STAGES> struct KvPipeline {
    // In vectors, for one KV block.
    static constexpr u32 KEYS = 2 * D, BOTH = 4 * D;

    const Vec4* head;
    const u32* table;
    u32 block_vectors, last;

    DEVICE Vec4* stage(u32 step) const { return shared_memory<Vec4>() + step % STAGES * 2 * BOTH; }

    DEVICE void fetch(u32 step) const {
        if (step * STEP <= last) {
            const bool has_two = step * STEP + BLOCK_SIZE <= last;
            const u64 first = table[2 * step], second = table[2 * step + has_two];
            UNROLL
            for (u32 round = 0; round < 2 * BOTH / THREADS; round++) {
                const u32 i = round * THREADS + threadIdx.x;
                const Vec4* block = head + (i < BOTH ? first : second) * block_vectors;
                copy_async(stage(step) + i, block + i % BOTH, i < BOTH || has_two);
            }
        }
        copy_commit();
    }

    // Returns once the step has landed for all, and all have left the one before it.
    DEVICE void wait(u32 step) const {
        copy_wait<STAGES - 2>();
        if (step == last / STEP) {
            // Past the last token, a block holds whatever it held before. Zero times that may be
            // NaN.
            ROLLED
            for (u32 i = threadIdx.x; i < 2 * BOTH; i += THREADS) {
                if (i % BOTH < KEYS) continue;
                Vec4 values = stage(step)[i];
                UNROLL
                for (u32 w = 0; w < 4; w++) {
                    const u32 position =
                        step * STEP + i / BOTH * BLOCK_SIZE + w % 2 * 8 + i % 4 * 2;
                    values.w[w] &= position < last ? ~0u : position == last ? 0xffffu : 0;
                }
                stage(step)[i] = values;
            }
        }
        __syncthreads();
    }
};

// A warp's 16 queries within one segment, with V of their D values. A lane has a part of two of
// them.
template <u32 D, u32 V> struct Softmax {
    float sums[V / 16][2][4] = {}, totals[2] = {};
    float maxima[2] = {negative_infinity(), negative_infinity()};

    // `distances` are from the step's first token to the lane's two queries.
    template <class Queries>
    DEVICE void take_step(const AttentionParams& p, Queries queries, const Vec4* stage,
                          u32 first_value, const u32 (&distances)[2]) {
        constexpr u32 KEYS = 2 * D, BOTH = 4 * D;
        stage += threadIdx.x % WARP;
        float scores[2][2][4] = {};
        UNROLL
        for (u32 i = 0; i < D / 16; i++) {
            const Vec4 left = queries(i);
            mma_fragment(scores[0], left.w, stage[i * WARP]);
            mma_fragment(scores[1], left.w, stage[BOTH + i * WARP]);
        }

        u32 weights[2][4];
        UNROLL
        for (u32 q = 0; q < 2; q++) {
            float x[8], best = maxima[q];
            UNROLL
            for (u32 i = 0; i < 8; i++) {
                // A later token's distance wraps around.
                const bool seen =
                    distances[q] - (i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2) < p.window;
                x[i] =
                    seen ? scores[i / 4][i / 2 % 2][2 * q + i % 2] * p.scale : negative_infinity();
                best = fmaxf(best, x[i]);
            }
            best = warp_reduce<4>(best, Max{});
            const float base = base_of(best), decay = exp2_fast(maxima[q] - base);
            maxima[q] = best;
            totals[q] *= decay;
            UNROLL
            for (u32 i = 0; i < 4; i++) {
                u32 rounded = pack_bf16(exp2_fast(x[2 * i] - base), exp2_fast(x[2 * i + 1] - base));
                weights[i / 2][i % 2 * 2 + q] = rounded;
                totals[q] += bf16_low(rounded) + bf16_high(rounded);
            }
            UNROLL
            for (u32 i = 0; i < V / 4; i++) sums[i / 4][i / 2 % 2][2 * q + i % 2] *= decay;
        }
        const Vec4* values = stage + KEYS + 2 * first_value;
        UNROLL
        for (u32 block = 0; block < 2; block++) {
            UNROLL
            for (u32 i = 0; i < V / 16; i++)
                mma_fragment(sums[i], weights[block], values[block * BOTH + i * WARP]);
        }
    }
};

// One warp has no registers for all the sums of a wide head, so two take the same queries. In
// prefill they have none for those queries either, which then take the place of a stage.
template <u32 D, u32 WARPS, bool PREFILL>
DEVICE void attend(const AttentionParams& p, const Task task) {
    constexpr u32 HALVES = D > 128 ? 2 : 1, V = D / HALVES;
    constexpr bool PARKS_QUERIES = PREFILL && D > 128;
    constexpr u32 STAGES = (D > 128 ? 3 : 4) - PARKS_QUERIES;
    const u32 warp = threadIdx.x / WARP / HALVES, first_value = threadIdx.x / WARP % HALVES * V;
    const u32 lane = threadIdx.x % WARP, kv_head = blockIdx.y, group = p.heads / p.kv_heads;
    // Queries past the task's end repeat its last.
    auto row_of = [&](u32 i) { return p.members[(task.first + min(i, task.count - 1)) / group]; };
    auto head_of = [&](u32 i) {
        return kv_head * group + (task.first + min(i, task.count - 1)) % group;
    };
    const Row &first_row = p.rows[row_of(0)], &last_row = p.rows[row_of(task.count)];
    // Rows of several chunks share only whole segments, which are there even if a row is not live.
    if (first_row.slot == last_row.slot && !first_row.is_live()) return;
    // A shared task may start inside a chunk, and go on with the earlier rows of another.
    const u32 least = first_row.position - (PREFILL ? 0 : first_row.earlier);
    u32 begin = first_visible(least, p.window), last = last_row.position;
    if (!PREFILL) {
        begin = max(begin, task.segment * SEGMENT);
        last = min(last, task.segment * SEGMENT + SEGMENT - 1);
        if (begin > last) return;
    }

    using Pipeline = KvPipeline<D, WARPS * WARP, STAGES>;
    const Pipeline pipeline{p.cache + kv_head * 4 * D, p.tables + first_row.table,
                            p.kv_heads * 4 * D, last};
    // The block's last task may still be reading.
    __syncthreads();
    ROLLED
    for (u32 i = 0; i < STAGES - 1; i++) pipeline.fetch(begin / STEP + i);

    const u32 upper = 16 * warp + lane / 4;
    const bool has_queries = 16 * warp < task.count;
    Vec4 held[D / 16];
    u32 positions[2];
    UNROLL
    for (u32 q = 0; q < 2; q++) {
        const u64 row = row_of(upper + 8 * q);
        const u32* own = p.queries + (row * p.heads + head_of(upper + 8 * q)) * (D / 2) + lane % 4;
        positions[q] = p.rows[row].position;
        UNROLL
        for (u32 i = 0; i < D / 8; i++) held[i / 2].w[i % 2 * 2 + q] = own[4 * i];
    }
    Vec4* parked = shared_memory<Vec4>() + STAGES * 2 * Pipeline::BOTH + warp * 2 * D + lane;
    if (PARKS_QUERIES && first_value == 0) {
        UNROLL
        for (u32 i = 0; i < D / 16; i++) parked[i * WARP] = held[i];
    }
    auto queries = [&](u32 i) { return PARKS_QUERIES ? parked[i * WARP] : held[i]; };
    auto take_segment = [&](u32 segment) {
        Softmax<D, V> softmax;
        const u32 end = min(last, segment * SEGMENT + SEGMENT - 1) / STEP;
        ROLLED
        for (u32 step = max(begin, segment * SEGMENT) / STEP; step <= end; step++) {
            pipeline.wait(step);
            pipeline.fetch(step + STAGES - 1);
            const u32 distances[2] = {positions[0] - step * STEP, positions[1] - step * STEP};
            if (has_queries)
                softmax.take_step(p, queries, pipeline.stage(step), first_value, distances);
        }
        UNROLL
        for (u32 q = 0; q < 2; q++) softmax.totals[q] = warp_reduce<4>(softmax.totals[q], Sum{});
        return softmax;
    };

    if constexpr (PREFILL) {
        Merge merges[2];
        float sums[2][V / 4] = {};
        for (u32 segment = begin / SEGMENT; segment <= last / SEGMENT; segment++) {
            const Softmax<D, V> part = take_segment(segment);
            UNROLL
            for (u32 q = 0; q < 2; q++) {
                merges[q].begin_segment(part.maxima[q], part.totals[q]);
                UNROLL
                for (u32 i = 0; i < V / 4; i++)
                    merges[q].add(sums[q][i], part.sums[i / 4][i / 2 % 2][2 * q + i % 2]);
            }
        }
        UNROLL
        for (u32 q = 0; q < 2; q++) {
            if (upper + 8 * q >= task.count) continue;
            const u32 row = row_of(upper + 8 * q);
            const u32 column = head_of(upper + 8 * q) * D + first_value + lane % 4 * 2;
            UNROLL
            for (u32 i = 0; i < V / 8; i++) {
                write_attended(p, row, column + 8 * i, sums[q][2 * i], sums[q][2 * i + 1],
                               merges[q].total);
            }
        }
    } else {
        const Softmax<D, V> part = take_segment(task.segment);
        UNROLL
        for (u32 q = 0; q < 2; q++) {
            if (upper + 8 * q >= task.count) continue;
            const u64 place = p.rows[row_of(upper + 8 * q)].partials + task.segment;
            const u64 head = place * p.heads + head_of(upper + 8 * q);
            if (lane % 4 == 0 && first_value == 0)
                p.partial_masses[head] = Float2{{part.maxima[q], part.totals[q]}};
            Float2* out = p.partial_sums + (head * D + first_value) / 2 + lane % 4;
            UNROLL
            for (u32 i = 0; i < V / 8; i++) {
                const float* sum = part.sums[i / 2][i % 2] + 2 * q;
                out[4 * i] = Float2{{sum[0], sum[1]}};
            }
        }
    }
}

// A graph's grid is fixed, so a block may have several tasks or none.
template <u32 D> DEVICE void decode_attention(const AttentionParams& p) {
    for (u32 i = blockIdx.x; i < p.tasks->count; i += gridDim.x)
        attend<D, (D > 128 ? 8 : 4), false>(p, p.tasks[1 + i]);
}

template <u32 D> DEVICE void prefill_attention(const AttentionParams& p) {
    attend<D, 8, true>(p, p.tasks[1 + blockIdx.x]);
}

KERNEL(decode_attention_64, AttentionParams, 128, 3) { decode_attention<64>(p); }
KERNEL(decode_attention_96, AttentionParams, 128, 3) { decode_attention<96>(p); }
KERNEL(decode_attention_128, AttentionParams, 128, 3) { decode_attention<128>(p); }
KERNEL(decode_attention_256, AttentionParams, 256, 1) { decode_attention<256>(p); }
KERNEL(prefill_attention_64, AttentionParams, 256, 1) { prefill_attention<64>(p); }
KERNEL(prefill_attention_96, AttentionParams, 256, 1) { prefill_attention<96>(p); }
KERNEL(prefill_attention_128, AttentionParams, 256, 1) { prefill_attention<128>(p); }
KERNEL(prefill_attention_256, AttentionParams, 256, 1) { prefill_attention<256>(p); }

// A thread merges four values of one row, from the segments that `decode_attention` left.
KERNEL(merge_segments, AttentionParams, 128) {
    const u32 index = p.members[blockIdx.x], column = 4 * (blockIdx.y * blockDim.x + threadIdx.x);
    const Row& row = p.rows[index];
    if (!row.is_live() || column >= p.heads * p.head_dim) return;
    const u32 head = column / p.head_dim, last = row.partials + row.position / SEGMENT;
    Merge merge;
    float sums[4] = {};
    UNROLL_BY_4
    for (u64 at = row.partials + first_visible(row.position, p.window) / SEGMENT; at <= last;
         at++) {
        const Float2 mass = p.partial_masses[at * p.heads + head];
        const Float4 part =
            ((const Float4*)p.partial_sums)[(at * p.heads * p.head_dim + column) / 4];
        merge.begin_segment(mass.x[0], mass.x[1]);
        UNROLL
        for (u32 i = 0; i < 4; i++) merge.add(sums[i], part.x[i]);
    }
    write_attended(p, index, column, sums[0], sums[1], merge.total);
    write_attended(p, index, column + 2, sums[2], sums[3], merge.total);
}
