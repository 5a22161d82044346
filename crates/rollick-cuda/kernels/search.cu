// Searches over one row of logits, for the selector.
//
// A pass over the row adds to bins, and its outcome follows from the bins alone. Mass is summed in
// fixed point, so it does not matter how many blocks share the pass, or in which order they add.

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

DEVICE u64 bin_at(u32 bin) {
    const SearchScratch& scratch = *shared_memory<SearchScratch>();
    return (u64)scratch.high[bin] << 32 | scratch.low[bin];
}

DEVICE void set_bin(u32 bin, u64 sum) {
    SearchScratch& scratch = *shared_memory<SearchScratch>();
    scratch.low[bin] = (u32)sum, scratch.high[bin] = (u32)(sum >> 32);
}

DEVICE void add_to_bin(u32 bin, u64 amount) {
    SearchScratch& scratch = *shared_memory<SearchScratch>();
    const u32 low = (u32)amount, carry = atomic_add(&scratch.low[bin], low) + low < low;
    const u32 high = (u32)(amount >> 32) + carry;
    if (high) atomic_add(&scratch.high[bin], high);
}

DEVICE void clear_bins() {
    __syncthreads();
    for (u32 bin = threadIdx.x; bin < BINS; bin += blockDim.x) set_bin(bin, 0);
    __syncthreads();
}

// Gives the last of a row's blocks the sums of all their bins. False in the others. `pool` is zero
// before and afterwards.
DEVICE bool pool_bins(u64* pool, u32* arrival_count, u32 blocks) {
    for (u32 bin = threadIdx.x; bin < BINS; bin += blockDim.x) {
        if (bin_at(bin)) atomic_add(pool + bin, bin_at(bin));
    }
    if (!is_last_to_arrive(arrival_count, blocks)) return false;
    UNROLL_BY_4
    for (u32 bin = threadIdx.x; bin < BINS; bin += blockDim.x)
        set_bin(bin, load_coherent(pool + bin));
    for (u32 bin = threadIdx.x; bin < BINS; bin += blockDim.x) pool[bin] = 0;
    __syncthreads();
    return true;
}

// A block's share of a row. In any share, thread t has only vectors that are t modulo the block.
struct Share {
    u32 part, parts;

    DEVICE u32 first() const { return part * blockDim.x + threadIdx.x; }
    DEVICE u32 stride() const { return parts * blockDim.x; }
};

// Calls `visit(id, logit)` for 4 logits. Rows are padded, so the load is always in bounds.
template <class Visit> DEVICE void visit_vector(Float4 x, u32 vector, u32 size, Visit visit) {
    UNROLL
    for (u32 i = 0; i < 4; i++) {
        if (4 * vector + i < size) visit(4 * vector + i, x.x[i]);
    }
}

// With the threads' amounts laid end to end: the thread that covers `point`, and how far in.
DEVICE Found locate(u64 amount, u64 point) {
    SearchScratch& scratch = *shared_memory<SearchScratch>();
    const u32 warp = threadIdx.x / WARP;
    u64 end = warp_scan(amount);
    __syncthreads();
    if (threadIdx.x % WARP == WARP - 1) scratch.partials[warp] = end;
    __syncthreads();
    for (u32 w = 0; w < warp; w++) end += scratch.partials[w];
    if (end - amount <= point && point < end)
        scratch.found = Found{point - (end - amount), threadIdx.x};
    __syncthreads();
    return scratch.found;
}

// With amounts laid end to end by rising key, finds the key that covers `point`, a digit a pass.
// What is left of `point` is then how far into that key's amounts it lies.
struct RadixSearch {
    u64 point;
    u32 key = 0;
    i32 shift = 2 * RADIX_BITS;

    DEVICE bool is_first_pass() const { return shift == 2 * RADIX_BITS; }
    DEVICE bool is_done() const { return shift < 0; }

    DEVICE void add(u32 its_key, u64 amount) const {
        if (amount && its_key >> shift >> RADIX_BITS == key)
            add_to_bin((its_key >> shift) % BINS, amount);
    }

    // The sum of this thread's run of bins.
    DEVICE static u64 own_bins() {
        const u32 run = BINS / blockDim.x;
        u64 sum = 0;
        for (u32 i = 0; i < run; i++) sum += bin_at(threadIdx.x * run + i);
        return sum;
    }

    DEVICE void take_digit() {
        const Found found = locate(own_bins(), point);
        u32 bin = found.index * (BINS / blockDim.x);
        for (point = found.rest; point >= bin_at(bin); bin++) point -= bin_at(bin);
        key = key << RADIX_BITS | bin;
        shift -= RADIX_BITS;
    }
};

// softmax(logits * scale) over the logits at or above `floor`.
struct Distribution {
    const float* logits;
    u32 size;
    float max, scale, floor;

    DEVICE float weight(float logit) const {
        return logit >= floor ? exp2_fast((logit - max) * scale * LOG2_E) : 0.0f;
    }
    DEVICE u64 mass(float logit) const { return (u64)fmaf(weight(logit), MASS_OF_ONE, 0.5f); }

    // Calls `visit(id, logit)` for this thread's logits.
    template <class Visit> DEVICE void for_each(Share share, Visit visit) const {
        const Float4* vectors = (const Float4*)logits;
        for (u32 vector = share.first(); 4 * vector < size; vector += 2 * share.stride()) {
            const u32 next = vector + share.stride();
            const Float4 first = vectors[vector], second = vectors[4 * next < size ? next : vector];
            visit_vector(first, vector, size, visit);
            visit_vector(second, next, size, visit);
        }
    }

    DEVICE u64 own_mass(Share share) const {
        u64 sum = 0;
        for_each(share, [&](u32, float logit) { sum += mass(logit); });
        return sum;
    }

    // The token that covers `point` when masses are laid end to end, a thread's logits at a time.
    // `own` is this thread's mass in the whole row, which is of at most `blockDim.x` vectors.
    DEVICE u32 find(u64 own, u64 point) const {
        const Found thread = locate(own, point);
        u32 vector = thread.index + threadIdx.x * blockDim.x;
        u64 sum = 0;
        if (4 * vector < size) {
            visit_vector(((const Float4*)logits)[vector], vector, size,
                         [&](u32, float x) { sum += mass(x); });
        }
        const Found found = locate(sum, thread.rest);
        u32 id = 4 * (thread.index + found.index * blockDim.x);
        for (point = found.rest; point >= mass(logits[id]); id++) point -= mass(logits[id]);
        return id;
    }

    // All passes of a search, by one block. `add(search, id, logit)` adds a token to it.
    template <class Add> DEVICE RadixSearch search_alone(u64 point, Add add) const {
        RadixSearch search{point};
        ROLLED
        while (!search.is_done()) {
            clear_bins();
            for_each(Share{0, 1}, [&](u32 id, float logit) { add(search, id, logit); });
            __syncthreads();
            search.take_digit();
        }
        return search;
    }
};
