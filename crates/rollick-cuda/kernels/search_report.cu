// What the selector reports of a row.

// A record is these words, then an id and a logprob for each of `top_logprobs`, then a logprob for
// each chosen id, then the mask's bits. It is zero beforehand, and stays so if its row is not live.
struct Record {
    u32 status, id;
    float logprob;
    u32 rank, listed;
    float entropy;
};
constexpr u32 DONE = 1, NOT_FINITE = 2, RECORD_WORDS = sizeof(Record) / 4;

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

// A token's mass times its weight's negated logarithm. The sum of these gives the entropy.
DEVICE u64 shortfall_of(const Distribution& of, float logit) {
    const float gap = fminf((of.max - logit) * of.scale, FLOAT_MAX);
    return (u64)fmaf(of.weight(logit) * gap, MASS_OF_ONE, 0.5f);
}

DEVICE void list_chosen(const Distribution& of, u64 total, const u32* ids, u32 count, u32* out) {
    for (u32 i = threadIdx.x; i < count; i += blockDim.x) {
        const bool can_be_drawn = ids[i] < of.size && of.logits[ids[i]] >= of.floor;
        out[i] =
            as_bits(can_be_drawn ? logprob_of(of, total, of.logits[ids[i]]) : negative_infinity());
    }
}

// Lists the `count` likeliest tokens that can be drawn, and returns how many there are.
DEVICE u32 list_top(const Distribution& of, u64 total, u32 count, u32* out) {
    SearchScratch& scratch = *shared_memory<SearchScratch>();
    auto by_logit = [](const RadixSearch& search, u32, float x) { search.add(key_of(x), 1); };
    const RadixSearch kth = of.search_alone(min(count, of.size) - 1, by_logit);
    auto by_id = [&](const RadixSearch& search, u32 id, float x) {
        search.add(id, key_of(x) == kth.key);
    };
    const u32 last_tie = of.search_alone(kth.point, by_id).key;
    // The bins are free now: they take the ids and keys, in any order, and their count.
    u32 *ids = scratch.low, *keys = scratch.high, &listed = scratch.low[BINS - 1];
    __syncthreads();
    if (threadIdx.x == 0) listed = 0;
    __syncthreads();
    of.for_each(Share{0, 1}, [&](u32 id, float logit) {
        u32 key = key_of(logit);
        if (logit < of.floor || key > kth.key || (key == kth.key && id > last_tie)) return;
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

DEVICE void write_mask(const Distribution& of, Share share, u32* out) {
    for (u32 first = share.first() / WARP * WARP; first < of.size; first += share.stride()) {
        u32 id = first + threadIdx.x % WARP,
            bits = ballot(id < of.size && of.logits[id] >= of.floor);
        if (id == first) out[first / WARP] = bits;
    }
}
