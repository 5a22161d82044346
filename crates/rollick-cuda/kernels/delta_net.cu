// A DeltaNet layer, from its projections to the input of its last product. All of it is f32.
//
// Prefill takes the same steps as decode, a token at a time: the chunked formula would round by
// chunk. The columns of a state are independent, so each stays in the registers of eight lanes
// while all of a chunk's tokens pass.

// Keys are padded to this size, and values to whole strips.
constexpr u32 KEY_DIM = 128, STRIP = 16;
// A state lies in blocks of the KV cache, in units of one warp's columns that no block's end cuts.
constexpr u32 UNIT = 4 * KEY_DIM;

struct Span {
    u32 first;
    u32 count;
};

struct DeltaParams {
    const Row* rows;
    const Span* chunks;
    const u32* tables;
    float* cache;
    const float* qkv;    // [row][qkv_stride]
    const float* gates;  // [row][gate_stride]: z, then b, then a.
    const float* conv;   // [tap][channel]
    const float* decay_rate;
    const float* dt_bias;
    const float* norm;
    // For each row: every key head's query and key, and then every value head's strips and its
    // strength and decay in a vector of their own. The recurrence leaves its results in the strips.
    float* prepared;
    u16* out;
    u32 cache_layers;
    u32 cache_blocks;
    u32 block_units;    // In one layer of one block.
    u32 first_unit;     // This layer's: the convolution's last inputs, and then the matrices.
    u32 history_units;  // Those inputs are a ring by position, [taps - 1][channel].
    u32 key_heads;
    u32 value_heads;
    u32 key_dim;
    u32 value_dim;
    u32 taps;
    u32 qkv_stride;
    u32 gate_stride;
    u32 out_stride;
    float eps;

    DEVICE u32 channels() const { return 2 * key_heads * key_dim + value_heads * value_dim; }
    DEVICE u32 strips() const { return (value_dim + STRIP - 1) / STRIP; }

    DEVICE float* keys_of(u64 row, u32 head) const {
        const u32 stride = key_heads * 2 * KEY_DIM + value_heads * (strips() * STRIP + 4);
        return prepared + row * stride + head * 2 * KEY_DIM;
    }
    DEVICE float* values_of(u64 row, u32 head) const {
        return keys_of(row, key_heads) + head * (strips() * STRIP + 4);
    }

    DEVICE float* unit(const Row& row, u32 index) const {
        const u32 page = (first_unit + index) / block_units;
        const u64 block =
            page % cache_layers * (u64)cache_blocks + tables[row.state + page / cache_layers];
        return cache + (block * block_units + (first_unit + index) % block_units) * UNIT;
    }
    DEVICE float& history(const Row& row, u32 position, u32 channel) const {
        const u32 index = position % (taps - 1) * channels() + channel;
        return unit(row, index / UNIT)[index % UNIT];
    }
};

// As max(x, 0) + 2 atanh(s), which keeps its relative precision where the result is tiny.
DEVICE float softplus(float x) {
    const float small = exp_fast(-fabsf(x)), s = small / (2.0f + small);
    float series = 0.0f;
    UNROLL
    for (i32 n = 15; n > 0; n -= 2) series = fmaf(series, s * s, 1.0f / n);
    return fmaf(2.0f * s, series, fmaxf(x, 0.0f));
}

DEVICE float convolved(const DeltaParams& p, u32 index, u32 channel) {
    const Row& row = p.rows[index];
    float sum = 0.0f;
    for (u32 back = 0; back < p.taps && back <= row.position; back++) {
        const float x = back <= row.earlier ? p.qkv[(u64)(index - back) * p.qkv_stride + channel]
                                            : p.history(row, row.position - back, channel);
        sum = fmaf(p.conv[(p.taps - 1 - back) * p.channels() + channel], x, sum);
    }
    return silu(sum);
}

// A warp does one head of one row: a query, a key, or a value with its gates.
KERNEL(delta_prepare, DeltaParams, 128) {
    const u32 lane = threadIdx.x % WARP, row = blockIdx.x;
    u32 head = blockIdx.y * (blockDim.x / WARP) + threadIdx.x / WARP;
    if (!p.rows[row].is_live() || head >= 2 * p.key_heads + p.value_heads) return;
    if (head < 2 * p.key_heads) {
        float* out = p.keys_of(row, head % p.key_heads) + head / p.key_heads * KEY_DIM;
        float squares = 0.0f;
        for (u32 d = lane; d < p.key_dim; d += WARP) {
            const float x = out[d] = convolved(p, row, head * p.key_dim + d);
            squares = fmaf(x, x, squares);
        }
        const float length = head < p.key_heads ? 1.0f / sqrtf((float)p.key_dim) : 1.0f;
        const float scale = length * inverse_rms(warp_reduce<WARP>(squares, Sum{}), 1, 1e-6f);
        for (u32 d = lane; d < p.key_dim; d += WARP) out[d] *= scale;
        return;
    }
    head -= 2 * p.key_heads;
    float* out = p.values_of(row, head);
    const u32 width = p.strips() * STRIP, first = 2 * p.key_heads * p.key_dim + head * p.value_dim;
    for (u32 d = lane; d < width; d += WARP)
        out[d] = d < p.value_dim ? convolved(p, row, first + d) : 0.0f;
    if (lane != 0) return;
    const float* gates = p.gates + (u64)row * p.gate_stride + p.value_heads * p.value_dim + head;
    out[width] = sigmoid(gates[0]);
    out[width + 1] =
        exp_fast(p.decay_rate[head] * softplus(gates[p.value_heads] + p.dt_bias[head]));
}

// What a strip needs of one token.
struct DeltaToken {
    Float4 query[KEY_DIM / 4], key[KEY_DIM / 4];
    float values[STRIP];
    float strength, decay, unused[2];
};
constexpr u32 DELTA_BATCH = 8, DELTA_VECTORS = sizeof(DeltaToken) / 16;

// Updates this lane's share of a column, and returns what the query reads from the column.
DEVICE float delta_rule(Float4 (&state)[4], const DeltaToken& token) {
    const u32 part = threadIdx.x % 8;
    auto column_sum = [](const float (&x)[4]) {
        return warp_reduce<8>((x[0] + x[1]) + (x[2] + x[3]), Sum{});
    };
    Float4 key[4];
    float recalled[4] = {}, read[4] = {};
    UNROLL
    for (u32 i = 0; i < 4; i++) {
        key[i] = token.key[8 * i + part];
        UNROLL
        for (u32 j = 0; j < 4; j++) recalled[j] = fmaf(key[i].x[j], state[i].x[j], recalled[j]);
    }
    const float decay = token.decay;
    const float change =
        (token.values[threadIdx.x / 8] - column_sum(recalled) * decay) * token.strength;
    UNROLL
    for (u32 i = 0; i < 4; i++) {
        const Float4 query = token.query[8 * i + part];
        UNROLL
        for (u32 j = 0; j < 4; j++) {
            state[i].x[j] = fmaf(key[i].x[j], change, state[i].x[j] * decay);
            read[j] = fmaf(query.x[j], state[i].x[j], read[j]);
        }
    }
    return column_sum(read);
}

// A block takes one strip of one head through one chunk, with the next batch of tokens on its way.
KERNEL(delta_recur, DeltaParams, 128) {
    const Span chunk = p.chunks[blockIdx.x];
    const Row& row = p.rows[chunk.first];
    if (!row.is_live()) return;
    const u32 head = blockIdx.y / p.strips(), strip = blockIdx.y % p.strips();
    const u32 key_head = head / (p.value_heads / p.key_heads);
    auto batch_at = [](u32 first) {
        return shared_memory<DeltaToken>() + first % (2 * DELTA_BATCH);
    };
    auto fetch = [&](u32 first) {
        for (u32 i = threadIdx.x; i < DELTA_BATCH * DELTA_VECTORS; i += blockDim.x) {
            const u32 token = first + i / DELTA_VECTORS, at = 4 * (i % DELTA_VECTORS);
            if (token >= chunk.count) break;
            const float* values = p.values_of(chunk.first + token, head);
            const float* from = at < 2 * KEY_DIM ? p.keys_of(chunk.first + token, key_head) + at
                                : at < 2 * KEY_DIM + STRIP
                                    ? values + strip * STRIP + at - 2 * KEY_DIM
                                    : values + p.strips() * STRIP;
            copy_async((Vec4*)batch_at(first) + i, from, true);
        }
        copy_commit();
    };
    fetch(0);
    Float4* stored = (Float4*)p.unit(row, p.history_units + 4 * blockIdx.y + threadIdx.x / WARP);
    Float4 state[4];
    UNROLL
    for (u32 i = 0; i < 4; i++) state[i] = stored[i * WARP + threadIdx.x % WARP];

    for (u32 first = 0; first < chunk.count; first += DELTA_BATCH) {
        copy_wait<0>();
        __syncthreads();
        fetch(first + DELTA_BATCH);
        for (u32 i = 0; i < min(DELTA_BATCH, chunk.count - first); i++) {
            const float result = delta_rule(state, batch_at(first)[i]);
            float* out = p.values_of(chunk.first + first + i, head) + strip * STRIP;
            if (threadIdx.x % 8 == 0) out[threadIdx.x / 8] = result;
        }
    }
    UNROLL
    for (u32 i = 0; i < 4; i++) stored[i * WARP + threadIdx.x % WARP] = state[i];

    // The convolution has run, so the chunk's blocks can now keep its last inputs.
    const u32 kept = min(chunk.count, p.taps - 1), channels = p.channels();
    for (u32 i = blockIdx.y * blockDim.x + threadIdx.x; i < kept * channels;
         i += gridDim.y * blockDim.x) {
        const u32 token = chunk.count - kept + i / channels;
        p.history(row, row.position + token, i % channels) =
            p.qkv[(u64)(chunk.first + token) * p.qkv_stride + i % channels];
    }
}

// A warp norms and gates one head of one row.
KERNEL(delta_gate, DeltaParams, 128) {
    const u32 lane = threadIdx.x % WARP,
              head = blockIdx.y * (blockDim.x / WARP) + threadIdx.x / WARP;
    const u64 row = blockIdx.x;
    if (!p.rows[row].is_live() || head >= p.value_heads) return;
    const float *x = p.values_of(row, head),
                *z = p.gates + row * p.gate_stride + head * p.value_dim;
    float squares = 0.0f;
    for (u32 d = lane; d < p.value_dim; d += WARP) squares = fmaf(x[d], x[d], squares);
    const float scale = inverse_rms(warp_reduce<WARP>(squares, Sum{}), p.value_dim, p.eps);
    for (u32 d = lane; d < p.value_dim; d += WARP)
        p.out[row * p.out_stride + head * p.value_dim + d] =
            to_bf16(x[d] * scale * p.norm[d] * silu(z[d]));
}
