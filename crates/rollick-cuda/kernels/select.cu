// The selector, with a block for each row of logits. It follows the CPU's rules step for step.

struct SelectParams {
    Output* outputs;
    Row* rows;
    Slot* slots;
    u32* marks;  // [slot][stride], like the bias
    const float* bias;
    const float* logits;  // [block][stride], like their edited copy
    float* edited;
    u32* records;
    u32 vocab_size;
    u32 stride;
};

// A record is these words, then an id and a logprob for each of `top_logprobs`, then the mask's
// bits. It is zero beforehand, and stays so if its row is not live.
struct Record {
    u32 status, id;
    float logprob;
    u32 rank, listed;
};
constexpr u32 DONE = 1, NOT_FINITE = 2, RECORD_WORDS = sizeof(Record) / 4;

// The same bits as `Noise::draw` and `Noise::advance` on the host.
DEVICE u64 draw(const Slot& slot) {
    u32 k0 = (u32)slot.seed, k1 = (u32)(slot.seed >> 32);
    u32 c0 = slot.position, c1 = 0, c2 = (u32)slot.context, c3 = (u32)(slot.context >> 32);
    for (u32 round = 0; round < 10; round++) {
        u64 first = 0xd2511f53ull * c0, second = 0xcd9e8d57ull * c2;
        c0 = (u32)(second >> 32) ^ c1 ^ k0, c1 = (u32)second;
        c2 = (u32)(first >> 32) ^ c3 ^ k1, c3 = (u32)first;
        k0 += 0x9e3779b9u, k1 += 0xbb67ae85u;
    }
    return (u64)c1 << 32 | c0;
}

DEVICE void advance_noise(Slot& slot, u32 token) {
    u64 x = (slot.context + 0x9e3779b97f4a7c15ull) ^ token;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
    x = (x ^ x >> 27) * 0x94d049bb133111ebull;
    slot.context = x ^ x >> 31;
    slot.position++;
}

// ln(total / MASS_OF_ONE). Ours, because the toolkit's may change with its version.
DEVICE double log_mass(u64 total) {
    u64 bits = as_bits((double)total);
    double mantissa = as_double(bits << 12 >> 12 | 1023ull << 52);
    double s = (mantissa - 1.0) / (mantissa + 1.0), series = 0.0;
    UNROLL
    for (i32 n = 25; n > 0; n -= 2) series = series * (s * s) + 1.0 / n;
    return ((i32)(bits >> 52) - 1023 - 40) * 0.6931471805599453 + 2.0 * s * series;
}

DEVICE float logprob_of(const Distribution& of, u64 total, float logit) {
    return fmaxf((float)(((double)logit - of.max) * of.scale - log_mass(total)), -FLOAT_MAX);
}

DEVICE float clamp_finite(float x) { return fminf(fmaxf(x, -FLOAT_MAX), FLOAT_MAX); }

// Bias and masks, then penalties. Returns the largest result.
DEVICE float edit(const Slot& slot, const Distribution& raw, const float* bias, const u32* marks,
                  float* out) {
    const u32 masked = slot.generated < slot.min_tokens ? MASKED_EARLY : 0;
    const float repetition = slot.repetition_penalty, presence = slot.presence_penalty;
    const float frequency = slot.frequency_penalty;
    float best = negative_infinity();
    // Whole vectors, so that a store holds up one round of loads and not four. Rows are padded.
    for (u32 vector = threadIdx.x; 4 * vector < raw.size; vector += blockDim.x) {
        const Vec4 mark = ((const Vec4*)marks)[vector];
        const Float4 shift = ((const Float4*)bias)[vector];
        Float4 logits = ((const Float4*)raw.logits)[vector];
        UNROLL
        for (u32 i = 0; i < 4; i++) {
            const u32 count = mark.w[i] & COUNT;
            float x = clamp_finite(logits.x[i] + shift.x[i]);
            if (mark.w[i] & (IN_PROMPT | COUNT)) {
                x = x < 0.0f ? x * repetition : x / repetition;
                x = clamp_finite(x - frequency * count - (count ? presence : 0.0f));
            }
            bool kept = shift.x[i] != negative_infinity() && !(mark.w[i] & masked) &&
                        4 * vector + i < raw.size;
            logits.x[i] = kept ? x : negative_infinity();
            best = fmaxf(best, logits.x[i]);
        }
        ((Float4*)out)[vector] = logits;
    }
    return block_reduce(best, Max{});
}

// Lists the `count` likeliest tokens that can be drawn, and returns how many there are.
DEVICE u32 list_top(const Distribution& of, u64 total, u32 count, u32* out) {
    SearchScratch& scratch = *shared_memory<SearchScratch>();
    const Found kth = kth_largest(of.logits, of.size, min(count, of.size));
    const u32 last_tie = radix_search(of.logits, of.size, kth.rest, [&](u32 id, float logit) {
                             return Item{key_of(logit) == kth.index, id};
                         }).index;
    // The bins are free now: they take the ids and keys, in any order, and their count.
    u32 *ids = scratch.low, *keys = scratch.high, &listed = scratch.low[BINS - 1];
    __syncthreads();
    if (threadIdx.x == 0) listed = 0;
    __syncthreads();
    for_each_logit(of.logits, of.size, [&](u32 id, float logit) {
        u32 key = key_of(logit);
        if (logit < of.floor || key > kth.index || (key == kth.index && id > last_tie)) return;
        u32 i = atomic_add(&listed, 1);
        ids[i] = id, keys[i] = key;
    });
    __syncthreads();
    for (u32 i = threadIdx.x; i < listed; i += blockDim.x) {
        u32 place = 0;
        for (u32 j = 0; j < listed; j++)
            place += keys[j] < keys[i] || (keys[j] == keys[i] && ids[j] < ids[i]);
        out[2 * place] = ids[i];
        out[2 * place + 1] = as_bits(logprob_of(of, total, of.logits[ids[i]]));
    }
    return listed;
}

DEVICE void write_mask(const Distribution& of, u32* out) {
    for (u32 first = threadIdx.x / WARP * WARP; first < of.size; first += blockDim.x) {
        u32 id = first + threadIdx.x % WARP,
            bits = ballot(id < of.size && of.logits[id] >= of.floor);
        if (id == first) out[first / WARP] = bits;
    }
}

KERNEL(select_tokens, SelectParams, 1024) {
    const Output output = p.outputs[blockIdx.x];
    Row& row = p.rows[output.row];
    if (output.kind == PADDING || !row.live) return;
    Slot& slot = p.slots[row.slot];
    u32* marks = p.marks + (u64)row.slot * p.stride;
    u32* words = p.records + output.record;

    // Until the floor is raised, only masked logits fall under it.
    Distribution of{p.logits + (u64)blockIdx.x * p.stride, p.vocab_size, -FLOAT_MAX, 1.0f,
                    -FLOAT_MAX};
    for_each_logit(of.logits, of.size, [&](u32, float x) {
        of.max = fmaxf(of.max, fabsf(x) <= FLOAT_MAX ? x : -negative_infinity());
    });
    of.max = block_reduce(of.max, Max{});
    if (of.max > FLOAT_MAX) {
        if (threadIdx.x == 0) words[0] = NOT_FINITE;
        if (threadIdx.x == 0 && output.kind == PICK) slot.over = 1;
        return;
    }

    // `of` is the distribution that the logprobs describe, and `total` its mass once that is known.
    u32 id = output.target;
    u64 total = 0;
    if (output.kind == PICK) {
        Distribution drawn = of;
        of.scale = slot.logprobs_scale;
        bool changed = slot.flags & EDITS || slot.generated < slot.min_tokens;
        if (changed) {
            float* edited = p.edited + (u64)blockIdx.x * p.stride;
            drawn.max = edit(slot, of, p.bias + (u64)row.slot * p.stride, marks, edited);
            drawn.logits = edited;
        }
        u64 drawn_total = 0;
        if (slot.flags & GREEDY) {
            id = ~0u;
            for_each_logit(drawn.logits, drawn.size,
                           [&](u32 i, float x) { id = x == drawn.max ? min(id, i) : id; });
            id = block_reduce(id, Min{});
        } else {
            drawn.scale = slot.scale;
            if (slot.top_k) {
                drawn.floor = fmaxf(
                    drawn.floor, logit_of(kth_largest(drawn.logits, drawn.size, slot.top_k).index));
            }
            if (slot.top_p < 1.0f) {
                u64 before = drawn.total();
                if (!changed && slot.scale == of.scale && !slot.top_k) total = before;
                drawn.floor = drawn.nucleus(slot.top_p, before);
            }
            drawn.floor = fmaxf(drawn.floor, (float)(drawn.max + slot.min_p_reach));
            u64 own = drawn.own_mass();
            drawn_total = block_reduce(own, Sum{});
            id = drawn.find(own, mul_high(draw(slot), drawn_total));
        }
        if (slot.flags & RETURNS_MASK)
            write_mask(drawn, words + RECORD_WORDS + 2 * output.top_logprobs);
        changed |= drawn.scale != of.scale || drawn.floor != of.floor;
        if (slot.flags & PROCESSED_LOGPROBS || !changed) of = drawn, total = drawn_total;
    }

    if (total == 0) total = of.total();
    const float logit = of.logits[id];
    u32 rank = 0;
    for_each_logit(of.logits, of.size, [&](u32, float x) { rank += x >= logit; });
    // Its barriers also part every read of the slot above from the writes below.
    rank = block_reduce(rank, Sum{});
    u32 listed =
        output.top_logprobs ? list_top(of, total, output.top_logprobs, words + RECORD_WORDS) : 0;
    if (threadIdx.x != 0) return;
    *(Record*)words = Record{DONE, id, logprob_of(of, total, logit), rank, listed};
    if (output.kind == SCORE) return;

    // Sets up the next step, which may follow with no word from the host.
    advance_noise(slot, id);
    slot.last_token = id;
    slot.over = ++slot.generated == slot.max_tokens || marks[id] & STOPS;
    marks[id]++;
    row.token = -1;
    row.position++;
    p.outputs[blockIdx.x].record += output.record_words;
}
