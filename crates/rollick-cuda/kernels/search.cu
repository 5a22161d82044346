// Searches that a block makes over one row of logits, for the selector.
//
// Mass is summed in fixed point, so neither the order of the atomics nor of the threads matters.

constexpr u32 RADIX_BITS = 11, BINS = 1 << RADIX_BITS;
constexpr float MASS_OF_ONE = 1099511627776.0f;  // 2^40

struct Found {
    u64 rest;
    u32 index;
};

struct SearchScratch {
    u64 partials[WARP];  // `block_reduce` uses these too.
    Found found;
    // A 64-bit sum for each bin, in halves: only 32-bit atomics are quick in shared memory.
    u32 low[BINS], high[BINS];
};

// Calls `visit(id, logit)` for 4 logits. Rows are padded, so the load is always in bounds.
template <class Visit> DEVICE void visit_vector(Float4 x, u32 vector, u32 size, Visit visit) {
    UNROLL
    for (u32 i = 0; i < 4; i++) {
        if (4 * vector + i < size) visit(4 * vector + i, x.x[i]);
    }
}

// Calls `visit` for this thread's share of a row: every `blockDim.x`th vector.
template <class Visit> DEVICE void for_each_logit(const float* logits, u32 size, Visit visit) {
    const Float4* vectors = (const Float4*)logits;
    for (u32 vector = threadIdx.x; 4 * vector < size; vector += 2 * blockDim.x) {
        u32 next = vector + blockDim.x;
        Float4 first = vectors[vector], second = vectors[4 * next < size ? next : vector];
        visit_vector(first, vector, size, visit);
        visit_vector(second, next, size, visit);
    }
}

// With the threads' amounts laid end to end: the thread that covers `point`, and how far in.
DEVICE Found locate(u64 amount, u64 point) {
    SearchScratch& scratch = *shared_memory<SearchScratch>();
    const u32 warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    u64 end = amount;
    UNROLL
    for (u32 distance = 1; distance < WARP; distance *= 2) {
        u64 before = shuffle_up(end, distance);
        if (lane >= distance) end += before;
    }
    __syncthreads();
    if (lane == WARP - 1) scratch.partials[warp] = end;
    __syncthreads();
    for (u32 w = 0; w < warp; w++) end += scratch.partials[w];
    if (end - amount <= point && point < end)
        scratch.found = Found{point - (end - amount), threadIdx.x};
    __syncthreads();
    return scratch.found;
}

// Keys rise as logits fall. Adding zero makes -0 and 0 one key, as they are one value.
DEVICE u32 flip(u32 bits) { return bits >> 31 ? bits : bits ^ 0x7fffffffu; }
DEVICE u32 key_of(float logit) { return flip(as_bits(logit + 0.0f)); }
DEVICE float logit_of(u32 key) { return as_float(flip(key)); }

struct Item {
    u64 amount;
    u32 key;
};

// With the items' amounts laid end to end by rising key: the key that covers `point`, and how far
// into that key's items it lies. `item(id, logit)` describes each token.
template <class Describe>
DEVICE Found radix_search(const float* logits, u32 size, u64 point, Describe item) {
    SearchScratch& scratch = *shared_memory<SearchScratch>();
    const u32 run = BINS / blockDim.x;
    auto sum_of = [&](u32 bin) { return (u64)scratch.high[bin] << 32 | scratch.low[bin]; };
    u32 prefix = 0;
    for (i32 shift = 2 * RADIX_BITS; shift >= 0; shift -= RADIX_BITS) {
        __syncthreads();
        for (u32 bin = threadIdx.x; bin < BINS; bin += blockDim.x)
            scratch.low[bin] = scratch.high[bin] = 0;
        __syncthreads();
        for_each_logit(logits, size, [&](u32 id, float logit) {
            Item it = item(id, logit);
            if (it.amount == 0 || it.key >> shift >> RADIX_BITS != prefix) return;
            u32 bin = (it.key >> shift) % BINS, low = (u32)it.amount;
            u32 carry = atomic_add(&scratch.low[bin], low) + low < low;
            u32 high = (u32)(it.amount >> 32) + carry;
            if (high) atomic_add(&scratch.high[bin], high);
        });
        __syncthreads();
        u64 own = 0;
        for (u32 i = 0; i < run; i++) own += sum_of(threadIdx.x * run + i);
        Found found = locate(own, point);
        u32 bin = found.index * run;
        for (point = found.rest; point >= sum_of(bin); bin++) point -= sum_of(bin);
        prefix = prefix << RADIX_BITS | bin;
    }
    return Found{point, prefix};
}

// The key of the `k`th largest logit, and how many of its ties come before the `k`th.
DEVICE Found kth_largest(const float* logits, u32 size, u32 k) {
    return radix_search(logits, size, k - 1,
                        [](u32, float logit) { return Item{1, key_of(logit)}; });
}

// softmax(logits * scale) over the logits at or above `floor`.
struct Distribution {
    const float* logits;
    u32 size;
    float max, scale, floor;

    DEVICE float weight(float logit) const {
        return logit >= floor ? exp2_fast((logit - max) * scale * LOG2_E) : 0.0f;
    }
    DEVICE u64 mass(float logit) const { return (u64)fmaf(weight(logit), MASS_OF_ONE, 0.5f); }

    // The mass of this thread's share.
    DEVICE u64 own_mass() const {
        u64 sum = 0;
        for_each_logit(logits, size, [&](u32, float logit) { sum += mass(logit); });
        return sum;
    }
    DEVICE u64 total() const { return block_reduce(own_mass(), Sum{}); }

    // The least logit whose strictly likelier tokens hold under `top_p` of `total`.
    DEVICE float nucleus(double top_p, u64 total) const {
        // All the tokens under this hold less than `1 - top_p`, and would only crowd the atomics.
        u64 negligible = (u64)(0.99 * (1.0 - top_p) * (double)total / size);
        u64 point = (u64)ceil(top_p * (double)total) - 1;
        return logit_of(radix_search(logits, size, point, [&](u32, float logit) {
                            u64 amount = mass(logit);
                            return Item{amount < negligible ? 0 : amount, key_of(logit)};
                        }).index);
    }

    // The token that covers `point` when masses are laid end to end, a thread's share at a time.
    // A share has at most `blockDim.x` vectors.
    DEVICE u32 find(u64 own, u64 point) const {
        const Found share = locate(own, point);
        u32 vector = share.index + threadIdx.x * blockDim.x;
        u64 sum = 0;
        if (4 * vector < size) {
            visit_vector(((const Float4*)logits)[vector], vector, size,
                         [&](u32, float x) { sum += mass(x); });
        }
        const Found found = locate(sum, share.rest);
        u32 id = 4 * (share.index + found.index * blockDim.x);
        for (point = found.rest; point >= mass(logits[id]); id++) point -= mass(logits[id]);
        return id;
    }
};
